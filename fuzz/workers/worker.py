"""A supervised worker: a crash, a hang or excessive memory use is the outcome of one case."""

import os
import signal
import tempfile
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from time import monotonic, time
from typing import Any, Self, TypeVar

import psutil
from msgspec import Struct
from msgspec.structs import replace

from opconform.fuzz.outcomes import HUNG, CaseOutcome, Failed, make_crash
from opconform.fuzz.settings import Settings
from opconform.fuzz.workers.crash_site import parse_crash_location, parse_crash_site
from opconform.fuzz.workers.fork_server import (
    LOAD_TIMEOUT_SECONDS,
    AdapterError,
    ForkServer,
    StoppedError,
    describe_exit,
    read_last_log_line,
)
from opconform.fuzz.workers.heartbeat import (
    CALL_COUNT,
    CASE_INDEX,
    GRACE_SECONDS,
    HEARTBEAT_BYTES,
    IDLE,
    map_heartbeat,
)
from opconform.fuzz.workers.requests import ErrorReply, RunCases, WorkerRequest
from opconform.fuzz.workers.time_budget import DeadlineError, TimeBudget

Reply = TypeVar("Reply")
_POLL_SECONDS = 0.025
_TIMEOUT_AFTER_HANG_SECONDS = 0.2
_CHILD_SCAN_SECONDS = 0.5
_MAX_LOG_BYTES = 2**20
_MAX_STACK_BYTES = 2**14
# A longer interval between two polls means that the supervisor was not scheduled, or was stopped.
_MAX_POLL_INTERVAL = 0.25


class WorkerCrash(Struct):
    """Returned in place of a reply if the worker crashed, hung or exceeded its memory limit."""

    failure: Failed
    case_index: int
    """The index of the case that was running."""


class IdleCrashError(AdapterError):
    def __init__(self, failure: Failed) -> None:
        super().__init__(f"its worker stopped outside any case: {failure.actual}")
        self.failure = failure


