"""Finding a jump of an operator's results by bisection."""

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from opconform.fuzz.operators.contents import Array

_GRID_POINT_COUNT = 17
_BISECTION_COUNT = 14
_BISECTED_INTERVAL_COUNT = 8


class _Sample(NamedTuple):
    """The weighted results for one value of one input element."""

    value: float
    results: Array


_Interval = tuple[_Sample, _Sample]


def has_discontinuity(
    evaluate: Callable[[Array], Array | None],
    values: Array,
    index: int | None = None,
    range_factor: float = 1,
) -> bool:
    """Return whether a large change of `evaluate`, as one of `values` varies, survives bisection.

    `index` defaults to the smallest element. It varies up to `range_factor` times the largest.
    """
    element_index = np.abs(values).argmin() if index is None else index
    bound = range_factor * np.abs(values).max()

    def take_sample(value: float) -> _Sample:
        values.flat[element_index] = value
        results = evaluate(values)
        return _Sample(value, np.array(np.nan) if results is None else results)

    def bisect_interval(interval: _Interval) -> _Interval:
        for _ in range(_BISECTION_COUNT):
            start, end = interval
            middle = take_sample((start.value + end.value) / 2)
            interval = max((start, middle), (middle, end), key=_measure_change)
            if _measure_change(interval) <= threshold:
                break
        return interval

    samples = map(take_sample, np.linspace(-bound, bound, _GRID_POINT_COUNT))
    intervals = sorted(pairwise(samples), key=_measure_change, reverse=True)
    threshold = _measure_change(intervals[0]) / 300
    return any(
        _measure_change(bisect_interval(interval)) > threshold
        for interval in intervals[:_BISECTED_INTERVAL_COUNT]
        if _measure_change(interval) > threshold
    )


def _measure_change(interval: _Interval) -> float:
    start, end = interval
    return float(np.nan_to_num(np.abs(start.results - end.results).max()))
