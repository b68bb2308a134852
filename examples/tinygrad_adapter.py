"""The dims and the movement operations of tinygrad (`pip install tinygrad`)."""

import numpy as np
from tinygrad import Tensor, UOp
from tinygrad.schedule.indexing import apply_movement_op

from opconform import RefusedError, TensorDialect, UnexercisedError


def _call(sizes, function, is_check=False):
    try:
        return function(Tensor.empty(sizes, device="NULL"))
    except (IndexError, ValueError, RuntimeError) as error:
        if is_check:
            return False
        raise RefusedError(error) from None


def _map_to_source(view, source, coordinate):
    node, indices = view.uop, tuple(UOp.const(int(index)) for index in coordinate)
    while node is not source.uop:  # as the scheduler does, from the last operation to the first
        indices = apply_movement_op(node.op, node.src[0].shape, node.marg, indices)
        node = node.src[0]
    return [int(index.simplify()) for index in indices]


def _create_view(source, operation, numbers):
    if operation not in ("select", "slice"):
        return getattr(source, operation)(numbers)
    key = numbers[1] if operation == "select" else slice(*numbers[1:])
    return source[(slice(None),) * source._resolve_dim(numbers[0]) + (key,)]


class Tinygrad:
    name = "tinygrad"
    tensor_dialect = TensorDialect(index_order="row-major")

    def has_dim(self, tensor, dim):
        return _call(tensor.sizes, lambda t: t.sum(dim) is not None, is_check=True)

    def dim_has_index(self, tensor, dim, index):
        return _call(tensor.sizes, lambda t: t.transpose(0, dim)[index] is not None, is_check=True)

    def coordinate_to_index(self, tensor, point):
        return _call(tensor.numel, lambda t: _map_to_source(t.reshape(tensor.sizes), t, point))[0]

    def index_to_coordinate(self, tensor, index):
        return _call(tensor.sizes, lambda t: _map_to_source(t.flatten()[index], t, ()))

    def view(self, tensor, operation, numbers):
        if operation == "reshape" and tensor.strides != type(tensor)(sizes=tensor.sizes).strides:
            raise UnexercisedError("tinygrad has no strides, so no reshape needs a copy")
        source, view = _call(tensor.sizes, lambda t: (t, _create_view(t, operation, numbers)))
        if 0 in view.shape:
            return view.shape, view.shape, 0
        points = [[0] * view.ndim, *np.diag(np.greater(view.shape, 1))]  # the origin, unit steps
        first, *others = [np.dot(tensor.strides, _map_to_source(view, source, p)) for p in points]
        return view.shape, [other - first for other in others], tensor.offset + first
