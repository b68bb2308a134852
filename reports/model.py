"""The data model of the JSON report. Field names are part of the stored format."""

import json
from collections import defaultdict
from collections.abc import Mapping
from itertools import islice
from operator import attrgetter
from typing import Annotated, Any, Literal, Protocol

from msgspec import Meta, Struct

from opconform.reports.marks import Marks

FORMAT = 1
MAX_LISTED_SHARDS = 8
MISSING_METHOD_PREFIX = "the adapter has no"
"""The prefix of `Result.reason` if a rule is unsupported because a method is missing."""
INPUT_SEARCH_RULE_ID = "ops.survives"
"""The rule whose result counts the calls that an operator accepted and rejected."""
VALIDATION_RULE_ID = "ops.validation"
"""The rule that owns the crashes and memory errors of invalid calls."""
REPLAYED_REASON = "unchanged since the last full run, so only saved cases ran; --no-corpus runs all"
NOT_REACHED_REASON = "not reached before the time limit"
Status = Literal["passed", "failed", "known", "unsupported", "unexercised", "error"]
Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Seconds = Annotated[float, Meta(ge=0, le=1e15)]
Implementation = Literal["kernel", "composite", "fallback", "missing"]
"""What runs an operator on a device: its own kernel, other operators, the backend's fallback for
all operators, or nothing."""
FailureKind = Literal["wrong", "crash", "hang"]


class HasSignature(Protocol):
    kind: FailureKind
    what: str
    features: list[str]
    case: Any


def get_signature(failure: HasSignature) -> tuple[str, str, tuple[str, ...], str]:
    """Return the key that deduplicates `failure` and matches it to a baseline entry.

    A failure without features is identified by its exact case.
    """
    exact_case = "" if failure.features else json.dumps(failure.case)
    return failure.kind, failure.what, tuple(sorted(failure.features)), exact_case


class SourceLocation(Struct, frozen=True):
    """A line of source code."""

    path: str
    """Relative to the repository's root if the file is in the repository."""
    line: Annotated[int, Meta(ge=1, le=2**31 - 1)]
    text: str = ""
    """The line without its indentation, or empty if the file could not be read."""

    def __str__(self) -> str:
        return f"{self.path}:{self.line}"


class Failure(Struct, kw_only=True):
    """A failure with its smallest case. `kind`, `what` and `features` are its signature."""

    kind: FailureKind
    message: str
    case: Any
    repro: str
    what: str
    features: list[str]
    input: str
    expected: str
    actual: str
    count: Count = 1
    known: bool = False
    reason: str = ""
    note: str = ""
    cause: str = ""
    """If not empty, the failures of a target that have the same value are one finding."""
    reachability: str = ""
    """Whether a user's program reaches the failure, if the backend has tested that."""
    source: SourceLocation | None = None
    """The line that failed, or else the definition of the code that was checked."""
    marks: Marks = ()
    """The tensors with wrong elements or stray accesses, as the check observed them."""
    dialect_changes: dict[str, Any] = {}
    """Each `dialect.field` whose change alone makes the case pass, with the new value."""
    intermittent: bool = False
    """The failure was observed, but its case does not fail on every run."""
    earlier: list[Any] = []
    """Cases that must run first, when the failure depends on order."""
    passing: list[Any] = []
    """While a baseline is being recorded: the smallest passing cases with these features."""


