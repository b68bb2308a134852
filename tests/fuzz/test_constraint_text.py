"""The constraints that settings state: their meaning, their spelling in reports, and errors."""

import pytest

from opconform.fuzz.operators.calls import Call, Fill, Operand, OperatorParameter, OperatorSchema
from opconform.fuzz.operators.constraints.parsing import parse_constraints
from opconform.fuzz.operators.constraints.repair import repair_call
from opconform.reports.errors import UsageError
from opconform.runner.operator_settings import OperatorSettings

OPERATOR = OperatorSchema(
    "mine::subject",
    (
        OperatorParameter("x", "Tensor"),
        OperatorParameter("rois", "Tensor"),
        OperatorParameter("offsets", "Tensor"),
        OperatorParameter("k", "int"),
        OperatorParameter("stride", "int", is_list=True),
        OperatorParameter("mode", "str"),
        OperatorParameter("from", "int"),
    ),
    (),
)
CALL = Call(
    OPERATOR.name,
    {
        "x": Operand("float16", (2, 3)),
        "rois": Operand("float32", (2, 2), Fill("given", values=(5.0, 0.5, -1.0, 0.5))),
        "offsets": Operand("int64", (3,), Fill("given", values=(4, 1, 9))),
        "k": 7,
        "stride": (0, 1),
        "mode": "max",
        "from": -9,
    },
)


def get_limits(texts, glob=OPERATOR.name):
    return OperatorSettings({glob: {"reason": "a test", "constraints": texts}}).get_limits(OPERATOR)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("0 <= rois[:, 0] < x.shape[0]", ["rois[:, 0] >= 0", "rois[:, 0] < x.size(0)"]),
        (" x.size(-1)==2*(k+1) ", ["x.size(-1) == 2 * (k + 1)"]),
        ("x.dim() == 4", ["x.dim() == 4"]),
        ("x.shape == rois.shape", ["x.shape == rois.shape"]),
        ("x.dtype in (torch.float32, float64)", ["x.dtype in [float32, float64]"]),
        ("x.dtype == rois.dtype", ["x.dtype == rois.dtype"]),
        ("mode in ['sum', 'mean']", ["mode in ['sum', 'mean']"]),
        ("stride[0] > 0", ["stride[0] > 0"]),
        ("len(stride) == x.dim() + 1", ["len(stride) == x.dim() + 1"]),
        ("x.dim() > k", ["x.dim() > k"]),
        ("k <= -x.dim()", ["k <= -x.dim()"]),
        ("k == x.numel() // 2", ["k == x.numel() // 2"]),
        ("offsets[-1] == x.size(0)", ["offsets[-1] == x.size(0)"]),
        ("offsets.sum() == k", ["offsets.sum() == k"]),
        ("from >= -(x.dim() * 2)", ["from >= -(x.dim() * 2)"]),
        ("is_sorted(offsets)", ["is_sorted(offsets)"]),
    ],
)
def test_constraint_is_violated_repaired_and_spelt_so_that_it_parses_again(text, expected):
    assert list(get_limits([text]).constraints) == expected
    constraints = [parse_constraints(spelling, OPERATOR)[0] for spelling in expected]
    assert constraints == parse_constraints(text, OPERATOR)
    assert not any(constraint.holds(CALL) for constraint in constraints)
    repaired = repair_call(CALL, constraints)
    assert repaired and all(constraint.holds(repaired) for constraint in constraints)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("y.dim() == 2", "there is no argument 'y'"),
        ("x.dim() = 2", "not a Python expression"),
        ("k != 0", "not a comparison"),
        ("x.dtype == float", "does not name dtypes"),
        ("k.size(0) == 2", "k is not an argument of type Tensor"),
        ("k < __import__('os').getpid()", "is not an integer"),
        ("2 * k == 2 * x.size(0)", "one side must be"),
        ("k < " + "(" * 400, "over 300 characters"),
    ],
)
def test_text_that_is_no_constraint_is_an_error_that_names_the_cause(text, cause):
    with pytest.raises(UsageError, match=cause):
        get_limits([text])


def test_table_for_several_operators_skips_those_without_the_argument():
    assert get_limits(["y.dim() == 2", "k >= 1"], "mine::*").constraints == ("k >= 1",)
