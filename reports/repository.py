"""Source locations relative to the repository that contains the working directory."""

import linecache
import os
import re
import subprocess
from functools import cache
from pathlib import Path, PurePath

from opconform.reports.model import SourceLocation

_MAX_TEXT_LENGTH = 300
_GIT_TIMEOUT_SECONDS = 10
_DECLARING_FILES = ("*.yaml", "*.yml", "*.c", "*.cc", "*.cpp", "*.cu", "*.h", "*.mm")
_DECLARATION = r'^ *- +(op|func): |(LIBRARY|GetName|CustomOp|[.]def|[.]impl)[A-Za-z_]*[(<].*"'


def find_repository_root() -> Path:
    """Return the root of the enclosing git repository, or else the working directory."""
    start = Path.cwd()
    return next((path for path in (start, *start.parents) if (path / ".git").exists()), start)


def read_location(file: str | Path, line: int) -> SourceLocation:
    """Return `line` of `file` with its text, which is empty if the file cannot be read."""
    line = max(line, 1)
    text = linecache.getline(str(file), line).strip()
    return SourceLocation(str(file), line, text[:_MAX_TEXT_LENGTH])


def make_relative(location: SourceLocation) -> SourceLocation | None:
    """Return `location` with a path relative to the repository's root, if it has one.

    An installed copy of a tracked file maps to that file. Any other file of an installed package
    is relative to site-packages. Return None for a file that is only on the machine of a build.
    """
    root, path = find_repository_root(), Path(location.path)
    _, is_installed, package_path = location.path.rpartition("-packages/")
    exists = path.is_absolute() and path.is_file()
    if exists and not is_installed and path.resolve().is_relative_to(root):
        return _replace_path(location, path.resolve().relative_to(root).as_posix())
    if tracked := _find_tracked_copy(root, _replace_path(location, package_path)):
        return tracked
    return _replace_path(location, package_path) if exists else None


def locate_file(name: str) -> SourceLocation | None:
    """Return the first line of the file `name`, or None if that is no file of the repository."""
    root = find_repository_root()
    # `Path.is_file` raises `OSError` for a name that is too long.
    if not (os.path.isfile(name) and Path(name).resolve().is_relative_to(root)):  # noqa: PTH113
        return None
    return SourceLocation(Path(name).resolve().relative_to(root).as_posix(), 1)


def find_declaration(root: Path, operator: str) -> SourceLocation | None:
    """Return the line of C++ that registers `operator` in `root`, or else its entry in YAML."""
    namespace, _, name = map(re.escape, operator.rpartition("::"))
    qualified_name = f"({namespace}::)?{name}"
    # A bare name in C++ is too common to identify one of a runtime's built-in operators.
    literal = f'"{qualified_name}'
    if operator.startswith(("aten::", "ai.onnx::")):
        literal = f'("{namespace}::|\\b{namespace}, *"){name}'
    for pattern in (f'{literal}["(]', rf"(op|func): +{qualified_name}([(\s]|$)"):
        regex = re.compile(pattern)
        for location in _list_declarations(root):
            if regex.search(location.text):
                return location
    return None


@cache
def _list_declarations(root: Path) -> list[SourceLocation]:
    """Return the lines of the repository `root` that may declare or register an operator."""
    output = _run_git(root, "grep", "-znIE", _DECLARATION, "--", *_DECLARING_FILES)
    return [
        SourceLocation(path, int(line), text.strip()[:_MAX_TEXT_LENGTH])
        for path, line, text in re.findall(r"([^\0]+)\0(\d+)\0(.*)\n", output)
    ]


def _replace_path(location: SourceLocation, path: str) -> SourceLocation:
    return SourceLocation(path, location.line, location.text)


def _find_tracked_copy(root: Path, location: SourceLocation) -> SourceLocation | None:
    """Return `location` in the only tracked file with the same path suffix and the same text."""
    parts = tuple(part for part in PurePath(location.path).parts if part != "..")
    copies = []
    for name in _list_tracked_files(root):
        if not name.endswith(parts[-1]):
            continue
        length = min(len(parts), len(tracked_parts := PurePath(name).parts))
        if parts[-length:] == tracked_parts[-length:]:
            copy = _replace_path(read_location(root / name, location.line), name)
            if copy.text and location.text in ("", copy.text):
                copies.append(copy)
    return copies[0] if len(copies) == 1 else None


@cache
def _list_tracked_files(root: Path) -> list[str]:
    return _run_git(root, "ls-files", "-z").split("\0")


def _run_git(root: Path, *arguments: str) -> str:
    """Return the output of git, which is empty if git cannot run in `root`."""
    if not (root / ".git").exists():
        return ""
    try:
        process = subprocess.run(
            ["git", *arguments], cwd=root, capture_output=True, timeout=_GIT_TIMEOUT_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return process.stdout.decode(errors="replace")