class Result(Struct, kw_only=True):
    """The result of one rule on one target."""

    target: str
    rule: str
    subject: str | None = None
    status: Status
    cases: Count = 0
    seconds: Seconds = 0.0
    failures: list[Failure] = []
    statement: str = ""
    reached: dict[str, Count] = {}
    discarded: dict[str, Count] = {}
    """By reason, the number of cases that were generated but not checked. `cases` excludes them."""
    reason: str = ""
    """Why the rule is unsupported, unexercised, in error, or was stopped early."""
    missing_methods: list[list[str]] = []
    """For a third-party adapter: each smallest set of methods that would let the rule run."""
    completing_methods: list[str] = []
    """Each method that would alone let the rule run, because the adapter has its other methods."""
    unreached: str = ""
    """A required outcome that this small shard did not reach. Another shard may reach it."""
    lost: bool = False
    """The rule is now unsupported, but it ran when the baseline was recorded."""
    switched_off: str = ""
    """What the settings disable in this rule for this operator, and why."""
    mended: list[Any] = []
    """The cases of baseline entries that no longer fail."""
    shards: list[tuple[int, int]] = []
    """In a merged report: the shards whose cases are counted here."""
    constraints: dict[str, str] = {}
    """In an operator's first result: each constraint on its valid calls, with the evidence."""
    operator_unsupported: bool = False
    """The operator has no kernel for the device, so no call was made."""
    time_limited: bool = False
    """`--time` left some of the rule's first cases unchecked, or all if it is `unexercised`."""

    @property
    def suite(self) -> str:
        return self.rule.partition(".")[0]

    @property
    def title(self) -> str:
        return f"{self.rule} {self.subject}" if self.subject else self.rule

    @property
    def task_name(self) -> str:
        """The unit of scheduling, and of a test under pytest: the operator, or else the rule."""
        return self.subject or self.rule

    @property
    def display_status(self) -> str:
        """The status that renderers show: "lost" for a lost rule, and otherwise `status`."""
        return "lost" if self.lost else self.status

    @property
    def discarded_count(self) -> int:
        return sum(self.discarded.values())

    @property
    def is_deferred(self) -> bool:
        """Whether a small shard discarded all of its cases, so that the merge sets the status."""
        return self.status == "passed" and not self.cases and bool(self.discarded)

    @property
    def is_not_reached(self) -> bool:
        return self.time_limited and self.status == "unexercised"

    @property
    def has_validation_failures(self) -> bool:
        """Whether it has failures on invalid calls, which every output lists last."""
        return self.rule == VALIDATION_RULE_ID and bool(self.failures)

    @property
    def is_failing(self) -> bool:
        return self.lost or self.status in ("failed", "unexercised", "error")

    @property
    def is_faulty(self) -> bool:
        """Whether it fails the run for a reason other than the time limit."""
        return self.is_failing and not self.is_not_reached


def format_unreached_reason(case_count: int, outcome: str) -> str:
    return f"none of its {case_count:,} cases reached {outcome!r}"


def is_mostly_discarded(case_count: int, discarded: Mapping[str, int]) -> bool:
    """Return whether at least 20 cases, and over 95% of all generated cases, were discarded.

    `case_count` is the number of checked cases. Cases in `discarded` that call a missing method
    are ignored, because an adapter may implement only some of the methods that a rule calls.
    """
    discarded_count = sum(
        count for reason, count in discarded.items() if not reason.startswith(MISSING_METHOD_PREFIX)
    )
    generated_count = discarded_count + case_count
    return discarded_count >= 20 and 100 * discarded_count > 95 * generated_count


class TargetInfo(Struct, frozen=True):
    name: str
    version: str
    spec: str
    """The target as it was given on the command line."""
    variant: str = ""
    """A build variant with a separate baseline, such as a sanitized build."""
    operators: str = ""
    """In a shard: the modules, and a digest of the operators of all shards."""
    configuration: str = ""
    """In a shard: the adapter and its options, or the operators' examples and settings."""
    libraries: dict[str, str] = {}
    """By name, the version of each library whose operators were checked."""
    implementations: dict[str, Implementation] = {}
    """On a device other than the CPU, what runs each selected operator."""

    @property
    def baseline_name(self) -> str:
        return f"{self.name}+{self.variant}" if self.variant else self.name


