"""Locate an ONNX Runtime source tree, and compile the shim against it."""

import os
import re
import shlex
from collections.abc import Mapping
from pathlib import Path

from opconform.adapters import native
from opconform.reports.errors import UsageError

REGISTRY_SOURCE = "onnxruntime/core/graph/schema_registry.cc"
CONFIG_HEADER = "onnxruntime_config.h"
"""CMake generates it. The registry needs none of its macros, so an empty file replaces it."""
_INCLUDE_DIRECTORIES = ("include/onnxruntime", "onnxruntime")
_REQUIRED_PATHS = (REGISTRY_SOURCE, "include/onnxruntime/core/graph/schema_registry.h")
_DEBIAN_PACKAGES = {
    "onnx": "libonnx-dev",
    "google": "libprotobuf-dev",
    "protobuf": "libprotobuf-dev",
    "gsl": "libmsgsl-dev",
    "date": "libhowardhinnant-date-dev",
    "absl": "libabsl-dev",
}
"""By the directory of a header or the name of a library, the package that supplies it."""
_MISSING_DEPENDENCY = re.compile(
    r"(?:error: '?|cannot find -l)([a-z]+)(?:\b|_proto)\S* ?(?:No such file|file not found)"
)


def locate_tree(source: str) -> Path:
    """Return the root of the tree `source`, or raise `UsageError` if it has no registry."""
    if not source:
        raise UsageError("-o source is empty: name the root of an ONNX Runtime source tree")
    root = Path(os.path.realpath(os.path.expanduser(source)))  # noqa: PTH111
    # The methods of `Path` raise for an unknown user, or for a name that is too long.
    if not os.path.isdir(root):  # noqa: PTH112
        raise UsageError(f"-o source: there is no directory {source}")
    for name in _REQUIRED_PATHS:
        if not (root / name).is_file():
            candidates = (*root.parents, root / "onnxruntime")
            roots = [path for path in candidates if (path / REGISTRY_SOURCE).is_file()]
            hint = "name the root of an ONNX Runtime source tree, not of an installed package"
            raise UsageError(
                f"-o source: {root} has no {name}: {f'try source={roots[0]}' if roots else hint}"
            )
    return root


def read_tree_version(options: Mapping[str, str]) -> str:
    """Return the version of the tree that `options` name, or "" if it is unknown."""
    path = locate_tree(options["source"]) / "VERSION_NUMBER"
    match = re.search(rb"\d[\w.+-]*", path.read_bytes()) if path.is_file() else None
    return match[0].decode() if match else ""


def get_compiler_flags(root: Path) -> list[str]:
    """Return the flags that compile and link the registry of `root`, with those of the user."""
    try:
        compile_flags, link_flags = (
            shlex.split(os.environ.get(name, "")) for name in ("CXXFLAGS", "LDFLAGS")
        )
    except ValueError as error:
        raise UsageError(f"$CXXFLAGS or $LDFLAGS cannot be split into words: {error}") from None
    return [
        *("-std=c++20", "-w", "-DONNX_ML", "-DONNX_NAMESPACE=onnx"),
        *(f"-I{root / directory}" for directory in _INCLUDE_DIRECTORIES),
        *compile_flags,
        # The linker drops the unused functions, which refer to the rest of the runtime.
        *("-ffunction-sections", "-fvisibility=hidden", "-Wl,--gc-sections"),
        *link_flags,
        *("-lonnx", "-lonnx_proto", "-lprotobuf"),
    ]


def build_shim(root: Path) -> Path:
    """Return the shim's library for `root`. An edit to a file that it includes causes a rebuild."""
    config_directory = native.create_link_directory("config", {CONFIG_HEADER: Path(os.devnull)})
    flags = [*get_compiler_flags(root), f"-I{config_directory}", "-Wl,-z,defs"]
    try:
        return native.build_shared_library(Path(__file__).with_name("shim.cpp"), flags)
    except UsageError as error:
        match = _MISSING_DEPENDENCY.search(str(error))
        if not (match and (package := _DEBIAN_PACKAGES.get(match[1]))):
            raise
        raise UsageError(
            f"{error}. Install this dependency (Debian: {package}), or name its directories in "
            "$CXXFLAGS (-I) and $LDFLAGS (-L)"
        ) from None
