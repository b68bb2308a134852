"""The `cover` command, on programs that PyTorch and ExecuTorch exported."""

import json
import random
import shutil
import zipfile
from pathlib import Path
from xml.etree import ElementTree

import onnx
import pytest
import yaml
from executorch.codegen.tools.gen_selected_op_variants import write_selected_op_variants
from paths import TESTS_DIRECTORY
from torchgen.selective_build.selector import SelectiveBuilder

from opconform.cover import cover
from opconform.reports.errors import UsageError

MODELS = TESTS_DIRECTORY / "models"
SQUEEZENET = next(Path(onnx.__file__).parent.rglob("*squeezenet.onnx"))
PERCEPTRON_OPERATORS = "aten::linear;aten::relu;aten::add.Tensor"


@pytest.fixture(autouse=True)
def _copy_models(tmp_path, monkeypatch):
    for path in [*MODELS.glob("*.pt[2e]"), *MODELS.glob("*.yaml"), SQUEEZENET]:
        shutil.copy(path, tmp_path)
    monkeypatch.chdir(tmp_path)


def check_list(text, *models, **options):
    Path("list").write_text(text)
    return cover("list", models, **options)


def get_missing_reasons(coverage):
    return {missing.operator: missing.reason for missing in coverage.missing}


def make_command_without(*modules):
    """Return Python arguments that run `opconform cover` with `modules` unimportable."""
    hide = f"import sys; sys.modules.update(dict.fromkeys({modules}))"
    return "-c", f"{hide}; from opconform.cli import main; main()", "cover"


def test_missing_operator_is_reported_in_terminal_json_and_junit(cli):
    list_text = "aten::linear;aten::reul;aten::add"
    outcome = cli(
        "cover", list_text, "perceptron.pt2", "--json", "report.json", "--junit", "junit.xml"
    )
    assert (outcome.exit_code, outcome.stderr) == (1, "")
    assert "aten::reul (line 1): did you mean aten::relu?" in outcome.stdout
    assert "MISSING aten::relu: not in the list\n        needed by perceptron.pt2" in outcome.stdout
    assert "NOT COVERED: 2 of 3 operators missing" in outcome.stdout
    assert (outcome.report["format"], outcome.report["covered"], outcome.report["list"]) == (
        1,
        False,
        list_text,
    )
    assert "aten::add does not admit it" in outcome.report["missing"][0]["reason"]
    (suite,) = ElementTree.parse("junit.xml").getroot()
    assert (suite.get("tests"), suite.get("failures")) == ("3", "2")
    assert [case.get("name") for case in suite if len(case)] == ["aten::add.Tensor", "aten::relu"]


@pytest.mark.parametrize(
    "arguments", [(PERCEPTRON_OPERATORS, "perceptron.pt2"), ("branches.yaml", "branches.pte")]
)
def test_exported_programs_need_no_runtime(python, arguments):
    outcome = python(
        *make_command_without("torch", "torchgen", "executorch", "flatbuffers", "onnx"), *arguments
    )
    assert outcome.exit_code == 0 and outcome.stdout.startswith("COVERED")


def test_a_missing_package_gets_its_pip_command(python):
    outcome = python(*make_command_without("onnxruntime"), "branches.yaml", SQUEEZENET.name)
    assert outcome.exit_code == 2 and outcome.stderr.endswith("run `pip install onnxruntime`\n")


def test_malformed_line_exits_2_with_its_line_number(cli):
    Path("list").write_text("operators:\n  aten::relu: \x1b[31m")
    outcome = cli("cover", "list", "perceptron.pt2")
    assert (outcome.exit_code, outcome.stdout) == (2, "")
    assert outcome.stderr.startswith("opconform: list:2: not YAML")


def test_text_from_files_is_escaped(cli):
    name = "<a>\x1b[31m[bold]&.pt2"
    shutil.copy("perceptron.pt2", name)
    Path("list").write_text('- "a::\\e[2J[red]"')
    outcome = cli("cover", "list", name, "--junit", "junit.xml")
    assert "\x1b" not in outcome.stdout and r"a::\x1b[2J[red]" in outcome.stdout
    assert ElementTree.parse("junit.xml").getroot()[0].get("name") == r"<a>\x1b[31m[bold]&.pt2"


def test_operators_in_subgraphs_and_in_arguments_are_required():
    coverage = cover("aten::sum;aten::cat", ["branches.pt2", "custom.pt2", "perceptron.pt2"])
    models_by_operator = {missing.operator: missing.models for missing in coverage.missing}
    assert {"aten::sin", "aten::cos", "aten::sym_size.int"} < set(models_by_operator)
    assert models_by_operator["zoo::double_"] == ["custom.pt2"]
    assert models_by_operator["aten::add.Tensor"] == ["branches.pt2", "perceptron.pt2"]
    assert not [name for name in models_by_operator if "cond" in name or "mul" in name]


