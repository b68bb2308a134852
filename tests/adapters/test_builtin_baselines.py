import re
from collections import defaultdict

import pytest
from paths import ROOT
from soak import IS_SOAK_RUN, sample_items

import opconform
from opconform.adapters.targets import BASELINE_DIRECTORY
from opconform.reports.baseline import read_baseline
from opconform.runner.rule_registry import get_target_rules

BUILTIN_BASELINES = {
    name: baseline
    for path in BASELINE_DIRECTORY.glob("*.json")
    for name, baseline in read_baseline(path).baselines.items()
}
UPSTREAM_URL_PATTERN = r"https://github\.com/[\w-]+/[\w-]+/(issues|pull)/\d+"


@pytest.mark.parametrize("target", ["torch", "executorch", "numpy", "onnx", "onnxruntime"])
def test_builtin_baseline_passes_under_other_seeds(target, other_seed):
    case_count = None if IS_SOAK_RUN else 200
    rule_ids = sample_items(get_target_rules(), 3)
    report = opconform.run(
        target, rule=rule_ids, seed=other_seed, cases=case_count, baseline="builtin"
    )
    new_failures = [
        (result.rule, failure.message)
        for result in report.results
        for failure in result.failures
        if not failure.known
    ]
    assert (report.exit_code, new_failures) == (0, [])
    baseline = BUILTIN_BASELINES[target]
    supported_rules = {result.rule for result in report.results if result.status != "unsupported"}
    assert supported_rules == baseline.rules.keys() & rule_ids
    if target != "numpy":
        assert report.targets[0].version == baseline.version


@pytest.mark.parametrize("name", sorted(BUILTIN_BASELINES.keys() - {"numpy"}))
def test_builtin_baseline_has_pinned_version_and_reasons(name):
    baseline = BUILTIN_BASELINES[name]
    package = name.partition("+")[0].partition(".")[0]
    is_pinned = f"\n{package}=={baseline.version}\n" in (ROOT / "constraints.txt").read_text()
    assert is_pinned or name == "onnxruntime+source"  # which describes a tree, not a package
    assert all(len(entry.reason) > 30 for entries in baseline.rules.values() for entry in entries)


@pytest.mark.parametrize("name", sorted(BUILTIN_BASELINES))
def test_builtin_entries_have_severity_and_location(name):
    severities_by_reason = defaultdict(set)
    for title, entries in BUILTIN_BASELINES[name].rules.items():
        for entry in entries:
            assert entry.severity, title
            assert re.fullmatch(r"[\w./]+\.\w+: \S.*", entry.location), title
            assert not entry.upstream or re.fullmatch(UPSTREAM_URL_PATTERN, entry.upstream), title
            severities_by_reason[entry.reason].add(entry.severity)
    assert [reason for reason, values in severities_by_reason.items() if len(values) > 1] == []
