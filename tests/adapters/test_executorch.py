import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from adapter_runs import build_passing_checks, generate_cases, run_with_case_limit
from cpp_reproducers import run_cpp_reproducer
from header_map import map_definitions_to_methods, read_header_definitions
from injected_faults import header_faults
from injected_faults.header_faults import HeaderFault, create_faulty_package
from paths import ROOT
from soak import sample_items, soak_only

import opconform
from opconform.adapters.executorch.package import HEADER, Package
from opconform.adapters.executorch.reproducers import write_reproducer
from opconform.adapters.executorch.target import ExecuTorchTarget
from opconform.conformance.call_checks import expand_to_call_checks
from opconform.runner.rule_registry import get_target_rules

shares_results = pytest.mark.xdist_group("executorch")

# For each known defect: its rule, a pattern of its shrunk case, and the actual result.
DEFECTS = [
    ("extract-scalar", r"holding -1>, 'uint32'", "4294967295"),
    ("extract-scalar", r"holding -1>, 'uint64'", "18446744073709551615"),
    ("resize-wide", r"\(<float32\[2\]>, \[4294967298\]\)", "accepted"),
    ("is-contiguous", r"\[2, 0\], strides \[1, 1\]", "False"),
    ("resized-stays-contiguous", r"\[\d, 0\]", "False"),
    ("assert-is-contiguous", r"<float32\[\]>", "signal 11"),
    ("has-non-empty-dim", r"<float32\[\]>, 0", "aborted"),
    ("same-dim-order", r"dim order \[1, 0\]", "False"),
    ("coordinate-to-index", r"dim order \[0, 2, 3, 1\]", ""),
    ("derive-dim-order", r"float32\[1, 1, ", "[0, 2, 1, 3]"),
]


@pytest.fixture(scope="module")
def results():
    """The results of the supported rules, by rule id."""
    reports = run_with_case_limit("executorch", case_limit=2000)
    return {
        result.rule: result
        for report in reports
        for result in report.results
        if result.status != "unsupported"
    }


def list_rule_flags(*patterns):
    return [f"--rule={pattern}" for pattern in patterns]


@shares_results
@pytest.mark.parametrize(("rule", "pattern", "actual"), DEFECTS)
def test_a_run_finds_and_shrinks_each_defect(results, rule, pattern, actual):
    assert any(
        re.search(pattern, failure.input) and actual in failure.actual
        for failure in results[f"tensor.{rule}"].failures
    )


@shares_results
def test_header_and_registry_rules_run_and_reach_every_declared_outcome(results):
    assert len(results) == 66
    for rule_id, result in results.items():
        assert result.status in ("passed", "failed")
        assert set(get_target_rules()[rule_id].reaches) <= set(result.reached), rule_id
    assert "aborted" in results["dispatch.full-table-loses-nothing"].reached
    assert "aborted" in results["dispatch.repeated-kernel-key-is-refused"].reached


@shares_results
def test_each_reproducer_builds_with_its_own_command_and_fails(results, tmp_path):
    reproducers = [failure.repro for result in results.values() for failure in result.failures]
    # The first two lines hold the build command, whose paths may contain any name.
    assert not any("opconform" in reproducer.split("\n", 2)[2] for reproducer in reproducers)
    reproducers = sample_items(reproducers, 4)
    directories = [tmp_path / str(index) for index in range(len(reproducers))]
    with ThreadPoolExecutor(2) as pool:
        processes = pool.map(run_cpp_reproducer, reproducers, directories)
        assert all(process.returncode for process in processes)


@shares_results
def test_the_docs_map_each_header_definition_to_rules_that_run_it(results):
    page = (ROOT / "docs/executorch.md").read_text()
    rows = re.findall(r"^\| (`.*`) \| (`tensor.*`) \|$", page, re.MULTILINE)
    documented_rules = {
        name: re.findall(r"`(.*?)`", rule_cell)
        for name_cell, rule_cell in rows
        for name in re.findall(r"`(.*?)`", name_cell)
    }
    assert documented_rules.keys() == read_header_definitions().keys()
    methods_by_definition = map_definitions_to_methods()
    for name, rule_ids in documented_rules.items():
        for rule_id in rule_ids:
            assert results[rule_id].cases >= 1500, name
            assert methods_by_definition[name] >= set(get_target_rules()[rule_id].needs), name


def test_the_header_map_includes_every_definition():
    source = (Package.locate(None).root / HEADER).read_text()
    code = re.sub(r"(?s)/\*.*?\*/|//.*?\n", "", source)
    exports = re.findall(r"using ::executorch::ET_RUNTIME_NAMESPACE::(?:internal::)?\s*(\w+)", code)
    macros = re.findall(r"#define (ET_\w+)", code)
    functions = re.findall(r"inline \w+\s(\w+)", code)
    assert {*exports, *macros, *functions} <= read_header_definitions().keys()