def test_name_without_overload_includes_all_overloads_by_default():
    assert check_list("[aten::linear, aten::relu, aten::add]", "perceptron.pt2").covered
    coverage = check_list(
        "operators:\n  aten::add: {include_all_overloads: false}", "perceptron.pt2"
    )
    assert (
        get_missing_reasons(coverage)["aten::add.Tensor"]
        == "line 2 sets include_all_overloads to false"
    )


def test_kernel_metadata_is_noted_and_preserved():
    text = "operators: {}\nkernel_metadata: {add_kernel: [Float]}"
    assert "kernel_metadata" in check_list(text, "perceptron.pt2", write="new").notes[0]
    upstream = SelectiveBuilder.from_yaml_path("new")
    assert [
        upstream.is_kernel_dtype_selected("add_kernel", dtype) for dtype in ("Float", "Int")
    ] == [1, 0]


def test_non_root_operators_are_preserved_and_not_reported_unused():
    non_root = {"is_root_operator": False}
    operators = {
        "aten::linear": {},
        "aten::tan": {},
        "aten::relu": non_root,
        "aten::addmm": non_root,
    }
    coverage = check_list(yaml.safe_dump({"operators": operators}), "perceptron.pt2", write="new")
    assert [unused.entry for unused in coverage.unused] == ["aten::tan"]
    assert "not root operators" in coverage.notes[0]
    upstream = SelectiveBuilder.from_yaml_path("new")
    assert upstream.is_operator_selected("aten::addmm.out") and not upstream.is_root_operator(
        "aten::addmm"
    )
    assert upstream.is_root_operator("aten::relu") and upstream.is_operator_selected(
        "aten::relu.out"
    )
    assert not upstream.is_operator_selected("aten::tan")


@pytest.mark.parametrize("model", ["perceptron.pt2", "branches.pte", SQUEEZENET.name])
def test_list_created_from_dev_null_is_the_one_that_is_checked(model):
    coverage = cover("/dev/null", [model], write="new")
    assert coverage.covered and coverage == cover("new", [model])
    assert not check_list("", model, write="new").covered


@pytest.mark.parametrize("text", ["", "a::b", "- a::b", "operators: {a::b: {}}"])
def test_minimal_list_covers_the_model_and_keeps_its_format(text):
    check_list(text, "perceptron.pt2", write="new")
    coverage = cover("new", ["perceptron.pt2"])
    assert coverage.covered and not coverage.unused
    document = yaml.safe_load(Path("new").read_text())
    assert type(document) is type(yaml.safe_load(text or "{}"))
    if isinstance(document, dict):
        upstream = SelectiveBuilder.from_yaml_dict(document)
        assert all(map(upstream.is_root_operator, PERCEPTRON_OPERATORS.split(";")))
        assert not upstream.is_operator_selected("aten::relu.out")
        assert upstream.is_kernel_dtype_selected("any", "Float")


@pytest.mark.parametrize("name", ["perceptron", "branches", "delegated"])
def test_a_pte_agrees_with_executorchs_generator(name):
    coverage = cover(f"{name}.yaml", [f"{name}.pte"], write="new")
    assert coverage.covered and not coverage.unused
    assert any("XnnpackBackend" in note for note in coverage.notes) == (name == "delegated")
    actual, upstream = map(SelectiveBuilder.from_yaml_path, ("new", f"{name}.yaml"))
    assert set(actual.operators) == set(upstream.operators)
    for operator, keys in upstream.et_kernel_metadata.items():
        # For a call without tensors it writes a bare version, which its own selector cannot split.
        expected = {"default" if key == "v1" else key for key in keys}
        assert set(actual.et_kernel_metadata[operator]) == expected


def test_runtime_primitives_need_no_entry():
    check_list("", "branches.pte", write="new")
    assert "prim" in Path("branches.yaml").read_text() and "prim" not in Path("new").read_text()
    assert cover("new", ["branches.pte"]).covered


@pytest.mark.parametrize(
    ("flags", "keys", "message"),
    [
        ({}, ["default", "v1/4;0"], None),
        ({}, ["v1/6;"], None),
        ({}, ["v1/4;0"], "lack dtype 6 (Float)"),
        ({}, ["v1/4;0", "default"], "lack dtype 6 (Float)"),
        ({}, [], "no key in et_kernel_metadata"),
        ({"is_root_operator": False}, ["default"], "is_root_operator to false"),
    ],
)
def test_executorch_requires_a_root_operator_with_a_key_for_its_dtypes(flags, keys, message):
    name = "aten::relu.out"
    text = yaml.safe_dump({"operators": {name: flags}, "et_kernel_metadata": {name: keys}})
    reason = get_missing_reasons(check_list(text, "perceptron.pte")).get(name)
    assert message in reason if message else reason is None
    upstream = SelectiveBuilder.from_yaml_str(text)
    registered = upstream.is_root_operator(name) and upstream.et_get_selected_kernels(
        name, ["default"]
    )
    assert bool(registered) == (
        name not in get_missing_reasons(check_list(text, "perceptron.pte", ignore_types=True))
    )
    if registered:
        write_selected_op_variants("list", ".")
        header = Path("selected_op_variants.h").read_text()
        assert ("::Float" in header or "(true)" in header) == (message is None)


