"""Draws how the tensors of a failing case map to their storage."""

from collections.abc import Iterator
from itertools import islice

from opconform.conformance.tensor.examples import TensorExample
from opconform.fuzz.generators.tensor.calls import TensorCall
from opconform.reference_impl import Tensor
from opconform.reports.marks import MarkedTensor
from opconform.reports.model import Failure
from opconform.reports.render.drawings import Drawing
from opconform.reports.render.layouts import draw_layout

_MAX_TENSORS = 3


def draw_layouts(case: object, failure: Failure) -> Iterator[Drawing]:
    call = case.call if isinstance(case, TensorExample) else case
    if isinstance(call, TensorCall):
        tensors = [argument for argument in call.arguments if isinstance(argument, Tensor)]
        for tensor in islice(dict.fromkeys(tensors), _MAX_TENSORS):
            if not tensor.key.startswith("Sparse"):
                layout = tensor.sizes, tensor.strides, tensor.offset
                yield draw_layout(MarkedTensor("", tensor.dtype, *layout), caption=str(tensor))
