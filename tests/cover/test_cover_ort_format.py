"""`cover` on `.ort` models from ONNX Runtime's converter, compared with its config generator."""

from pathlib import Path

import pytest
from models.ort_tools import (
    convert_to_ort,
    create_config_from_models,
    generate_cover_config,
    read_config_entries,
)
from test_cover_onnx import MODELS, check_list, get_missing_reasons, save_model

from opconform.reports.errors import UsageError

pytestmark = pytest.mark.usefixtures("use_temporary_directory")
CONVOLUTION = """g (float[1,1,2,2] x) => (float[1,1,2,2] y) <float[1,1,1,1] w = {2}> {
    c = Conv(x, w)  y = Relu(c)
}"""
SEQUENCE = """g (double[4] x) => (double[?] y) {
    parts = SplitToSequence(x)  clipped = ConcatFromSequence <axis = 0> (parts)
    y = Clip(clipped, , )
}"""


def save_ort_model(text, **options):
    return str(convert_to_ort(save_model(text), Path.cwd(), **options))


@pytest.mark.parametrize(
    ("text", "level"),
    [
        (MODELS["subgraphs"], "disable"),
        (MODELS["local functions"], "disable"),
        (MODELS["a contrib body, upcast"], "disable"),
        (MODELS["constants and OneHot"], "disable"),
        (SEQUENCE, "disable"),
        (CONVOLUTION, "all"),
    ],
    ids=["subgraphs", "functions", "float16", "one-hot", "sequence", "fused"],
)
def test_written_config_agrees_with_the_generator(tmp_path, text, level):
    model, expected_config = save_ort_model(text, level=level), tmp_path / "ort.config"
    create_config_from_models([Path(model)], expected_config, enable_type_reduction=True)
    actual = read_config_entries(generate_cover_config(model, tmp_path))
    assert actual == read_config_entries(expected_config) != set()
    coverage = check_list(expected_config.read_text(), model)
    assert coverage.covered and not coverage.unused and not coverage.notes


def test_opsets_and_types_in_a_subgraph_are_checked():
    model = save_ort_model(MODELS["subgraphs"])
    template = "ai.onnx;16;Loop,If,Identity\nai.onnx;13;Neg\nai.onnx;{}"
    assert check_list(template.format("17;Sqrt"), model).covered
    for entry, expected in (("6;Sqrt", "opset"), ('13;Sqrt{"inputs": {"0": ["float"]}}', "double")):
        (reason,) = get_missing_reasons(template.format(entry), model)
        assert expected in reason


def test_saved_optimizations_are_needed_only_if_the_build_applies_them():
    model = save_ort_model(CONVOLUTION, level="all", style="Runtime")
    coverage = check_list("ai.onnx;17;Conv,Relu", model)
    assert coverage.covered and "com.microsoft;1;FusedConv" in coverage.notes[0]
    (missing,) = check_list("ai.onnx;17;Conv,Relu", model, optimize="all").missing
    assert missing.operator == "com.microsoft;1;FusedConv"


def test_every_truncation_is_rejected():
    content = Path(save_ort_model(CONVOLUTION)).read_bytes()
    for length in range(8, len(content) - 3, 97):
        Path("short.ort").write_bytes(content[:length])
        with pytest.raises(UsageError, match="is truncated or corrupt"):
            check_list("ai.onnx;17;Conv,Relu", "short.ort")
