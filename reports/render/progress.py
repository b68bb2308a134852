"""The live line that shows a run's progress. It is drawn only on a terminal."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from msgspec import Struct


class Progress(Struct, frozen=True):
    activity: str
    task_count: int | None = None
    task_label: str = "rules"
    finished_count: int = 0
    case_count: int = 0
    failure_count: int = 0


@contextmanager
def display_progress() -> Iterator[Callable[[Progress], None]]:
    """Yield a callback that updates the progress line, which needs a terminal on stderr."""
    if not sys.stderr.isatty():
        yield lambda _: None
        return

    from rich import progress
    from rich.console import Console

    from opconform.reports.formatting import escape_line

    columns = (
        progress.SpinnerColumn(),
        progress.BarColumn(12),
        progress.TimeElapsedColumn(),
        progress.TextColumn("{task.description}", markup=False),
    )
    with progress.Progress(*columns, console=Console(stderr=True), transient=True) as display:
        task = display.add_task("starting", total=None)

        def update_display(state: Progress) -> None:
            counts = (
                f"{state.finished_count}/{state.task_count} {state.task_label} · "
                f"{state.case_count:,} cases · {state.failure_count} new"
            )
            text = (
                f"{counts} · {state.activity}" if state.task_count else escape_line(state.activity)
            )
            # The total is never reached: Rich would stop the clock while a timed run continues.
            total = state.task_count and state.task_count + 0.01
            display.update(task, description=text, total=total, completed=state.finished_count)

        yield update_display
