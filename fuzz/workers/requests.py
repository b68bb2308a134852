"""The requests that a supervisor sends to a worker, which calls their `run` method."""

from collections.abc import Callable, Mapping, Sequence
from math import inf
from time import time
from typing import Any, Protocol, TypeVar

from msgspec import Struct

from opconform.fuzz.adapter_errors import raise_if_caused_by_result
from opconform.fuzz.cases import FixedCases
from opconform.fuzz.engine.batches import Batch, BatchResult, CaseRunner, run_batch
from opconform.fuzz.outcomes import CaseOutcome, Diagnosis, Failed, evaluate_case
from opconform.fuzz.rule import Rule, parse_requirement
from opconform.fuzz.workers.forked import can_fork
from opconform.fuzz.workers.heartbeat import CASE_INDEX, IDLE, restart_timeout
from opconform.fuzz.workers.scripts import Script, ScriptError, run_script
from opconform.reports.model import MISSING_METHOD_PREFIX

Reply = TypeVar("Reply", covariant=True)
_SCRIPT_GRACE_SECONDS = 15
# A script for a target that is not fork-safe may start new interpreters.
_UNFORKED_SCRIPT_GRACE_SECONDS = 120


class TargetFactory(Protocol):
    """A picklable description of how to create a target in another process."""

    def import_target(self) -> Callable[[], Any]:
        """Import the runtime, and return the function with which each worker creates a target."""

    def get_environment(self) -> Mapping[str, str]:
        """Return the environment variables that the target's processes must start with."""

    def write_reproducer(self, rule_id: str, cases: list[Any]) -> str:
        """Write a reproducer of `cases`, for a target that has no `repro` method."""


RuleLoader = Callable[[], Mapping[str, Rule[Any]]]


class WorkerContext(Struct):
    """The state of a worker that requests operate on."""

    target: Any
    rules: dict[str, Rule[Any]]
    heartbeat: memoryview
    reply_deadline: float = inf
    """The wall-clock time at which a `TimedRequest` ends its batch."""

    def is_reply_due(self, has_failed: bool) -> bool:
        """Return whether a batch must end after its latest case, which `has_failed` or not.

        Under a time limit the process may be killed, so a failure is not kept until the end.
        """
        is_timed = self.reply_deadline < inf
        return self.has_lost_device or (is_timed and (has_failed or time() > self.reply_deadline))

    @property
    def has_lost_device(self) -> bool:
        """Whether the target's device is unusable until a new process is started."""
        return getattr(self.target, "has_lost_device", False) is True

    def __post_init__(self) -> None:
        for rule_id in ListAlternativeRules().run(self):
            self.rules[rule_id] = self.rules[rule_id].with_alternative_cases()

    def resolve_rule(self, rule_id: str) -> Rule[Any]:
        """Return the rule `rule_id`, with its cases loaded from the target if it supplies them."""
        rule = self.rules[rule_id]
        if isinstance(rule.cases, FixedCases) and (load_cases := rule.cases.load_target_cases):
            try:
                rule = self.rules[rule_id] = rule.with_cases(load_cases(self.target))
            except Exception as error:
                raise_if_caused_by_result(self.target, error, load_cases)
                raise
        return rule

    def make_case_runner(self, rule: Rule[Any]) -> CaseRunner:
        """Return a function that evaluates one case of `rule`, and updates the heartbeat."""
        target, heartbeat = self.target, self.heartbeat
        if not rule.runs_in_child_process and hasattr(target, "warm_up"):
            target.warm_up()  # no case is running, so no case timeout applies

        def run_case(case: Any, index: int) -> CaseOutcome:
            heartbeat[CASE_INDEX] = index
            outcome = evaluate_case(rule, target, case)
            heartbeat[CASE_INDEX] = IDLE
            return outcome

        return run_case


class WorkerRequest(Protocol[Reply]):
    def run(self, context: WorkerContext) -> Reply: ...


class TimedRequest(Struct):
    """Runs `request`, whose batch of cases ends early after `deadline`."""

    request: WorkerRequest[Any]
    deadline: float

    def run(self, context: WorkerContext) -> Any:
        context.reply_deadline = self.deadline
        try:
            return self.request.run(context)
        finally:
            context.reply_deadline = inf


class ErrorReply(Struct):
    """The reply to a request that raised an exception which is not a failure of the target."""

    message: str


class IdentifyTarget(Struct):
    def run(self, context: WorkerContext) -> list[str]:
        return [str(getattr(context.target, field, "")) for field in ("name", "version", "variant")]


class RestartTarget(Struct):
    """Reply whether the target has returned to its initial state."""

    def run(self, context: WorkerContext) -> bool:
        context.heartbeat[CASE_INDEX] = 0  # so that the timeout of a case applies
        return bool(context.target.restart())


class ListAlternativeRules(Struct):
    """List the ids of the rules that run their `alternative_cases` on the target."""

    def run(self, context: WorkerContext) -> list[str]:
        rules = context.rules.values()
        return [rule.id for rule in rules if rule.needs_alternative_cases(context.target)]


