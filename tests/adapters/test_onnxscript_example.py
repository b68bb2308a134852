from paths import ROOT

import opconform
from opconform.reports.baseline import read_baseline

ADAPTER = ROOT / "examples/onnxscript_adapter.py"
BASELINE = ROOT / "examples/baselines/onnxscript.json"


def test_onnxscript_runs_seven_rules_with_only_its_triaged_failures():
    assert len(ADAPTER.read_text().splitlines()) < 60
    report = opconform.run(
        str(ADAPTER), rule=["opset.*"], baseline=str(BASELINE), cases=200, seed=1, jobs=1
    )
    results = [result for result in report.results if result.status != "unsupported"]
    assert (report.exit_code, len(results)) == (0, 7)
    assert not any(result.mended for result in results)
    baseline = read_baseline(BASELINE).baselines["onnxscript"]
    assert report.targets[0].version == baseline.version
    assert all(
        entry.reason and entry.location for group in baseline.rules.values() for entry in group
    )
