import pytest
from adapter_runs import generate_cases

from opconform import TensorDialect
from opconform.adapters.reference import ReferenceTarget
from opconform.fuzz.outcomes import Failed, evaluate_case
from opconform.runner.rule_registry import get_target_rules


@pytest.mark.parametrize(
    ("index_order", "method", "fails"),
    [
        (None, "coordinate_to_index", False),
        (None, "strided_index", False),
        ("row-major", "coordinate_to_index", False),
        ("row-major", "strided_index", True),
        ("dim-order", "coordinate_to_index", True),
        ("dim-order", "strided_index", False),
    ],
)
def test_an_index_must_follow_the_declared_order(index_order, method, fails):
    """`method` of the default reference, which is row-major, serves as `coordinate_to_index`."""
    target = ReferenceTarget(tensor_dialect=TensorDialect(index_order=index_order))
    target.coordinate_to_index = getattr(ReferenceTarget(), method)
    rule = get_target_rules()["tensor.coordinate-to-index"]
    outcomes = [evaluate_case(rule, target, case) for case in generate_cases(rule, range(400, 700))]
    assert (Failed in map(type, outcomes)) == fails
