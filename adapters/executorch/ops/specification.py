"""The results of a call in PyTorch, from which the out tensors of a kernel are planned."""

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from itertools import starmap
from math import prod
from typing import Any

import torch

from opconform.adapters.executorch.ops.stack import compute_dim_order
from opconform.adapters.executorch.ops.tensor_memory import MAX_TENSOR_COUNT
from opconform.adapters.torch.ops import introspection, runtime_api, tensors
from opconform.conformance.ops.contract import (
    REDZONE_BYTES,
    CallInputs,
    ExecutionConfig,
    ExecutionResult,
    OutputPlan,
    OutputValue,
    Rejection,
)
from opconform.fuzz.cases import encode_json
from opconform.fuzz.operators.calls import INEXACT_DTYPES, Call, OperatorSchema, Slot
from opconform.reference_impl.tensor.layout import compute_dense_strides, get_default_order

_MAX_CACHED_RESULTS = 2048
_MAX_CACHED_BYTES = 2**16
_MIN_PREDICTED_ELEMENTS = 2**11
_MAX_RESULT_ELEMENTS = 2**15


class Specification:
    """Executes the counterparts of kernels, and remembers their results for small calls."""

    def __init__(self, counterparts: Mapping[str, Any]) -> None:
        self._counterparts = counterparts
        self._results: OrderedDict[tuple[object, ...], ExecutionResult] = OrderedDict()
        self._plans: dict[tuple[object, ...], list[OutputPlan]] = {}

    def get_result(self, schema: OperatorSchema, call: Call, inputs: CallInputs) -> ExecutionResult:
        """Return the result for the elements of `inputs`, which no caller may modify."""
        key = _compute_key(schema, call, inputs, True)
        if result := self._results.get(key):
            return result
        result = self.execute_call(schema, call, inputs, ExecutionConfig())
        byte_count = sum(buffer.storage_bytes for buffer in inputs.values())
        byte_count += sum(item.values.nbytes for item in result.results if item.values is not None)
        if byte_count <= _MAX_CACHED_BYTES:
            self._results[key] = result
            if len(self._results) > _MAX_CACHED_RESULTS:
                self._results.popitem(last=False)
        return result

    def get_plans(
        self, schema: OperatorSchema, call: Call, inputs: CallInputs
    ) -> Sequence[OutputPlan] | Rejection:
        """Return the out tensors for `call`, which seldom depend on its floating-point values."""
        key = _compute_key(schema, call, inputs, schema.has_data_dependent_results)
        if (plans := self._plans.get(key)) is None:
            expected = self.get_result(schema, call, inputs)
            if expected.rejection:
                return expected.rejection
            if len(self._plans) > _MAX_CACHED_RESULTS:
                self._plans.clear()
            plans = self._plans[key] = _plan_outputs(expected.results, inputs)
        return plans

    def execute_call(
        self, schema: OperatorSchema, call: Call, inputs: CallInputs, config: ExecutionConfig
    ) -> ExecutionResult:
        arguments = tensors.build_input_tensors(inputs, "cpu")
        positional, keywords = build_arguments(schema, call, arguments)
        if self._has_large_result(schema, call, arguments):
            return ExecutionResult(Rejection("a result would be too large to compare"))
        generator, poison = torch.default_generator, config.allocation_poison
        initial_state = generator.get_state() if schema.is_seeded else None
        try:
            with runtime_api.poison_allocations(poison) if poison else nullcontext():
                returned = self._counterparts[schema.name](*positional, **keywords)
        except Exception as error:
            message = introspection.format_error(error)
            return ExecutionResult(Rejection(message, is_from_specification=True))
        if isinstance(returned, list) and len(returned) > MAX_TENSOR_COUNT:
            return ExecutionResult(Rejection("it has too many results to compare"))
        result = ExecutionResult()
        result.results = list(
            starmap(tensors.read_output, tensors.flatten_results(schema, returned))
        )
        if any(size and size < 0 for output in result.results for size in output.sizes):
            return ExecutionResult(Rejection("a size is negative", is_from_specification=True))
        if not all(tensor.numel() for tensor in arguments.values()):
            shapes = self._predict_shapes(schema, call, arguments)[:1]
            if shapes and shapes[0] != result.results[0].sizes:
                return ExecutionResult(
                    Rejection("PyTorch's CPU and meta kernels give other shapes")
                )
        for slot, tensor in arguments.items():
            if schema.reports_write(slot[0]):
                result.written[slot] = tensors.read_output((0, -1), tensor)
        if initial_state is not None:
            result.used_random_generator = not torch.equal(initial_state, generator.get_state())
        return result

    def _has_large_result(
        self, schema: OperatorSchema, call: Call, arguments: Mapping[Slot, Any]
    ) -> bool:
        """Return whether a result is quadratic in large `arguments`."""
        element_count = sum(tensor.numel() for tensor in arguments.values())
        if len(arguments) < 2 or element_count < _MIN_PREDICTED_ELEMENTS:
            return False
        limit = max(_MAX_RESULT_ELEMENTS, 4 * element_count)
        return any(prod(shape) > limit for shape in self._predict_shapes(schema, call, arguments))

    def _predict_shapes(
        self, schema: OperatorSchema, call: Call, arguments: Mapping[Slot, Any]
    ) -> list[tuple[int, ...]]:
        """Return the shapes that export would plan, or none if the meta kernel raises an error."""
        meta_tensors = {slot: tensor.to("meta") for slot, tensor in arguments.items()}
        positional, keywords = build_arguments(schema, call, meta_tensors)
        try:
            returned = self._counterparts[schema.name](*positional, **keywords)
            return [tuple(value.shape) for _, value in tensors.flatten_results(schema, returned)]
        except Exception:
            return []


