"""The tests that `make soak` runs at full size, and `make test` on a sample or not at all."""

import os

import pytest

IS_SOAK_RUN = "OTHER_SEEDS" in os.environ
soak_only = pytest.mark.skipif(not IS_SOAK_RUN, reason="only `make soak` has time for it")


def sample_items(items, step):
    """Return all of `items` in a soak run, and otherwise every `step`-th."""
    return list(items)[:: 1 if IS_SOAK_RUN else step]
