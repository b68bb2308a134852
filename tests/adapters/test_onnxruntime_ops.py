"""The operator backend of ONNX Runtime, on its own operators and on a library with faults."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from paths import ROOT

import opconform
from opconform.adapters.native import build_shared_library, find_compiler
from opconform.adapters.onnxruntime.ops import documentation, registry
from opconform.adapters.onnxruntime.ops.examples import read_examples
from opconform.adapters.onnxruntime.ops.schemas import build_schema
from opconform.fuzz.operators.calls import Call, Fill, Operand
from opconform.fuzz.operators.declared_types import conform_call
from opconform.fuzz.operators.size_expressions import evaluate_size, is_size_expression
from opconform.reports.errors import UsageError

CPU = "CPUExecutionProvider"
INJECTED_FAULTS = {
    "test::SkipsLast": {("ops.memory", "uninitialised memory")},
    "test::WritesPast": {("ops.memory", "write past its own tensor")},
    "test::TrapsOnEmpty": {("ops.survives", "died")},
    "test::Folds": {("ops.optimization", "result")},
}


def check_operators(*libraries, **keywords):
    return opconform.check_operators(*libraries, runtime="onnxruntime", jobs=1, **keywords)


def list_failures(report, operator):
    results = [result for result in report.results if result.subject == operator]
    return [(result.rule, failure) for result in results for failure in result.failures]


def get_result(report, rule_id, operator):
    (result,) = [
        item for item in report.results if (item.rule, item.subject) == (rule_id, operator)
    ]
    return result


@pytest.fixture(scope="module")
def library_report():
    if not find_compiler():
        pytest.skip("it needs a C++ compiler")
    source = ROOT / "tests/operator_corpus/onnxruntime_ops.cpp"
    rules = ["ops.survives", "ops.memory", "ops.optimization"]
    return check_operators(build_shared_library(source, ["-std=c++17"]), cases=30, rule=rules)


@pytest.fixture(scope="module")
def built_in_report():
    operators = [
        "ai.onnx::Unique",
        "NonZero",
        "MeanVarianceNormalization",
        "Celu",
        "If",
        "MatMulNBits",
    ]
    rules = ["ops.survives", "ops.fake", "ops.reference"]
    return check_operators(op=[*operators, "RandomUniform*"], rule=rules)


@pytest.mark.parametrize("operator", INJECTED_FAULTS)
def test_injected_fault_has_standalone_reproducer(library_report, operator):
    failures = list_failures(library_report, operator)
    assert {(rule_id, failure.what) for rule_id, failure in failures} == INJECTED_FAULTS[operator]
    assert all("helper.make_node" in failure.repro and not failure.note for _, failure in failures)


def test_out_of_bounds_read_is_found(library_report):
    assert {rule_id for rule_id, _ in list_failures(library_report, "test::ReadsPast")} == {
        "ops.memory"
    }


def test_correct_custom_operator_passes(library_report):
    results = [result for result in library_report.results if result.subject == "test::Correct"]
    assert [result.status for result in results] == ["passed"] * 3


def test_reproducer_fails_only_for_faulty_operator(library_report):
    (_, failure), *_ = list_failures(library_report, "test::Folds")
    scripts = failure.repro.replace("'Folds'", "'Correct'"), failure.repro
    source = "print('passed')\n".join(scripts)
    process = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True)
    assert (process.returncode, process.stdout) == (1, "passed\n")
    assert "AssertionError" in process.stderr


@pytest.mark.parametrize(
    ("operator", "rule_id", "text"),
    [
        ("ai.onnx::Unique", "ops.survives", "signal 6"),
        ("ai.onnx::NonZero", "ops.fake", "from shape inference"),
        ("ai.onnx::MeanVarianceNormalization", "ops.reference", "nan"),
    ],
)
def test_known_fault_of_runtime_is_found(built_in_report, operator, rule_id, text):
    failures = get_result(built_in_report, rule_id, operator).failures
    assert any(text in failure.actual and not failure.note for failure in failures)


def test_function_body_that_reference_contradicts_is_no_specification(built_in_report):
    """The body of `Celu` differs from its formula, and from the kernel, for a negative `alpha`."""
    assert get_result(built_in_report, "ops.reference", "ai.onnx::Celu").status == "passed"


def test_crashes_in_shared_code_have_one_cause(built_in_report):
    causes = [
        {failure.cause for _, failure in list_failures(built_in_report, f"ai.onnx::{name}")}
        for name in ("RandomUniform", "RandomUniformLike", "Unique")
    ]
    assert causes[0] == causes[1] != causes[2]
    assert all(cause.startswith("SIGABRT") for cause in set().union(*causes))


def test_documented_shapes_give_valid_calls(built_in_report):
    assert (
        get_result(built_in_report, "ops.survives", "com.microsoft::MatMulNBits").reached["valid"]
        >= 50
    )


def test_operator_with_subgraph_is_unsupported(built_in_report):
    result = get_result(built_in_report, "ops.survives", "ai.onnx::If")
    assert (result.status, "graph" in result.reason) == ("unsupported", True)


def test_fallback_to_cpu_is_not_checked():
    """The wheel's second provider takes no standard operator."""
    report = check_operators(op="ai.onnx::Relu", device="azure", reference="cpu")
    assert {result.status for result in report.results} == {"unsupported"}
    assert "fall back to the CPU" in get_result(report, "ops.survives", "ai.onnx::Relu").reason


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"device": "nonesuch"}, "no execution provider 'nonesuch'.*CPUExecutionProvider"),
        ({"tag": "core"}, "no tags"),
        ({"reference": "numpy"}, "--reference takes cpu"),
    ],
)
def test_bad_selection_is_usage_error(keywords, message):
    with pytest.raises(UsageError, match=message):
        check_operators(**keywords)


