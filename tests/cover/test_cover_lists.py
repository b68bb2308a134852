"""The semantics of each operator list format, compared with the upstream parsers."""

import json
from itertools import product

import pytest
import yaml
from models.ort_tools import parse_config
from onnxruntime.capi._pybind_state import get_all_operator_schema
from onnxruntime.tools.ort_format_model.types import FbsTypeInfo
from torchgen.selective_build.selector import SelectiveBuilder

from opconform.reference_impl.errors import RefusalError
from opconform.reference_impl.oplists.formats import parse_operator_list
from opconform.reference_impl.oplists.model import KernelRequirement, Runtime
from opconform.reference_impl.oplists.reduced_config import parse_reduced_config
from opconform.reference_impl.oplists.selected_operators import parse_selected_operators

ORT = Runtime.ONNXRUNTIME
TORCH = Runtime.PYTORCH
EXECUTORCH = Runtime.EXECUTORCH
NAMES = ["a::b", "a::b.o", "a::b.p", "a::b_", "a::bc"]


@pytest.fixture
def parse_upstream_config(tmp_path):
    def parse(text):
        (tmp_path / "config").write_text(text)
        return parse_config(tmp_path / "config", enable_type_reduction=True)

    return parse


def test_lines_accumulate_and_opsets_are_independent():
    config = parse_reduced_config("ai.onnx;11,12;Add\nai.onnx;12;Mul\n")
    assert config.keeps("ai.onnx", "Add", 11, 11) and config.keeps("ai.onnx", "Mul", 7, None)
    assert not config.keeps("ai.onnx", "Mul", 11, 11)
    assert not config.keeps("com.microsoft", "Add", 1, None)


def test_types_of_repeated_entries_are_merged():
    lines = [
        f'ai.onnx;13;Abs{{"inputs": {{"0": ["{type_name}"]}}}}'
        for type_name in ("int64_t", "int32_t")
    ]
    config = parse_reduced_config("\n".join(lines))
    is_included = [
        config.keeps("ai.onnx", "Abs", 13, None, type_name)
        for type_name in ("int64_t", "int32_t", "float")
    ]
    assert is_included == [True, True, False]


def test_irregular_whitespace_is_parsed_as_upstream_parses_it(parse_upstream_config):
    text = (
        " # a comment\r\n\r\n ai.onnx ; 11 , +12 ; Add , ,Mul,\r\n"
        'com.microsoft;1;Gelu, QLinearAdd {"inputs": {"0": ["int8_t", "uint8_t"]}} ,FastGelu\rx;1;'
    )
    upstream = {
        f"{domain};{opset};{name}"
        for domain, opsets in parse_upstream_config(text)[0].items()
        for opset, names in opsets.items()
        for name in filter(None, names)
    }
    assert {entry.text for entry in parse_reduced_config(text).entries} == upstream


def test_types_restrict_the_same_operators_as_the_upstream_filter(parse_upstream_config):
    keys = {(schema.domain or "ai.onnx", schema.name) for schema in get_all_operator_schema()}
    keys -= {("ai.onnx", "OneHot"), ("com.microsoft", "GatherPacked")}  # registered by tuples
    types = json.dumps({"inputs": {"0": ["float"], "1": ["float"]}, "outputs": {"0": ["float"]}})
    text = "".join(f"{domain};1;{name}{types}\n" for domain, name in keys)
    actual, upstream = parse_reduced_config(text), parse_upstream_config(text)[1]
    for (domain, name), type_name in product(keys, ("float", "double")):
        requirement = KernelRequirement(
            domain, name, 1, 1, None, (type_name, type_name), (type_name,)
        )
        is_included = actual.explain_gap(requirement, check_types=True) is None
        assert is_included == upstream.is_typed_registration_needed(domain, name, type_name), name


@pytest.mark.parametrize("operator", ["Abs", "Add", "DequantizeLinear", "Cos"])
def test_global_types_agree_with_the_upstream_filter(operator, parse_upstream_config):
    text = f"!globally_allowed_types; float ,std::string\nai.onnx;13;{operator}"
    actual, upstream = parse_reduced_config(text), parse_upstream_config(text)[1]
    for type_name in FbsTypeInfo.tensordatatype_to_string.values():
        needed = upstream.is_typed_registration_needed("ai.onnx", operator, type_name)
        assert actual.keeps("ai.onnx", operator, 13, None, type_name) == needed
        assert parse_reduced_config(f"!globally_allowed_types;{type_name}")


def test_overloads_agree_with_torchgen():
    choices = [None, {}, {"include_all_overloads": False}]
    for base_flags, overload_flags, include_all in product(choices, choices, (False, True)):
        operators = {
            name: flags
            for name, flags in (("a::b", base_flags), ("a::b.o", overload_flags))
            if flags is not None
        }
        text = yaml.safe_dump({"operators": operators, "include_all_operators": include_all})
        actual, upstream = parse_selected_operators(text), SelectiveBuilder.from_yaml_str(text)
        assert list(map(actual.keeps, NAMES)) == list(map(upstream.is_operator_selected, NAMES))


