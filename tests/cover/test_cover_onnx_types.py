"""Type reduction of ONNX Runtime kernels whose registration does not name their input's type."""

from pathlib import Path

import onnx
import pytest
from models.ort_tools import parse_config
from onnx.parser import parse_model

from opconform.cover import cover
from opconform.reference_impl.oplists.kernel_types import CPP_TYPES

ENCODER = 'y = ai.onnx.ml.LabelEncoder <keys_strings = ["a"], values_int64s = [1]> (x)'
MATMUL_UINT32 = "(uint32[2,2] x) => (uint32[2,2] y) { y = MatMul(x, x) }"
DEQUANTIZE_INT4 = "(int4[2] x, float s) => (float[2] y) { y = DequantizeLinear(x, s) }"
# Each graph has the type string of its kernel's registration in ONNX Runtime's source.
TYPED_KERNELS = {
    "ai.onnx.ml;LabelEncoder;string_int64": f"(string[2] x) => (int64[2] y) {{ {ENCODER} }}",
    "ai.onnx.ml;DictVectorizer;string_float": """(map(string, float) x) => (float[1,1] y) {
        y = ai.onnx.ml.DictVectorizer <string_vocabulary = ["a"]> (x) }""",
    "ai.onnx;Dropout;float_float": "(float[2] x) => (float[2] y) { y = Dropout(x) }",
    "com.microsoft;GatherBlockQuantized;uint8_t, int64_t": """
        (uint8[2,16] x, int64[1] i, float[2,1] s) => (float[1,16] y) {
        y = com.microsoft.GatherBlockQuantized(x, i, s) }""",
    "ai.onnx;DequantizeLinear;Int4x2": DEQUANTIZE_INT4,
    "com.microsoft;DequantizeLinear;Int4x2": DEQUANTIZE_INT4.replace("= ", "= com.microsoft."),
    "ai.onnx;MatMul;int32_t": MATMUL_UINT32,
    "com.microsoft;ExpandDims;float": """(int64[2] x, int32 a) => (int64[1,2] y) {
        y = com.microsoft.ExpandDims(x, a) }""",
    "com.microsoft;Tokenizer;string": """(string[2] x) => (string[2,1] y) {
        y = com.microsoft.Tokenizer(x) }""",
}


pytestmark = pytest.mark.usefixtures("use_temporary_directory")


def check_list(text, graph, **options):
    imports = '"": 21, "ai.onnx.ml": 2, "com.microsoft": 1, "local": 1'
    onnx.save(parse_model(f"<ir_version: 10, opset_import: [{imports}]> g {graph}"), "model.onnx")
    Path("list").write_text(text)
    return cover("list", ["model.onnx"], **options)


def is_registered(config, registration):
    type_filter = parse_config(config, enable_type_reduction=True)[1]
    return not type_filter or type_filter.is_typed_registration_needed(*registration.split(";"))


@pytest.mark.parametrize("registration", TYPED_KERNELS)
@pytest.mark.parametrize("types", ["uint32_t,int64_t", ",".join(CPP_TYPES.values())], ids=len)
def test_global_types_agree_with_the_filter_on_the_real_type_string(registration, types):
    domain, operator, _ = registration.split(";")
    text = f"!globally_allowed_types;{types}\n{domain};1,2,13,21;{operator}"
    coverage = check_list(text, TYPED_KERNELS[registration], write="new")
    assert coverage.covered == is_registered("list", registration)
    assert is_registered("new", registration) and cover("new", ["model.onnx"]).covered


@pytest.mark.parametrize(
    ("registration", "input_type"),
    [("ai.onnx;MatMul;int32_t", "uint32_t"), ("ai.onnx;DequantizeLinear;Int4x2", "int4")],
)
def test_an_operators_types_must_include_the_real_type_string(registration, input_type):
    text = f'ai.onnx;21;{registration.split(";")[1]}{{"inputs": {{"0": ["{input_type}"]}}}}'
    (missing,) = check_list(text, TYPED_KERNELS[registration], write="new").missing
    assert registration.split(";")[2] in missing.reason and not is_registered("list", registration)
    assert is_registered("new", registration) and cover("new", ["model.onnx"]).covered


def test_types_without_the_filtered_input_break_the_build_script():
    coverage = check_list('ai.onnx;21;MatMul{"outputs": {"0": ["int32_t"]}}', MATMUL_UINT32)
    assert "has types, but none of input 0" in coverage.missing[0].reason
    with pytest.raises(RuntimeError, match="input 0"):
        is_registered("list", "ai.onnx;MatMul;int32_t")


@pytest.mark.parametrize(
    ("operator", "graph", "is_covered"),
    [
        # These reduce their types in C++, although they take no types in a list.
        ("Mod", "(int32[2] x) => (int32[2] y) { y = Mod(x, x) }", False),
        ("IsInf", "(float[2] x) => (bool[2] y) { y = IsInf(x) }", False),
        ("EyeLike", "(float[2,2] x) => (double[2,2] y) { y = EyeLike <dtype = 11> (x) }", False),
        # The registration of these names no type, and their C++ keeps the one that they need.
        ("Tan", "(float[2] x) => (float[2] y) { y = Tan(x) }", True),
        ("Conv", "(float[1,1,1] x) => (float[1,1,1] y) { y = Conv(x, x) }", True),
        ("Gather", "(string[2] x, int64 i) => (string y) { y = Gather(x, i) }", True),
        # The input's type is not known, so neither is the kernel.
        ("Cos", "(float[2] x) => (float[2] y) { a = local.F(x) b = Cos(a) y = local.F(b) }", False),
    ],
)
def test_global_types_remove_only_kernels_that_are_reduced(operator, graph, is_covered):
    types = "float,bool" if operator == "Cos" else "double,bool"
    coverage = check_list(f"!globally_allowed_types;{types}\nai.onnx;21;{operator}", graph)
    assert coverage.covered == is_covered
    assert cover("list", ["model.onnx"], ignore_types=True).covered
