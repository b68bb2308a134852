"""The names and versions of the libraries whose operators are checked."""

import json
import sys
from collections.abc import Iterable
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from opconform.adapters.operator_selection import ImportSummary, get_namespace

_INSTALLATION_DIRECTORIES = ("site-packages", "dist-packages")
_MAX_VERSION_LENGTH = 100


def find_library_versions(imports: ImportSummary) -> dict[str, str]:
    """Map each library of `imports` that has a version to that version.

    The candidates are the sources, and the imported packages named as a selected namespace, since
    a source may do nothing but import the library. PyTorch's version is that of the target.
    """
    files = {_get_package_name(module.name, module.file): module.file for module in imports.modules}
    for namespace in map(get_namespace, imports.tags):
        if isinstance(file := _get_attribute(namespace, "__file__"), str):
            files.setdefault(namespace, file)
    files.pop("torch", None)
    versions = {name: _find_version(name, Path(file)) for name, file in sorted(files.items())}
    return {name: version[:_MAX_VERSION_LENGTH] for name, version in versions.items() if version}


def _get_package_name(module_name: str, file: str) -> str:
    """Return the top-level package of `module_name`, or of `file` if it is installed."""
    parts = Path(file).parts
    for index in reversed(range(len(parts) - 1)):
        if parts[index] in _INSTALLATION_DIRECTORIES:
            return parts[index + 1].partition(".")[0]
    return module_name.partition(".")[0]


def _get_attribute(module_name: str, attribute: str) -> object:
    """Read `attribute` of an imported module without calling the `__getattr__` of a lazy one."""
    return getattr(sys.modules.get(module_name), "__dict__", {}).get(attribute)


def _find_version(package: str, file: Path) -> str:
    """Return the version of `package`, which contains `file`, or an empty string.

    `__version__` comes first: the metadata of an editable installation may be stale.
    """
    if isinstance(version := _get_attribute(package, "__version__"), str) and version:
        return "".join(version)  # a subclass of `str` may not be importable in the supervisor
    version = _find_distribution_version([package], file)
    if version or set(file.parts).isdisjoint(_INSTALLATION_DIRECTORIES):
        return version
    # This reads the file list of every distribution, so it is the last resort.
    return _find_distribution_version(metadata.packages_distributions().get(package, ()), file)


def _find_distribution_version(names: Iterable[str], file: Path) -> str:
    """Return the version of the first distribution in `names` that has installed `file`."""
    for name in filter(None, names):
        with suppress(metadata.PackageNotFoundError, ValueError):
            distribution = metadata.distribution(name)
            root = Path(str(distribution.locate_file(""))).resolve()
            origin = json.loads(distribution.read_text("direct_url.json") or "{}")
            is_in_checkout = origin.get("dir_info", {}).get("editable") and (
                file.as_uri().startswith(f"{origin.get('url', '').rstrip('/')}/")
            )
            if is_in_checkout or file.resolve().is_relative_to(root):
                return distribution.version or ""
    return ""
