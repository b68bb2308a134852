"""Repairs of a call from the check that an error message states."""

import pytest

from opconform.fuzz.operators.calls import Call, Operand, OperatorParameter, OperatorSchema
from opconform.fuzz.operators.directed_repair import DirectedRepair
from opconform.fuzz.operators.error_hints import parse_error_hints
from opconform.fuzz.source import RandomSource

OPERATOR = OperatorSchema(
    "sample::pool",
    (
        OperatorParameter("x", "Tensor"),
        OperatorParameter("ids", "Tensor"),
        OperatorParameter("bias", "Tensor", is_optional=True),
        OperatorParameter("pads", "int", is_list=True),
        OperatorParameter("groups", "int"),
        OperatorParameter("exact", "bool", has_default=True, default=False),
    ),
    (),
)
CALL = Call(
    OPERATOR.name,
    {
        "x": Operand("float32", (2, 3, 5)),
        "ids": Operand("int64", (7,)),
        "bias": Operand("float64", (1, 4)),
        "pads": (1, 1),
        "groups": 0,
    },
)


def quote_condition(text):
    return f"Expected {text} to be true, but got false. (Could this error message be improved?)"


CASES = [
    (quote_condition("x.dim() == 2"), lambda x, **_: len(x.sizes) == 2),
    (quote_condition("x.size(-1) % 8 == 0"), lambda x, **_: x.sizes == (2, 3, 8)),
    (
        quote_condition("ids.numel() - 1 == x.size(0)"),
        lambda x, ids, **_: ids.numel == x.sizes[0] + 1,
    ),
    (quote_condition("ids.numel() == (groups + 2) * 11"), lambda ids, **_: ids.numel == 22),
    (quote_condition("groups > 4 && groups <= 9"), lambda groups, **_: groups == 5),
    (
        quote_condition("bias->scalar_type() == at::kHalf"),
        lambda bias, **_: bias.dtype == "float16",
    ),
    (
        quote_condition("!bias.has_value() || groups == 3"),
        lambda bias, groups, **_: bias is None or groups == 3,
    ),
    (quote_condition("exact"), lambda exact, **_: exact is True),
    ("Check failed: pads.size() == 4 (2 vs. 4).", lambda pads, **_: len(pads) == 4),
    ("Tensor 'x' must have 1 dimension(s). Found 3", lambda x, **_: len(x.sizes) == 1),
    ("TensorAccessor expected 4 dims but tensor has 2", lambda bias, **_: len(bias.sizes) == 4),
    ("x must be two-dimensional", lambda x, **_: len(x.sizes) == 2),
    ("expected scalar type Int but found Long", lambda ids, **_: ids.dtype == "int32"),
    ("a Tensor with 4 elements cannot be converted to Scalar", lambda bias, **_: bias.numel == 1),
    ("pool.cpp:16, x must have shape as Tensor[K, 9]", lambda x, **_: x.sizes[1:] == (9,)),
    (
        "Dimension out of range (expected to be in range of [-1, 0], but got 3)",
        lambda ids, **_: len(ids.sizes) == 4,
    ),
    ("groups must be positive", lambda groups, **_: groups == 1),
    ("x and bias must have the same shape", lambda x, bias, **_: x.sizes == bias.sizes),
]


@pytest.mark.parametrize(("message", "is_valid"), CASES, ids=[case[0][:50] for case in CASES])
def test_a_stated_check_is_repaired_and_remembered(message, is_valid):
    repair, message = DirectedRepair(OPERATOR), f"RuntimeError: {message}"
    source = RandomSource(b"")
    for _ in range(10):
        assert is_valid(**repair.repair_call(source, CALL, message).arguments)
    repair.record_rejection(CALL, message)
    calls = [repair.apply_known_checks(source, CALL) for _ in range(10)]
    changed = [call for call in calls if call != CALL]
    assert changed and all(is_valid(**call.arguments) for call in changed)


@pytest.mark.parametrize(
    "condition",
    [
        "unknown > 0",
        "x.size(9) == 1",
        "x.size(0) % groups == 1",
        "x.dim() == 1000",
        "x.numel() == 9 ** 99",
        "x.size(0) == 1.5",
        "x.dtype() > 3",
        "groups == x.sizes()",
        "x.sizes() * 99999999999 == pads",
        "x.size((",
        "1if x else 2",
    ],
)
def test_a_condition_that_cannot_be_solved_changes_nothing(condition):
    repair, message = DirectedRepair(OPERATOR), f"RuntimeError: {quote_condition(condition)}"
    repair.record_rejection(CALL, message)
    assert repair.apply_known_checks(RandomSource(b""), CALL) == CALL


def test_the_time_in_a_log_prefix_is_not_a_hint():
    hints = parse_error_hints("RuntimeError: [F108 07:51:49.0023 pool.cpp:196] Check failed: T > 0")
    assert hints.integers == (0,)


def test_sizes_with_one_name_in_two_stated_shapes_become_equal():
    repair, source = DirectedRepair(OPERATOR), RandomSource(b"")
    repair.record_rejection(CALL, "ValueError: x must be [batch, heads, width]")
    repair.record_rejection(CALL, "ValueError: bias must be [1, heads]")
    calls = [repair.apply_known_checks(source, CALL).arguments for _ in range(10)]
    assert sum(call["x"].sizes[1] == call["bias"].sizes[1] for call in calls) >= 8
