"""Find out which kernels a user's libraries register, by loading them in another process."""

import os
import signal
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from opconform.adapters import native
from opconform.adapters.executorch.package import Package, get_worker_environment
from opconform.reports.errors import UsageError

_LOAD_TIMEOUT_SECONDS = 60
_PROBE_SCRIPT = """
import ctypes, os, sys
output, *paths = sys.argv[1:]
try:
    libraries = [ctypes.CDLL(path) for path in paths]
except OSError as error:
    sys.exit(str(error))
libraries[0].write_kernels(os.fsencode(output))
os._exit(0)
"""
# The registry's own log messages contain the name of its source file, and its symbols this name.
_REGISTRY_MARKERS = (b"operator_registry.cpp", b"num_registered_kernels")

KernelsByFile = dict[Path, set[str]]


class _LoadError(Exception):
    """The process that loads the libraries has failed."""


def resolve_libraries(package: Package, paths: Sequence[Path]) -> KernelsByFile:
    """Return the files to load, in order, for the kernels of `paths`, and the kernels of each."""
    kernels: KernelsByFile = {}
    for path in paths:
        kernels |= _resolve_library(package, path, list(kernels))
    return kernels


def _resolve_library(package: Package, path: Path, preceding: Sequence[Path]) -> KernelsByFile:
    try:
        kernels = _find_kernels(package, path, path, preceding)
    except _LoadError as direct_error:
        try:
            kernels = _find_kernels(package, path, _build_wrapper(package, path), preceding)
        except _LoadError as error:
            raise UsageError(f"cannot load {path}: {error}") from None
        except UsageError:  # the linker has rejected `path`, of which the loader says more
            raise UsageError(f"cannot load {path}: {direct_error}") from None
    if kernels:
        return kernels
    # With its own copy of the runtime's operators, a library now aborts on registering them again.
    with suppress(_LoadError):
        if kernels := _find_kernels(package, path, _build_wrapper(package, path), preceding):
            return kernels
    link_advice = (
        f"link it with -L{package.root / 'lib'} -lexecutorch, and not with the static "
        "libexecutorch.a or libexecutorch_core.a"
    )
    content = path.read_bytes()
    if any(marker in content for marker in _REGISTRY_MARKERS):
        raise UsageError(
            f"{path} contains a private copy of ExecuTorch's registry, so its kernels cannot be "
            f"reached: {link_advice}"
        )
    raise UsageError(
        f"loading {path} registers no kernel. It must call EXECUTORCH_LIBRARY or register_kernels, "
        f"and include static libraries of kernels with --whole-archive; {link_advice}"
    )


def _find_kernels(
    package: Package, path: Path, loaded_path: Path, preceding: Sequence[Path]
) -> KernelsByFile:
    """Return the kernels that `path` registers, when `loaded_path` is loaded after `preceding`."""
    initial = _probe_libraries(package, preceding)
    added = _subtract_kernels(_probe_libraries(package, [*preceding, loaded_path]), initial)
    dependencies: KernelsByFile = {}
    for file in added.keys() - {path}:
        with suppress(_LoadError):
            if names := _probe_libraries(package, [file]).get(file):
                dependencies[file] = names
    if own_kernels := _subtract_kernels(added, dependencies):
        return {loaded_path: set().union(*own_kernels.values())}
    # An ahead-of-time library only wraps the kernels of a direct dependency for PyTorch.
    content = path.read_bytes()
    return {
        file: names
        for file, names in sorted(dependencies.items())
        if b"\0" + os.fsencode(file.name) + b"\0" in content
    }


def _subtract_kernels(kernels: KernelsByFile, excluded: KernelsByFile) -> KernelsByFile:
    remaining = {file: names - excluded.get(file, set()) for file, names in kernels.items()}
    return {file: names for file, names in remaining.items() if names}


def _build_wrapper(package: Package, path: Path) -> Path:
    """Return an empty library that depends on the runtime, and then on `path`.

    The runtime then provides the symbols that `path` leaves undefined, or exports a copy of.
    """
    source = native.write_cached_source("kernel_library", "")
    flags = ["-Wl,--no-as-needed", *package.get_link_flags(), str(path)]
    flags += ["-Xlinker", "-rpath", "-Xlinker", str(path.parent)]
    return native.build_shared_library(source, flags)


def _probe_libraries(package: Package, paths: Sequence[Path]) -> KernelsByFile:
    """Load `paths`, and return the registered kernels by the file that holds their code."""
    source = Path(__file__).with_name("probe.cpp")
    probe = native.build_shared_library(source, [*package.get_compiler_flags(), "-ldl"])
    environment = os.environ | get_worker_environment({"sanitize": str(package.is_sanitized)})
    with tempfile.TemporaryDirectory(prefix="opconform-") as directory:
        output = Path(directory, "kernels")
        try:
            process = subprocess.run(
                [sys.executable, "-I", "-S", "-c", _PROBE_SCRIPT, output, probe, *paths],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                errors="replace",
                env=environment,
                timeout=_LOAD_TIMEOUT_SECONDS,
            )
        except subprocess.TimeoutExpired:
            raise UsageError(f"{paths[-1]} did not load in {_LOAD_TIMEOUT_SECONDS} s") from None
        if not output.exists():
            raise _LoadError(_describe_failure(process))
        lines = os.fsdecode(output.read_bytes()).splitlines()
    kernels = defaultdict(set)
    for line in lines:
        name, _, file = line.partition("\t")
        kernels[Path(file).resolve()].add(name)
    return dict(kernels)


def _describe_failure(process: subprocess.CompletedProcess[str]) -> str:
    last_line = process.stderr.strip().rpartition("\n")[2][:500]
    if process.returncode >= 0:
        return last_line or f"its initializer exits with status {process.returncode}"
    message = f"its initializer crashes ({signal.strsignal(-process.returncode)})"
    return f"{message}: {last_line}" if last_line else message
