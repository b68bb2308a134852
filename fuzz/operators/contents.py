"""Computation of an operand's values from its `Fill`."""

from bisect import bisect_left
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any, Concatenate, ParamSpec, TypeVar

import numpy as np
from numpy.typing import NDArray

from opconform.fuzz.operators.calls import INEXACT_DTYPES, Fill, Operand
from opconform.reference_impl.tensor.dtypes import DTYPES
from opconform.reference_impl.tensor.model import decode_scalar, encode_scalar

Array = NDArray[Any]
P = ParamSpec("P")
T = TypeVar("T")
RAMP_PERIOD = 251
# Operands fall into three size classes, each with its own cache.
_SIZE_CLASS_LIMITS = (2**12, 2**17)
_CACHE_CAPACITIES = (4096, 64, 4)
_POOL_SIZE = 2**17 - 1
# A prime that separates the slices of consecutive seeds in the pool.
_SEED_STRIDE = 7919


@cache
def get_sample_pools() -> tuple[Array, Array]:
    """Return the pool, and the pool rounded to 4 decimals, which keeps literals short.

    Each holds its values twice, so that most slices need no copy.
    """
    # NumPy promises that this generator's stream never changes.
    pool = np.tile(np.random.RandomState(0).random_sample(_POOL_SIZE), 2)
    return pool, np.round(pool, 4)


def get_uniform_samples(seed: int, count: int) -> Array:
    """Return `count` pseudo-random numbers in [0, 1), determined by `seed`."""
    return _slice_pool(get_sample_pools()[0], seed, count)


def _slice_pool(pool: Array, seed: int, count: int) -> Array:
    start = seed * _SEED_STRIDE % _POOL_SIZE
    if count <= _POOL_SIZE:
        return pool[start : start + count]
    return np.resize(pool[start : start + _POOL_SIZE], count)


def format_uniform_values(fill: Fill, count: int) -> str:
    """Return a NumPy expression for the `count` values of a uniform `fill`."""
    pool = f"numpy.random.RandomState(0).random_sample({_POOL_SIZE}).round(4)"
    samples = f"numpy.resize(numpy.roll({pool}, -{fill.seed * _SEED_STRIDE % _POOL_SIZE}), {count})"
    return f"{fill.low!r} + {fill.high - fill.low!r} * {samples}"


def cache_by_size(
    function: Callable[Concatenate[Operand, P], T],
) -> Callable[Concatenate[Operand, P], T]:
    """Cache a function of an operand, with fewer entries for large ones to bound its memory."""
    caches = [lru_cache(capacity)(function) for capacity in _CACHE_CAPACITIES]

    def call_cached(operand: Operand, /, *arguments: P.args, **keywords: P.kwargs) -> T:
        cached: Any = caches[bisect_left(_SIZE_CLASS_LIMITS, operand.numel)]
        result: T = cached(operand, *arguments, **keywords)
        return result

    return call_cached


@cache_by_size
def get_values(operand: Operand) -> Array:
    """Return the values of `operand` in its dtype and sizes, as a shared read-only array."""
    values = cast_values(compute_unrounded_values(operand), operand.dtype)
    values.flags.writeable = False
    return values


def cast_values(values: Array, dtype: str) -> Array:
    if dtype in INEXACT_DTYPES and DTYPES[dtype].itemsize < 4:
        if dtype != "float16":
            # This registers bfloat16 and the 8-bit floats, which takes most of a second.
            import ml_dtypes  # noqa: F401

        values = values.astype(np.float32)  # PyTorch rounds a reproducer's literals twice too
    return values.astype(dtype, order="C")


def compute_unrounded_values(operand: Operand) -> Array:
    """Compute the values of `operand` before rounding to its dtype, as a reproducer shows them."""
    fill, sizes, dtype = operand.fill, operand.sizes, DTYPES[operand.dtype]
    if not operand.numel:
        return np.zeros(sizes)
    is_inexact = operand.dtype in INEXACT_DTYPES
    rows = _compute_rows(fill, operand.numel, sizes[-1] if sizes else 1, is_inexact)
    if fill.special_value is not None:
        rows = rows.astype(float)
        flat_index = int(get_uniform_samples(fill.seed + 1, 1)[0] * rows.size)
        row, column = divmod(flat_index, rows.shape[1])
        rows[row, slice(None) if fill.fills_row else column] = decode_scalar(fill.special_value)
    if dtype.kind == "complex":
        rows = rows.astype(complex)
        if fill.kind == "uniform" and not fill.is_constant:
            samples = get_uniform_samples(fill.seed + 2, rows.size)
            rows.imag = np.round(2 * samples - 1, 3).reshape(rows.shape)
    elif not is_inexact:
        if rows.dtype.kind == "f":
            rows = _clamp_values(np.floor(rows), -(2**62), 2**62)
            rows[np.isnan(rows)] = 0
            rows = rows.astype(np.int64)
        rows = _clamp_values(rows, dtype.min_value, min(dtype.max_value, 2**63 - 1))
    values = rows.reshape(sizes)
    layout = operand.layout
    if layout and layout.kind == "broadcast" and sizes:
        values = np.broadcast_to(values.take([0], layout.dim % len(sizes)), sizes)
    return values


def _clamp_values(values: Array, low: float, high: float) -> Array:
    """Do what `np.clip` does, without its Python code."""
    clamped: Array = np.minimum(np.maximum(values, low), high)
    return clamped


def _compute_rows(fill: Fill, count: int, row_length: int, is_inexact: bool) -> Array:
    """Compute `count` values of `fill`, as a matrix with rows of `row_length`."""
    low, span = fill.low, fill.high - fill.low
    values: Array
    if fill.kind == "given":
        values = np.resize(np.array([*map(decode_scalar, fill.values or (0,))]), count)
    elif fill.kind == "whole":
        values = np.floor(low + max(span, 0) * get_uniform_samples(fill.seed, count))
    elif fill.kind == "distinct":
        permutation_length = int(min(max(span, 1), max(count, 2**12)))
        permutation = get_uniform_samples(fill.seed, permutation_length).argsort()
        values = low + permutation[np.arange(count) % permutation_length]
    elif fill.kind == "simplex":
        weights = get_uniform_samples(fill.seed, count).reshape(-1, row_length) + 0.01
        values = weights / weights.sum(1, keepdims=True)
    elif fill.kind == "ramp":
        values = low + np.arange(count) % RAMP_PERIOD * (span / RAMP_PERIOD)
    elif fill.kind == "even":
        values = np.linspace(low, fill.high, count)
    elif fill.kind == "sorted":
        samples = get_uniform_samples(fill.seed, count)
        values = low + np.sort(samples) * (span if is_inexact else span + 1)
        values[-1] = fill.high
        values[0] = low
    else:
        values = low + span * _slice_pool(get_sample_pools()[1], fill.seed, count)
    return values.reshape(-1, row_length)


def make_literal_fill(values: Array) -> Fill:
    """Make a fill that lists every element of `values`."""
    literals = [
        encode_scalar(value) if isinstance(value, float) else value
        for value in values.ravel().tolist()
    ]
    return Fill("given", values=tuple(literals))


def summarize_values(values: Array) -> Fill:
    """Make a fill with the range and the ordering of `values`, for a tensor of any size."""
    finite = values[np.isfinite(values)].ravel()
    if not finite.size:
        return Fill()
    low, high = finite.min().item(), finite.max().item()
    if low < high and finite.size > 2 and (np.diff(finite) >= 0).all():
        return Fill("sorted", low, high)
    return Fill("whole", low, high + 1) if isinstance(low, int) else Fill("uniform", low, high)
