"""opconform's generators in an ordinary Hypothesis test."""

import numpy as np
from hypothesis import given

from opconform import strategies


def sum_rows(array):
    """The code under test. Its result must not depend on the memory layout of `array`."""
    return array.sum(axis=-1)


@given(
    strategies.tensors(dtypes=["int32", "int64"], max_rank=5).filter(lambda tensor: tensor.rank > 0)
)
def test_layout_does_not_change_the_result(layout):
    array = strategies.to_numpy(layout)
    assert np.array_equal(sum_rows(array), sum_rows(array.copy()))
