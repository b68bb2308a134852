"""The files that a run reads and writes, checked before it starts."""

import os
import shlex
import shutil
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import psutil
from msgspec import Struct

from opconform.adapters.targets import BASELINE_DIRECTORY, EXEC_PREFIX
from opconform.reports.baseline import Baseline, OperatorRecord, read_baseline, write_baseline
from opconform.reports.errors import UsageError
from opconform.reports.files import check_overwrites, check_writable, lock_for_update
from opconform.reports.model import Report
from opconform.runner.options import Options


def open_baseline(options: Options) -> Baseline:
    if options.update_baseline and options.baseline in (None, "builtin"):
        raise UsageError("--update-baseline needs a file of your own: add --baseline FILE")
    if options.baseline == "builtin":
        baseline_files = [read_baseline(path).baselines for path in _list_baseline_files(options)]
        return Baseline(
            baselines={name: baselines[name] for baselines in baseline_files for name in baselines}
        )
    # `Path.exists` raises `OSError` for a name that is too long.
    if options.baseline and os.path.exists(options.baseline):  # noqa: PTH110
        return read_baseline(Path(options.baseline))
    if options.baseline and not options.update_baseline:
        raise UsageError(f"there is no baseline {options.baseline}: make it with --update-baseline")
    return Baseline(baselines={})


def update_baseline(
    options: Options, report: Report, operators: Mapping[str, OperatorRecord | None]
) -> None:
    """Add `report` to the baseline, which is read again under a lock to keep concurrent updates."""
    (path,) = _list_baseline_files(options)
    with lock_for_update(path):
        write_baseline(open_baseline(options).merge_report(report, operators), path)


def _list_baseline_files(options: Options) -> list[Path]:
    if options.baseline == "builtin":
        return sorted(BASELINE_DIRECTORY.glob("*.json"))
    return [Path(options.baseline)] if options.baseline else []


def list_named_files(arguments: Iterable[str]) -> Iterator[str]:
    """Yield the existing files that `arguments` name as FILE, KEY=FILE, FILE:Name or exec:CMD."""
    for argument in arguments:
        candidates = [argument, argument.rpartition(":")[0]]
        if argument.startswith(EXEC_PREFIX):
            with suppress(ValueError, IndexError):
                words = shlex.split(argument.removeprefix(EXEC_PREFIX))
                yield from list_named_files([shutil.which(words[0]) or "", *words])
        elif "=" in argument:
            yield from list_named_files([argument.partition("=")[2]])
        yield from filter(os.path.isfile, candidates)


def describe_inputs(arguments: Iterable[str]) -> dict[str, str]:
    """Map each file that `arguments` name to its description in an error message."""
    return {name: f"the input {name}" for name in list_named_files(arguments)}


class ListLoadedFiles(Struct):
    """A worker request: the files of the modules and shared libraries in its process."""

    def run(self, _: object = None) -> list[str]:
        # `vars` does not trigger the `__getattr__` of a lazy module.
        modules = [module for module in list(sys.modules.values()) if hasattr(module, "__dict__")]
        files = [vars(module).get("__file__") for module in modules]
        if hasattr(psutil.Process, "memory_maps"):
            files += [mapping.path for mapping in psutil.Process().memory_maps()]
        return [name for name in files if isinstance(name, str)]


class OutputGuard:
    """Keeps a run from overwriting its inputs, some of which are known only after loading."""

    def __init__(self, options: Options, inputs: Mapping[str, str]) -> None:
        self._options = options
        self.conflict = ""
        """The error message, if an output would overwrite an input. No report is then written."""
        baselines = {str(path): f"the baseline {path}" for path in _list_baseline_files(options)}
        values = [value for _, value in options.option]
        self.protect_inputs({**describe_inputs(values), **baselines, **inputs})

    @property
    def has_hard_link(self) -> bool:
        """Whether an output has a hard link, which could hide that it is a module or a library."""
        paths = [Path(name) for name in self._options.outputs.values() if os.path.isfile(name)]  # noqa: PTH113
        return any(path.stat().st_nlink > 1 for path in paths)

    def protect_inputs(self, inputs: Mapping[str, str]) -> None:
        try:
            check_overwrites(self._options.outputs, inputs)
        except UsageError as error:
            self.conflict = str(error)
            raise

    def check_destinations(self) -> None:
        options = self._options
        for name in options.outputs.values():
            check_writable(Path(name))
        if options.update_baseline and options.baseline and options.baseline != "builtin":
            check_writable(Path(options.baseline))

    def raise_conflict(self) -> None:
        if self.conflict:
            raise UsageError(self.conflict)
