"""The case generators as Hypothesis strategies, for use in `@given` tests."""

from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter
from typing import Any, TypeVar

from hypothesis.strategies import SearchStrategy, sampled_from

from opconform.fuzz.cases import FixedCases
from opconform.fuzz.engine.hypothesis_driver import make_strategy
from opconform.fuzz.generators.dispatch import programs
from opconform.fuzz.generators.dispatch.steps import Program, Value
from opconform.fuzz.generators.dispatch.values import generate_arguments
from opconform.fuzz.generators.schema import malformed, signatures
from opconform.fuzz.generators.schema.schemas import (
    generate_reformatted_schema,
    generate_valid_schema,
)
from opconform.fuzz.generators.schema.signatures import PythonKernel, SignaturePair
from opconform.fuzz.generators.tensor import groups, layouts
from opconform.fuzz.generators.tensor.values import generate_scalar
from opconform.fuzz.source import Source
from opconform.reference_impl import DTYPES, Schema, Tensor, TensorError, parse_schema
from opconform.reference_impl.tensor.arrays import to_numpy
from opconform.reference_impl.tensor.model import decode_scalar, validate_name
from opconform.runner.rule_registry import select_rules

__all__ = [
    "argument_values",
    "as_strategy",
    "cases",
    "dispatch_programs",
    "dtype_values",
    "kernel_signatures",
    "malformed_schema_texts",
    "odd_schema_texts",
    "python_kernels",
    "schema_texts",
    "schemas",
    "tensor_groups",
    "tensors",
    "to_numpy",
    "to_torch",
]


T = TypeVar("T")


def as_strategy(generate: Callable[[Source], T]) -> SearchStrategy[T]:
    """Return a strategy that runs `generate` on a `Source` that Hypothesis controls."""
    return make_strategy(generate)


def schema_texts() -> SearchStrategy[str]:
    """Generate valid schema texts in conventional formatting."""
    return as_strategy(generate_valid_schema).map(attrgetter("text"))


def schemas() -> SearchStrategy[Schema]:
    """Generate parsed schemas."""
    return schema_texts().map(parse_schema)


def odd_schema_texts() -> SearchStrategy[str]:
    """Generate valid schema texts with unusual whitespace, quotes and literals."""
    return as_strategy(generate_reformatted_schema).map(attrgetter("reformatted_text"))


def malformed_schema_texts() -> SearchStrategy[str]:
    """Generate schema texts that have exactly one error."""
    return as_strategy(malformed.generate_malformed_schema).map(attrgetter("text"))


def kernel_signatures() -> SearchStrategy[SignaturePair]:
    """Generate a schema, and a kernel signature that matches it or has exactly one difference."""
    return as_strategy(signatures.generate_similar_signatures)


def python_kernels() -> SearchStrategy[PythonKernel]:
    """Generate descriptions of annotated Python functions."""
    return as_strategy(signatures.generate_python_kernel)


def argument_values(schema: str | Schema) -> SearchStrategy[list[Value]]:
    """Generate one value for each argument of `schema`, as plain data."""
    parsed_schema = parse_schema(schema) if isinstance(schema, str) else schema
    return as_strategy(partial(generate_arguments, schema=parsed_schema))


def dispatch_programs() -> SearchStrategy[Program]:
    """Generate programs that define operators, register and release kernels, and make calls."""
    return as_strategy(programs.generate_lifecycle)


def tensors(
    dtypes: Sequence[str] = layouts.ALL_DTYPES, max_rank: int = 17, huge: bool = False
) -> SearchStrategy[Tensor]:
    """Generate the metadata of CPU tensors of any layout, with one of `dtypes`, up to `max_rank`.

    With `huge`, some tensors are too large to allocate.
    """
    if not dtypes:
        raise TensorError(f"dtypes must contain at least one dtype, got {dtypes!r}")
    if max_rank < 0:
        raise TensorError(f"max_rank must be at least 0, got {max_rank}")
    if isinstance(dtypes, str):
        dtypes = [dtypes]
    dtype_names = [validate_name(dtype, DTYPES, "dtype") for dtype in dtypes]
    ranks = [rank for rank in layouts.RANKS if rank <= max_rank]

    def generate_tensor(source: Source) -> Tensor:
        sizes = layouts.generate_shape(source, ranks, huge)
        return layouts.generate_tensor_with_sizes(source, sizes, source.choice(dtype_names))

    return as_strategy(generate_tensor)


def tensor_groups(count: int = 2, huge: bool = False) -> SearchStrategy[tuple[Tensor, ...]]:
    """Generate `count` tensors that are equal except for one, which may be at any index.

    That tensor differs in its dtype, offset, dim order, one size or one stride, or by a dim of
    size 1. With `huge`, some tensors are too large to allocate.
    """
    if count < 2:
        raise TensorError(f"count must be at least 2, got {count}")

    def generate_group(source: Source) -> tuple[Tensor, ...]:
        tensor = layouts.generate_tensor(source, huge=huge)
        return groups.generate_group(source, tensor, count, groups.SINGLE_PROPERTY_VARIATIONS)

    return as_strategy(generate_group)


def dtype_values(dtype: str) -> SearchStrategy[int | float]:
    """Generate exact values of `dtype`: its limits, the limits of narrower types, inf and NaN."""
    dtype_name = validate_name(dtype, DTYPES, "dtype")
    return as_strategy(partial(generate_scalar, dtype=dtype_name)).map(decode_scalar)


def to_torch(tensor: Tensor) -> Any:
    """Convert `tensor` to a `torch.Tensor`. On the CPU, its values equal those of `to_numpy`."""
    from opconform.adapters.torch.arrays import to_torch

    return to_torch(tensor)


def cases(rule_id: str) -> SearchStrategy[object]:
    """Generate the cases of the rule `rule_id`."""
    (rule,) = select_rules([rule_id])
    if isinstance(rule.cases, FixedCases):
        return sampled_from(rule.cases.cases)
    return as_strategy(rule.cases.generate_case)
