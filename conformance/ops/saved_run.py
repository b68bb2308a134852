"""A sample of an operator's last full run, which a rerun replays if the operator is unchanged.

The file only selects the cases. Each is run again, and any other outcome starts a full run.
"""

import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import Any

from msgspec import Struct, convert, to_builtins
from msgspec.structs import replace

from opconform.conformance.ops.buffers import execute_cached
from opconform.conformance.ops.comparison import get_named_outputs
from opconform.conformance.ops.saved_corpus import (
    FORMAT,
    compute_digest,
    get_corpus_path,
    read_saved,
    write_saved,
)
from opconform.conformance.ops.task import OperatorTask
from opconform.fuzz.engine.findings import Findings
from opconform.fuzz.engine.list_provider import EvaluateCases
from opconform.fuzz.engine.replay import replay_entries
from opconform.fuzz.engine.statistics import RunStatistics
from opconform.fuzz.engine.tasks import SearchTask
from opconform.fuzz.operators.calls import Call, OperatorSchema
from opconform.fuzz.operators.cases import OperatorCase
from opconform.fuzz.operators.limits import OperatorLimits
from opconform.fuzz.outcomes import Passed
from opconform.fuzz.settings import Settings
from opconform.fuzz.workers.fork_server import AdapterError
from opconform.fuzz.workers.heartbeat import CASE_INDEX, IDLE
from opconform.fuzz.workers.requests import WorkerContext
from opconform.fuzz.workers.worker import Worker, WorkerCrash
from opconform.reports.baseline import BaselineEntry
from opconform.reports.model import INPUT_SEARCH_RULE_ID, REPLAYED_REASON, Result

_SAMPLING_STEP = 12
_MAX_SAMPLE_SIZE = 24
_MAX_SEQUENCE_LENGTH = 12


class FullRun(Struct):
    fingerprint: str
    calls: list[Call]
    output_digest: str
    """Of `calls`. It shows a change that the fingerprint misses, such as one to a data file."""
    passing_cases: dict[str, list[Any]]
    """By rule id, as stored."""
    results: list[Result]


class SavedRun(Struct, kw_only=True):
    format: int = FORMAT
    run: FullRun
    checksum: str


class DigestOutputs(Struct):
    """A request for a digest of the outputs of `calls`, and of the modules that they import."""

    calls: list[Call]

    def run(self, context: WorkerContext) -> str:
        context.target.warm_up()
        digest, earlier_modules = sha256(), set(sys.modules)
        for index, call in enumerate(self.calls):
            context.heartbeat[CASE_INDEX] = index
            result = execute_cached(context.target, call)
            context.heartbeat[CASE_INDEX] = IDLE
            for name, output in get_named_outputs(result).items():
                digest.update(f"{index} {name} {output.dtype} {output.sizes}".encode())
                digest.update(b"" if output.values is None else output.values.tobytes())
        for name in sorted(sys.modules.keys() - earlier_modules):
            if file := getattr(sys.modules[name], "__dict__", {}).get("__file__"):
                digest.update(describe_file(file).encode(errors="backslashreplace"))
        return digest.hexdigest()


def describe_file(name: str) -> str:
    """Return a text that changes when the file `name` is written, or "" if it does not exist."""
    with suppress(OSError, ValueError):
        status = Path(name).stat()
        return f"{name} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
    return ""


