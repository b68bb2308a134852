"""The `tensor.dlpack-*` rules."""

import re
from collections.abc import Callable
from typing import Any

from msgspec import Struct
from msgspec.structs import astuple

from opconform.conformance.tensor.dlpack import scenarios
from opconform.conformance.tensor.dlpack.producer import Producer
from opconform.conformance.tensor.dlpack.scenarios import ACCEPTED, REJECTED
from opconform.conformance.tensor.oracle import get_oracle
from opconform.fuzz.cases import GeneratedCases
from opconform.fuzz.generators.tensor import dlpack as generators
from opconform.fuzz.generators.tensor.dlpack_cases import DLPACK_CASE_KIND, DLPackCase, Offer
from opconform.fuzz.rule import MismatchError, Rule, UnexercisedError, define_rule
from opconform.fuzz.source import Source

_HEADER = "DLPack: dlpack.h"
_PYTHON_SPECIFICATION = "DLPack: Python specification"
_ARRAY_API = "array API standard: `__dlpack__`"
_IMPORT = ("import_dlpack",)
_ROUND_TRIP = ("import_dlpack", "export_dlpack")
_MAX_VALUE_LENGTH = 200


class DLPackCheck(Struct, gc=False):
    """Runs `scenario` with a producer of `offer`, followed by `arguments`."""

    scenario: Callable[..., str]
    offer: Offer
    arguments: tuple[Any, ...] = ()
    may_reject: bool = True
    """Whether a rejection is an outcome that the rule allows. Otherwise it discards the case."""

    def verify(self, target: Any) -> tuple[str, ...]:
        try:
            label = self.scenario(target, Producer(*astuple(self.offer)), *self.arguments)
        except scenarios.ViolationError as error:
            aspect, expected, actual = (str(value)[:_MAX_VALUE_LENGTH] for value in error.args)
            raise MismatchError(aspect, expected, actual) from None
        except scenarios.RejectionError as error:
            if not self.may_reject:
                raise UnexercisedError(f"rejected with {_summarize_error(error)}") from None
            label = REJECTED
        if label == REJECTED:
            _require_plain_exchange(target)
        return (label,)


def _summarize_error(error: Exception) -> str:
    """Return the first line of `error` without numbers, so that equal causes are counted as one."""
    return re.sub(r"\b\d+\b|0x\w+", "N", str(error).partition("\n")[0])[:_MAX_VALUE_LENGTH]


def _require_plain_exchange(target: Any) -> None:
    """Discard the case if `target` rejects a plain tensor too, since that rejection is no check."""
    if getattr(target, "_has_exchanged_dlpack", False):
        return
    try:
        tensor = scenarios.call_runtime(target.import_dlpack, Producer((2,)))
        if getattr(target, "export_dlpack", None):
            scenarios.export_tensor(target, tensor)
    except scenarios.RejectionError as error:
        reason = f"even a contiguous float32[2] is rejected, with {_summarize_error(error)}"
        raise UnexercisedError(reason) from None
    except scenarios.ViolationError as error:
        raise UnexercisedError(f"a contiguous float32[2] is not exported: {error}") from None
    target._has_exchanged_dlpack = True


def _define(
    name: str,
    generate_case: Callable[[Source], DLPackCase],
    rests_on: str = _HEADER,
    needs: tuple[str, ...] = _ROUND_TRIP,
    exercised_by: str | None = None,
) -> Callable[[Callable[[DLPackCase, Any], DLPackCheck]], Rule[DLPackCase]]:
    return define_rule(
        f"tensor.dlpack-{name}",
        "law",
        cases=GeneratedCases(DLPACK_CASE_KIND, generate_case),
        needs=needs,
        rests_on=rests_on,
        reaches=(exercised_by,) if exercised_by else (),
        exercised_by=exercised_by,
        default_case_count=500,
    )


def _check_round_trip(case: DLPackCase) -> DLPackCheck:
    return DLPackCheck(scenarios.check_round_trip, case.offer)


@_define("sizes", generators.generate_sizes_case, exercised_by=ACCEPTED)
def sizes(case: DLPackCase, target: Any) -> DLPackCheck:
    """A contiguous tensor of any rank is rejected, or keeps its sizes and elements through an
    import and an export."""
    return _check_round_trip(case)


@_define("strides", generators.generate_strided_case)
def strides(case: DLPackCase, target: Any) -> DLPackCheck:
    """A permuted or sliced tensor, or one whose size-1 dims have any stride, is rejected or keeps
    its elements."""
    return _check_round_trip(case)


@_define("overlapping-strides", generators.generate_overlapping_case)
def overlapping_strides(case: DLPackCase, target: Any) -> DLPackCheck:
    """A tensor with zero or overlapping strides is rejected or keeps its elements."""
    return _check_round_trip(case)


@_define("negative-strides", generators.generate_reversed_case)
def negative_strides(case: DLPackCase, target: Any) -> DLPackCheck:
    """A tensor with negative strides is rejected or keeps its elements."""
    return _check_round_trip(case)


@_define("null-strides", generators.generate_null_strides_case)
def null_strides(case: DLPackCase, target: Any) -> DLPackCheck:
    """NULL strides, which versions before 1.2 allow, are rejected or read as row-major."""
    return _check_round_trip(case)


@_define("byte-offset", generators.generate_offset_case)
def byte_offset(case: DLPackCase, target: Any) -> DLPackCheck:
    """A tensor with a `byte_offset` or an unaligned data pointer is rejected, or starts at their
    sum."""
    return _check_round_trip(case)


@_define("dtypes", generators.generate_dtype_case, exercised_by=ACCEPTED)
def dtypes(case: DLPackCase, target: Any) -> DLPackCheck:
    """Each scalar dtype, including bool, bfloat16, complex and float8, is rejected or kept."""
    return _check_round_trip(case)


