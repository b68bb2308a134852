"""`cover` on ONNX models, compared with ONNX Runtime's config generator."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from models.ort_tools import (
    BUNDLED_MODELS,
    copy_bundled_models,
    generate_cover_config,
    generate_ort_config,
    parse_config,
    read_config_entries,
)
from onnx.parser import parse_model

from opconform.cover import cover
from opconform.reports.errors import UsageError

FUNCTION_HEADER = '<domain: "local", opset_import: ["": 17, "local": 1]>'
MODELS = {
    "subgraphs": """g (bool c, int64 n, double[2] x) => (double[2] y) {
        y = Loop(n, c, x) <body = b (i, go, v) => (again, w) {
            again = Identity(go)
            w = If(go) <then_branch = t () => (r) { r = Sqrt(v) },
                        else_branch = e () => (s) { s = Neg(v) }>
        }>
    }""",
    "local functions": f"""g (float[2] x) => (int32[2] y, double[2] z) {{
        y = local.Outer <to = 6> (x)
        z = local.Outer <to = 11> (x)
    }}
    {FUNCTION_HEADER} Outer <to> (a) => (c) {{ b = Cast <to: int = @to> (a)  c = local.Inner(b) }}
    {FUNCTION_HEADER} Inner (a) => (b) {{ b = Abs(a) }}
    {FUNCTION_HEADER} NeverCalled (a) => (b) {{ b = Tan(a) }}""",
    "a fixed body": "g (float[2] x) => (float[2] y) { y = HardSwish(x) }",
    "a body built for the node": """g (float[2,3] x, int64[2] t) => (float y) {
        y = SoftmaxCrossEntropyLoss(x, t)
    }""",
    "float16 without a kernel": "g (float16[2] x) => (float16[2] y) { y = Tanh(x) }",
    "contrib types": """g (float[2] x) => (float[2] y) {
        h = com.microsoft.Gelu(x)
        s = Sigmoid(h)
        y = Identity(s)
    }""",
    "a contrib body, upcast": "g (float16[2] x) => (float16[2] y) { y = com.microsoft.Gelu(x) }",
    "contrib bodies": """g (double[2] x) => (double[2] y, double[2] z) {
        y = com.microsoft.QuickGelu(x)
        z = com.microsoft.FastGelu(x, x)
    }""",
    "a contrib operator without a body, upcast": """g (float16[2] x) => (float16[2] y) {
        y = com.microsoft.BiasGelu(x, x)
    }""",
    "a domain not imported": "g (float[2] x) => (float[2] y) { y = ai.onnx.ml.Binarizer(x) }",
    "a function named as an operator": """g (float[2] x) => (float[2] y) { y = HardSwish(x) }
    <domain: "", opset_import: ["": 17]> HardSwish (a) => (b) { b = Neg(a) }""",
    "a function named as a deprecated operator": """g (float[2] x) => (float[2] y) { y = Scale(x) }
    <domain: "", opset_import: ["": 17]> Scale (a) => (b) { b = Neg(a) }""",
    "unsorted": "g (float[2] x) => (float[2] y) { y = Abs(b)  b = Exp(a)  a = Neg(x) }",
    "constants and OneHot": """g (int64[2] i) => (float[2,3] y) {
        depth = Constant <value_int = 3> ()
        values = Constant <value = float[2] {0, 1}> ()
        y = OneHot(i, depth, values)
    }""",
}
DENSE_LAYER = """g (float[2,8] x) => (float[2,8] y) <float[8] b = {1, 2, 3, 4, 5, 6, 7, 8}> {
    product = MatMul(x, w)  total = Add(product, b)  y = Relu(total)
}"""


pytestmark = pytest.mark.usefixtures("use_temporary_directory")


def build_model(text, opset=17):
    imports = f'"": {opset}, "local": 1, "com.microsoft": 1'
    return parse_model(f"<ir_version: 10, opset_import: [{imports}]> {text}")


def save_model(text, opset=17):
    onnx.save(build_model(text, opset), "model.onnx")
    return "model.onnx"


def save_unary_model(operator, type_name="float", opset=17):
    return save_model(f"g ({type_name}[2] x) => ({type_name}[2] y) {{ y = {operator}(x) }}", opset)


def check_list(text, model, **options):
    Path("list.config").write_text(text)
    return cover("list.config", [model], **options)


def get_missing_reasons(text, model, **options):
    return [missing.reason for missing in check_list(text, model, **options).missing]


def assert_configs_agree(model, directory):
    expected = read_config_entries(generate_ort_config(directory / model, directory))
    assert read_config_entries(generate_cover_config(model, directory)) == expected != set(), model


def test_bundled_models_agree_with_the_generator(tmp_path):
    models = list(copy_bundled_models(tmp_path))
    assert len(models) >= 30
    for model in models:
        assert_configs_agree(model, tmp_path)
        coverage = cover("ort.config", [str(model)])
        assert coverage.covered and not coverage.unused


def test_model_for_a_training_build_is_rejected():
    with pytest.raises(UsageError, match="Gradient, which ONNX Runtime"):
        check_list(
            "#", str(next(path for path in BUNDLED_MODELS if "gradient" in path.parent.name))
        )


@pytest.mark.parametrize("name", MODELS)
def test_expanded_nodes_agree_with_the_generator(name, tmp_path):
    assert_configs_agree(save_model(MODELS[name]), tmp_path)
    assert parse_config("cover.config", True)[0] == parse_config("ort.config", True)[0]


def test_a_body_whose_operators_have_changed_is_not_expanded(tmp_path):
    assert_configs_agree(save_unary_model("Elu", "float16", opset=22), tmp_path)


def test_float16_between_upcast_nodes_agrees_with_the_generator(tmp_path):
    body = "a = Tanh(x)  b = Transpose(a)  y = Tanh(b)"
    model = save_model(f"g (float16[2,2] x) => (float16[2,2] y) {{ {body} }}")
    assert_configs_agree(model, tmp_path)


def test_float16_that_the_runtime_cannot_load_needs_both_types(tmp_path):
    body = "a = Tanh(x)  b = Transpose(a)  y = local.Mine(b)"
    model = save_model(f"g (float16[2,2] x) => (float16[2,2] y) {{ {body} }}")
    expected = {f"ai.onnx;13;Transpose inputs0 {name}" for name in ("float", "MLFloat16")}
    assert expected < read_config_entries(generate_cover_config(model, tmp_path))
    assert "All count as needed" in check_list("#", model).notes[1]


def test_as_ort_agrees_with_the_generator(tmp_path):
    (model,) = (path for path in BUNDLED_MODELS if "squeezenet" in path.name)
    actual = read_config_entries(generate_cover_config(model, tmp_path, as_ort=True))
    assert actual == read_config_entries(generate_ort_config(model, tmp_path, "all"))
    assert "com.microsoft;1;FusedConv" in actual


def test_optimizer_adds_operators_and_needs_no_weights(tmp_path):
    model = build_model(DENSE_LAYER)
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones((8, 8), "f"), "w"))
    onnx.save(model, "model.onnx", save_as_external_data=True, location="w", size_threshold=99)
    (tmp_path / "w").unlink()
    list_text = "ai.onnx;14;MatMul,Add,Relu"
    assert check_list(list_text, "model.onnx").covered
    coverage = check_list(list_text, "model.onnx", optimize="extended")
    assert [missing.operator for missing in coverage.missing] == [
        "ai.onnx;13;Gemm",
        "com.microsoft;1;FusedGemm",
    ]
    assert not coverage.unused and "zeros" in coverage.notes[0]


def test_load_error_includes_the_runtime_message():
    with pytest.raises(UsageError, match=r"does not load in ONNX Runtime.*Sqrt"):
        check_list("#", save_unary_model("Sqrt", "int32"), optimize="basic")


@pytest.mark.parametrize(
    ("opset", "list_text", "covered"),
    [
        (13, 13, True),
        (13, 14, False),
        (17, 14, True),
        (14, 99, True),
        (12, 6, True),
        (12, 5, False),
    ],
)
def test_listed_opset_must_be_in_the_kernel_range(opset, list_text, covered):
    coverage = check_list(f"ai.onnx;{list_text};Relu", save_unary_model("Relu", opset=opset))
    assert (coverage.covered, not coverage.unused) == (covered, covered)


def test_a_kernel_that_spans_versions_needs_one_entry(tmp_path):
    cast = "g (float[2] x) => (int32[2] y) { y = Cast <to = 6> (x) }"
    onnx.save(build_model(cast, 7), "old.onnx")
    check_list("#", save_model(cast, 9))
    cover("list.config", ["old.onnx", "model.onnx"], write="new.config")
    assert read_config_entries(tmp_path / "new.config") == {"ai.onnx;9;Cast"}
    assert cover("new.config", ["old.onnx"]).covered


def test_types_are_checked_unless_the_build_ignores_them():
    list_text, model = (
        'ai.onnx;13;Abs{"inputs": {"0": ["float"]}}',
        save_unary_model("Abs", "double"),
    )
    assert get_missing_reasons(list_text, model) == [
        "double of input 0 is not among its listed types"
    ]
    assert check_list(list_text, model, ignore_types=True).covered


@pytest.mark.parametrize("first", ['Abs{"inputs": {"0": ["int64_t"]}}', "Abs"])
def test_type_that_the_upstream_parser_drops_is_missing(first):
    list_text = f'ai.onnx;13;{first}\nai.onnx;13;Abs{{"inputs": {{"0": ["int32_t"]}}}}'
    (reason,) = get_missing_reasons(list_text, save_unary_model("Abs", "int64"))
    assert "keeps only the types on line 2" in reason
    upstream_filter = parse_config("list.config", True)[1]
    assert not upstream_filter.is_typed_registration_needed("ai.onnx", "Abs", "int64_t")


@pytest.mark.parametrize(
    ("operator", "type_name", "covered"),
    [
        ("Abs", "float", True),
        ("Abs", "int64", False),
        ("Neg", "int64", True),  # kept for arithmetic on shapes
        ("Max", "int64", True),  # required by the kernel itself
        ("Cos", "double", False),  # registered by type, though it takes no types of its own
        ("Identity", "double", True),
        ("Not", "bool", True),
    ],
)
def test_globally_allowed_types(operator, type_name, covered):
    list_text, model = (
        f"!globally_allowed_types;float\nai.onnx;17;{operator}",
        save_unary_model(operator, type_name),
    )
    assert check_list(list_text, model, write="new.config").covered == covered
    assert cover("new.config", [model]).covered and parse_config("new.config", True)


def test_a_custom_operator_needs_no_entry_and_hides_the_types_after_it():
    model = save_model(
        "g (float[2] x) => (int64[1] y) { a = local.Mine(x)  b = Abs(a)  y = Shape(b) }"
    )
    coverage = check_list("ai.onnx;17;Abs,Shape\nlocal;1;Mine", model)
    assert coverage.covered and not coverage.unused and "local;1;Mine" in coverage.notes[-1]
    (reason,) = get_missing_reasons('ai.onnx;17;Shape,Abs{"inputs": {"0": ["float"]}}', model)
    assert "the model leaves open" in reason


def test_value_in_a_function_shadows_an_outer_value():
    function = f"{FUNCTION_HEADER} F (a) => (b) {{ x = local.Mine(a)  b = Abs(x) }}"
    model = save_model(f"g (float[2] x) => (float[2] y) {{ y = local.F(x) }} {function}")
    assert not check_list('ai.onnx;17;Abs{"inputs": {"0": ["float"]}}', model).covered


def test_one_hot_keeps_only_the_triples_that_its_types_name():
    model = save_model(MODELS["constants and OneHot"])
    assert check_list(
        'ai.onnx;11;OneHot{"custom": [["int64_t", "float", "int64_t"]]}', model
    ).covered
    assert not check_list('ai.onnx;11;OneHot{"inputs": {"0": ["int64_t"]}}', model).covered


@pytest.mark.parametrize(
    ("operator", "type_name", "opset"),
    [
        ("RandomUniformLike", "float", 22),
        ("Upsample", "float", 13),
        ("Scale", "float", 17),
        ("Sum", "float", 5),
        ("Relu", "int16", 14),
        ("Sigmoid", "bfloat16", 17),
        ("com.microsoft.Gelu", "double", 17),  # its body has an Erf
        ("com.microsoft.Rfft", "float", 17),
    ],
)
def test_no_list_covers_what_the_full_runtime_cannot_load(operator, type_name, opset):
    model = save_unary_model(operator, type_name, opset)
    with pytest.raises(Exception, match="ONNXRuntimeError"):
        onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    with pytest.raises(UsageError, match="has no CPU kernel, so no list can cover it"):
        check_list("!no_ops_specified_means_all_ops_are_required", model)


@pytest.mark.parametrize(
    ("node", "type_name", "needed"),
    [
        ("Relu(a)", "float", {"ai.onnx;14;Relu"}),
        ("Tanh(a)", "float16", {"ai.onnx;13;Tanh", "ai.onnx;13;Cast"}),
        (
            "com.microsoft.BiasGelu(x, a)",
            "float16",
            {"com.microsoft;1;BiasGelu", "ai.onnx;13;Cast"},
        ),
    ],
)
def test_unknown_type_after_a_custom_operator_still_finds_a_kernel(node, type_name, needed):
    model = save_model(
        f"g ({type_name}[2] x) => ({type_name}[2] y) {{ a = local.Mine(x)  y = {node} }}"
    )
    assert {requirement.operator for requirement in check_list("#", model).needed} == needed


def test_kernel_that_fails_to_initialize_in_a_probe_is_still_required():
    node = 'y = com.microsoft.FusedGemm <activation = "Unheard"> (x, x)'
    model = save_model(f"g (float16[2,2] x) => (float16[2,2] y) {{ {node} }}")
    assert check_list("ai.onnx;13;Cast\ncom.microsoft;1;FusedGemm", model).covered


def test_a_domain_that_only_a_function_imports_gets_the_newest_opset(tmp_path):
    text = """<ir_version: 10, opset_import: ["local": 1]>
        g (float[2] x) => (float[2] y) { y = local.F(x) }
        <domain: "local", opset_import: ["": 11]> F (a) => (b) { b = Relu(a) }"""
    onnx.save(parse_model(text), "model.onnx")
    assert_configs_agree("model.onnx", tmp_path)
    assert not check_list("ai.onnx;6;Relu", "model.onnx").covered


@pytest.mark.parametrize("optimize", [None, "basic"])
@pytest.mark.parametrize("output", ["write", "json", "junit"])
def test_no_output_may_be_external_data(output, optimize):
    model = build_model(DENSE_LAYER)
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones((8, 8), "f"), "w"))
    Path("in").mkdir()
    onnx.save(model, "in/model.onnx", save_as_external_data=True, location="w", size_threshold=99)
    weights = Path("in/w").read_bytes()
    with pytest.raises(UsageError, match="would overwrite the external data of in/model"):
        check_list("#", "in/model.onnx", optimize=optimize, **{output: "in/../in/w"})
    assert Path("in/w").read_bytes() == weights


def test_no_output_may_be_missing_external_data_of_a_function():
    function = f"{FUNCTION_HEADER} F () => (b) {{ b = Constant <value = float[2] {{0, 1}}> () }}"
    model = build_model(f"g () => (float[2] y) {{ y = local.F() }} {function}")
    tensor = model.functions[0].node[0].attribute[0].t
    tensor.data_location = tensor.EXTERNAL
    tensor.external_data.add(key="location", value="w")
    Path("model.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(UsageError, match="would overwrite the external data"):
        check_list("#", "model.onnx", json="w")


def test_directive_makes_an_empty_list_include_all_operators():
    line = "!no_ops_specified_means_all_ops_are_required\n"
    assert "not reduced" in check_list(line, save_unary_model("Abs")).notes[0]
    assert check_list(line, "model.onnx").covered
    assert not check_list(f"{line}ai.onnx;13;Neg", "model.onnx").covered


def test_only_unknown_operator_names_get_a_suggestion():
    coverage = check_list(
        "ai.onnx;14;Reul,Selu,softmax,Whatever\nai.onx;14;Tanh", save_unary_model("Relu")
    )
    assert {unused.entry: unused.suggestion for unused in coverage.unused} == {
        "ai.onnx;14;Reul": "ai.onnx;Relu",
        "ai.onnx;14;Selu": None,
        "ai.onnx;14;softmax": "ai.onnx;Softmax",
        "ai.onnx;14;Whatever": None,
        "ai.onx;14;Tanh": "ai.onnx;Tanh",
    }


def test_exponentially_expanding_functions_are_memoized():
    levels = (
        f"F{level} (a) => (c) {{ b = local.F{level + 1}(a)  c = local.F{level + 1}(b) }}"
        for level in range(50)
    )
    functions = "".join(
        f"{FUNCTION_HEADER} {function}" for function in (*levels, "F50 (a) => (b) { b = Abs(a) }")
    )
    model = save_model(f"g (float[2] x) => (float[2] y) {{ y = local.F0(x) }} {functions}")
    assert check_list("ai.onnx;13;Abs", model).covered


@pytest.mark.parametrize(
    ("body", "opset", "message"),
    [
        (
            f"y = local.F(x) }} {FUNCTION_HEADER} F (a) => (b) {{ b = local.F(a)",
            17,
            "more than 64 deep",
        ),
        ("y = Abs(a)  a = Abs(y)", 17, "has a cycle"),
        ("y = Nonesuch(x)", 17, "uses ai.onnx;17;Nonesuch"),
        (
            'y = Mish(x) } <domain: "", opset_import: ["": 17]> Mish (a) => (b) { b = Neg(a)',
            17,
            "uses ai.onnx;17;Mish",
        ),
        ("y = other.Abs(x)", 17, "imports no opset"),
        ("y = Abs(x)", 99, "imports ai.onnx opset 99"),
    ],
)
def test_model_that_no_build_can_load_is_rejected(body, opset, message):
    with pytest.raises(UsageError, match=message):
        check_list("#", save_model(f"g (float[2] x) => (float[2] y) {{ {body} }}", opset))
