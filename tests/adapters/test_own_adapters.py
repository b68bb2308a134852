import json
import shutil
import subprocess

import pytest
import yaml
from paths import ROOT

EXAMPLES = ROOT / "examples"
HAS_DIM = "def has_dim(self, tensor, dim):\n        return -(n := tensor.rank or 1) <= dim < n"


@pytest.mark.parametrize(
    ("method", "expected_message"),
    [
        (HAS_DIM.replace("has_dim", "has_dims"), "name it has_dim"),
        (HAS_DIM.replace(", dim)", ")"), "the contract has has_dim(self, tensor, dim)"),
        (HAS_DIM.replace("return", "return 'yes' or"), "Expected `bool`, got `str`"),
        (HAS_DIM.replace("return ", ""), "returned None"),
        ("def has_dim(self, tensor, dim): return tensor.shape", "AttributeError"),
        ("def has_dim(self, tensor, dim): return json.loads('{')", "JSONDecodeError"),
    ],
)
def test_adapter_error_names_its_line(check, tmp_path, method, expected_message):
    (tmp_path / "mine.py").write_text(f"import json\nclass Mine:\n    {method}\n")
    outcome = check("mine.py", "--rule", "tensor.has-dim")
    (result,) = outcome.results.values()
    assert (outcome.exit_code, result["status"], result["failures"]) == (2, "error", [])
    assert expected_message in result["reason"] and "mine.py, line 3" in result["reason"]


@pytest.mark.parametrize(
    ("line", "expected_message"),
    [
        ("tensor_dialet = None", "name it tensor_dialect"),
        ("tensor_dialect = {}", "must be a TensorDialect"),
    ],
)
def test_invalid_dialect_stops_the_run(cli, tmp_path, line, expected_message):
    (tmp_path / "mine.py").write_text(f"class Mine:\n    {line}\n    {HAS_DIM}\n")
    outcome = cli("run", "mine.py")
    assert (
        outcome.exit_code == 2
        and expected_message in outcome.stderr
        and "mine.py, line 1" in outcome.stderr
    )


def test_helpers_with_other_names_are_ignored(check, tmp_path):
    helpers = "parser = None\n    def build_tensor(self): pass\n    def _has_dims(self): pass"
    (tmp_path / "mine.py").write_text(f"class Mine:\n    {helpers}\n    {HAS_DIM}\n")
    assert (
        check("mine.py", "--rule", "*.has-dim", "--rule", "*parse-agrees", "--cases", 50).exit_code
        == 0
    )


def test_init_project_passes_and_detects_an_injected_fault(cli, python, check, tmp_path):
    (tmp_path / "pyproject.toml").write_text('[project]\nname = "mine"')
    assert cli("init").exit_code == 0
    assert (tmp_path / "pyproject.toml").read_text().startswith('[project]\nname = "mine"\n[tool')
    outcome = check("--cases", 200)
    passed = {
        rule.partition(".")[0]
        for rule, result in outcome.results.items()
        if result["status"] == "passed"
    }
    assert (outcome.exit_code, len(passed), outcome.report["targets"][0]["name"]) == (
        0,
        5,
        "my-runtime",
    )
    adapter = tmp_path / "opconform_adapter.py"
    adapter.write_text(adapter.read_text().replace("dim < rank", "dim <= rank"))
    outcome = python("-m", "pytest", "-k", "has-dim")
    assert outcome.exit_code == 1 and "has_dim(<float32[2]>, 1)" in outcome.stdout
    jobs = yaml.safe_load((tmp_path / ".github/workflows/opconform.yml").read_text())["jobs"]
    (command,) = [
        step["run"]
        for step in jobs["conformance"]["steps"]
        if "opconform run" in step.get("run", "")
    ]
    assert cli(*command.split()[1:], "--rule", "*has-dim").exit_code == 1
    assert all((tmp_path / name).exists() for name in ("report.html", "junit.xml", "summary.md"))
    (upload,) = [step for step in jobs["conformance"]["steps"] if "sarif@" in step.get("uses", "")]
    assert "opconform_adapter.py" in (tmp_path / upload["with"]["sarif_file"]).read_text()


def test_init_for_one_suite_is_short_and_overwrites_nothing(cli, tmp_path):
    assert cli("init", "new", "--suite", "allowlist").exit_code == 0
    adapter = tmp_path / "new/opconform_adapter.py"
    assert len(adapter.read_text().splitlines()) < 40
    adapter.write_text("mine")
    assert "nothing was written" in cli("init", "new").stderr
    assert adapter.read_text() == "mine"


