"""The outcome of one case, and the signatures by which failures are grouped."""

from collections.abc import Iterable
from functools import partial
from typing import Any

from msgspec import Struct

from opconform.fuzz.adapter_errors import raise_if_caused_by_result
from opconform.fuzz.cases import encode_json
from opconform.fuzz.rule import InapplicableError, MismatchError, Rule, UnexercisedError
from opconform.fuzz.workers.crash_site import SITE_PREFIX
from opconform.reports.marks import Marks
from opconform.reports.model import FailureKind, SourceLocation

DIED = "died"
"""The stored `what` of every crash."""
HUNG = "hung"
"""The stored `what` of every hang."""
_ANSWER = "an answer"


class CaughtCrashError(Exception):
    """An abort or a signal in a runtime, which its target has intercepted without harm."""

    def __init__(
        self, description: str, site: str, is_abort: bool = False, expected: str = _ANSWER
    ) -> None:
        super().__init__(description)
        self.site, self.is_abort, self.expected = site, is_abort, expected

    def __reduce__(self) -> tuple[Any, ...]:
        return CaughtCrashError, (str(self), self.site, self.is_abort, self.expected)


class Passed(Struct, frozen=True, gc=False):
    reached: tuple[str, ...] = ()
    """The labels of the behaviours that the case exercised."""


class Failed(Struct, frozen=True):
    kind: FailureKind
    what: str
    expected: str
    actual: str
    is_memory_error: bool = False
    """A segmentation fault or bus error, after which the same case may pass in another run."""
    is_abort: bool = False
    exceeded_memory_limit: bool = False
    """The worker exceeded the memory limit, possibly because of earlier cases."""
    is_extended_timeout: bool = False
    """The hang outlasted the extended timeout, so the call was not merely slow."""
    is_worker_error: bool = False
    """The worker's own code raised an error, which an earlier case may have caused."""
    site: str = ""
    """A feature for the code that was running at a crash, if that is known."""
    is_caught: bool = False
    """The process has survived the crash, so similar cases cost no more than others."""
    marks: Marks = ()
    source: SourceLocation | None = None
    """The line of the user's code that was running at a crash, if that is known."""

    def matches(self, other: "CaseOutcome") -> bool:
        """Return whether `other` is a failure with the same kind, aspect and crash site."""
        if not isinstance(other, Failed) or (other.kind, other.what) != (self.kind, self.what):
            return False
        if self.is_caught or other.is_caught:
            return (self.is_caught, self.site) == (other.is_caught, other.site)
        return self.site == other.site or not (self.site and other.site)


class Diagnosis(Struct, frozen=True):
    """What a target's `diagnose_failure` says about a shrunk failure."""

    cause: str = ""
    """A description that is equal for the failures of one cause, in any operator."""
    reachability: str = ""
    """Whether, and how, a user's program can reach the failure."""
    depends_on_size: bool = False
    """The failure is not reachable with this case, but may be with one that is not shrunk."""


class Discarded(Struct, frozen=True):
    reason: str
    is_inapplicable: bool = False
    """The rule makes no statement about the case, so no check has been omitted."""


CaseOutcome = Passed | Failed | Discarded


def make_crash(description: str, is_memory_error: bool = False) -> Failed:
    """Build a crash. Its `description` varies between runs, so it is not in the signature."""
    return Failed("crash", DIED, _ANSWER, description, is_memory_error)


def evaluate_case(rule: Rule[Any], target: Any, case: Any) -> CaseOutcome:
    """Check `case` against `rule` on `target`, in this process."""
    try:
        return Passed(tuple(rule.build_check(case, target).verify(target)))
    except MismatchError as error:
        return Failed("wrong", error.what, error.expected, error.actual, marks=error.marks)
    except UnexercisedError as error:
        return Discarded(str(error), isinstance(error, InapplicableError))
    except Exception as error:
        raise_if_caused_by_result(target, error, partial(_verify_case, rule, case))
        return convert_to_crash(target, error)


def _verify_case(rule: Rule[Any], case: Any, target: Any) -> None:
    tuple(rule.build_check(case, target).verify(target))


def convert_to_crash(target: Any, error: Exception) -> Failed:
    """Return `error` as a crash if the runtime raised it, and otherwise raise it again."""
    if isinstance(error, CaughtCrashError):
        return Failed(
            "crash",
            DIED,
            error.expected,
            str(error),
            is_abort=error.is_abort,
            site=error.site,
            is_caught=True,
        )
    if isinstance(error, MemoryError | RecursionError):
        return make_crash(type(error).__name__)
    if hasattr(target, "raised_by_runtime") and target.raised_by_runtime(error):
        return make_crash(f"{type(error).__name__}: {error}"[:200])
    raise error


class Signature(Struct, frozen=True):
    """What the failures of one cause have in common."""

    kind: FailureKind
    what: str
    features: frozenset[str]
    only_case: bytes = b""
    """A signature with no features would match everything, so it matches this case alone."""

    @classmethod
    def create(
        cls, kind: FailureKind, what: str, features: Iterable[str], case: Any
    ) -> "Signature":
        features = frozenset(features)
        return cls(kind, what, features, b"" if features else encode_json(case))

    @property
    def case_features(self) -> frozenset[str]:
        """The features that a case has whether it fails or not, so all but the crash site."""
        return frozenset(name for name in self.features if not name.startswith(SITE_PREFIX))

    def covers(self, other: "Signature") -> bool:
        """Return whether a failure with the signature `other` is an instance of this one."""
        if not self.features:
            return self == other
        is_same_aspect = (self.kind, self.what) == (other.kind, other.what)
        return is_same_aspect and self.features <= other.features


def compute_signature(rule: Rule[Any], case: Any, failure: Failed) -> Signature:
    """Return the signature of `failure`, with all the features of `case`."""
    kind = rule.cases.kind
    is_assertion = failure.is_caught and failure.is_abort
    if failure.kind != "wrong" and not is_assertion and kind.list_crash_features:
        features = kind.list_crash_features(case)
    else:
        features = kind.list_features(case)
    if failure.site:
        features = (*features, failure.site)
    return Signature.create(failure.kind, failure.what, features, case)


def find_covering_signature(known: Iterable[Signature], signature: Signature) -> Signature | None:
    """Return the first of `known` that covers `signature`."""
    return next((candidate for candidate in known if candidate.covers(signature)), None)
