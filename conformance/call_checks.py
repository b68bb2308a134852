"""Checks on the results of calls to an adapter's methods."""

from collections.abc import Iterator, Sequence
from enum import Enum
from typing import Any, Protocol, cast, runtime_checkable

from msgspec import Struct

from opconform.conformance.errors import AbortedError, RefusedError
from opconform.fuzz.generators.tensor.calls import format_argument
from opconform.fuzz.rule import Check, MismatchError, UnexercisedError
from opconform.reference_impl.tensor.model import encode_scalar
from opconform.reports.model import MISSING_METHOD_PREFIX


class RejectionKind(Enum):
    """The result of a call that raised `RefusedError` or `AbortedError`."""

    REFUSED = "refused"
    ABORTED = "aborted"

    def __str__(self) -> str:
        return self.value


REFUSED = RejectionKind.REFUSED
ABORTED = RejectionKind.ABORTED
# Result categories. They appear in reports, as coverage labels and in failure signatures.
YES = "yes"
NO = "no"
ANSWERED = "answered"
_PLAIN_TYPES = frozenset((bool, int, str, tuple, type(None)))


def call_method(target: Any, method: str, arguments: Sequence[Any]) -> Any:
    """Call `method` on `target`, and return its result, or a `RejectionKind` if it rejects.

    Raise `UnexercisedError` if `target` does not implement `method`.
    """
    function = getattr(target, method, None)
    if function is None:
        raise UnexercisedError(f"{MISSING_METHOD_PREFIX} {method}")
    try:
        result = function(*arguments)
    except RefusedError as error:
        return ABORTED if isinstance(error, AbortedError) else REFUSED
    if type(result) in _PLAIN_TYPES or isinstance(result, Struct):
        return result
    return convert_to_plain_data(result)


def classify_result(result: Any) -> str:
    """Return the category of `result`, which does not depend on its data."""
    if result is True:
        return YES
    if result is False:
        return NO
    if result is None:
        return "nothing"
    if type(result) is RejectionKind:
        return "aborted" if result is ABORTED else "refused"
    return ANSWERED if getattr(result, "accepted", True) else "refused"


def convert_to_plain_data(value: Any) -> Any:
    """Convert `value` recursively to the types that expected results use.

    Lists become tuples, NumPy values become Python values, and floats that JSON cannot represent
    are encoded as strings.
    """
    if hasattr(value, "tolist"):
        value = value.tolist()
    if type(value) is float:
        return encode_scalar(value)
    if isinstance(value, Struct):
        fields = (convert_to_plain_data(getattr(value, name)) for name in value.__struct_fields__)
        return type(value)(*fields)
    if isinstance(value, list | tuple):
        return tuple(map(convert_to_plain_data, value))
    return value


def build_mismatch_error(allowed: Sequence[Any], actual: Any) -> MismatchError:
    """Build the error for a result `actual` that is not in `allowed`."""
    expected = allowed[0]
    expected_category = classify_result(expected)
    actual_category = classify_result(actual)
    if type(actual) is int and type(expected) is int and (actual - expected) % 2**32 == 0:
        what = "wrapped value"
    elif actual_category == expected_category:
        what = "value"
    else:
        what = f"{actual_category} for {expected_category}"
    return MismatchError(what, " or ".join(map(format_argument, allowed)), format_argument(actual))


class MethodCallCheck(Struct, gc=False):
    """Checks that calling `method` with `arguments` gives one of the `allowed` results."""

    method: str
    arguments: Sequence[Any]
    allowed: tuple[Any, ...]
    """The first element is the preferred result."""

    def verify(self, target: Any) -> tuple[str, ...]:
        actual = call_method(target, self.method, self.arguments)
        if (
            actual not in self.allowed
            and self.normalize_result(convert_to_plain_data(actual)) not in self.allowed
        ):
            raise build_mismatch_error(self.allowed, actual)
        return (classify_result(actual),)

    def normalize_result(self, result: Any) -> Any:
        """Return `result` without its unspecified parts. Subclasses override this."""
        return result

    def iter_call_checks(self, target: Any) -> Iterator["MethodCallCheck"]:
        yield self


class EqualResultsCheck(Struct, gc=False):
    """Checks that `method` gives equal results for two argument lists."""

    method: str
    first_arguments: Sequence[Any]
    second_arguments: Sequence[Any]

    def verify(self, target: Any) -> tuple[str, ...]:
        first_result = call_method(target, self.method, self.first_arguments)
        second_result = call_method(target, self.method, self.second_arguments)
        if first_result != second_result:
            raise MismatchError(
                "differs",
                f"{format_argument(first_result)} both times",
                f"{format_argument(first_result)}, then {format_argument(second_result)}",
            )
        return (classify_result(first_result),)


@runtime_checkable
class SupportsCallChecks(Protocol):
    """A check that reproducers and exported vectors can express as single method calls."""

    def iter_call_checks(self, target: Any) -> Iterator[MethodCallCheck]:
        """Yield a check for each call. If this check fails on `target`, at least one of them
        does."""


def expand_to_call_checks(checks: Sequence[Check], target: Any) -> list[MethodCallCheck]:
    """Flatten `checks`, which must all implement `SupportsCallChecks`, for a reproducer."""
    return [
        call_check
        for check in checks
        for call_check in cast(SupportsCallChecks, check).iter_call_checks(target)
    ]
