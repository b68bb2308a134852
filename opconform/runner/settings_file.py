"""Settings from `[tool.opconform]` in the nearest pyproject.toml. Flags override them."""

import re
import tomllib
from collections.abc import Sequence
from contextlib import suppress
from difflib import SequenceMatcher
from pathlib import Path
from typing import TYPE_CHECKING, Any

from opconform.adapters.targets import BUILT_IN_TARGETS, EXEC_PREFIX
from opconform.reports.errors import UsageError, suggest_name
from opconform.reports.files import read_bounded_file
from opconform.runner.options import FLAGS, OUTPUT_FORMATS, parse_options

if TYPE_CHECKING:
    from opconform.runner.operator_settings import OperatorSettings

MAX_BYTES = 2**20
MAX_KEY_PARTS = 32
# tomllib's time and memory grow with the square of a dotted key's length.
_KEY_PART = r"""[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+\."""
_LONG_KEY = re.compile(rf"(?:^|[\[{{,])(?:{_KEY_PART}){{{MAX_KEY_PARTS}}}", re.MULTILINE)
# Updating a baseline on every run would make CI pass for any failure.
_KEYS = ("targets", "operators", *(flag.name for flag in FLAGS if flag.name != "update-baseline"))
_FILE_KEYS = ("baseline", *OUTPUT_FORMATS)
_MIN_NAME_SIMILARITY = 0.75


def find_nearest_pyproject(start: Path) -> Path | None:
    files = (directory / "pyproject.toml" for directory in (start, *start.parents))
    return next(filter(Path.is_file, files), None)


def read_settings(path: Path) -> dict[str, Any] | None:
    """Return the unparsed `[tool.opconform]` table of `path`, or None if it has none."""
    try:
        document = tomllib.loads(_read_text(path))
    except RecursionError:
        raise UsageError(f"cannot read {path}: it is nested too deeply") from None
    except ValueError as error:
        raise UsageError(f"cannot read {path}: {error}") from None
    _check_table_names(path, document)
    tools = document.get("tool")
    table = tools.get("opconform") if isinstance(tools, dict) else None
    if not isinstance(table, dict | None):
        raise UsageError(f"{path}: tool.opconform must be a table")
    for key in (table or {}).keys() - set(_KEYS):
        hint = suggest_name(key, _KEYS, f"the keys are {', '.join(_KEYS)}")
        raise UsageError(f"{path}: [tool.opconform] has no key {key!r}: {hint}")
    return table


def _read_text(path: Path) -> str:
    text = read_bounded_file(path, MAX_BYTES, "settings file").decode("utf-8-sig")
    if _LONG_KEY.search(text):
        raise ValueError(f"a key has more than {MAX_KEY_PARTS} parts")
    return text


def _check_table_names(path: Path, document: dict[str, Any]) -> None:
    """Raise `UsageError` if `document` has a table that looks like a misspelled `tool.opconform`.

    Deeper tables are not examined: there, `opconform` names a dependency or an environment.
    """
    parents = {key: value for key, value in document.items() if isinstance(value, dict)}
    tables: list[tuple[tuple[str, ...], Any]] = [((key,), value) for key, value in parents.items()]
    tables += [
        ((parent, key), parents[parent][key]) for parent in parents for key in parents[parent]
    ]
    for keys, table in tables:
        if keys == ("tool", "opconform") or not isinstance(table, dict):
            continue
        similarity = _get_name_similarity(keys[-1])
        # Another tool may have a similar name, but then most of its keys differ.
        has_foreign_keys = 2 * len(table.keys() - set(_KEYS)) > len(table)
        if similarity == 1 or (similarity >= _MIN_NAME_SIMILARITY and not has_foreign_keys):
            raise UsageError(
                f"{path}: the table [{'.'.join(keys)}] is not read: did you mean [tool.opconform]?"
            )


def _get_name_similarity(table_name: str) -> float:
    name = re.sub(r"^tools?", "", re.sub(r"[\W_]", "", table_name[:100].lower()))
    return SequenceMatcher(None, name, "opconform").ratio()


def read_file_settings(start: Path) -> dict[str, str]:
    """Return the report and baseline paths of the nearest settings, even if those are invalid."""
    with suppress(UsageError, OSError, ValueError):
        if path := find_nearest_pyproject(start):
            try:
                table = read_settings(path) or {}
            except UsageError:
                table = _read_valid_lines(path)
            names = {key: table[key] for key in _FILE_KEYS if isinstance(table.get(key), str)}
            return {key: _resolve_path(path, name) for key, name in names.items()}
    return {}


