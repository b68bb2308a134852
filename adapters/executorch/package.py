"""Locate an ExecuTorch package directory, and provide the flags to compile against it."""

import importlib.util
import re
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from opconform.adapters import native
from opconform.adapters.executorch.bindings import Bindings
from opconform.adapters.releases import strip_build_tag
from opconform.reports.errors import UsageError

HEADER = "include/executorch/runtime/core/exec_aten/util/tensor_util.h"
_REGISTRY_SOURCE = "runtime/kernel/operator_registry.cpp"
SANITIZER_FLAGS = ("-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-g")
_VERSION_PATTERNS = {"version.py": rb"__version__ = ['\"]([\w.+-]+)", "version.txt": rb"([\w.+-]+)"}
_BOOLEAN_VALUES = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}


class Package(Struct, frozen=True):
    root: Path
    bindings: Bindings | None = None
    """The Python bindings that contain the runtime, if the package has no runtime library."""
    source_tree: Path | None = None
    """The checkout from which the runtime was built, if it is not a wheel's."""
    is_sanitized: bool = False
    """Whether the runtime library needs the sanitizers' libraries."""

    @classmethod
    def locate(cls, root: str | None) -> "Package":
        """Return the package in the directory `root`, or the installed one if `root` is None."""
        directory = _resolve_root(root)
        if not (directory / HEADER).is_file():
            child = directory / "executorch"
            if (child / HEADER).is_file() or find_source_tree(str(child)):
                hint = f"try root={child}"
            elif find_source_tree(root):
                hint = "only `opconform ops --runtime executorch` takes a source tree"
            else:
                hint = "root must be the `executorch` directory of an installed wheel, or a copy"
                hint += f"; for `opconform ops`, it may be a checkout, with {_REGISTRY_SOURCE}"
            raise UsageError(f"{directory} has no {HEADER}: {hint}")
        if any(directory.glob("lib/libexecutorch.*")):
            return cls(directory)
        bindings = Bindings.locate(directory)
        if not bindings:
            raise UsageError(
                f"{directory} has no lib/libexecutorch: wheels have it from 1.5 on, "
                "and earlier ones work only on Linux, through their Python bindings"
            )
        return cls(directory, bindings)

    @property
    def version(self) -> str:
        return _read_version(self.source_tree or self.root)

    def get_compiler_flags(self, stub_directory: str = ".") -> list[str]:
        """Return compile and link flags. `stub_directory` is used only with `bindings`."""
        return [*get_header_flags(self.root / "include"), *self.get_link_flags(stub_directory)]

    def get_link_flags(self, stub_directory: str = ".") -> list[str]:
        if self.bindings:
            return self.bindings.get_link_flags(stub_directory)
        library_directory = self.root / "lib"
        return [
            *(SANITIZER_FLAGS if self.is_sanitized else ()),
            *(f"-L{library_directory}", "-lexecutorch"),
            *("-Xlinker", "-rpath", "-Xlinker", str(library_directory)),
        ]


def get_header_flags(include_directory: Path) -> list[str]:
    """Return the flags that compile against the headers in `include_directory`/executorch."""
    return [
        "-std=c++17",
        "-O0",  # so that undefined behaviour is the same in the shim and in a reproducer
        "-w",
        "-DC10_USING_CUSTOM_GENERATED_MACROS",
        f"-I{include_directory}",
        f"-I{include_directory / 'executorch/runtime/core/portable_type/c10'}",
    ]


def find_source_tree(root: str | None) -> Path | None:
    """Return the directory `root` if it is a checkout of ExecuTorch, and not a wheel's."""
    if root is None:
        return None
    directory = _resolve_root(root)
    return directory.resolve() if (directory / _REGISTRY_SOURCE).is_file() else None


def _resolve_root(root: str | None) -> Path:
    if root is not None:
        return Path(root).expanduser().absolute()
    spec = importlib.util.find_spec("executorch.version")
    assert spec and spec.origin
    return Path(spec.origin).parent


def _read_version(directory: Path) -> str:
    """Return the version of the package in `directory`, or "" if it is unknown."""
    for name, pattern in _VERSION_PATTERNS.items():
        with suppress(OSError):
            if match := re.search(pattern, (directory / name).read_bytes()):
                return strip_build_tag(match[1].decode())
    return ""


def get_selected_version(options: Mapping[str, str]) -> str:
    """Return the version of the package that the adapter's `options` select."""
    return _read_version(_resolve_root(options.get("root")))


def parse_sanitize_option(value: str) -> bool:
    normalized_value = value.strip().lower()
    if normalized_value not in _BOOLEAN_VALUES:
        raise UsageError(f"sanitize takes 1 or 0, not {value!r}")
    return _BOOLEAN_VALUES[normalized_value]


def get_worker_environment(options: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that preload AddressSanitizer, if `options` enable it.

    Its runtime library must be loaded when the process starts.
    """
    if not parse_sanitize_option(options.get("sanitize", "0")):
        return {}
    command = [*native.require_compiler(), "-print-file-name=libasan.so"]
    library = subprocess.run(command, capture_output=True, text=True).stdout.strip()
    if not Path(library).is_absolute():
        raise UsageError(f"sanitize=1 needs GCC's libasan, which {command[0]} does not have")
    return {"LD_PRELOAD": library, "ASAN_OPTIONS": "detect_leaks=0:quarantine_size_mb=16"}
