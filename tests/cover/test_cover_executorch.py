"""`cover` on ExecuTorch's lists, against its generators and a trace of its portable kernels."""

import json
import re
from pathlib import Path

import pytest
import yaml
from executorch.codegen.tools.gen_oplist import gen_oplist
from executorch.codegen.tools.gen_selected_op_variants import (
    dtype_enum_to_type,
    write_selected_op_variants,
)
from models.pte_builder import OptionalTensors, PteBuilder, PteTensor
from paths import TESTS_DIRECTORY

from opconform.cover import cover
from opconform.fuzz.workers.forked import run_in_fork
from opconform.reports.errors import UsageError

MODELS = TESTS_DIRECTORY / "models"
PERCEPTRON = str(MODELS / "perceptron.pte")
OPERATORS = sorted(yaml.safe_load((MODELS / "perceptron.yaml").read_text())["operators"])
TRACED_CALLS = json.loads((MODELS / "switches.json").read_text())
INT = PteTensor(dtype=3)
LONG = PteTensor(dtype=4)
HALF = PteTensor(dtype=5)
FLOAT = PteTensor(dtype=6)
BOOL = PteTensor(dtype=11)
BFLOAT16 = PteTensor(dtype=15)


pytestmark = pytest.mark.usefixtures("use_temporary_directory")


def check_list(text, model, **options):
    Path("list").write_text(text)
    return cover("list", [model], **options)


def save_program(operator, arguments):
    Path("call.pte").write_bytes(PteBuilder().build_program(operator, arguments))
    return "call.pte"


def generate_selection(**options):
    # It loads libexecutorch, after which no shim in this process could intercept an abort.
    run_in_fork(lambda: gen_oplist(Path("selected.yaml"), **options))
    return yaml.safe_load(Path("selected.yaml").read_text())


def read_header(selection_file):
    """Return the (switch name, dtype name) pairs that ExecuTorch selects for `selection_file`."""
    write_selected_op_variants(selection_file, ".")
    clauses = Path("selected_op_variants.h").read_text().split(".compare(")[1:]
    return {
        (clause.split('"')[1], dtype)
        for clause in clauses
        for dtype in re.findall(r"ScalarType::(\w+)", clause)
    }


def decode_argument(value):
    if isinstance(value, dict):
        return PteTensor(value["dtype"], tuple(value["sizes"]))
    if not isinstance(value, list):
        return value
    items = [decode_argument(item) for item in value]
    return OptionalTensors(items) if None in items else items


def format_ops_dict(operator, switches):
    # A dtype that no call has keeps the entry from selecting all dtypes.
    document = {operator: ["QInt8"]}
    for name, dtype in switches:
        document.setdefault(name if "::" in name else f"aten::{name}", []).append(f"v1/{dtype};")
    return json.dumps(document)


def test_a_list_needs_exactly_the_dtypes_that_the_real_kernels_check():
    assert len(TRACED_CALLS) > 200
    for operator, arguments, switches in TRACED_CALLS:
        model = save_program(operator, decode_argument(arguments))
        assert check_list(format_ops_dict(operator, switches), model).covered, operator
        for removed in switches:
            remaining = [switch for switch in switches if switch != removed]
            coverage = check_list(format_ops_dict(operator, remaining), model)
            assert not coverage.covered, (operator, removed)


@pytest.mark.parametrize(
    ("operator", "arguments", "switch_name", "dtype"),
    [
        ("aten::add.out", [HALF, HALF, 1, HALF], "add.out", 6),
        ("aten::mul.Scalar_out", [BFLOAT16, 2, BFLOAT16], "mul.Scalar_out", 6),
        ("aten::gt.Scalar_out", [INT, 0.5, BOOL], "gt.Scalar_out", 6),
        ("aten::pow.Tensor_Scalar_out", [LONG, 2, LONG], "pow.Tensor_Scalar_out", 7),
        ("aten::masked_fill.Scalar_out", [FLOAT, BOOL, 0.5, FLOAT], "masked_fill.Scalar_out", 7),
        ("aten::div.out_mode", [FLOAT, FLOAT, None, FLOAT], "div.out", 6),
        ("aten::rand.out", [[2], FLOAT], "randn.out", 6),
    ],
)
def test_write_adds_the_dtype_that_gen_oplist_omits(operator, arguments, switch_name, dtype):
    model = save_program(operator, arguments)
    switch = switch_name, dtype_enum_to_type[str(dtype)]
    generate_selection(model_file_path=model)
    assert switch not in read_header("selected.yaml")
    assert cover("selected.yaml", [model], ignore_types=True).covered

    (missing,) = cover("selected.yaml", [model], write="new.yaml").missing
    assert f"lack dtype {dtype} ({switch[1]})" in missing.reason
    assert switch in read_header("new.yaml")
    coverage = cover("new.yaml", [model])
    assert coverage.covered and not coverage.unused

    check_list(json.dumps({operator: ["Byte"]}), model, write="new.json")
    generate_selection(ops_dict=Path("new.json").read_text())
    assert switch in read_header("selected.yaml")
    coverage = cover("new.json", [model])
    assert coverage.covered and not coverage.unused