def _read_valid_lines(path: Path) -> dict[str, Any]:
    """Parse the opconform table of `path` line by line, and skip the invalid lines."""
    table: dict[str, Any] = {}
    is_in_table = False
    for line in _read_text(path).splitlines():
        if header := re.match(r"\s*\[+([^]]*)", line):
            is_in_table = _get_name_similarity(header[1]) >= _MIN_NAME_SIMILARITY
        elif is_in_table:
            with suppress(ValueError, RecursionError):
                table |= tomllib.loads(line)
    return table


def find_settings_file(directories: Sequence[Path]) -> Path | None:
    """Return the first pyproject.toml with settings, of those nearest to each of `directories`."""
    paths = filter(None, map(find_nearest_pyproject, directories))
    return next((path for path in paths if read_settings(path) is not None), None)


def apply_settings(
    targets: Sequence[str], raw_options: dict[str, Any], start: Path
) -> tuple[list[str], dict[str, Any]]:
    """Return `targets` and `raw_options`, completed from the settings nearest to `start`."""
    path = find_nearest_pyproject(start)
    table = dict((path and read_settings(path)) or {})
    if path is None or not table:
        return [*targets], raw_options
    table.pop("operators", None)
    configured_targets = table.pop("targets", [])
    configured_targets = (
        [configured_targets] if isinstance(configured_targets, str) else configured_targets
    )
    if not (
        isinstance(configured_targets, list)
        and all(isinstance(spec, str) for spec in configured_targets)
    ):
        raise UsageError(f"{path}: targets takes a list of strings")
    if isinstance(table.get("option"), dict):
        table["option"] = [f"{key}={value}" for key, value in table["option"].items()]
    if (
        configured_targets
        and targets
        and {*map(_classify_target, targets)}.isdisjoint(map(_classify_target, configured_targets))
    ):
        table.pop("option", None)  # they are for the adapters that the file names
    _convert_corpus_settings(path, table, raw_options)
    try:
        parse_options(table, prefix=f"{path}: ")
    except (ValueError, TypeError) as error:
        raise UsageError(str(error)) from None
    for key in table.keys() & _FILE_KEYS:
        if not isinstance(table[key], str) or "\0" in table[key]:
            raise UsageError(f"{path}: {key} takes a file name in quotes")
        if table[key] != "builtin":
            table[key] = _resolve_path(path, table[key])
    configured_specs = [
        _resolve_path(path, spec) if spec.partition(":")[0].endswith(".py") else spec
        for spec in configured_targets
    ]
    defaults = {key: table[key] for key in table if _is_unset(raw_options.get(key))}
    return [*targets] or configured_specs, raw_options | defaults


def _is_unset(value: Any) -> bool:
    """Return whether `value` is that of a flag that the command line does not have."""
    return value is False or value in (None, (), [])


def _convert_corpus_settings(
    path: Path, table: dict[str, Any], raw_options: dict[str, Any]
) -> None:
    """Convert the corpus keys of `table`, read from `path`, to defaults for `raw_options`."""
    is_disabled = table.pop("no-corpus", False)
    if not isinstance(is_disabled, bool):
        raise UsageError(f"{path}: no-corpus takes true or false, not {is_disabled!r}")
    if is_disabled:
        table["no_corpus"] = True
    if raw_options.get("no_corpus"):
        table.pop("corpus", None)
    elif isinstance(directory := table.get("corpus"), str) and directory:
        table["corpus"] = _resolve_path(path, directory)


def find_project_root(directories: Sequence[Path], default: Path) -> Path:
    """Return the directory of the first pyproject.toml above one of `directories`, or `default`."""
    path = next(filter(None, map(find_nearest_pyproject, directories)), None)
    return path.parent if path else default


def read_operator_settings(start: Path) -> "OperatorSettings":
    from opconform.runner.operator_settings import OperatorSettings

    path = find_nearest_pyproject(start)
    table = (path and read_settings(path)) or {}
    return OperatorSettings(table.get("operators", {}), f"{path}: tool.opconform.operators")


def _classify_target(spec: str) -> str:
    """Put all user adapters in one class, so that no spelling of one loses its options."""
    if spec in BUILT_IN_TARGETS:
        return spec
    return EXEC_PREFIX if spec.startswith(EXEC_PREFIX) else "user adapter"


def _resolve_path(pyproject: Path, name: str) -> str:
    """Resolve `name` relative to the directory of `pyproject`."""
    return name if pyproject.parent == Path.cwd() else str(pyproject.parent / name)