SETTINGS = '[tool.opconform]\nrule = "tensor.examples"\nseed = 7\njson = "out.json"\n'


@pytest.mark.parametrize("byte_order_mark", ["", "\ufeff"])
def test_settings_apply_in_a_subdirectory_and_flags_override_them(
    python, tmp_path, byte_order_mark
):
    (tmp_path / "pyproject.toml").write_bytes(
        (byte_order_mark + SETTINGS).replace("\n", "\r\n").encode()
    )
    (tmp_path / "sub").mkdir()
    for flags, seed in ((), 7), (("--seed", "8"), 8):
        code = "import os; os.chdir('sub'); from opconform.cli import main; main()"
        assert python("-c", code, "run", *flags).exit_code == 0
        report = json.loads((tmp_path / "out.json").read_text())
        assert (report["seed"], len(report["results"])) == (seed, 1)


@pytest.mark.parametrize(
    ("line", "expected_message"),
    [
        ("basline = 'x'", "no key 'basline': did you mean baseline?"),
        ("update-baseline = true", "no key 'update-baseline'"),
        ("cases = 'many'", "pyproject.toml: cases takes a whole number"),
        ("targets = 3", "targets takes a list of strings"),
        ("json = 3", "json takes a file name"),
        ("cases = ", "line 2"),
    ],
)
def test_a_bad_setting_exits_2(cli, tmp_path, line, expected_message):
    (tmp_path / "pyproject.toml").write_text(f"[tool.opconform]\n{line}\n")
    outcome = cli("run")
    assert outcome.exit_code == 2 and expected_message in outcome.stderr


TRUNCATING_ADAPTER = """
class Mine:
    def __init__(self, max_items=None):
        self._max_items = max_items and int(max_items)

    def contains(self, allowlist, item):
        return item in allowlist.split(";")[: self._max_items]
"""


@pytest.mark.parametrize(
    ("max_items", "targets"), [(2, ["./mine.py:Mine"]), (37, ["mine.py", "numpy"])]
)
def test_options_in_settings_reach_an_adapter_however_it_is_named(
    cli, tmp_path, max_items, targets
):
    (tmp_path / "mine.py").write_text(TRUNCATING_ADAPTER)
    settings = f"[tool.opconform]\ntargets = ['mine.py']\noption = {{ max_items = {max_items} }}"
    (tmp_path / "pyproject.toml").write_text(settings)
    rules = "--rule=allowlist.contains", "--rule=tensor.has-dim", "--cases=2000"
    outcome = cli("run", *targets, *rules, "--json=report.json")
    results = outcome.report["results"]
    assert (
        min(failure["input"].count(";") for result in results for failure in result["failures"])
        == max_items
    )
    assert cli("replay", "report.json", "mine.py").exit_code == 1
    assert cli("run", "numpy", "--rule=tensor.has-dim", "--cases=50").exit_code == 0


def test_init_leaves_an_incompatible_pyproject_unchanged(cli, tmp_path):
    (tmp_path / "pyproject.toml").write_text("tool = { black = {} }")
    assert "nothing was written" in cli("init").stderr
    assert [path.read_text() for path in tmp_path.iterdir()] == ["tool = { black = {} }"]


def test_the_example_adapter_is_short_and_finds_its_fault(check):
    assert len((EXAMPLES / "onnx_reference.py").read_text().splitlines()) <= 40
    outcome = check(EXAMPLES / "onnx_reference.py", "--rule", "opset.*", "--cases", 200)
    assert [failure["features"] for failure in outcome.failures] == [
        ["domain-imported-twice", "model"]
    ]


def test_the_cpp_example_passes_two_suites(check, tmp_path):
    subprocess.run(
        ["c++", "-std=c++17", EXAMPLES / "peer.cpp", "-o", tmp_path / "peer"], check=True
    )
    outcome = check("exec:./peer", "--rule", "tensor.*", "--rule", "allowlist.*", "--cases", 1000)
    passed = {rule for rule, result in outcome.results.items() if result["status"] == "passed"}
    assert outcome.exit_code == 0 and {"tensor.same-shape", "allowlist.keeps-class"} < passed


def test_the_example_project_and_the_example_test_pass(python, tmp_path):
    shutil.copytree(EXAMPLES / "project", tmp_path, dirs_exist_ok=True)
    shutil.copy(EXAMPLES / "test_with_strategies.py", tmp_path)
    outcome = python("-m", "pytest", "--hypothesis-seed=0")
    assert outcome.exit_code == 0 and "2 passed, 1 xfailed" in outcome.stdout
