"""The campaign loop: which cases it runs, how it counts them, and how it groups failures."""

from collections import Counter

import msgspec
import pytest
from soak import sample_items

import opconform
from opconform.fuzz.cases import GeneratedCases, IndexedCases, encode_json
from opconform.fuzz.source import ReplaySource
from opconform.runner.rule_registry import get_target_rules

REFERENCE_ADAPTER = "opconform.adapters.reference:ReferenceTarget"
"""Unlike the target `reference`, it also runs the differential rules."""
GENERATED_RULES = [
    rule for rule in get_target_rules().values() if isinstance(rule.cases, GeneratedCases)
]
LOGGING_PARSER = (
    "def parse(self, text):\n"
    "    with open('log', 'a') as log: print(ascii(text), file=log)\n"
    "    return super().parse(text)"
)


@pytest.mark.parametrize("rule", GENERATED_RULES, ids=lambda rule: rule.id)
def test_case_round_trips_through_json_and_its_choice_sequence(rule):
    cases = IndexedCases(rule.cases, 3, rule.id)
    for index in range(380, 480):
        encoded = encode_json(cases.get_case(index))
        decoded = rule.cases.kind.decode_case(msgspec.json.decode(encoded))
        replayed = rule.cases.generate_case(ReplaySource(cases.get_choices(index)))
        assert encode_json(decoded) == encode_json(replayed) == encoded


def test_small_cases_come_first_and_do_not_repeat():
    rule = get_target_rules()["schema.parse-agrees"]
    cases = IndexedCases(rule.cases, 0, rule.id)
    texts = [cases.get_case(index).text for index in range(0, 400, 2)]
    assert texts[:2] == ["f() -> ()", "f(Tensor a) -> ()"]
    assert len(set(texts)) == 200
    assert {"f(int a) -> ()", "f(Tensor[] a) -> ()", "f(*, Tensor a) -> ()"} <= set(texts)


def test_cases_depend_on_the_seed_and_not_on_workers_or_shards(check, adapter, tmp_path):
    def collect_cases(*option_lists):
        for options in option_lists:
            target = adapter(LOGGING_PARSER)
            assert check(target, "--rule=*parse-agrees", "--cases=10500", *options).exit_code == 0
        counts = Counter((tmp_path / "log").read_text().splitlines())
        (tmp_path / "log").unlink()
        return counts

    expected = collect_cases(["-j", 1])
    assert expected.total() == 10_500
    assert collect_cases(["-j", 2]) == expected
    assert collect_cases(*(["--shard", f"{number}/3"] for number in (1, 2, 3))) == expected
    assert collect_cases(["--seed", 1]) != expected


def test_shards_divide_fixed_cases_too():
    reports = [opconform.run(rule="*legacy-[rw]*", shard=f"{number}/5") for number in range(1, 6)]
    assert [report.exit_code for report in reports] == [0] * 5
    assert sum(result.cases for report in reports for result in report.results) == 4 + 7 + 1


def test_random_seed_is_reported():
    seeds = {opconform.run(rule="*examples", seed="random").seed for _ in range(2)}
    assert len(seeds) == 2


def test_time_limit_runs_every_rule_and_lifts_the_case_limit():
    assert {result.status for result in opconform.run(time=0.01).results} == {"passed"}
    (result,) = opconform.run(rule="schema.malformed-is-refused", time=2).results
    assert result.cases > 5000


def test_rules_pass_under_hypothesis():
    rule_ids = sample_items(get_target_rules(), 5)
    report = opconform.run(REFERENCE_ADAPTER, rule=rule_ids, engine="hypothesis", cases=40)
    # Hypothesis stops when it has tried every case, and there are few rank-0 tensors.
    generated_ids = {rule.id for rule in GENERATED_RULES if rule.case_cost == 1}
    generated_ids.remove("tensor.dlpack-rank-zero")
    assert len(report.results) == len(rule_ids)
    assert {result.status for result in report.results} == {"passed"}
    assert all(result.cases >= 36 for result in report.results if result.rule in generated_ids)


@pytest.mark.parametrize("engine", ["fast", "hypothesis"])
def test_two_faults_in_one_rule_are_two_shrunk_failures(check, adapter, engine):
    target = adapter(
        "def parse(self, text):\n"
        "    if '...' in text or '::' in text: raise RefusedError\n"
        "    return super().parse(text)"
    )
    failures = check(target, "--rule=*parse-agrees", "--cases=400", "--engine", engine).failures
    minimal_inputs = {"ns::f() -> ()", "f(...) -> ()", "f() -> (...)"}
    assert sorted(failure["features"] for failure in failures) == [["namespace"], ["variadic"]]
    assert {failure["input"] for failure in failures} < minimal_inputs
    assert sum(failure["count"] for failure in failures) > 20


def test_cases_before_a_crash_keep_their_own_outcomes(check, adapter):
    def run_rule(statement):
        target = adapter(
            "def parse(self, text):\n"
            "    if 'Dict(bool' in text: " + statement + "\n"
            "    if '::' in text: raise UnexercisedError('no namespaces')\n"
            "    return super().parse(text)",
            "from opconform import UnexercisedError",
        )
        return check(target, "--rule=*parse-agrees", "--cases=300").results["schema.parse-agrees"]

    expected, actual = run_rule("raise RefusedError"), run_rule("os._exit(3)")
    assert [failure["kind"] for failure in actual["failures"]][:1] == ["crash"]
    assert expected["discarded"]["no namespaces"] > 0
    for key in ("cases", "discarded", "reached"):
        assert actual[key] == expected[key]


def test_library_rejects_bad_options_by_name():
    with pytest.raises(opconform.UsageError, match="cases takes a whole number"):
        opconform.run(cases=-1)
    with pytest.raises(TypeError, match="no option 'sead'"):
        opconform.run(sead=1)


def test_small_shard_is_not_unexercised():
    for number in range(1, 5):
        assert opconform.run(rule="schema.print-*", cases=8, shard=f"{number}/4").exit_code == 0
