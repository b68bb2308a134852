"""One test for each schema rule on each target. The pytest plugin supplies them."""

from collections.abc import Callable

import pytest


@pytest.mark.opconform("schema.*")
def test_rule(opconform_rule: Callable[[], None]) -> None:
    opconform_rule()
