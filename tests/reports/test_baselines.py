"""Recording, matching and updating of baselines."""

import json
import os
import shutil

import pytest
from paths import TESTS_DIRECTORY
from report_helpers import make_failure, make_report, make_result

from opconform.reports.baseline import Baseline, read_baseline, write_baseline

STORED_DIRECTORY = TESTS_DIRECTORY / "stored"
RULE_FLAGS = ("--rule", "schema.parse-agrees", "--cases", 1000)
BASELINE_FLAGS = ("--baseline", "known.json")


def make_rejecting_parser(condition):
    """Return the source of a `parse` method that rejects `text` if `condition` is true."""
    return (
        "def parse(self, text):\n"
        f"    if {condition}: raise RefusedError\n"
        "    return super().parse(text)"
    )


HAS_TENSOR_KEYS = "'Dict(Tensor' in text"


@pytest.fixture(scope="module")
def baseline_cache():
    return {}


@pytest.fixture
def baseline_path(check, adapter, tmp_path, baseline_cache):
    """The baseline of `mine.py`, which rejects dicts with tensor keys. It is recorded once."""
    target = adapter(make_rejecting_parser(HAS_TENSOR_KEYS))
    path = tmp_path / "known.json"
    if target not in baseline_cache:
        outcome = check(target, *RULE_FLAGS, *BASELINE_FLAGS, "--update-baseline")
        assert (outcome.exit_code, outcome.results["schema.parse-agrees"]["cases"]) == (0, 5000)
        baseline_cache[target] = path.read_bytes()
    path.write_bytes(baseline_cache[target])
    return path


def read_entries(path, rule="schema.parse-agrees"):
    return json.loads(path.read_text())["baselines"]["mine"]["rules"][rule]


def test_a_recorded_failure_is_known_under_another_seed(baseline_path, check):
    outcome = check("mine.py", *RULE_FLAGS, *BASELINE_FLAGS, "--seed", 5)
    assert (outcome.exit_code, outcome.results["schema.parse-agrees"]["status"]) == (0, "known")
    (entry,) = read_entries(baseline_path)
    assert 50 < len(entry["passing"]) <= 100
    lines = baseline_path.read_text().splitlines()
    assert sum('"text"' in line for line in lines) == 1 + len(entry["passing"])


@pytest.mark.parametrize(
    ("condition", "note"),
    [
        ("'Future' in text", ""),
        ("'Dict(bool' in text", "this case passed when the baseline was recorded"),
    ],
)
def test_new_failure_is_not_hidden_by_a_known_signature(
    baseline_path, check, adapter, condition, note
):
    outcome = check(
        adapter(make_rejecting_parser(f"{HAS_TENSOR_KEYS} or {condition}")),
        *RULE_FLAGS,
        *BASELINE_FLAGS,
    )
    new_failures = [failure for failure in outcome.failures if not failure["known"]]
    assert outcome.exit_code == 1
    assert all(condition.split("'")[1] in failure["input"] for failure in new_failures)
    assert note in [failure["note"] for failure in new_failures]


def test_a_target_that_always_fails_can_be_baselined(check, adapter):
    target = adapter(make_rejecting_parser("True"))
    assert check(target, *RULE_FLAGS, *BASELINE_FLAGS, "--update-baseline").exit_code == 0
    assert check(target, *RULE_FLAGS, *BASELINE_FLAGS, "--seed", 9).exit_code == 0


def test_update_keeps_reasons_and_other_rules_and_drops_fixed_entries(
    baseline_path, check, adapter
):
    baseline_path.write_text(
        baseline_path.read_text().replace('"reason": ""', '"reason": "no dicts yet"')
    )
    check("mine.py", *RULE_FLAGS, *BASELINE_FLAGS, "--update-baseline", "--seed", 2)
    check("mine.py", "--rule", "*examples", *BASELINE_FLAGS, "--update-baseline")
    assert [entry["reason"] for entry in read_entries(baseline_path)] == ["no dicts yet"]
    outcome = check(adapter(""), *RULE_FLAGS, *BASELINE_FLAGS)
    assert outcome.exit_code == 0 and "Mended on mine: 1 stored failure" in outcome.stdout
    check("mine.py", *RULE_FLAGS, *BASELINE_FLAGS, "--update-baseline")
    assert read_entries(baseline_path) == []
    assert read_entries(baseline_path, "schema.parse-examples") == []