class RunOptions(Struct, frozen=True):
    """The options that must be equal in all shards of one run."""

    cases: int | None = None
    baseline: str = ""
    """The baseline's digest, or `updated` if the run used `--update-baseline`."""
    time: float | None = None

    def __str__(self) -> str:
        cases = "no --cases" if self.cases is None else f"--cases {self.cases}"
        baselines = {"": "no baseline", "updated": "--update-baseline"}
        text = f"{cases} with {baselines.get(self.baseline, f'the baseline {self.baseline}')}"
        return text if self.time is None else f"{text} and --time {self.time}"


class Part(Struct, frozen=True):
    """In a merged report, one shard of a run on one target."""

    target: str
    selection: tuple[str, ...]
    shard: tuple[int, int]
    interrupted: bool
    options: RunOptions | None = None
    operators: str = ""
    configuration: str = ""

    @property
    def run_key(self) -> tuple[str, tuple[str, ...], str, int]:
        """A key that is equal for all shards of one run."""
        return self.target, self.selection, self.operators, self.shard[1]


class Report(Struct, kw_only=True):
    """The results of an opconform run."""

    format: int = FORMAT
    seed: int
    engine: str = "fast"
    shard: tuple[int, int] = (1, 1)
    interrupted: bool = False
    saved_at: str = ""
    """If the run was still in progress, the time of saving. `interrupted` is then set too."""
    selection: list[str] = []
    """The `--rule` globs. An empty list selects all rules."""
    options: RunOptions | None = None
    """None in a merged report, where each of `parts` has its options."""
    parts: list[Part] = []
    """Empty unless the report is merged."""
    warnings: list[str] = []
    """Possible mistakes in the settings or the baseline. They do not change the exit code."""
    targets: list[TargetInfo]
    results: list[Result]

    def __post_init__(self) -> None:
        target_names = {target.name for target in self.targets}
        if unknown_names := {result.target for result in self.results} - target_names:
            raise ValueError(
                f"it has results for {min(unknown_names)!r}, which is not in `targets`"
            )
        for index, count in (self.shard, *(part.shard for part in self.parts)):
            if not 1 <= index <= count:
                raise ValueError(f"there is no shard {index}/{count}")
        # Only its calls show that a composite operator needs one that is missing.
        for target in self.targets:
            for result in self.get_results(target) if target.implementations else ():
                if result.operator_unsupported and result.task_name in target.implementations:
                    target.implementations[result.task_name] = "missing"
        self.results = sorted(self.results, key=attrgetter("has_validation_failures"))

    def get_results(self, target: TargetInfo) -> list[Result]:
        return [result for result in self.results if result.target == target.name]

    @property
    def seconds(self) -> float:
        return sum(result.seconds for result in self.results)

    @property
    def missing_shards(self) -> list[str]:
        """For each incomplete run in a merged report, a description of its missing shards."""
        indices_by_run = defaultdict(set)
        for part in self.parts:
            indices_by_run[part.run_key].add(part.shard[0])
        descriptions = []
        for (target, selection, operators, count), indices in indices_by_run.items():
            # A generator, because `count` comes from the file and may be huge.
            missing = (f"{index}/{count}" for index in range(1, count + 1) if index not in indices)
            if listed := ", ".join(islice(missing, MAX_LISTED_SHARDS)):
                if count - len(indices) > MAX_LISTED_SHARDS:
                    listed += ", ..."
                words = f"shard {listed} of {target}", operators, *selection
                descriptions.append(" ".join(filter(None, words)))
        return descriptions

    @property
    def unchecked_targets(self) -> list[str]:
        """The targets on which no rule could run."""
        checked_names = {
            result.target
            for result in self.results
            if result.lost or not (result.status == "unsupported" or result.is_deferred)
        }
        return [target.name for target in self.targets if target.name not in checked_names]

    @property
    def exit_code(self) -> int:
        if self.interrupted:
            return 130
        has_error = any(result.status == "error" for result in self.results)
        if has_error or self.missing_shards or self.unchecked_targets or not self.results:
            return 2
        return 1 if any(result.is_failing for result in self.results) else 0
