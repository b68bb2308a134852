"""Kernels of one custom operator, each for an opset range and a dtype, in any order."""

from collections.abc import Iterator
from typing import NamedTuple

from msgspec import Struct

from opconform.fuzz.cases import CaseKind, GeneratedCases
from opconform.fuzz.generators.weights import expand_weights
from opconform.fuzz.source import Source

DTYPES = ("float", "double", "int64")


class RangedKernel(NamedTuple):
    first: int
    last: int | None
    dtype: str | None
    """The dtype of the single input and output, or None for any dtype."""

    def __str__(self) -> str:
        return f"Foo[{self.first}, {self.last or 'open'}] for {self.dtype or 'any type'}"


class KernelChoice(Struct, frozen=True, gc=False):
    """Kernels, indexed in registration order, and the opset and dtype of a node to load."""

    kernels: tuple[RangedKernel, ...]
    opset: int
    dtype: str

    def __str__(self) -> str:
        lines = [f"add kernel {index}: {kernel}" for index, kernel in enumerate(self.kernels)]
        return "\n".join([*lines, f"load a {self.dtype} node at opset {self.opset}"])


def _extract_features(case: KernelChoice) -> Iterator[str]:
    yield "custom-kernels"
    if len({kernel.first for kernel in case.kernels}) > 1:
        yield "several-first-versions"


_DTYPE_COUNTS = expand_weights((1, 2), (2, 1), (3, 1))
# The distance from the end of one opset range to the start of the next. 1 leaves no gap.
_RANGE_DISTANCES = expand_weights((1, 3), (2, 1))
_KERNEL_DTYPE_WEIGHT = 3


def _generate_kernel_choice(source: Source) -> KernelChoice:
    """Generate consecutive opset ranges for each dtype, some with gaps, in random order."""
    kernel_dtypes = (None,) if source.chance(0.1) else DTYPES[: source.choice(_DTYPE_COUNTS)]
    opset = source.integer(1, 6)
    node_dtype = source.choice((*DTYPES[: len(kernel_dtypes)] * _KERNEL_DTYPE_WEIGHT, "int64"))
    kernels: list[RangedKernel] = []
    range_ends = dict.fromkeys(kernel_dtypes, 0)
    for index in source.repeat(6, 0.55, min_count=1):
        dtype = source.choice(kernel_dtypes)
        first = range_ends[dtype] + source.choice(_RANGE_DISTANCES)
        range_ends[dtype] = first + source.choice((1, 0, 2))
        last = None if source.chance(0.25) else range_ends[dtype]
        kernels.insert(index - source.integer(0, index), RangedKernel(first, last, dtype))
    return KernelChoice(tuple(kernels), opset, node_dtype)


def _generate_near_conflict(source: Source) -> KernelChoice:
    """Generate two kernels with overlapping or adjacent ranges, and possibly an unrelated one."""
    first = source.integer(1, 3)
    last = first + source.integer(0, 2)
    other_first = source.choice((first, last, last + 1, first + 1))
    kernel = RangedKernel(first, None if source.chance(0.2) else last, "float")
    other_last = source.choice((other_first, other_first + 2, None))
    other_dtype = source.choice(("float", "double", None))
    other_kernel = RangedKernel(other_first, other_last, other_dtype)
    kernels = (other_kernel, kernel) if source.chance(0.5) else (kernel, other_kernel)
    if source.chance(0.4):
        return KernelChoice((kernels[0], RangedKernel(9, 9, "int64"), kernels[1]), 9, "int64")
    return KernelChoice(kernels, kernels[0].first, kernels[0].dtype or "float")


_CASE_KIND = CaseKind(KernelChoice, _extract_features, lambda case: len(case.kernels))
KERNEL_CHOICES = GeneratedCases(_CASE_KIND, _generate_kernel_choice)
NEAR_CONFLICTS = GeneratedCases(_CASE_KIND, _generate_near_conflict)