def build_arguments(
    schema: OperatorSchema, call: Call, arguments: Mapping[Slot, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """Return the `args` and `kwargs` of a counterpart, with the tensors in `arguments`."""
    return tensors.build_arguments(schema, call, tensors.make_converter(arguments, "cpu"))


def _compute_key(
    schema: OperatorSchema, call: Call, inputs: CallInputs, includes_floats: bool
) -> tuple[object, ...]:
    key: list[object] = [schema.name, encode_json(call.arguments)]
    for buffer in inputs.values():
        key.append(buffer.strides)
        if includes_floats or buffer.dtype not in INEXACT_DTYPES:
            key.append(buffer.image[REDZONE_BYTES : REDZONE_BYTES + buffer.storage_bytes])
    return tuple(key)


def _plan_outputs(results: Sequence[OutputValue], inputs: CallInputs) -> list[OutputPlan]:
    """Return out tensors with the dtypes, sizes and layouts of the tensors in `results`."""
    input_orders = [compute_dim_order(buffer.sizes, buffer.strides) for buffer in inputs.values()]
    plans = []
    for result in results:
        if result.kind != "Tensor":
            continue
        sizes = tuple(size or 0 for size in result.sizes)
        strides = tuple(stride or 0 for stride in result.strides)
        # The strides of size-1 dims say nothing, and a kernel expects the order of its inputs.
        orders = (*input_orders, get_default_order(len(sizes)))
        matches = (order for order in orders if _has_dim_order(sizes, strides, order))
        order = next(matches, None) or compute_dim_order(sizes, strides)
        plans.append(OutputPlan(result.slot, result.dtype, sizes, order))
    return plans


def _has_dim_order(sizes: Sequence[int], strides: Sequence[int], order: Sequence[int]) -> bool:
    if len(order) != len(sizes):
        return False
    expected = compute_dense_strides(sizes, order)
    return 0 in sizes or all(
        size == 1 or left == right
        for size, left, right in zip(sizes, expected, strides, strict=True)
    )