@soak_only
def test_a_reproducer_of_passing_cases_passes(tmp_path):
    """One file has calls from every differential rule, each with the reference's result."""
    target = ExecuTorchTarget()
    checks = []
    for rule in get_target_rules().values():
        if not rule.id.startswith(("tensor.", "dispatch.kernel-list")) or rule.kind != "agreement":
            continue
        cases = generate_cases(rule, range(401, 407))
        if "contiguous" in rule.id:  # a known defect crashes the process at rank 0
            cases = [case for case in cases if "rank-0" not in rule.cases.kind.list_features(case)]
        checks += expand_to_call_checks(build_passing_checks(rule, target, cases), target)
    for rule_id in ("dispatch.exact-key-before-fallback", "dispatch.full-table-loses-nothing"):
        rule = get_target_rules()[rule_id]
        (case,) = generate_cases(rule, [1])
        checks.append(rule.build_check(case, target))
    assert len(checks) > 250
    reproducer = write_reproducer(checks, Package.locate(None), is_sanitized=False)
    process = run_cpp_reproducer(reproducer, tmp_path)
    assert (process.returncode, process.stdout.count("expected")) == (0, len(checks))


@pytest.mark.parametrize(
    "names", header_faults.group_independent_faults(), ids=lambda names: names[0]
)
@soak_only
def test_injected_header_faults_fail_against_the_baseline(names, tmp_path, monkeypatch):
    monkeypatch.setenv("OPCONFORM_CACHE", str(tmp_path / "cache"))
    faults = {name: header_faults.FAULTS[name] for name in names}
    root = create_faulty_package(tmp_path / "fork", faults.values())
    rule_ids = [fault.rule for fault in faults.values()]
    report = opconform.run("executorch", rule=rule_ids, option=f"root={root}", baseline="builtin")
    statuses = {result.rule: result.status for result in report.results}
    assert [name for name, fault in faults.items() if statuses[fault.rule] != "failed"] == []
    assert report.exit_code == 1


def test_there_are_at_least_30_header_faults():
    assert len(header_faults.FAULTS) >= 30


def test_a_fork_is_rebuilt_when_its_header_changes_and_the_fix_is_reported(check, tmp_path):
    root = create_faulty_package(tmp_path / "my fork, v2", [])
    arguments = "executorch", "-o", f"root={root}", "--rule", "tensor.has-non-empty-dim"
    environment = {"OPCONFORM_CACHE": str(tmp_path / "cache")}
    process = check(*arguments, **environment)
    assert process.exit_code == 1 and f"'-oroot={root}'" in process.stdout
    reproducer = process.failures[0]["repro"]
    assert run_cpp_reproducer(reproducer, tmp_path / "before").returncode == 1

    header = root / HEADER
    header.write_text(
        header.read_text().replace("(t.size(udim) != 0)", "(!t.dim() || t.size(udim))")
    )
    assert run_cpp_reproducer(reproducer, tmp_path / "after").returncode == 0
    process = check(*arguments, "--baseline", "builtin", **environment)
    assert process.exit_code == 0 and "Mended on executorch" in process.stdout


@soak_only
def test_sanitizers_find_a_fault_that_changes_no_result(check, tmp_path):
    fault = HeaderFault(
        "nonzero_dim", "return ", "volatile int x = INT32_MAX; x += tensor.dim() == 3; return ", ""
    )
    root = create_faulty_package(tmp_path / "fork", [fault])
    rule_flags = list_rule_flags("tensor.nonzero-rank", "tensor.strided-index", "*kernel-list*")
    options = "-o", f"root={root}", "-o", "sanitize=1", "--baseline", "builtin", "--cases", 500
    process = check("executorch", *rule_flags, *options, OPCONFORM_CACHE=str(tmp_path / "cache"))
    statuses = [result["status"] for result in process.results.values()]
    assert statuses == ["passed", "failed", "known"]
    (failure,) = process.results["tensor.nonzero-rank"]["failures"]
    assert (failure["kind"], failure["input"]) == ("crash", "nonzero_rank(<float32[2, 2, 2]>)")
    assert "signed integer overflow" in failure["actual"]
    reproducer_process = run_cpp_reproducer(failure["repro"], tmp_path / "reproducer")
    assert "signed integer overflow" in reproducer_process.stderr


@pytest.mark.parametrize(
    ("option", "expected_message"),
    [
        ("root=nowhere", "root must be the `executorch` directory"),
        (f"root={Package.locate(None).root.parent}", "try root="),
        ("sanitize=maybe", "sanitize takes 1 or 0"),
        ("rot=x", "executorch takes root and sanitize"),
    ],
    ids=["missing", "parent", "not-boolean", "unknown"],
)
def test_an_invalid_option_exits_2_with_a_one_line_error(cli, option, expected_message):
    process = cli("run", "executorch", "-o", option)
    assert process.exit_code == 2
    assert expected_message in process.stderr and process.stderr.count("\n") == 1


def test_a_missing_compiler_is_reported(cli):
    process = cli("run", "executorch", CXX="no-such-c++")
    assert process.exit_code == 2 and "it needs a C++ compiler" in process.stderr


def test_a_run_imports_no_torch_and_fits_a_small_memory_limit(python, tmp_path):
    (tmp_path / "torch.py").write_text("raise SystemExit('torch was imported')")
    rule_flags = list_rule_flags(
        "tensor.resize*", "tensor.*-data", "tensor.extract-scalar", "tensor.view"
    )
    command = "-m", "opconform", "run", "executorch", "numpy", *rule_flags
    process = python(*command, "--memory", 150, "--baseline", "builtin", PYTHONPATH=str(tmp_path))
    assert process.exit_code == 0, process.stdout + process.stderr
