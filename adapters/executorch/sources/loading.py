"""Resolve the options and sources of a run into a runtime and its kernel libraries."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from msgspec import Struct

from opconform.adapters.executorch.package import Package, find_source_tree
from opconform.adapters.executorch.sources.declarations import (
    Entry,
    read_declarations,
    read_package_declarations,
)
from opconform.adapters.executorch.sources.libraries import resolve_libraries
from opconform.adapters.executorch.sources.tree_build import build_kernels, build_runtime
from opconform.adapters.executorch.sources.tree_layout import FUNCTIONS_FILE, SourceTree
from opconform.reports.errors import UsageError

_WHEEL_LIBRARIES = ("libexecutorch_kernels_optimized", "libexecutorch_kernels_quantized")
_YAML_SUFFIXES = (".yaml", ".yml")
_SOURCE_HINTS = {
    ".a": "link it into a shared library, with --whole-archive",
    ".cpp": "compile it into a shared library",
    ".py": "--runtime executorch takes no Python module",
}


class KernelSources(Struct, frozen=True):
    package: Package
    """The runtime that a shim compiles and links against."""
    libraries: tuple[Path, ...]
    """The shared libraries that register kernels when they are loaded, in load order."""
    declarations: Mapping[str, str]
    """The schemas from `func` entries, with their namespace, by registered kernel name."""
    kernel_names: frozenset[str] | None = None
    """The kernels to select from, or None for all that `libraries` register.

    Those of a user's library exclude its dependencies'. Those of a tree include the unselected.
    """


def resolve_kernels(
    root: str | None,
    libraries: Sequence[str],
    is_selected: Callable[[str], bool],
    is_sanitized: bool = False,
    lists_only: bool = False,
) -> KernelSources:
    """Return the kernels of `libraries`, or if there are none, those of `root`.

    `root` is a wheel's directory, a source tree, or None for the installed wheel. `libraries` may
    include YAML files. The other parameters apply only to the build of a source tree, which
    omits all kernels if `lists_only` is true.
    """
    paths = list(dict.fromkeys(map(_resolve_path, libraries)))
    yaml_paths = [path for path in paths if path.suffix in _YAML_SUFFIXES]
    library_paths = [path for path in paths if path not in yaml_paths]
    declarations = read_declarations([*_find_adjacent_yaml_files(library_paths), *yaml_paths])
    tree_root = find_source_tree(root)
    tree = SourceTree(tree_root) if tree_root else None
    entries = _select_entries(tree, is_selected) if tree and not library_paths else []
    package = build_runtime(tree, is_sanitized) if tree else _locate_wheel(root)
    declarations = read_package_declarations(tree_root or package.root) | declarations
    if library_paths:
        kernels = resolve_libraries(package, library_paths)
        names = frozenset(name for names in kernels.values() for name in names)
        return KernelSources(package, tuple(kernels), declarations, names)
    if not tree:
        return KernelSources(package, _list_wheel_libraries(package), declarations)
    built = () if lists_only else (build_kernels(tree, entries, package),)
    names = frozenset(entry.name for entry in tree.entries)
    return KernelSources(package, built, declarations, names)


def _select_entries(tree: SourceTree, is_selected: Callable[[str], bool]) -> list[Entry]:
    if not (entries := [entry for entry in tree.entries if is_selected(entry.name)]):
        raise UsageError(f"no kernel in {tree.root / FUNCTIONS_FILE} matches the selection")
    return entries


def _resolve_path(name: str) -> Path:
    path = Path(name).expanduser().resolve()
    if not path.is_file():
        problem = "is not a file" if path.exists() else "does not exist"
        hint = f"; for a source tree, use -o root={name}" if path.is_dir() else ""
        raise UsageError(f"{name} {problem}: expected a shared library or a YAML file{hint}")
    if hint := _SOURCE_HINTS.get(path.suffix, ""):
        raise UsageError(f"{name} is not a shared library: {hint}")
    return path


def _find_adjacent_yaml_files(libraries: Sequence[Path]) -> list[Path]:
    """Return functions.yaml, custom_ops.yaml and NAME.yaml, where they are beside libNAME.so."""
    candidates = [
        library.with_name(f"{stem}.yaml")
        for library in libraries
        for stem in ("functions", "custom_ops", library.name.split(".")[0].removeprefix("lib"))
    ]
    return [path for path in candidates if path.is_file()]


def _locate_wheel(root: str | None) -> Package:
    package = Package.locate(root)
    if package.bindings:
        raise UsageError(
            f"{package.root} has no lib/libexecutorch, which wheels have from 1.5 on: "
            "for 1.1 to 1.4, give a source tree as -o root=DIR"
        )
    return package


def _list_wheel_libraries(package: Package) -> tuple[Path, ...]:
    paths = [path for name in _WHEEL_LIBRARIES for path in package.root.glob(f"lib/{name}.*")]
    if not paths:
        raise UsageError(f"{package.root} has no lib/{_WHEEL_LIBRARIES[0]}")
    return tuple(paths)