def test_removing_a_method_fails_the_run(baseline_path, check, adapter):
    outcome = check(adapter("parse = None"), *RULE_FLAGS, "--rule", "*rubbish*", *BASELINE_FLAGS)
    assert outcome.exit_code == 1 and "LOST schema.parse-agrees" in outcome.stdout


def test_a_baseline_of_another_target_is_an_error(baseline_path, cli, adapter):
    outcome = cli("run", adapter("name = 'renamed'"), *RULE_FLAGS, *BASELINE_FLAGS)
    assert outcome.exit_code == 2 and "no baseline for renamed (it has: mine)" in outcome.stderr


def test_baseline_with_bom_and_crlf_is_accepted(baseline_path, check):
    baseline_path.write_bytes(
        b"\xef\xbb\xbf\r\n" + baseline_path.read_bytes().replace(b"\n", b" \r\n")
    )
    assert check("mine.py", *RULE_FLAGS, *BASELINE_FLAGS).exit_code == 0


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not an opconform baseline"),
        (b'{"format": 1, "baselines": {"mine": {"vers', "truncated"),
        (b'{"format": 1, "seed": 0, "targets": [], "results": []}', "not an opconform baseline"),
        (b'{"format": 1,\n"baselines": {},\n}', "trailing comma in object (line 3)"),
        (b'{"format": 2}', "needs a newer opconform"),
        ('{"format": 1}'.encode("utf-16"), "save the baseline as UTF-8"),
        pytest.param(b'{"x":' + b"[" * 100_000, "not an opconform baseline", id="deep"),
    ],
)
def test_invalid_baseline_is_rejected_and_unchanged(cli, tmp_path, content, message):
    (tmp_path / "known.json").write_bytes(content)
    outcome = cli("run", *BASELINE_FLAGS, "--update-baseline")
    assert outcome.exit_code == 2 and message in outcome.stderr
    assert (tmp_path / "known.json").read_bytes() == content


def test_stored_case_cannot_inject_code(cli, adapter, tmp_path):
    case = {"parameters": [{"name": "a=open('executed','w')", "type": "int"}], "results": []}
    entry = {"reason": "", "kind": "wrong", "what": "type", "features": ["x"], "case": case}
    rules = {"schema.inference-follows-annotations": [entry]}
    baseline = {"format": 1, "baselines": {"mine": {"version": "", "rules": rules}}}
    (tmp_path / "known.json").write_text(json.dumps(baseline))
    outcome = cli("run", adapter(""), "--rule", "*inference*", *BASELINE_FLAGS)
    assert outcome.exit_code == 2 and "a stored case does not fit" in outcome.stdout
    assert not (tmp_path / "executed").exists()


def test_files_of_format_1_still_open(cli, tmp_path):
    shutil.copytree(STORED_DIRECTORY, tmp_path, dirs_exist_ok=True)
    replayed = cli("replay", "report-1.json", "--json", "report.json")
    stored = json.loads((STORED_DIRECTORY / "report-1.json").read_text())
    assert replayed.exit_code == 1
    assert [failure["case"] for failure in replayed.failures] == [
        failure["case"] for result in stored["results"] for failure in result["failures"]
    ]
    rules = ("--rule", "schema.parse-agrees", "--rule", "dispatch.own-kernel-*", "--cases", 200)
    assert cli("run", "torch", *rules, "--baseline", "baseline-1.json").exit_code == 0


def test_update_from_one_shard_keeps_every_regression_case(baseline_path, check):
    initial_count = len(read_entries(baseline_path)[0]["passing"])
    check(
        "mine.py",
        *RULE_FLAGS[:2],
        "--cases",
        4,
        "--shard",
        "1/4",
        *BASELINE_FLAGS,
        "--update-baseline",
    )
    assert len(read_entries(baseline_path)[0]["passing"]) >= initial_count


def test_a_rule_in_error_is_not_accepted(check, adapter):
    target = adapter(make_rejecting_parser("'*' in text or ('Dict' in text and {}[0])"))
    outcome = check(target, *RULE_FLAGS, *BASELINE_FLAGS, "--update-baseline")
    assert outcome.exit_code == 2 and "except for the rules in error" in outcome.stdout
    assert [failure["known"] for failure in outcome.failures][:1] == [False]