def test_nodes_of_model_become_examples(tmp_path):
    node = helper.make_node("Reshape", ["x", "shape"], ["y"], allowzero=1)
    inputs = [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, ["batch", 3])]
    shape = numpy_helper.from_array(np.array([3, -1]), "shape")
    graph = helper.make_graph([node], "graph", inputs, [onnx.ValueInfoProto(name="y")], [shape])
    onnx.save(helper.make_model(graph), tmp_path / "model.onnx")
    definitions = {"ai.onnx::Reshape": registry.build_definition("", "Reshape", CPU)}
    (call,) = read_examples([str(tmp_path / "model.onnx")], definitions)
    assert call.arguments == {
        "data": Operand("float32", (2, 3)),
        "shape": Operand("int64", (2,), Fill("given", values=(3, -1))),
        "allowzero": 1,
    }
    with pytest.raises(UsageError, match="takes an ONNX model"):
        read_examples([__file__], definitions)


def test_changed_dtype_spreads_to_its_type_variable():
    schema = build_schema(registry.build_definition("", "Add", CPU))
    parent = Call(schema.name, dict.fromkeys("AB", Operand("float32", (2,))))
    for dtype, expected in (("float64", "float64"), ("complex64", "float32")):
        call = conform_call(schema, parent.with_argument("B", Operand(dtype, (2,))), parent)
        assert [operand.dtype for operand in call.operands.values()] == [expected] * 2


def test_shapes_and_definitions_are_read_from_descriptions():
    text = (
        "Has size (M x C/group x k1 ... x kn), where blocks = ceil(K / size) at most (see below)."
    )
    assert documentation.parse_shapes(text) == (("M", "C/group", "k1"),)
    assert documentation.parse_definitions(text) == (("blocks", "ceil(K / size)"),)
    assert evaluate_size("ceil(K / size)", {"K": 33, "size": 16}.__getitem__) == 3
    assert not is_size_expression("open('file')")
