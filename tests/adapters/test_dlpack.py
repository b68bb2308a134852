"""The DLPack rules, as the author of an adapter meets them."""

import sys

import pytest
from adapter_runs import build_passing_checks, generate_cases
from injected_faults.reference_faults import FAULTS, ChangedReference
from paths import ROOT

import opconform
from opconform.adapters.checked import CheckedAdapter
from opconform.adapters.dlpack import write_dlpack_reproducer
from opconform.adapters.numpy.target import NumPyTarget
from opconform.fuzz.outcomes import Discarded, Failed, Passed, evaluate_case
from opconform.reports.errors import UsageError
from opconform.runner.rule_registry import get_target_rules, select_rules

RULES = select_rules(["tensor.dlpack-*"])
ADAPTER = """
import numpy as np

class Mine:
    def import_dlpack(self, producer):
        return {}
"""


def run_adapter(directory, expression, *rule_names, suffix=""):
    path = directory / "mine.py"
    path.write_text(ADAPTER.format(expression) + suffix)
    rule_ids = [f"tensor.dlpack-{name}" for name in rule_names]
    return opconform.run(str(path), rule=rule_ids, cases=30, jobs=1).results


def evaluate_rule(name, target):
    rule = get_target_rules()[f"tensor.dlpack-{name}"]
    return [evaluate_case(rule, target, case) for case in generate_cases(rule, range(30))]


def test_one_method_runs_21_rules(tmp_path):
    results = run_adapter(tmp_path, "np.from_dlpack(producer)", "*")
    statuses = [result.status for result in results]
    assert (statuses.count("passed"), statuses.count("unsupported")) == (21, 2)


def test_a_runtime_that_cannot_export_runs_the_import_rules(tmp_path):
    suffix = "    export_dlpack = None\n"
    results = run_adapter(tmp_path, "[np.from_dlpack(producer)]", "de*", "major-*", suffix=suffix)
    assert sorted(result.status for result in results) == ["passed"] * 3 + ["unsupported"]


def test_a_runtime_that_rejects_everything_passes_no_case():
    class Rejecting(NumPyTarget):
        def import_dlpack(self, producer):
            raise BufferError("not today")

    for rule in RULES:
        outcomes = evaluate_rule(rule.id.removeprefix("tensor.dlpack-"), Rejecting())
        assert all(isinstance(outcome, Discarded) for outcome in outcomes), rule.id


@pytest.mark.parametrize(
    ("expression", "reason"),
    [("np.from_dlpak(producer)", "from_dlpak"), ("[producer]", "define export_dlpack")],
)
def test_a_mistake_in_the_adapter_is_an_error(tmp_path, expression, reason):
    (result,) = run_adapter(tmp_path, expression, "sizes")
    assert result.status == "error" and reason in result.reason


def test_a_wrong_signature_is_not_taken_for_a_rejection():
    class Mine(NumPyTarget):
        def export_dlpack(self, tensor):
            return tensor.__dlpack__()

    with pytest.raises(UsageError, match=r"export_dlpack\(self, tensor, \*\*keywords\)"):
        CheckedAdapter(Mine())


def test_a_copying_runtime_fails_one_rule_until_it_declares_that():
    class Copying(NumPyTarget):
        def import_dlpack(self, producer):
            return super().import_dlpack(producer).copy()

    target = Copying()
    for rule in RULES:
        outcomes = evaluate_rule(rule.id.removeprefix("tensor.dlpack-"), target)
        assert (Failed in map(type, outcomes)) == (rule.id == "tensor.dlpack-shared-memory")
    target.tensor_dialect = opconform.TensorDialect(dlpack_shares_memory=False)
    assert set(evaluate_rule("shared-memory", target)) == {Passed(("copied",))}


def test_a_third_party_reproducer_is_standalone_and_fails_until_the_fix(tmp_path):
    (result,) = run_adapter(tmp_path, "np.from_dlpack(producer).T", "sizes")
    reproducer = result.failures[0].repro
    assert "opconform" not in reproducer
    with pytest.raises(AssertionError, match="expected"):
        exec(reproducer, {})
    exec(reproducer.replace("(producer).T", "(producer)"), {})


def test_a_method_that_needs_its_instance_has_no_standalone_reproducer():
    (check,) = build_passing_checks(RULES[0], NumPyTarget(), generate_cases(RULES[0], [0]))
    assert write_dlpack_reproducer([check], ChangedReference(next(iter(FAULTS)))) is None


def test_the_reproducers_of_passing_cases_pass():
    target = NumPyTarget()
    checks = [
        check
        for rule in RULES
        for check in build_passing_checks(rule, target, generate_cases(rule, range(401, 405)))
    ]
    assert len({check.scenario for check in checks}) == 13
    exec(target.repro(checks, ""), {})


def test_the_wire_says_why_it_cannot_run_the_rules():
    target = f"exec:{sys.executable} -m opconform serve numpy"
    sizes, view = opconform.run(
        target, rule=["tensor.dlpack-sizes", "tensor.view"], cases=5, jobs=1
    ).results[::-1]
    assert (view.status, sizes.status) == ("passed", "unsupported")
    assert "pointers" in sizes.reason


@pytest.mark.parametrize(
    ("name", "rules", "rule_count"),
    [
        ("tinygrad", ["tensor.*"], 9),
        # Each rule's worker imports Arrow again, so this is a sample of its rules.
        ("pyarrow", ["*.dlpack-strides", "*.dlpack-values", "*.dlpack-read-only-export"], 3),
    ],
)
def test_an_example_adapter_passes(name, rules, rule_count):
    path = ROOT / f"examples/{name}_adapter.py"
    assert len(path.read_text().splitlines()) < 60
    report = opconform.run(str(path), rule=rules, cases=60, jobs=1)
    statuses = [result.status for result in report.results if result.status != "unsupported"]
    assert statuses == ["passed"] * rule_count