class RerunTask:
    """Replays the saved run of an operator, or else runs an `OperatorTask` and saves that."""

    has_fixed_cases = False

    def __init__(
        self, create_task: Callable[[], OperatorTask], path: Path, fingerprint: str
    ) -> None:
        """`fingerprint` covers the operator's code, and all else that determines its run."""
        self._create_task, self._path, self._fingerprint = create_task, path, fingerprint
        self._task = task = create_task()
        self.name, self.settings, self.findings = task.name, task.settings, task.findings
        self.default_case_count = task.default_case_count
        self._replayed_run: FullRun | None = None

    @property
    def is_finished(self) -> bool:
        return bool(self._replayed_run) or self._task.is_finished

    @property
    def all_findings(self) -> Sequence[Findings]:
        return self._task.all_findings

    def prepare(self, worker: Worker) -> None:
        self._task.prepare(worker)
        saved = read_saved(self._path, SavedRun)
        if not (saved and saved.checksum == compute_digest(saved.run)):
            return
        if saved.run.fingerprint != self._fingerprint:
            return
        with suppress(AdapterError):  # a full run reports it, if it recurs
            if self._replay_run(worker, saved.run):
                self._replayed_run = saved.run
                return
        worker.terminate_process()
        self._task = self._create_task()
        self.findings = self._task.findings
        self._task.prepare(worker)

    def run(self, worker: Worker, indices: range, deadline: float) -> None:
        task = self._task
        task.run(worker, indices, deadline)
        results = task.build_results("")
        if not task.input_search.is_exercised or any(item.status == "error" for item in results):
            return
        samples = {rule_id: _sample_cases(cases) for rule_id, cases in task.passing_cases.items()}
        calls = [case.call for case in samples[INPUT_SEARCH_RULE_ID]]
        if output_digest := _digest_outputs(worker, calls):
            stored_cases = {
                rule_id: [*map(task.campaigns[rule_id].rule.cases.kind.encode_case, cases)]
                for rule_id, cases in samples.items()
            }
            run = FullRun(self._fingerprint, calls, output_digest, stored_cases, results)
            write_saved(self._path, SavedRun(run=run, checksum=compute_digest(run)))

    def _replay_run(self, worker: Worker, run: FullRun) -> bool:
        """Return whether the calls, cases and failures of `run` all have their saved outcomes."""
        if _digest_outputs(worker, run.calls) != run.output_digest:
            return False
        campaigns = self._task.campaigns
        for rule_id, stored_cases in run.passing_cases.items():
            campaign, statistics = campaigns[rule_id], RunStatistics()
            cases = [*map(campaign.decode_case, stored_cases)]
            if campaign.rule.runs_in_child_process:
                worker.terminate_process()  # it needs a process that has run no call
            outcomes = worker.send_request(EvaluateCases(rule_id, cases))
            if isinstance(outcomes, WorkerCrash) or len(outcomes) < len(cases):
                return False
            for case, outcome in zip(cases, outcomes, strict=True):
                if not isinstance(outcome, Passed):
                    return False
                statistics.add_outcome(campaign.rule, case, outcome, ())
            campaign.findings.add_statistics(statistics)
        for result in run.results:
            if failures := [failure for failure in result.failures if not failure.known]:
                entries = convert(failures, list[BaselineEntry], from_attributes=True)
                replay_entries(campaigns[result.rule], worker, entries, are_accepted=False)
                worker.terminate_process()
        return _list_signatures(self._task.build_results("")) == _list_signatures(run.results)

    def build_results(self, target_name: str) -> list[Result]:
        results = self._task.build_results(target_name)
        if not self._replayed_run:
            return results
        saved_results = self._replayed_run.results
        results[0].constraints = saved_results[0].constraints
        if checked := [result for result in results if result.cases and not result.reason]:
            checked[0].reason = REPLAYED_REASON
        # A rule that could check nothing has no case to replay, and keeps its status.
        return [
            result
            if saved.status == "passed" or saved.failures
            else replace(saved, target=target_name, cases=0, seconds=0, reached={}, discarded={})
            for result, saved in zip(results, saved_results, strict=True)
        ]


def create_operator_task(
    operator: OperatorSchema,
    limits: OperatorLimits,
    examples: Sequence[Call],
    rule_ids: Sequence[str],
    code_fingerprint: str,
    settings: Settings,
    entries: Mapping[str, Sequence[BaselineEntry]],
    are_entries_accepted: bool,
) -> SearchTask:
    """Return an `OperatorTask`, or with a `code_fingerprint` one that may replay a saved run."""
    arguments = operator, limits, examples, rule_ids
    create_task = partial(OperatorTask, *arguments, settings, entries, are_entries_accepted)
    directory = settings.corpus_directory
    # A precondition is imported on first use, so no fingerprint covers it.
    if not (code_fingerprint and directory and are_entries_accepted) or limits.precondition:
        return create_task()
    own_entries = [entries.get(f"{rule_id} {operator.name}") for rule_id in rule_ids]
    inputs = code_fingerprint, arguments, replace(settings, worker_count=1), own_entries
    fingerprint = compute_digest(to_builtins(inputs, order="deterministic"))
    path = get_corpus_path(directory, operator).with_suffix(".run")
    return RerunTask(create_task, path, fingerprint)


def _sample_cases(cases: list[OperatorCase]) -> list[OperatorCase]:
    """Return some of `cases`, with no long sequence of calls."""
    return [
        case.with_calls(case.calls[:_MAX_SEQUENCE_LENGTH]) if len(case.calls) > 1 else case
        for case in cases[:: max(_SAMPLING_STEP, len(cases) // _MAX_SAMPLE_SIZE)]
    ]


def _digest_outputs(worker: Worker, calls: list[Call]) -> str:
    """Run `DigestOutputs` in a new process. Return "" if it fails."""
    worker.terminate_process()
    with suppress(AdapterError):
        reply = worker.send_request(DigestOutputs(calls))
        return reply if isinstance(reply, str) else ""
    return ""


def _list_signatures(results: Sequence[Result]) -> list[object]:
    """Return, for each of `results`, its rule, whether it has passed, and its failures."""
    return [
        (
            result.rule,
            result.status == "passed",
            sorted((item.kind, item.what, item.known) for item in result.failures),
        )
        for result in results
    ]
