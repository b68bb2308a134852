import pytest


@pytest.mark.opconform("tensor.*")
def test_rule(opconform_rule):
    opconform_rule()
