"""The supervisor's threads, each of which runs work items on a worker process."""

import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from time import monotonic, thread_time

from opconform.fuzz.engine.schedule import Job, Schedule, TimedSchedule, WorkItem
from opconform.fuzz.settings import Settings
from opconform.fuzz.workers.fork_server import AdapterError, StoppedError
from opconform.fuzz.workers.requests import RestartTarget
from opconform.fuzz.workers.time_budget import DeadlineError
from opconform.fuzz.workers.worker import Worker

_PROGRESS_INTERVAL_SECONDS = 0.1
_SHUTDOWN_TIMEOUT_SECONDS = 2


def run_jobs(
    jobs: Sequence[Job], settings: Settings, start_time: float, report_progress: Callable[[], None]
) -> None:
    """Run `jobs`, and call `report_progress` periodically. An exception stops the workers.

    For preemptible jobs, a time limit counts from the wall-clock time `start_time`.
    """
    schedule = TimedSchedule(jobs, settings, start_time) if settings.time_limit else Schedule(jobs)
    schedule_lock = threading.Lock()
    errors: list[BaseException] = []

    def run_items() -> None:
        worker: Worker | None = None
        try:
            with ExitStack() as worker_scope:
                while True:
                    with schedule_lock:
                        item = next(schedule.work_items, None)
                    if item is None:
                        return
                    item_start_time = monotonic()
                    if not (worker and worker.fork_server is item.job.fork_server):
                        worker_scope.close()
                        worker = worker_scope.enter_context(Worker(item.job.fork_server, settings))
                    _run_item(item, worker)
                    if not _restart_target(worker):
                        worker = None
                        worker_scope.close()
                    with schedule_lock:
                        schedule.complete_item(item, monotonic() - item_start_time)
        except StoppedError:
            pass
        except BaseException as error:
            errors.append(error)

    threads = [
        threading.Thread(target=run_items, daemon=True) for _ in range(settings.worker_count)
    ]
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            while thread.is_alive() and not errors:
                start_cpu_time = thread_time()
                report_progress()
                # Back off, so that the progress of hundreds of jobs takes about 1% of one core.
                cpu_seconds = thread_time() - start_cpu_time
                thread.join(min(max(_PROGRESS_INTERVAL_SECONDS, 100 * cpu_seconds), 1))
        if errors:
            raise errors[0]
        for job in jobs:  # including those that the time limit has left unstarted
            job.is_finished = True
    except BaseException:
        for job in jobs:
            job.fork_server.stop_event.set()
        for thread in threads:
            if thread.ident:
                thread.join(_SHUTDOWN_TIMEOUT_SECONDS)
        raise


def _run_item(item: WorkItem, worker: Worker) -> None:
    job, task = item.job, item.job.task
    if job.fork_server.stop_event.is_set():
        raise StoppedError
    budget = worker.time_budget = item.time_budget
    try:
        with job.preparation_lock:
            if not job.is_prepared:
                job.is_prepared = True
                # A partial replay would make the remaining known failures new.
                with budget.extend_hard_deadline(budget.final_deadline):
                    task.prepare(worker)
        if not task.is_finished:
            task.run(worker, item.indices, item.deadline)
    except DeadlineError:
        pass  # the task's results say what it has not reached
    except AdapterError as error:
        task.findings.error = str(error)


def _restart_target(worker: Worker) -> bool:
    """Return whether `worker` is as good as a new one, which would start another wire server."""
    if getattr(worker.fork_server.factory, "can_restart", False) and worker.is_running:
        with suppress(AdapterError, DeadlineError):
            return worker.send_request(RestartTarget()) is True
    return False