@pytest.mark.parametrize(
    "text", [f"\ufeff{PERCEPTRON_OPERATORS}\r\n", f"\n  {PERCEPTRON_OPERATORS};;  \n\n"]
)
def test_operator_string_in_a_file_may_have_a_bom_and_whitespace(text):
    assert check_list(text, "perceptron.pt2").covered


def build_archive(content, method=zipfile.ZIP_DEFLATED, member="m/models/model.json"):
    with zipfile.ZipFile("archive", "w", method) as file:
        file.writestr(member, content)
    return Path("archive").read_bytes()


NON_OPERATOR_GRAPH = json.dumps(
    {"graph_module": {"graph": {"nodes": [{"target": "os.system", "inputs": []}]}}}
)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("m.onnx", lambda: b"", "is empty"),
        ("m.pte", lambda: b"some words", "is not an .onnx, .pt2 or .pte"),
        ("m.onnx", lambda: b"some words", "is not an ONNX model"),
        ("m.onnx", lambda: b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        ("m.ort", lambda: b"\0\0\0\0ORTM", "truncated or corrupt"),
        ("m.pte", lambda: b"\0\0\0\0ET99", "only ET12"),
        ("m.pt2", lambda: build_archive("", member="m/data.pkl"), "contains no exported graph"),
        ("m.pt2", lambda: build_archive("{}"), "not an exported program"),
        ("m.pt2", lambda: build_archive("[" * 100_000, zipfile.ZIP_STORED), "200 deep"),
        ("m.pt2", lambda: build_archive(" " * 2**22), "is too large"),
        ("m.pt2", lambda: build_archive("{}", zipfile.ZIP_BZIP2), "compressed by a method"),
        (
            "m.pt2",
            lambda: build_archive(NON_OPERATOR_GRAPH),
            "os.system, which is not a PyTorch operator",
        ),
    ],
)
def test_file_that_is_not_a_model_is_rejected(name, content, message):
    Path(name).write_bytes(content())
    with pytest.raises(UsageError, match=message):
        cover(PERCEPTRON_OPERATORS, [name])


@pytest.mark.parametrize("name", ["branches.pt2", "branches.pte", SQUEEZENET.name])
def test_corrupt_model_raises_only_usage_errors_and_truncation_loses_no_operator(name):
    original = Path(name).read_bytes()
    rng = random.Random(0)
    list_text = "#" if name.endswith("onnx") else "a::b"
    expected = check_list(list_text, name).needed
    for iteration in range(120):
        is_truncated = iteration % 2 == 1
        data = bytearray(original)
        if is_truncated:
            del data[rng.randrange(len(original)) :]
        else:
            for _ in range(3):
                data[rng.randrange(len(original))] = rng.randrange(256)
        Path(name).write_bytes(data)
        try:
            coverage = check_list(list_text, name, write="new", json="json", junit="junit")
        except UsageError:
            continue
        if is_truncated:
            assert coverage.needed == expected


@pytest.mark.parametrize(
    ("source", "models", "options", "message"),
    [
        ("nothing", ["custom.pt2"], {}, "cannot read the list nothing"),
        ("custom.pt2", ["branches.yaml"], {}, "name the list first"),
        ("/dev/null", ["custom.pt2"], {}, "is empty: to make one, add --write"),
        ("a::b", ["nothing"], {}, "cannot read the model nothing"),
        ("a::b", ["."], {}, "is not a file"),
        ("a::b", [], {}, "there is no model"),
        ("a::b", ["custom.pt2", "branches.pte"], {}, "a list applies to one runtime"),
        ("a::b", [SQUEEZENET.name], {}, "the models are for ONNX Runtime"),
        ("branches.yaml", ["branches.pt2"], {}, "a list for ExecuTorch"),
        ("a::b", ["custom.pt2"], {"optimize": "all"}, "for .onnx models only"),
        ("branches.yaml", ["branches.pte"], {"write": "./branches.yaml"}, "overwrite the input"),
        ("a::b", ["custom.pt2"], {"json": "custom.pt2"}, "overwrite the input"),
        ("a::b", ["custom.pt2"], {"json": "x", "junit": "x"}, "overwrite the file of --json"),
        ("a::b", ["custom.pt2"], {"junit": "."}, "it is a directory"),
    ],
)
def test_invalid_arguments_are_rejected(source, models, options, message):
    with pytest.raises(UsageError, match=message):
        cover(source, models, **options)


def test_oversized_list_is_rejected():
    with pytest.raises(UsageError, match="at most 8 MB"):
        check_list("#" * (9 << 20), "custom.pt2")
