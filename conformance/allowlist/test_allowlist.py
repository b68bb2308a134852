"""One test for each allowlist rule on each target. The pytest plugin supplies them."""

from collections.abc import Callable

import pytest


@pytest.mark.opconform("allowlist.*")
def test_rule(opconform_rule: Callable[[], None]) -> None:
    opconform_rule()