@pytest.mark.parametrize(("operator", "is_covered"), [("aten::new", False), ("mine::new", True)])
def test_an_unknown_operator_needs_its_compute_dtype_unless_it_is_custom(operator, is_covered):
    model = save_program(operator, [HALF, HALF])
    assert check_list(json.dumps({operator: ["v1/5;"]}), model).covered == is_covered


def test_a_list_without_dtypes_needs_no_entry_for_another_operators_switch():
    model = save_program("aten::rand.out", [[2], FLOAT])
    assert check_list('{"aten::rand.out": []}', model).covered


@pytest.mark.parametrize("separator", [",", ", ", " , ", ",\n", ",,", " ", "  ", " \n", "\t "])
def test_root_ops_are_split_as_gen_oplist_splits_them(separator):
    text = separator.join([*OPERATORS[1:], "aten::tan.out"]) + separator
    selected = set(generate_selection(root_ops=text)["operators"])
    for coverage in cover(text, [PERCEPTRON]), check_list(text, PERCEPTRON):
        assert (
            {missing.operator for missing in coverage.missing}
            == set(OPERATORS) - selected
            == {OPERATORS[0]}
        )
        assert [entry.entry for entry in coverage.unused] == ["aten::tan.out"]


@pytest.mark.parametrize(
    ("text", "line"),
    [("a::b\na::c", 1), ("a::b\ta::c", 1), ("a::a,\na::b a::c", 2), ("a::b;a::c,", 1)],
)
def test_root_ops_that_gen_oplist_would_join_are_rejected(text, line):
    assert "a::b" not in generate_selection(root_ops=text)["operators"]
    with pytest.raises(UsageError, match=f"list:{line}: ExecuTorch would take .* for one name"):
        check_list(text, PERCEPTRON)


def test_a_cmake_list_is_accepted_with_a_note():
    coverage = cover(";".join(OPERATORS), [PERCEPTRON])
    assert coverage.covered and "--root_ops takes it for one operator" in coverage.notes[0]


@pytest.mark.parametrize(
    ("text", "option"),
    [
        ("a::b;a::c", "root_ops"),
        ("a::b a::c", "root_ops"),
        ("a::b", "root_ops"),
        ('{"a::b": []}', "ops_dict"),
        ('{\n\t"aten::add.out": ["Int"]\n}', "ops_dict"),
        ("- op: tan.out\n- op: relu.out\n- func: a::b(Tensor x) -> Tensor", "ops_schema_yaml_path"),
    ],
)
def test_gen_oplist_reads_the_written_list(text, option):
    assert not check_list(text, PERCEPTRON, write="new").covered
    value = "new" if option.endswith("path") else Path("new").read_text()
    assert sorted(generate_selection(**{option: value})["operators"]) == OPERATORS
    for name in "new", "selected.yaml":
        coverage = cover(name, [PERCEPTRON])
        assert coverage.covered and not coverage.unused


def test_write_keeps_the_kernels_of_a_kernel_yaml():
    entry = {"func": "a::b.out(Tensor x) -> Tensor", "kernels": [{"kernel_name": "a::b_out"}]}
    model = save_program("a::b.out", [FLOAT, FLOAT])
    assert check_list(yaml.safe_dump([entry, {"op": "tan.out"}]), model, write="new").covered
    assert yaml.safe_load(Path("new").read_text()) == [entry]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"a::b": [],\n"a::c": ["Half"]}', "list:2: gen_oplist has no dtype 'Half'"),
        ('{"a::b": "Float"}', "must have a list of dtypes"),
        ('{"a::b": ["v1/"]}', "a key like v1/6"),
        ('{"a::b": [],\n}', "list:2: not JSON"),
        ('{"a::b": ' + "[" * 100_000, "not JSON"),
        ("- kernels: []", "expected `op:` or `func:`"),
    ],
    ids=range(6),
)
def test_a_list_that_executorchs_tools_cannot_read_is_rejected(text, message):
    with pytest.raises(UsageError, match=message):
        check_list(text, PERCEPTRON)
