"""One run: it takes targets, rules and a baseline, and produces a report."""

import math
import os
from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from datetime import UTC, datetime
from pathlib import Path
from time import time
from typing import TYPE_CHECKING, Any, Self, cast

from msgspec.structs import replace

from opconform.adapters.operator_selection import OperatorSelection
from opconform.adapters.targets import resolve_targets
from opconform.fuzz.engine.schedule import Job
from opconform.fuzz.engine.tasks import RuleTask, SearchTask
from opconform.fuzz.engine.thread_pool import run_jobs
from opconform.fuzz.outcomes import CaseOutcome, Discarded
from opconform.fuzz.rule import Rule
from opconform.fuzz.settings import Engine, Settings
from opconform.fuzz.triage.reproduction import Triage
from opconform.fuzz.workers.requests import FindUnsupportedReason
from opconform.reports.autosave import autosave_results
from opconform.reports.errors import UsageError
from opconform.reports.files import is_stream
from opconform.reports.model import NOT_REACHED_REASON, Report, Result, RunOptions
from opconform.reports.render.invalidation import invalidate_reports
from opconform.reports.render.outputs import write_outputs
from opconform.reports.render.progress import Progress
from opconform.runner.corpus_directory import resolve_corpus_directory
from opconform.runner.figures import draw_failure
from opconform.runner.operator_tasks import OperatorTasks, StoredEntries
from opconform.runner.options import Options
from opconform.runner.rule_registry import (
    get_all_rules,
    get_target_rules,
    is_operator_rule,
    select_rules,
)
from opconform.runner.run_files import OutputGuard, describe_inputs, open_baseline, update_baseline
from opconform.runner.signals import interrupt_on_termination
from opconform.runner.target_pool import ProgressCallback, TargetPool, Task, ignore_progress

if TYPE_CHECKING:
    from opconform.runner.operator_settings import OperatorSettings

_DEFERRED_REASON = "this shard discarded all of its cases, so the merged report sets the status"


