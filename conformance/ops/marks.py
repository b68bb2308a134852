"""Records of the wrong elements and the stray accesses of a failure, for the report's drawings."""

from typing import Literal

import numpy as np

from opconform.conformance.ops.contract import GuardedBuffer, OutputValue
from opconform.fuzz.operators.contents import Array
from opconform.reports.marks import (
    MAX_STRAY_OFFSETS,
    ComparedElement,
    Index,
    MarkedTensor,
    Marks,
    StrayAccess,
    sample_indices,
)


def format_value(value: object) -> str:
    return f"{value:.6g}" if isinstance(value, float | complex) else str(value)


def compare_elements(
    expected: Array | None, actual: Array, errors: Array
) -> tuple[ComparedElement, ...]:
    """Sample the elements of `actual`. Those for which `errors` is not 0 are wrong."""
    positions = int((errors != 0).argmax()), int(errors.argmax())
    return tuple(
        ComparedElement(
            index,
            "" if expected is None else format_value(expected.item(index)),
            format_value(actual.item(index)),
            bool(errors[index]),
        )
        for index in sample_indices(actual.shape, positions)
    )


def mark_output(name: str, output: OutputValue, expected: Array | None, errors: Array) -> Marks:
    """Mark the elements of `output` for which `errors` is not 0."""
    assert output.values is not None
    values = np.asarray(output.values)
    strides: Index = tuple(stride for stride in output.strides if stride is not None)
    tensor = MarkedTensor(
        name,
        output.dtype or values.dtype.name,
        values.shape,
        strides if len(strides) == values.ndim else None,
        output.storage_offset or 0,
        compare_elements(expected, values, np.asarray(errors)),
        int(np.count_nonzero(errors)),
    )
    return (tensor,)


def mark_buffer(name: str, buffer: GuardedBuffer, stray: StrayAccess | None = None) -> MarkedTensor:
    return MarkedTensor(
        name, buffer.dtype, buffer.sizes, buffer.strides, buffer.offset, stray=stray
    )


def summarize_stray_offsets(
    kind: Literal["read", "write"], byte_offsets: Array, item_bytes: int
) -> StrayAccess:
    """Convert `byte_offsets` in a storage to offsets in elements, and keep those at both ends."""
    offsets = np.unique(byte_offsets // item_bytes)
    half_count = MAX_STRAY_OFFSETS // 2
    kept_offsets = {*offsets[:half_count].tolist(), *offsets[-half_count:].tolist()}
    return StrayAccess(kind, tuple(sorted(kept_offsets)), offsets.size)
