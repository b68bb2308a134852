"""The example adapters of function registries, on the real projects."""

import shlex

import pytest
from paths import ROOT

import opconform
from opconform.reports.baseline import read_baseline

EXAMPLES = ROOT / "examples"
# By baseline: the adapter's file, the rules that must run in each suite, and the failure count.
ADAPTERS = {
    "tvm_ffi": ("tvm_ffi_adapter.py", {"dispatch": 10, "tensor": 21}, 3),
    "tfjs": ("tfjs/server.js", {"dispatch": 11}, 3),
    "catalogue": ("catalogue_adapter.py", {"dispatch": 9}, 0),
}
# TVM FFI imports PyTorch if it is installed, which would double the time of the test.
WITHOUT_TORCH = "import sys\nsys.modules['torch'] = None\n"


@pytest.mark.parametrize("name", ADAPTERS)
def test_example_has_only_its_triaged_failures(name, other_seed, tmp_path):
    file_name, min_rule_counts, failure_count = ADAPTERS[name]
    path, baseline_path = EXAMPLES / file_name, EXAMPLES / f"baselines/{name}.json"
    assert len(path.read_text().splitlines()) < 60
    (baseline,) = read_baseline(baseline_path).baselines.values()
    entries = [entry for entries in baseline.rules.values() for entry in entries]
    assert all(entry.reason and entry.location for entry in entries)

    if path.suffix == ".js":
        target = f"exec:node {shlex.quote(str(path))}"
    else:
        (tmp_path / file_name).write_text(WITHOUT_TORCH + path.read_text())
        target = str(tmp_path / file_name)
    report = opconform.run(
        target, rule=[*baseline.rules], baseline=str(baseline_path), cases=60, seed=other_seed
    )
    assert {result.status for result in report.results} <= {"passed", "known"}
    failures = [failure for result in report.results for failure in result.failures]
    assert len(failures) == len(entries) == failure_count
    for suite, min_count in min_rule_counts.items():
        results = [result for result in report.results if result.rule.startswith(f"{suite}.")]
        assert len(results) >= min_count and all(result.cases >= 20 for result in results)
