"""Link against a wheel older than 1.5, whose runtime exists only inside its Python bindings.

The bindings do not load without PyTorch's libraries, which no code under test calls, so a library
of stub functions replaces those. A shell command builds it, so that a reproducer can build it too.
"""

import hashlib
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from opconform.adapters import native
from opconform.reports.errors import UsageError

_TORCH_LIBRARIES = ("libtorch_python.so", "libtorch.so", "libtorch_cpu.so", "libc10.so")
# Turns each undefined symbol that `nm` lists into a stub. ExecuTorch's own symbols are excluded,
# so a stub can never produce a result under test.
_STUB_SED_PROGRAM = (
    r'/executorch/d; /et_pal/d; s/^ *U \([^@]*\)$/long f\1() asm("\1"); long f\1() { return 0; }/p'
)


class Bindings(Struct, frozen=True):
    libraries: tuple[Path, ...]

    @classmethod
    def locate(cls, root: Path) -> "Bindings | None":
        """Return the bindings in the package directory `root`. They can be used on Linux only."""
        extensions = sorted(root.glob("extension/pybindings/_portable_lib*.so"))
        if not extensions or sys.platform != "linux":
            return None
        # From 1.2 on, a part of the runtime is only in this backend's library.
        backend_libraries = root.glob("backends/qualcomm/libqnn_executorch_backend.so")
        return cls((extensions[0], *backend_libraries))

    def format_stub_command(self, compiler: Sequence[str]) -> str:
        """Return a shell command that builds the stub libraries in the working directory."""
        commands = [
            f"nm -Du {shlex.join(map(str, self.libraries))} > undefined.txt",
            f"sed -n {shlex.quote(_STUB_SED_PROGRAM)} undefined.txt | sort -u > stubs.cpp",
            # The bindings log to std::cerr, which <iostream> initializes in an older C++ library.
            f"{shlex.join(compiler)} -w -shared -fPIC -include iostream stubs.cpp -o stubs.so",
            *(f"cp stubs.so {name}" for name in _TORCH_LIBRARIES),
        ]
        return " && ".join(commands)

    def get_link_flags(self, stub_directory: str) -> list[str]:
        """Return the flags that link the bindings and the stub libraries in `stub_directory`."""
        flags = ["-Wl,--no-as-needed,--allow-shlib-undefined", *map(str, self.libraries)]
        # The C++ library precedes the stubs, which may duplicate some of its symbols.
        flags += ["-lstdc++", f"-L{stub_directory}", *(f"-l:{name}" for name in _TORCH_LIBRARIES)]
        library_directories = [str(library.parent) for library in self.libraries]
        for directory in [*library_directories, stub_directory]:
            flags += ["-Xlinker", "-rpath", "-Xlinker", directory]
        return flags

    def build_stubs(self) -> Path:
        """Build the stub libraries, unless they are cached, and return their directory."""
        command = self.format_stub_command(native.require_compiler())
        stamps = [(path.stat().st_size, path.stat().st_mtime_ns) for path in self.libraries]
        digest = hashlib.sha256(repr((command, stamps)).encode()).hexdigest()[:24]
        stub_directory = native.get_cache_directory() / f"stubs-{digest}"
        if stub_directory.exists():
            return stub_directory
        with tempfile.TemporaryDirectory(dir=stub_directory.parent) as temporary_directory:
            build_directory = Path(temporary_directory, "stubs")
            build_directory.mkdir()
            process = subprocess.run(
                command, shell=True, cwd=build_directory, capture_output=True, errors="replace"
            )
            if process.returncode:
                cause = process.stderr.strip().partition("\n")[0]
                raise UsageError(f"cannot link with {self.libraries[0].name}: {cause}")
            with suppress(OSError):  # another worker created the directory first
                build_directory.rename(stub_directory)
        return stub_directory