class Session:
    """A context manager for one run. Its processes start on first use, and end on exit."""

    def __init__(
        self,
        targets: Sequence[str] | None,
        options: Options,
        inputs: Sequence[str] = (),
        prepare_outputs: bool = True,
        start_time: float | None = None,
    ) -> None:
        """Validate the arguments. `targets` is None for a run on operators only.

        No report may overwrite a file that `inputs` name. With `prepare_outputs`, invalidate the
        earlier reports and check that the new ones can be written. For operators, `--time` counts
        from the wall-clock time `start_time`, which defaults to now.
        """
        self.start_time = start_time or time()
        self.options = options
        self.guard = OutputGuard(options, describe_inputs([*(targets or ()), *inputs]))
        if prepare_outputs:
            invalidate_reports(options.outputs)
            self.guard.check_destinations()
        self.settings = _create_settings(options)
        self._exit_stack = ExitStack()
        self.pool = TargetPool(self.settings, self.guard, self._exit_stack)
        if targets is not None:
            specs = [*dict.fromkeys(targets)] or ["reference"]
            self.pool.factories |= resolve_targets(specs, options.option)
        has_operators = targets is None or any(map(is_operator_rule, options.rule))
        self._rules = select_rules(options.rule, get_all_rules() if has_operators else None)
        self._baseline = open_baseline(options)
        # Shards that update one baseline each read another version of it.
        self._baseline_digest = "updated" if options.update_baseline else self._baseline.digest
        self.operators = OperatorTasks(
            options, self.settings, self._baseline, self.pool, self._exit_stack
        )
        self.selection = list(options.rule)
        """The selectors that the report records, which all of its shards must share."""
        self.interrupted = False
        self._tasks: Sequence[Task] = ()
        self._specs_by_job: dict[Job, str] = {}
        self._finished_results: dict[Job, list[Result]] = {}
        if not (has_operators or self.list_target_tasks()):
            raise UsageError(
                "only agreement rules match, and they would compare the reference with itself: "
                "name another target"
            )

    def __enter__(self) -> Self:
        self._exit_stack.enter_context(interrupt_on_termination(redeliver=True))
        return self

    def __exit__(self, *_: object) -> None:
        self._exit_stack.close()

    def list_target_tasks(self) -> list[Task]:
        """List a task for each selected rule on each target that is not an operator backend."""
        return [
            (spec, rule.id)
            for spec in self.pool.factories
            for rule in self._rules
            if spec not in self.pool.selections and not is_operator_rule(rule.id)
            if not (spec == "reference" and rule.kind == "agreement")
        ]

    def add_operators(
        self,
        selection: OperatorSelection,
        operator_settings: "OperatorSettings",
        on_progress: ProgressCallback = ignore_progress,
    ) -> list[Task]:
        """Import the operators of `selection`, and return the tasks of this shard."""
        tasks = self.operators.add_selection(selection, operator_settings, on_progress)
        self.load_targets([selection.spec])
        return tasks

    def load_targets(
        self, specs: Collection[str], on_progress: ProgressCallback = ignore_progress
    ) -> None:
        """Import `specs`. Raise `UsageError` if one fails to load, or the baseline lacks it."""
        self.pool.load_targets(specs, on_progress)
        for spec in specs:
            self._get_baseline_entries(spec)

    def run_tasks(
        self,
        tasks: Sequence[Task],
        on_progress: ProgressCallback = ignore_progress,
        replays: Mapping[str, StoredEntries] | None = None,
    ) -> list[Result]:
        """Run `tasks`. After Ctrl-C, set `interrupted` and return the results so far.

        `replays` maps a spec to entries that replace its baseline, and that count as new failures.
        """
        self._specs_by_job = {}
        self._tasks = tasks
        try:
            self.load_targets(dict.fromkeys(spec for spec, _ in tasks), on_progress)
            self._specs_by_job = {
                Job(
                    self._create_search(spec, name, replays),
                    self.pool.fork_servers[spec],
                    is_preemptible=spec in self.pool.selections,
                ): spec
                for spec, name in tasks
                if (spec, name) not in self.operators.fixed_results
            }
            jobs = list(self._specs_by_job)
            run_jobs(
                jobs,
                self.settings,
                self.start_time,
                lambda: on_progress(self._compute_progress(jobs)),
            )
        except KeyboardInterrupt:
            self.interrupted = True
        return self.get_partial_results()

    def run_cases(self, spec: str, rule: Rule[Any], cases: list[Any]) -> CaseOutcome:
        """Run `cases` of `rule` on `spec` in one new worker, and return the last outcome."""
        self.load_targets([spec])
        with self.pool.create_worker(spec) as worker:
            if reason := worker.send_query(FindUnsupportedReason(rule.id)):
                return Discarded(reason)
            return Triage(rule, worker, ()).run_in_new_worker(cases)

    def get_partial_results(self, only: Task | None = None) -> list[Result]:
        """Return the finished and the failed results of the latest `run_tasks`, or of `only`.

        Any thread may call this.
        """
        results = []
        for job, spec in self._specs_by_job.items():
            if only in (None, (spec, job.task.name)):
                results += self._build_job_results(job, spec)
        for task, fixed_results in self.operators.fixed_results.items():
            if only in (None, task) and task in self._tasks:
                spec, name = task[0], self.pool.targets[task[0]].name
                results += [
                    replace(result, target=name, lost=self._is_lost(result, spec))
                    if result.operator_unsupported
                    else replace(result, target=name)
                    for result in fixed_results
                ]
        return results

    def is_task_complete(self, task: Task) -> bool:
        """Return whether the latest `run_tasks` has no more work for `task`."""
        if task in self.operators.fixed_results:
            return task in self._tasks
        jobs = self._specs_by_job.items()
        return any(job.is_exhausted and (spec, job.task.name) == task for job, spec in jobs)

    def save_periodically(self) -> AbstractContextManager[None]:
        """Return a context in which the report files are kept up to date."""
        if not self.options.outputs:
            return nullcontext()
        return autosave_results(self.get_partial_results, self.save_partial_report)

    def save_partial_report(self, results: list[Result]) -> None:
        """Write `results` as the report of a run in progress, which counts as interrupted."""
        self.guard.raise_conflict()
        report = self._build_report([*map(_drop_passing_cases, results)], interrupted=True)
        report.saved_at = datetime.now(UTC).strftime("%Y-%m-%d %H:%M:%S UTC")
        outputs = self.options.outputs.items()
        files = {format_name: name for format_name, name in outputs if not is_stream(Path(name))}
        write_outputs(report, **files, figure=draw_failure)

    def write_final_report(self, results: list[Result]) -> Report:
        """Build the report of `results`. Write it, and update the baseline, as the options say."""
        self.guard.raise_conflict()
        report = self._build_report(results, self.interrupted)
        accepts_failures = self.options.update_baseline and not self.interrupted
        if accepts_failures:
            update_baseline(self.options, report, self.operators.history.records)
        for result in results:
            if accepts_failures and result.status == "failed":
                result.status = "known"
            for failure in result.failures:
                failure.passing = []
                failure.known |= result.status == "known"
        write_outputs(report, **self.options.outputs, figure=draw_failure)
        return report

    def _create_search(
        self, spec: str, name: str, replays: Mapping[str, StoredEntries] | None
    ) -> SearchTask:
        entries = replays[spec] if replays else self._get_baseline_entries(spec)
        accepts_entries = not replays
        if create_search := self.operators.search_factories.get((spec, name)):
            # Shards divide the operators, and not the cases of one operator.
            return create_search(replace(self.settings, shard=(1, 1)), entries, accepts_entries)
        rule = get_target_rules()[name]
        if name in self.pool.alternative_rule_ids[spec]:
            rule = rule.with_alternative_cases()
        settings = self.settings
        if settings.case_count:
            settings = replace(settings, case_count=math.ceil(settings.case_count / rule.case_cost))
        return RuleTask(rule, settings, entries.get(name, []), accepts_entries)

    def _build_job_results(self, job: Job, spec: str) -> list[Result]:
        is_finished = job.is_finished  # read first, because another thread runs the job
        if is_finished and job in self._finished_results:
            return self._finished_results[job]
        results: list[Result] = []
        if not (
            is_finished or any(findings.new_failure_count for findings in job.task.all_findings)
        ):
            return results
        for result in job.task.build_results(self.pool.targets[spec].name):
            result.lost = self._is_lost(result, spec)
            if result.lost and result.time_limited:  # more calls may have given it a case
                result.status, result.reason, result.lost = "unexercised", NOT_REACHED_REASON, False
            if not (is_finished or result.status == "failed"):
                continue
            if not job.task.findings.is_left_to_other_shards:
                results.append(result)
            elif result.discarded and not result.subject:
                # The merge needs these counts to decide whether the rule is unexercised.
                results.append(replace(result, status="passed", reason=_DEFERRED_REASON))
        if is_finished and not self.settings.time_limit:
            self._finished_results[job] = results
        return results

    def _is_lost(self, result: Result, spec: str) -> bool:
        is_unsupported = result.status == "unsupported" and not result.switched_off
        if result.subject and not result.operator_unsupported:
            is_unsupported &= not getattr(get_all_rules()[result.rule], "applies_by_chance", False)
            is_unsupported &= (spec, result.subject) not in self.operators.sampled_tasks
        return is_unsupported and result.title in self._get_baseline_entries(spec)

    def _build_report(self, results: list[Result], interrupted: bool) -> Report:
        options = self.options
        return Report(
            seed=options.seed,
            engine=options.engine,
            shard=options.shard,
            selection=self.selection,
            options=RunOptions(options.cases, self._baseline_digest, options.time),
            warnings=self.operators.warnings,
            interrupted=interrupted,
            targets=self.pool.list_report_targets(),
            results=results,
        )

    def _get_baseline_entries(self, spec: str) -> StoredEntries:
        name = self.pool.targets[spec].baseline_name
        baselines = self._baseline.baselines
        if name in baselines:
            return baselines[name].rules
        options = self.options
        if options.baseline in (None, "builtin") or options.update_baseline or spec == "reference":
            return {}
        # Without its baseline, a run would not detect a rule that no longer runs.
        raise UsageError(
            f"{options.baseline} has no baseline for {name} (it has: "
            f"{', '.join(baselines) or 'none'}): add one with --update-baseline"
        )

    def _compute_progress(self, jobs: Sequence[Job]) -> Progress:
        all_findings = [findings for job in jobs for findings in job.task.all_findings]
        running_names = [job.task.name for job in jobs if job.running_count]
        return Progress(
            activity=running_names[-1] if running_names else "",
            task_count=len(jobs),
            task_label="operators" if self.operators.search_factories else "rules",
            finished_count=sum(job.is_finished for job in jobs),
            case_count=sum(findings.statistics.case_count for findings in all_findings),
            failure_count=sum(findings.new_failure_count for findings in all_findings),
        )


def _create_settings(options: Options) -> Settings:
    return Settings(
        seed=options.seed,
        case_count=options.cases,
        time_limit=options.time,
        worker_count=options.jobs or _count_cores(),
        shard=options.shard,
        engine=cast(Engine, options.engine),
        timeout=options.timeout,
        memory_limit_mb=options.memory,
        corpus_directory=resolve_corpus_directory(options.corpus) if options.corpus else None,
        is_recording=options.update_baseline,
    )


def _count_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _drop_passing_cases(result: Result) -> Result:
    return replace(result, failures=[replace(failure, passing=[]) for failure in result.failures])