@_define("unusual-dtypes", generators.generate_unusual_dtype_case)
def unusual_dtypes(case: DLPackCase, target: Any) -> DLPackCheck:
    """A dtype with lanes, an unusual width or an unknown code is rejected or kept. Lanes may
    become a trailing dim."""
    return _check_round_trip(case)


@_define("empty", generators.generate_empty_case)
def empty(case: DLPackCase, target: Any) -> DLPackCheck:
    """An empty tensor, whose data may be NULL and whose other sizes may exceed 32 bits, is
    rejected or keeps its sizes."""
    return _check_round_trip(case)


@_define("rank-zero", generators.generate_rank_zero_case)
def rank_zero(case: DLPackCase, target: Any) -> DLPackCheck:
    """A 0-dim tensor, whose shape and strides are NULL, is rejected or keeps its rank and value."""
    return _check_round_trip(case)


@_define("values", generators.generate_values_case, needs=(*_IMPORT, "read_values"))
def values(case: DLPackCase, target: Any) -> DLPackCheck:
    """The runtime itself reads an imported tensor as the producer's values."""
    return DLPackCheck(scenarios.check_values, case.offer, may_reject=False)


@_define("versions", generators.generate_version_case, exercised_by=ACCEPTED)
def versions(case: DLPackCase, target: Any) -> DLPackCheck:
    """A legacy capsule, a producer without `max_version` and a later minor version are each
    rejected or imported correctly."""
    return _check_round_trip(case)


@_define("major-version", generators.generate_major_version_case, needs=_IMPORT)
def major_version(case: DLPackCase, target: Any) -> DLPackCheck:
    """A capsule of an unknown major version is rejected."""
    return DLPackCheck(scenarios.check_major_version, case.offer)


@_define("device", generators.generate_device_case)
def device(case: DLPackCase, target: Any) -> DLPackCheck:
    """A tensor on a foreign or unknown device is rejected or keeps its device."""
    return DLPackCheck(scenarios.check_device, case.offer)


@_define("flags", generators.generate_flags_case)
def flags(case: DLPackCase, target: Any) -> DLPackCheck:
    """A tensor flagged as read-only or copied is rejected, or imported without a write to its
    memory. An export that shares that memory is not flagged as copied."""
    return DLPackCheck(scenarios.check_flags, case.offer)


@_define(
    "read-only-export",
    generators.generate_read_only_case,
    _ARRAY_API,
    (*_ROUND_TRIP, "has_read_only_tensors"),
    exercised_by=ACCEPTED,
)
def read_only_export(case: DLPackCase, target: Any) -> DLPackCheck:
    """Read-only memory is exported with the read-only flag, copied or rejected. A legacy capsule
    has no flags, so it does not share such memory."""
    return DLPackCheck(scenarios.check_read_only_export, case.offer, (case.get_keywords(),))


@_define("shared-memory", generators.generate_plain_case, _PYTHON_SPECIFICATION)
def shared_memory(case: DLPackCase, target: Any) -> DLPackCheck:
    """An aligned, contiguous tensor is imported and exported without a copy."""
    must_share = get_oracle(target).tensor_dialect.dlpack_shares_memory
    return DLPackCheck(scenarios.check_shared_memory, case.offer, (must_share,), may_reject=False)


@_define("export-copy", generators.generate_copy_case, _ARRAY_API)
def export_copy(case: DLPackCase, target: Any) -> DLPackCheck:
    """An export with `copy` is rejected, or is a copy exactly if that is True. A versioned capsule
    is flagged as copied exactly if it is a copy."""
    return DLPackCheck(scenarios.check_export_copy, case.offer, (case.get_keywords(),))


@_define("export-capsule", generators.generate_request_case, _ARRAY_API, exercised_by=ACCEPTED)
def export_capsule(case: DLPackCase, target: Any) -> DLPackCheck:
    """An export is versioned only if `max_version` is given, has strides from version 1.2, and is
    on the device that `dl_device` or `__dlpack_device__` names."""
    return DLPackCheck(scenarios.check_export_capsule, case.offer, (case.get_keywords(),))


@_define("deleter", generators.generate_deleter_case, _PYTHON_SPECIFICATION, _IMPORT)
def deleter(case: DLPackCase, target: Any) -> DLPackCheck:
    """The deleter is called exactly once, and not while a tensor uses the memory. It may be
    NULL."""
    return DLPackCheck(scenarios.check_deleter, case.offer, may_reject=False)


@_define(
    "deleter-after-rejection", generators.generate_rejected_case, _PYTHON_SPECIFICATION, _IMPORT
)
def deleter_after_rejection(case: DLPackCase, target: Any) -> DLPackCheck:
    """After a rejected import, the consumer or the capsule's destructor calls the deleter, but not
    both."""
    return DLPackCheck(scenarios.check_deleter_after_rejection, case.offer)


@_define("export-lifetime", generators.generate_lifetime_case, _PYTHON_SPECIFICATION)
def export_lifetime(case: DLPackCase, target: Any) -> DLPackCheck:
    """Each export keeps the memory alive after its tensor is released, until its deleter is called
    or its unconsumed capsule is destroyed."""
    arguments = (case.consumed,)
    return DLPackCheck(scenarios.check_export_lifetime, case.offer, arguments, may_reject=False)


@_define("consumed-capsule", generators.generate_plain_case, _PYTHON_SPECIFICATION)
def consumed_capsule(case: DLPackCase, target: Any) -> DLPackCheck:
    """A consumer that takes ownership renames the capsule, and rejects a renamed capsule."""
    return DLPackCheck(scenarios.check_consumed_capsule, case.offer, may_reject=False)
