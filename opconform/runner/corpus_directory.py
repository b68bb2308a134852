"""The directory of the saved corpus, and its default on the command line and under pytest."""

import os
from pathlib import Path
from typing import Any

from opconform.reports.errors import UsageError

DISABLING_VARIABLES = ("CI", "OPCONFORM_NO_CORPUS")
_DEFAULT_DIRECTORY = Path(".opconform", "corpus")


def apply_default_corpus(raw_options: dict[str, Any], project_root: Path) -> dict[str, Any]:
    """Return `raw_options` with the default corpus, unless the run is meant to be repeatable.

    `raw_options` includes the settings, and is unparsed, so that an explicit seed of 0 is visible.
    """
    is_repeatable = (
        raw_options.get("seed") not in (None, "random")
        or raw_options.get("shard") is not None
        or raw_options.get("update_baseline")
    )
    is_disabled = raw_options.get("no_corpus") or not os.environ.keys().isdisjoint(
        DISABLING_VARIABLES
    )
    if raw_options.get("corpus") is not None or is_repeatable or is_disabled:
        return raw_options
    directory = project_root / _DEFAULT_DIRECTORY
    # Only a directory that the user has named is an error if a file is in its way.
    return raw_options if _find_blocking_file(directory) else raw_options | {"corpus": directory}


def resolve_corpus_directory(name: str) -> str:
    """Return the absolute path of `name`. Raise `UsageError` if it cannot be a directory."""
    directory = Path(name).absolute()
    if file := _find_blocking_file(directory):
        raise UsageError(f"cannot use the corpus directory {name}: {file} is not a directory")
    return str(directory)


def _find_blocking_file(directory: Path) -> Path | None:
    """Return `directory` or its nearest existing ancestor, if that is not a directory."""
    existing = next(filter(os.path.lexists, (directory, *directory.parents)), None)
    return None if existing is None or os.path.isdir(existing) else existing  # noqa: PTH112
