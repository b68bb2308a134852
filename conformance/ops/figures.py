"""Draws the tensors of an operator's failure over their storages."""

from collections.abc import Iterator

from opconform.fuzz.operators.calls import Operand, format_slot
from opconform.fuzz.operators.cases import OperatorCase
from opconform.fuzz.operators.layouts import compute_strides_and_offset
from opconform.reports.marks import MarkedTensor
from opconform.reports.model import Failure
from opconform.reports.render.drawings import Drawing
from opconform.reports.render.layouts import draw_layout

_MAX_ARGUMENTS = 2


def draw_operator_tensors(case: OperatorCase, failure: Failure) -> Iterator[Drawing]:
    """Draw the tensors that the check has marked, and the arguments that are not contiguous.

    If there are none, as for most crashes, the first arguments are drawn.
    """
    yield from map(draw_layout, failure.marks)
    if case.enlarges_tensors:  # the failing call has other sizes or strides than the stored one
        return
    operands = {format_slot(slot): operand for slot, operand in case.call.operands.items()}
    marked_names = {tensor.name for tensor in failure.marks}
    names = [name for name in operands if operands[name].layout and name not in marked_names]
    if not (names or marked_names):
        # One element shows the least about a layout.
        names = [name for name in operands if operands[name].numel != 1] or [*operands][:1]
    for name in names[:_MAX_ARGUMENTS]:
        yield draw_layout(_describe_operand(name, operands[name]))


def _describe_operand(name: str, operand: Operand) -> MarkedTensor:
    strides, offset = compute_strides_and_offset(operand.sizes, operand.layout)
    return MarkedTensor(name, operand.dtype, operand.sizes, strides, offset)