def make_named_failure(name, **fields):
    return make_failure(case=name, features=[name], **fields)


def update_baseline(baseline, *results):
    return baseline.merge_report(make_report(*results))


def test_the_file_does_not_depend_on_the_order_of_discovery(tmp_path):
    failures = [
        make_named_failure("b"),
        make_named_failure("a"),
        make_named_failure("c", kind="crash"),
    ]
    for name, step in (("one", 1), ("two", -1)):
        results = [
            make_result(rule, "failed", target, failures=failures[::step])
            for target in ("y", "x")[::step]
            for rule in ("b.rule", "a.rule")[::step]
        ]
        write_baseline(update_baseline(Baseline(baselines={}), *results), tmp_path / name)
    assert (tmp_path / "one").read_text() == (tmp_path / "two").read_text()
    written = read_baseline(tmp_path / "one").baselines
    assert ([*written], [*written["x"].rules]) == (["x", "y"], ["a.rule", "b.rule"])


TRIAGED_BASELINE = update_baseline(
    Baseline(baselines={}),
    make_result(status="failed", failures=[make_named_failure("a", reason="why")]),
)


@pytest.mark.parametrize(
    "failure", [make_named_failure("a"), make_failure(case="a", features=["renamed"])]
)
def test_reason_survives_a_concurrent_edit_and_a_change_of_features(failure):
    fixed_cases = [] if failure.features == ["a"] else ["a"]
    baseline = update_baseline(
        TRIAGED_BASELINE, make_result(status="failed", failures=[failure], mended=fixed_cases)
    )
    assert [entry.reason for entry in baseline.baselines["mine"].rules["a.rule"]] == ["why"]


@pytest.mark.parametrize(
    ("failure", "fixed_cases"),
    [
        (make_named_failure("a"), []),
        (make_failure(case="a", features=["renamed"]), []),
        (make_named_failure("smaller", reason="why"), ["a"]),
    ],
)
def test_update_keeps_severity_location_and_upstream(tmp_path, failure, fixed_cases):
    path = tmp_path / "known.json"
    write_baseline(TRIAGED_BASELINE, path)
    document = json.loads(path.read_text())
    fields = {"severity": "low", "location": "a.py: f", "upstream": "https://example.com/1"}
    document["baselines"]["mine"]["rules"]["a.rule"][0] |= fields
    path.write_text(json.dumps(document))
    result = make_result(status="failed", failures=[failure], mended=fixed_cases)
    write_baseline(update_baseline(read_baseline(path), result), path)
    (entry,) = read_entries(path, "a.rule")
    assert {name: entry.get(name) for name in fields} == fields


def test_unknown_severity_is_rejected(baseline_path, cli):
    text = baseline_path.read_text().replace('"reason": ""', '"reason": "", "severity": "major"')
    baseline_path.write_text(text)
    outcome = cli("run", "mine.py", *RULE_FLAGS, *BASELINE_FLAGS)
    assert outcome.exit_code == 2 and "major" in outcome.stderr


@pytest.mark.parametrize("status", ["passed", "unsupported", "unexercised", "error"])
def test_entry_is_kept_unless_the_run_shows_it_fixed(status):
    assert update_baseline(TRIAGED_BASELINE, make_result(status=status)) == TRIAGED_BASELINE


def test_interrupted_update_leaves_the_file_unchanged(check, adapter, tmp_path):
    path = tmp_path / "known.json"
    write_baseline(TRIAGED_BASELINE, path)
    original_content = path.read_bytes()
    method_source = (
        "def parse(self, text):\n    os.kill(RUNNER_PID, signal.SIGINT)\n    time.sleep(0.5)"
    )
    preamble = (
        "import psutil\n"
        "RUNNER_PID = next(parent.pid for parent in psutil.Process().parents()"
        f" if parent.ppid() == {os.getpid()})"
    )
    outcome = check(
        adapter(method_source, preamble), *RULE_FLAGS, *BASELINE_FLAGS, "--update-baseline", "-j", 1
    )
    assert (outcome.exit_code, path.read_bytes()) == (130, original_content)
