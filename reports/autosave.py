"""Periodic saving of partial results, so that a run that is killed loses no failure."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from time import monotonic, thread_time

from opconform.reports.errors import UsageError
from opconform.reports.model import Result

MIN_POLL_SECONDS = 0.5
MAX_POLL_SECONDS = 5.0
SAVE_INTERVAL_SECONDS = 5.0


@contextmanager
def autosave_results(
    get_partial_results: Callable[[], list[Result]], save_results: Callable[[list[Result]], None]
) -> Iterator[None]:
    """Poll `get_partial_results` in a background thread, and pass changes to `save_results`.

    A new failure is saved at the next poll, and other changes every `SAVE_INTERVAL_SECONDS`.
    """
    stop_event = threading.Event()

    def poll_results() -> None:
        saved_results: list[Result] = []
        last_save_time = monotonic()
        poll_seconds = MIN_POLL_SECONDS
        while not stop_event.wait(poll_seconds):
            start_cpu_time = thread_time()
            results = get_partial_results()
            is_due = monotonic() - last_save_time > SAVE_INTERVAL_SECONDS
            if results != saved_results and (
                is_due or _summarize_failures(results) != _summarize_failures(saved_results)
            ):
                with suppress(UsageError):  # the final write reports the error
                    save_results(results)
                    saved_results = results
                    last_save_time = monotonic()
            # Back off, so that saving a large report takes about 3% of one core.
            cpu_seconds = thread_time() - start_cpu_time
            poll_seconds = min(max(MIN_POLL_SECONDS, 30 * cpu_seconds), MAX_POLL_SECONDS)

    thread = threading.Thread(target=poll_results, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join()


def _summarize_failures(results: list[Result]) -> list[tuple[str, str, list[str]]]:
    return [
        (result.target, result.title, [failure.input for failure in result.failures])
        for result in results
        if result.is_failing
    ]
