"""The calls for which a function body, or shape inference, does not say what is correct."""

import warnings
from collections.abc import Iterable

import numpy as np

from opconform.adapters.onnxruntime.ops.models import build_model
from opconform.adapters.onnxruntime.ops.nodes import Node
from opconform.adapters.onnxruntime.ops.sessions import read_objects
from opconform.conformance.ops.comparison import find_difference
from opconform.conformance.ops.contract import ExecutionResult
from opconform.fuzz.operators.calls import Call, OperatorSchema
from opconform.fuzz.operators.contents import Array, get_values
from opconform.fuzz.workers.heartbeat import restart_timeout

_IMPORT_GRACE_SECONDS = 10
_SCALAR_SHAPES = ((), ("1",))


def find_non_scalar(schema: OperatorSchema, call: Call) -> str:
    """Return an input that is documented as a scalar and has dims, which a body would broadcast."""
    names = [
        parameter.name for parameter in schema.parameters if parameter.shapes == _SCALAR_SHAPES
    ]
    operands = call.operands.items()
    return next((name for (name, _), operand in operands if operand.sizes and name in names), "")


def find_invalid_flag(schema: OperatorSchema, call: Call) -> str:
    """Return a flag that is neither 0 nor 1, to which no two implementations give one meaning."""
    names = [parameter.name for parameter in schema.parameters if parameter.kind == "bool"]
    return next((name for name in names if call.arguments.get(name, 0) not in (0, 1)), "")


def has_spurious_non_finite(call: Call, body: ExecutionResult, kernel: ExecutionResult) -> bool:
    """Return whether the `body` overflows, or spreads a non-finite input unlike the `kernel`."""
    body_values, kernel_values = (
        [output.values for output in result.results if output.values is not None]
        for result in (body, kernel)
    )
    are_inputs_finite = _are_finite(map(get_values, call.operands.values()))
    return not _are_finite(body_values) and are_inputs_finite == _are_finite(kernel_values)


def _are_finite(arrays: Iterable[Array]) -> bool:
    return all(np.isfinite(array).all() for array in arrays)


def is_contradicted(call: Call, node: Node, body: ExecutionResult, kernel: ExecutionResult) -> bool:
    """Return whether `onnx.reference` sides with the `kernel` against the function's `body`.

    That package has many faults of its own, so it counts only when it agrees with the kernel.
    """
    restart_timeout(_IMPORT_GRACE_SECONDS)
    from onnx.reference import ReferenceEvaluator  # it is slow to import, and seldom needed

    feeds = {item.name: np.copy(item.value) for item in node.inputs}
    try:
        with warnings.catch_warnings(action="ignore"):
            values = ReferenceEvaluator(build_model(node)).run(None, feeds)
        results = [*read_objects(node.output_slots, map(np.asarray, values))]
    except Exception:  # it raises any type of error for a call that it does not implement
        return False
    return not find_difference(call, ExecutionResult(results=results), kernel)
