"""Find the source files of the runtime and of the portable kernels in an ExecuTorch checkout."""

import re
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path

from opconform.adapters.executorch.sources.declarations import Entry, read_entries
from opconform.reports.errors import UsageError

FUNCTIONS_FILE = "kernels/portable/functions.yaml"
_KERNEL_DIRECTORY = "kernels/portable/cpu"
_RUNTIME_PATTERNS = (
    "runtime/core/**/*.cpp",
    "runtime/kernel/operator_registry.cpp",
    "runtime/platform/*.cpp",
    "runtime/platform/default/posix.cpp",
)
_TEST_DIRECTORIES = {"test", "testing_util"}
_INCLUDE = re.compile(r'^\s*#\s*include\s*[<"]([^>"]+)', re.MULTILINE)
_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
# The name in `Tensor& name(KernelRuntimeContext& context, ...) {`, or in `DEFINE_...(name, ...)`.
_DEFINITION = re.compile(
    r"\b(\w+)\s*\([^(),;]*RuntimeContext\s*&[^;{}]*\{|^\s*[A-Z][A-Z0-9_]+\(\s*(\w+)", re.MULTILINE
)


class SourceTree:
    def __init__(self, root: Path) -> None:
        self.root = root
        self._texts: dict[Path, str] = {}

    @cached_property
    def entries(self) -> list[Entry]:
        return read_entries(self.root / FUNCTIONS_FILE)

    def list_runtime_sources(self) -> list[Path]:
        """Return the files of the core and the registry. The executor needs submodules."""
        paths = self._list_sources(_RUNTIME_PATTERNS)
        return [path for path in paths if not path.stem.endswith("_aten")]

    def find_definition(self, entry: Entry) -> Path:
        """Return the file that defines the function of `entry`."""
        if not (function_name := entry.function_name.rpartition("::")[2]):
            raise UsageError(
                f"{FUNCTIONS_FILE} has no kernel with `arg_meta: null` for {entry.name}"
            )
        for path, names in self._definitions.items():
            if function_name in names:
                return path
        raise UsageError(
            f"no file in {self.root / _KERNEL_DIRECTORY} defines {function_name}, "
            f"which {FUNCTIONS_FILE} gives as the kernel of {entry.name}"
        )

    def list_functions(self, source: Path) -> list[str]:
        """Return the qualified names of the declared kernel functions that `source` defines."""
        names = {entry.function_name for entry in self.entries if entry.function_name}
        defined_names = self._definitions.get(source, set())
        return sorted(name for name in names if name.rpartition("::")[2] in defined_names)

    def find_dependencies(self, sources: Iterable[Path]) -> list[Path]:
        """Return `sources`, and the kernel utilities that implement the headers that they reach."""
        pending, visited = list(sources), set()
        while pending:
            if (path := pending.pop()) not in visited:
                visited.add(path)
                pending += self._list_includes(path)
                pending += self._list_implementations(path) if path.suffix == ".h" else []
        return sorted(path for path in visited if path.suffix == ".cpp")

    @cached_property
    def _kernel_sources(self) -> list[Path]:
        return self._list_sources([f"{_KERNEL_DIRECTORY}/**/*.cpp"])

    @cached_property
    def _definitions(self) -> dict[Path, set[str]]:
        """The functions that each kernel file defines. Utilities are in subdirectories."""
        return {
            path: {"".join(groups) for groups in _DEFINITION.findall(self._read_code(path))}
            for path in self._kernel_sources
            if path.parent == self.root / _KERNEL_DIRECTORY
        }

    def _list_implementations(self, header: Path) -> list[Path]:
        """Return the file named like `header`, and its includers that have no header of their own.

        `pattern/pattern.h` has only the second kind.
        """
        has_utilities = header.parent != self.root / _KERNEL_DIRECTORY
        return [
            path
            for path in self._kernel_sources
            if path.parent == header.parent
            and (
                path.stem == header.stem
                or (
                    has_utilities
                    and not path.with_suffix(".h").exists()
                    and header in self._list_includes(path)
                )
            )
        ]

    def _list_includes(self, path: Path) -> list[Path]:
        """Return the headers under kernels/ that `path` includes directly."""
        headers = [
            self.root / name.removeprefix("executorch/") if "/" in name else path.parent / name
            for name in _INCLUDE.findall(self._read_code(path))
        ]
        directory = self.root / "kernels"
        return [header for header in headers if directory in header.parents and header.is_file()]

    def _list_sources(self, patterns: Iterable[str]) -> list[Path]:
        paths = sorted(path for pattern in patterns for path in self.root.glob(pattern))
        return [
            path
            for path in paths
            if path.is_file() and _TEST_DIRECTORIES.isdisjoint(path.relative_to(self.root).parts)
        ]

    def _read_code(self, path: Path) -> str:
        if path not in self._texts:
            self._texts[path] = _COMMENT.sub(" ", path.read_text("utf-8", "replace"))
        return self._texts[path]
