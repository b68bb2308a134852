"""The case type of the tensor suite, a call of one contract method, and its features."""

from collections.abc import Callable, Iterator
from math import prod
from operator import mul

from msgspec import Struct

from opconform.fuzz.cases import CaseKind, GeneratedCases, encode_json
from opconform.fuzz.generators.tensor.layouts import INT32_MAX, RANK_LIMIT
from opconform.fuzz.source import Source
from opconform.reference_impl import DTYPES, Tensor
from opconform.reference_impl.tensor.layout import (
    CHANNELS_LAST,
    compute_dense_strides,
    get_default_order,
)
from opconform.reference_impl.tensor.model import decode_scalar

Argument = Tensor | bool | int | float | str | tuple[int, ...] | None
Arguments = tuple[Argument, ...]


ArgumentGenerator = Callable[[Source], Arguments]
_MAX_SINGLE_LINE_LENGTH = 79


def format_argument(value: object) -> str:
    """Format `value` for a report, with every sequence in square brackets."""
    if isinstance(value, tuple | list):
        return f"[{', '.join(map(format_argument, value))}]"
    return str(value)


class TensorCall(Struct, frozen=True, gc=False):
    method: str
    arguments: Arguments

    def __str__(self) -> str:
        arguments = [
            repr(argument) if isinstance(argument, str) else format_argument(argument)
            for argument in self.arguments
        ]
        if sum(map(len, arguments)) <= _MAX_SINGLE_LINE_LENGTH:
            return f"{self.method}({', '.join(arguments)})"
        lines = [f"{self.method}(", *(f"  {argument}," for argument in arguments), ")"]
        return "\n".join(lines)


def extract_tensor_features(tensor: Tensor) -> Iterator[str]:
    sizes, order = tensor.sizes, tensor.dim_order
    rank = len(sizes)
    if rank == 0:
        yield "rank-0"
    elif rank >= RANK_LIMIT:
        yield "rank-at-limit" if rank == RANK_LIMIT else "rank-past-limit"
    if 0 in sizes:
        yield "empty"
    if order != get_default_order(rank):
        if tuple(sorted(order)) != get_default_order(rank):
            yield "invalid-dim-order"
        else:
            yield "channels-last" if order == CHANNELS_LAST.get(rank) else "permuted"
    dtype_kind = DTYPES[tensor.dtype].kind
    simplest_dtype_kind = "float" if tensor.value is None else "signed"
    if dtype_kind != simplest_dtype_kind:
        yield f"dtype-{dtype_kind}"
    if tensor.value is not None:
        if decode_scalar(tensor.value) < 0:
            yield "negative-value"
        if isinstance(tensor.value, str):
            yield "special-value"
    if tensor.key != "CPU":
        yield f"backend-{tensor.key}"
    if tensor.offset:
        yield "offset"
    if tensor.dynamism != "static":
        yield "dynamic"
    if not tensor.has_data:
        yield "no-data"


def _extract_call_features(call: TensorCall) -> Iterator[str]:
    yield call.method
    for argument in call.arguments:
        if isinstance(argument, Tensor):
            yield from extract_tensor_features(argument)
        elif isinstance(argument, str):
            if argument not in ("float32", "int64"):
                yield f"for-{argument}"
        elif isinstance(argument, tuple | int):
            numbers = argument if isinstance(argument, tuple) else (argument,)
            if any(not -INT32_MAX - 1 <= number <= INT32_MAX for number in numbers):
                yield "number-past-int32"
    yield from _extract_method_features(call)


def _extract_method_features(call: TensorCall) -> Iterator[str]:
    """Yield the relations between the arguments of `call` that are specific to its method."""
    match call.method.removeprefix("assert_"), call.arguments:
        case "is_contiguous", [Tensor(sizes=sizes, strides=strides)]:
            if max(map(mul, sizes[1:], strides[1:]), default=0) > INT32_MAX:
                yield "span-past-int32"
            if 0 in sizes[1:] and strides == compute_dense_strides(
                sizes, get_default_order(len(sizes))
            ):
                yield "inner-zero-counted-as-one"
        case "derive_dim_order", [Tensor(strides=strides)]:
            if len(set(strides)) < len(strides):
                yield "equal-strides"
        case "strided_index", [Tensor(strides=strides), tuple(coordinate)]:
            if max(map(mul, coordinate, strides), default=0) > INT32_MAX:
                yield "step-past-int32"
        case "extract_scalar", [Tensor(dtype=source_dtype), str(target_dtype)]:
            if DTYPES[target_dtype].itemsize >= DTYPES[source_dtype].itemsize:
                yield "as-wide-or-wider"
        case (
            ("resize" | "resize_wide" | "resize_unsigned"),
            [Tensor(dim_order=order), *_, tuple(sizes)],
        ):
            # A size outside int32 that truncates to a non-negative int32.
            if any(size % 2**32 <= INT32_MAX < abs(size) for size in sizes):
                yield "wraps-to-a-size"
            elif (
                len(sizes) == len(order) and prod(sizes[dim] or 1 for dim in order[1:]) > INT32_MAX
            ):
                yield "new-stride-past-int32"
            elif 0 in sizes:
                yield "to-empty"
        case "convolves", [_, Tensor() as weight, Tensor() as bias]:
            if bias.numel < weight.sizes[0]:
                yield "short-bias"


TENSOR_CALLS = CaseKind(TensorCall, _extract_call_features, lambda call: len(encode_json(call)))


def build_method_cases(
    method: str, generate_arguments: ArgumentGenerator
) -> GeneratedCases[TensorCall]:
    """Return cases that call `method` with arguments from `generate_arguments`."""
    return GeneratedCases(
        TENSOR_CALLS, lambda source: TensorCall(method, generate_arguments(source))
    )


def build_multi_method_cases(
    **generators_by_method: ArgumentGenerator,
) -> GeneratedCases[TensorCall]:
    """Return cases that each call one of the methods, with arguments from its generator."""
    options = tuple(generators_by_method.items())

    def generate_call(source: Source) -> TensorCall:
        method, generate_arguments = source.choice(options)
        return TensorCall(method, generate_arguments(source))

    return GeneratedCases(TENSOR_CALLS, generate_call)
