"""Tasks that run on all workers in the background, while pytest takes their results in order."""

import threading
from collections.abc import Sequence
from contextlib import suppress

from opconform.reports.errors import UsageError
from opconform.reports.model import Result
from opconform.runner.session import Session
from opconform.runner.target_pool import Task

_POLL_SECONDS = 0.01


class _RunCancelledError(Exception):
    """Raised in the background thread to stop the run."""


class BackgroundRun:
    def __init__(self, session: Session, tasks: Sequence[Task]) -> None:
        """Load the targets of `tasks`, and start the background thread."""
        self._session = session
        self._load_errors: dict[str, UsageError] = {}
        self._run_error: BaseException | None = None
        self._is_closed = False
        specs = dict.fromkeys(spec for spec, _ in tasks)
        with suppress(UsageError):
            session.load_targets(specs)  # concurrently; the loop below attributes any error
        for spec in specs:
            try:
                session.load_targets([spec])
            except UsageError as error:
                self._load_errors[spec] = error
        self._tasks = [task for task in tasks if task[0] not in self._load_errors]
        self._thread = threading.Thread(target=self._run_tasks, daemon=True)
        self._thread.start()

    def wait_for_results(self, spec: str, name: str) -> list[Result]:
        """Wait for the task `name` on `spec`. Return [] if other shards have all of its cases."""
        if spec in self._load_errors:
            raise self._load_errors[spec]
        while self._thread.is_alive() and not self._session.is_task_complete((spec, name)):
            self._thread.join(_POLL_SECONDS)
        if self._run_error:
            raise self._run_error
        return self._session.get_partial_results(only=(spec, name))

    def close(self) -> None:
        self._is_closed = True
        self._thread.join()

    def _run_tasks(self) -> None:
        try:
            self._session.run_tasks(self._tasks, self._raise_if_closed)
        except BaseException as error:
            self._run_error = error

    def _raise_if_closed(self, _: object) -> None:
        if self._is_closed:
            raise _RunCancelledError
