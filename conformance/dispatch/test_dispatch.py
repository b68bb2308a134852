"""One test for each dispatch rule on each target. The pytest plugin supplies them."""

from collections.abc import Callable

import pytest


@pytest.mark.opconform("dispatch.*")
def test_rule(opconform_rule: Callable[[], None]) -> None:
    opconform_rule()