class FindUnsupportedReason(Struct):
    """Find why the target cannot run a rule. It may compile code, so no case timeout applies."""

    rule_id: str

    def run(self, context: WorkerContext) -> str | None:
        target = context.target
        required_methods: list[str] = []
        for requirement in context.rules[self.rule_id].needs:
            if reason := getattr(target, "unavailable_methods", {}).get(requirement):
                return str(reason)
            alternatives = parse_requirement(requirement)
            available = [names for names in alternatives if not _list_absent(target, names)]
            if not available:
                return f"{MISSING_METHOD_PREFIX} {' or '.join(requirement.split('|')[:3])}"
            required_methods += [name for names in available for name in names]
        if not hasattr(target, "lacks"):
            return None
        return next(filter(None, map(target.lacks, required_methods)), None)


class ListMissingMethods(Struct):
    """Reply with the `missing_methods` and the `completing_methods` of a rule's `Result`."""

    rule_id: str

    def run(self, context: WorkerContext) -> tuple[list[list[str]], list[str]]:
        needs = context.rules[self.rule_id].needs
        missing_sets = _list_missing_sets(context.target, needs)
        full_sets = _list_missing_sets(None, needs)
        remainders = [names for names in missing_sets if names not in full_sets]
        return missing_sets, [names[0] for names in remainders if len(names) == 1]


def _list_missing_sets(target: Any, needs: tuple[str, ...]) -> list[list[str]]:
    """Return each smallest set of methods that `target` must add to meet `needs`."""
    sets = {frozenset[str]()}
    for requirement in needs:
        options = [_list_absent(target, names) for names in parse_requirement(requirement)]
        sets = {names.union(option) for names in sets for option in options}
        sets = {names for names in sets if not any(other < names for other in sets)}
    return sorted(sorted(names) for names in sets if names)


def _list_absent(target: Any, methods: list[str]) -> list[str]:
    return [name for name in methods if not getattr(target, name, None)]


class ListCases(Struct):
    rule_id: str

    def run(self, context: WorkerContext) -> Sequence[Any]:
        cases = context.resolve_rule(self.rule_id).cases
        assert isinstance(cases, FixedCases)
        return cases.cases


class RunCases(Struct):
    """Run `cases` in order, and reply with the outcome of the last."""

    rule_id: str
    cases: list[Any]

    def run(self, context: WorkerContext) -> CaseOutcome:
        run_case = context.make_case_runner(context.rules[self.rule_id])
        outcomes = [run_case(case, index) for index, case in enumerate(self.cases)]
        return outcomes[-1]


class RunBatch(Struct):
    rule_id: str
    batch: Batch

    def run(self, context: WorkerContext) -> BatchResult:
        rule = context.resolve_rule(self.rule_id)
        evaluate_cases = getattr(context.target, "evaluate_cases", None)
        return run_batch(rule, self.batch, context.make_case_runner(rule), evaluate_cases)


class RunHypothesisBatch(Struct):
    rule_id: str
    batch: Batch

    def run(self, context: WorkerContext) -> BatchResult:
        from opconform.fuzz.engine.hypothesis_driver import run_hypothesis_batch

        rule = context.rules[self.rule_id]
        return run_hypothesis_batch(rule, self.batch, context.make_case_runner(rule))


class ReproducerCandidates(Struct):
    scripts: list[Script]
    """Shortest first. The last is the closest to the rule's own check."""
    heap_check: str
    """The lines with which a script enables the heap check that a worker has."""


class WriteReproducers(Struct):
    """Reply with the target's candidates, with its only reproducer, or with None."""

    rule_id: str
    cases: list[Any]
    failure: Failed

    def run(self, context: WorkerContext) -> ReproducerCandidates | str | None:
        target, rule = context.target, context.rules[self.rule_id]
        has_candidates = hasattr(target, "list_reproducers")
        if not (has_candidates or hasattr(target, "repro")):
            return None
        checks = [rule.build_check(case, target) for case in self.cases]
        if not has_candidates:
            return target.repro(checks, self.failure.what) or None
        scripts = target.list_reproducers(checks, self.failure)
        return ReproducerCandidates(scripts, target.format_heap_check())


class DiagnoseFailure(Struct):
    rule_id: str
    case: Any
    failure: Failed

    def run(self, context: WorkerContext) -> Diagnosis:
        if not (diagnose_failure := getattr(context.target, "diagnose_failure", None)):
            return Diagnosis()
        diagnosis: Diagnosis = diagnose_failure(self.rule_id, self.case, self.failure)
        return diagnosis


class RunScript(Struct):
    """Run `script` as a case. The worker must be terminated afterwards."""

    script: Script
    has_grace_period: bool
    """Allow extra time for imports and tracing."""
    needs_warm_up: bool
    """Set up the allocator as for a case, and as `ReproducerCandidates.heap_check` does."""

    def run(self, context: WorkerContext) -> ScriptError | None:
        if self.needs_warm_up:
            context.target.warm_up()
        grace_seconds = _SCRIPT_GRACE_SECONDS if can_fork() else _UNFORKED_SCRIPT_GRACE_SECONDS
        restart_timeout(grace_seconds if self.has_grace_period else 0)
        context.heartbeat[CASE_INDEX] = 0
        return run_script(self.script)