@pytest.mark.parametrize("name", NAMES)
def test_a_flat_list_agrees_with_torchgen(name):
    upstream = SelectiveBuilder.from_legacy_op_registration_allow_list({name}, True, False)
    actual = parse_selected_operators(f"- {name}")
    assert list(map(actual.keeps, NAMES)) == list(map(upstream.is_operator_selected, NAMES))


@pytest.mark.parametrize(
    "text",
    [
        "operators:\n  a::bc: &exact {include_all_overloads: no}\n  a::b: {<<: *exact}",
        "operators: {a::b: {}}\noperators: {a::bc: {}}",
        '\ufeff---\r\n"operators":\r\n\r\n  a::b :  {}  # why\r\n',
    ],
)
def test_yaml_is_read_as_torchgen_reads_it(text):
    actual, upstream = parse_operator_list(text, TORCH), SelectiveBuilder.from_yaml_str(text)
    assert list(map(actual.keeps, NAMES)) == list(map(upstream.is_operator_selected, NAMES))


ALIAS_BOMB = "debug_info:\n- &a0 [x]\n" + "".join(
    f"- &a{level + 1} [*a{level}, *a{level}]\n" for level in range(60)
)
MALFORMED = [
    (ORT, "# fine\nai.onnx;Add", 2, "expected domain;opset;Op"),
    (ORT, "ai.onnx;13;Add;Mul", 1, "expected domain;opset;Op"),
    (ORT, "ai.onnx;11-13;Add", 1, "opset numbers"),
    (ORT, "ai.onnx;13;Add # why", 1, "a comment needs its own line"),
    (ORT, "ai.onnx;13;Add Mul", 1, "commas alone"),
    (ORT, "\ufeffai.onnx;13;Add", 1, "byte-order mark"),
    (ORT, 'ai.onnx;13;Abs{"inputs": {"0": "float"}}', 1, "not JSON such as"),
    (ORT, 'ai.onnx;13;Abs{"inputs":' + "[" * 100_000, 1, "not JSON such as"),
    (ORT, "ai.onnx;13;Abs{}Neg", 1, "between an operator and a comma"),
    (ORT, "!globally_allowed_types;int64", 1, "'int64' is not one of"),
    (ORT, "!globally_allowed_types;bool\n" * 2, 2, "twice"),
    (ORT, "!globally_allowed_types;bool\nai.onnx;13;Abs{}", 2, "cannot be combined"),
    (ORT, "!no_ops", 1, "expected !globally"),
    (ORT, f"x;{','.join(map(str, range(1000)))};{'A,' * 1000}", 1, "at most 100,000"),
    (ORT, "operators: {}", 1, "a list for PyTorch or ExecuTorch"),
    (ORT, "aten::add;aten::mul", 1, "a list for PyTorch or ExecuTorch"),
    (TORCH, "#\n!globally_allowed_types;std::string", 2, "a list for ONNX Runtime"),
    (TORCH, "et_kernel_metadata: {a::b: [default]}", 1, "a list for ExecuTorch"),
    (TORCH, "operators: {}\noperator: {}", 2, "'operator' is not a key"),
    (TORCH, "operators:\n  a::b:\n", 2, "must be a mapping"),
    (TORCH, "operators:\n  a::b:\n    is_root_operator: 'true'", 3, "true or false"),
    (TORCH, "operators:\n  a::b: {name: a::c}", 2, "must repeat"),
    (TORCH, "operators:\n  a::b: {}\n  a::c:\xa0{}\n  a::d: {}", 3, "no-break space"),
    (TORCH, "```yaml\n- a::b\n```", 1, "Markdown fence"),
    (TORCH, "operators:\n\ta::b: {}", 2, "not tabs"),
    (TORCH, "operators:\n  a::b\x07: {}", 2, "control character"),
    (TORCH, "- a::b\n  a::c", 1, "for one name"),
    (TORCH, "[" * 1_000_000, 1, "deep|depth"),
    (TORCH, "- " * 30, 1, "more than 20 deep"),
    (TORCH, ALIAS_BOMB, 18, "counting aliases"),
    (TORCH, "operators: &self {<<: *self}", 1, "counting aliases"),
    (TORCH, "\na::b; a::c", 2, "only ; between names"),
    (TORCH, "a::b\na::c", 1, "only ; between names"),
    (TORCH, "words", 1, "expected `operators:`"),
    (EXECUTORCH, "- a::b", 1, "a flat list is PyTorch's"),
    (EXECUTORCH, "et_kernel_metadata:\n  a::b:\n  - Float", 3, "a key like v1/6"),
]


@pytest.mark.parametrize(
    ("runtime", "text", "line", "message"), MALFORMED, ids=range(len(MALFORMED))
)
def test_malformed_list_is_rejected_with_its_line_number(runtime, text, line, message):
    with pytest.raises(RefusalError, match=message) as rejection:
        parse_operator_list(text, runtime)
    assert rejection.value.line == line and len(str(rejection.value)) < 300
