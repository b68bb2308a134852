"""The failures for the memory errors that an interpreter observes inside a kernel."""

import re

from opconform.conformance.ops.contract import KernelError
from opconform.fuzz.operators.candidates import FALLS_BACK
from opconform.fuzz.rule import MismatchError

INTERPRETER_LIMIT = "the Triton interpreter cannot run"
"""The start of the reason for which an operator is unsupported without a GPU."""
MISSING_KERNEL = "the device has no kernel for"
"""The start of the rejection of a call that reaches an operator which the device lacks."""
DEVICE_LIMITS = INTERPRETER_LIMIT, FALLS_BACK, MISSING_KERNEL
WRAPPED = "the offset wrapped around int32"
"""The end of the description of an access whose offset has overflowed."""
_ASPECTS = {
    "load": ("out-of-bounds load", "no out-of-bounds load"),
    "store": ("out-of-bounds store", "no out-of-bounds store"),
    "uninitialized": ("use of unwritten memory", "no use of memory that was never written"),
    "race": ("data race", "no conflicting accesses by the programs of one launch"),
    "grid": ("invalid grid", "a grid within the limits of a CUDA launch"),
}
"""By `KernelError.kind`, the start of the failure's `what`, and its expectation."""


def make_kernel_error(error: KernelError) -> MismatchError:
    """Return the failure for `error`. Its `what` has no line number, which edits would change."""
    aspect, expected = _ASPECTS[error.kind]
    file = error.file.rpartition("-packages/")[2]
    actual = f"{error.description}, in {error.kernel} at {file}:{error.line}: {error.source}"
    return MismatchError(f"{aspect} in {error.kernel}", expected, actual, error.marks)


def parse_kernel_location(actual: str) -> tuple[str, int] | None:
    """Return the file and the line in `actual`, if that includes the text of a kernel error."""
    match = re.search(r", in \S+ at (.+?):(\d+): ", actual)
    return (match[1], int(match[2])) if match else None


def is_kernel_error(what: str) -> bool:
    return any(what.startswith(f"{aspect} in ") for aspect, _ in _ASPECTS.values())