class Worker:
    """A handle that starts a worker process on demand, and replaces it when it has ended."""

    def __init__(self, fork_server: ForkServer, settings: Settings) -> None:
        self.fork_server, self.timeout_policy = fork_server, fork_server.timeout_policy
        self.may_corrupt_memory = False
        """Whether a case can corrupt the worker's own data, so that later requests raise errors."""
        self.time_budget = TimeBudget()
        self._settings = settings
        self._reply_count = 0
        """The replies of the current process, the first of which says that it has started."""
        self._next_child_scan_time = 0.0
        self._session: tuple[psutil.Process, Connection[Any, Any]] | None = None
        self._log = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._heartbeat_file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._heartbeat_file.truncate(HEARTBEAT_BYTES)
        self._heartbeat = map_heartbeat(self._heartbeat_file.fileno())
        self._library_pattern: str | None = None
        """Matches the files that are not the user's, if the target's crashes have a site."""
        self._initial_memory: int | None = None
        """The resident bytes of the process after it loaded the target. None until then."""

    @property
    def is_running(self) -> bool:
        return self._session is not None

    @property
    def timeout(self) -> float:
        return self._settings.timeout + 2 * self.timeout_policy.longest_case_seconds

    @property
    def short_timeout(self) -> float:
        """The timeout for a call that is like one which has hung."""
        return _TIMEOUT_AFTER_HANG_SECONDS + 2 * self.timeout_policy.longest_case_seconds

    @property
    def extended_timeout(self) -> float:
        policy = self.timeout_policy
        return policy.multiplier * self._settings.timeout + 2 * policy.longest_case_seconds

    def send_request(
        self, request: WorkerRequest[Reply], timeout: float | None = None
    ) -> Reply | WorkerCrash:
        """Send `request`, and wait for the reply. Each case of it may take `timeout` seconds.

        By default a slow case runs on to the extended timeout, so that load loses no case.
        Raise `DeadlineError` if the reply does not arrive before the hard deadline.
        """
        self._enforce_deadline()
        _, connection = self._session or self._start_process()
        self._heartbeat[CASE_INDEX] = IDLE
        try:
            connection.send(request)
        except OSError:
            self.terminate_process()  # it exited between requests, so no case caused that
            _, connection = self._start_process()
            connection.send(request)
        if timeout or self.timeout_policy.has_hung:
            reply: Reply | WorkerCrash = self._receive_reply(timeout or self.timeout)
        else:
            reply = self._receive_reply(self.extended_timeout, is_extended=True)
        return reply

    def send_query(self, request: WorkerRequest[Reply]) -> Reply:
        """Send a `request` that runs no case, and return the reply."""
        reply = self.send_request(request)
        assert not isinstance(reply, WorkerCrash)
        return reply

    def run_cases(
        self, rule_id: str, cases: list[Any], timeout: float | None = None
    ) -> CaseOutcome:
        """Run `cases` in order. Return the outcome of the last, or of any that crashes."""
        if not self._session:
            self._start_process()
        try:
            reply = self.send_request(RunCases(rule_id, cases), timeout or self.timeout)
        except IdleCrashError as error:
            if not (error.failure.is_abort or error.failure.is_memory_error):
                raise
            return error.failure  # heap corruption by a case may show only after it returns
        if isinstance(reply, WorkerCrash):
            return reply.failure
        # A leak can exceed the limit between two polls.
        if len(cases) > 1 and (failure := self._check_memory_limit(1)):
            self.terminate_process()
            return failure
        return reply

    def terminate_process(self) -> int:
        """Kill the process and return its exit status. The next request starts a new one."""
        if not self._session:
            return 0
        (process, connection), self._session = self._session, None
        status = self.fork_server.kill_worker(process.pid)
        connection.close()
        return status

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.terminate_process()
        self._log.close()
        self._heartbeat_file.close()

    def _enforce_deadline(self, call_seconds: float = 0.0) -> None:
        """Kill the process and raise `DeadlineError` if the hard deadline has passed.

        `call_seconds` is the duration so far of the call that is running.
        """
        if time() > self.time_budget.hard_deadline:
            self.time_budget.stop_count += 1
            self.terminate_process()
            raise DeadlineError(call_seconds if call_seconds > self.timeout else 0.0)

    def _start_process(self) -> "tuple[psutil.Process, Connection[Any, Any]]":
        self._enforce_deadline()
        connection, worker_connection = Pipe()
        self._clear_log()
        self._heartbeat[CASE_INDEX] = IDLE
        self._heartbeat_file.truncate(self._heartbeat_file.seek(HEARTBEAT_BYTES))
        with worker_connection:
            files = (worker_connection, self._heartbeat_file, self._log)
            pid = self.fork_server.fork_worker(*(file.fileno() for file in files))
        process = psutil.Process(pid)
        self._session = process, connection
        self._initial_memory, self._reply_count = None, 0
        self._next_child_scan_time = monotonic() + _CHILD_SCAN_SECONDS
        self._library_pattern = self._receive_reply(self.timeout)
        with suppress(psutil.NoSuchProcess):
            self._initial_memory = _get_private_memory(process)
        return process, connection

    def _receive_reply(self, timeout: float, is_extended: bool = False) -> Any:
        """Wait for a reply. Return a `WorkerCrash` if one call takes over `timeout` seconds."""
        assert self._session
        process, connection = self._session
        case_index, call_count = IDLE, 0
        elapsed, polled_at = 0.0, monotonic()
        while not self.fork_server.stop_event.is_set():
            if connection.poll(_POLL_SECONDS):
                try:
                    reply = connection.recv()
                except (EOFError, OSError):
                    return self._handle_crash(None)
                if isinstance(reply, ErrorReply):
                    return self._handle_error(reply.message)
                self._reply_count += 1
                self._record_duration(case_index, elapsed)
                return reply
            elapsed += min(monotonic() - polled_at, _MAX_POLL_INTERVAL)
            polled_at = monotonic()
            progress = self._heartbeat[CASE_INDEX], self._heartbeat[CALL_COUNT]
            allowed_seconds = LOAD_TIMEOUT_SECONDS if case_index == IDLE else timeout
            if progress != (case_index, call_count):
                self._record_duration(case_index, elapsed)
                case_index, call_count = progress
                elapsed = -self._heartbeat[GRACE_SECONDS]
            elif elapsed > allowed_seconds:
                actual = f"none in {allowed_seconds:.3g} s"
                hang = Failed("hang", HUNG, "an answer", actual, is_extended_timeout=is_extended)
                return self._handle_crash(hang, case_index)
            try:
                if process.status() == psutil.STATUS_ZOMBIE and not connection.poll():
                    return self._handle_crash(None)
                # The limit is doubled between cases, so that a leak is attributed to the next case.
                if failure := self._check_memory_limit(2 if case_index == IDLE else 1):
                    return self._handle_crash(failure, case_index)
            except psutil.NoSuchProcess:
                return self._handle_crash(None)
            if os.fstat(self._log.fileno()).st_size > _MAX_LOG_BYTES:
                self._clear_log()
            self._enforce_deadline(0.0 if case_index == IDLE else elapsed)
        raise StoppedError

    def _record_duration(self, case_index: int, seconds: float) -> None:
        """Raise the timeout if a case has finished after more than `--timeout` seconds."""
        if case_index != IDLE and seconds > self._settings.timeout:
            self.timeout_policy.longest_case_seconds = max(
                self.timeout_policy.longest_case_seconds, seconds
            )

    def _clear_log(self) -> None:
        # The worker shares this offset, and would otherwise write after a hole in the file.
        self._log.seek(0)
        self._log.truncate()

    def _check_memory_limit(self, factor: int) -> Failed | None:
        """Return a failure if the worker or a child grew by over `factor` times the limit."""
        assert self._session
        if self._initial_memory is None:
            return None
        with suppress(psutil.NoSuchProcess):
            processes = [self._session[0]]
            if monotonic() > self._next_child_scan_time:  # too slow to do at every poll
                if _may_have_children(processes[0].pid):
                    processes += processes[0].children(recursive=True)
                self._next_child_scan_time = monotonic() + _CHILD_SCAN_SECONDS
            growth = max(map(_get_private_memory, processes)) - self._initial_memory
            if growth > factor * self._settings.memory_limit_mb * 2**20:
                return replace(
                    make_crash(f"used more than {self._settings.memory_limit_mb} MB"),
                    exceeded_memory_limit=True,
                )
        return None

    def _handle_error(self, message: str) -> WorkerCrash:
        """Raise `AdapterError`, unless an earlier case may have caused the worker's error.

        It is then a crash of the current case. If that is run alone, a real error is raised.
        """
        case_index = self._heartbeat[CASE_INDEX]
        has_earlier_cases = self._reply_count > 1 or case_index > 0
        if not (self.may_corrupt_memory and has_earlier_cases):
            self.terminate_process()
            raise AdapterError(message)
        description = f"an internal error after earlier calls, as from corrupted memory: {message}"
        return self._handle_crash(
            replace(make_crash(description), is_abort=True, is_worker_error=True)
        )

    def _handle_crash(self, failure: Failed | None, last_case_index: int = IDLE) -> WorkerCrash:
        """Terminate the process, and attribute `failure`, or else its exit status, to a case."""
        status = self.terminate_process()
        case_index = self._heartbeat[CASE_INDEX]
        if case_index == IDLE:
            case_index = last_case_index
        if failure is None:
            description = describe_exit(status) + read_last_log_line(self._log)
            is_memory_error = -status in (signal.SIGSEGV, signal.SIGBUS)
            crash = make_crash(description, is_memory_error)
            failure = replace(crash, is_abort=-status == signal.SIGABRT)
        if self._library_pattern:
            stack = os.pread(self._heartbeat_file.fileno(), _MAX_STACK_BYTES, HEARTBEAT_BYTES)
            stack_text = stack.decode(errors="replace")
            site = parse_crash_site(stack_text, self._library_pattern)
            source = parse_crash_location(stack_text, self._library_pattern)
            failure = replace(failure, site=site, source=source)
        if case_index == IDLE:
            raise IdleCrashError(failure)
        return WorkerCrash(failure, case_index)


def _may_have_children(pid: int) -> bool:
    """Return False if Linux lists no child of `pid`. psutil would read every process's parent."""
    with suppress(OSError):
        return any((task / "children").read_bytes() for task in Path(f"/proc/{pid}/task").iterdir())
    return True


def _get_private_memory(process: psutil.Process) -> int:
    """Return the resident bytes of `process`, less mapped files where the system reports them."""
    usage = process.memory_info()
    return int(usage.rss - getattr(usage, "shared", 0))
