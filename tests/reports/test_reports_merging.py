"""`opconform report` on several reports, and `opconform diff` on two."""

from xml.etree import ElementTree

import pytest
from report_helpers import make_failure, make_report, make_result
from runner_helpers import invoke_cli

import opconform
from opconform.reports.files import read_report, write_report


@pytest.fixture
def run_command(tmp_path):
    def run_command(name, reports, *flags):
        paths = [tmp_path / f"{index}.json" for index in range(len(reports))]
        for report, path in zip(reports, paths, strict=True):
            write_report(report, path)
        return invoke_cli(name, *paths, *flags)

    return run_command


@pytest.fixture
def run_merge(run_command, tmp_path):
    def run_merge(*reports):
        output_path = tmp_path / "merged.json"
        outcome = run_command(
            "report", reports, "--json", output_path, "--junit", tmp_path / "junit.xml"
        )
        assert not outcome.stderr
        merged = read_report(output_path)
        assert merged.exit_code == outcome.exit_code
        return merged

    return run_merge


def make_shard(index, count=3, *results, **fields):
    results = results or [make_result(cases=10, reached={"yes": 4})]
    return make_report(*results, shard=(index, count), **fields)


def make_failed_result(*failures, **fields):
    return make_result(status="failed", failures=[*failures], **fields)


def test_merged_shards_equal_the_unsharded_run(run_merge):
    options = {"rule": ["allowlist.*", "schema.parse-examples"], "cases": 60, "jobs": 1}
    complete = opconform.run("reference", **options)
    merged = run_merge(
        *(opconform.run("reference", shard=f"{index}/2", **options) for index in (2, 1))
    )
    assert merged.exit_code == 0
    assert {
        result.rule: (result.status, result.cases, result.reached) for result in merged.results
    } == {result.rule: (result.status, result.cases, result.reached) for result in complete.results}


@pytest.mark.parametrize(
    ("other", "message"), [({"cases": 9}, "--cases 9"), ({"baseline": "builtin"}, "the baseline")]
)
def test_shards_with_other_cases_or_another_baseline_are_rejected(run_command, other, message):
    options = {"rule": "allowlist.list-survives-*", "cases": 8, "jobs": 1}
    first = opconform.run("reference", shard="1/2", **options)
    outcome = run_command(
        "report", [first, opconform.run("reference", shard="2/2", **options | other)]
    )
    assert (
        outcome.exit_code == 2
        and message in outcome.stderr
        and "--cases 8 with no base" in outcome.stderr
    )


def test_small_shards_that_all_miss_an_outcome_merge_as_unexercised(run_merge, tmp_path):
    (tmp_path / "mine.py").write_text(
        "from opconform import RefusedError\n"
        "class Mine:\n    def parse(self, text): raise RefusedError('no')"
    )
    options = {"rule": "schema.spelling-*", "cases": 60, "jobs": 1}
    target = str(tmp_path / "mine.py:Mine")
    shards = [opconform.run(target, shard=f"{index}/2", **options) for index in (1, 2)]
    assert [report.exit_code for report in shards] == [0, 0]
    (merged_result,) = run_merge(*shards).results
    (complete,) = opconform.run(target, **options).results
    assert (merged_result.status, merged_result.reason) == ("unexercised", complete.reason)
    reaching_shard = make_shard(2, 2, make_result(cases=10, reached={"yes": 1}))
    assert (
        run_merge(
            make_shard(1, 2, make_result(cases=10, unreached="yes")), reaching_shard
        ).exit_code
        == 0
    )


def test_merge_is_incomplete_until_the_missing_shard_is_added(run_merge, run_command, tmp_path):
    partial = run_merge(run_merge(make_shard(1), make_shard(3)))
    assert partial.exit_code == 2
    assert ElementTree.parse(tmp_path / "junit.xml").getroot().get("errors") == "1"
    assert "INCOMPLETE: missing shard 2/3 of mine" in run_command("report", [partial]).output
    complete = run_merge(partial, make_shard(2))
    assert complete.exit_code == 0
    assert (complete.results[0].cases, complete.results[0].reached) == (30, {"yes": 12})


def test_each_target_and_each_selection_needs_all_its_shards(run_merge):
    assert run_merge(make_shard(1, 2), make_shard(2, 2, make_result(target="other"))).exit_code == 2
    shards = [
        make_shard(index, 2, make_result(f"{index}.x"), selection=[f"{index}.*"])
        for index in (1, 2)
    ]
    assert run_merge(*shards).exit_code == 2
    assert run_merge(make_shard(1, 10**12)).exit_code == 2


def test_interrupted_shard_does_not_pass_until_it_is_rerun(run_merge):
    interrupted = run_merge(run_merge(make_shard(1, 2), make_shard(2, 2, interrupted=True)))
    assert interrupted.exit_code == 130
    assert run_merge(interrupted, make_shard(2, 2)).exit_code == 0
    assert run_merge(run_merge(make_shard(1, 1), make_report(interrupted=True))).exit_code == 130


def test_a_repeated_shard_counts_once_and_hides_no_failure(run_merge):
    assert run_merge(make_shard(1, 2), make_shard(1, 2)).exit_code == 2
    complete = run_merge(make_shard(1, 2), make_shard(2, 2), make_shard(1, 2))
    assert (
        complete.results[0].cases
        == run_merge(complete, make_shard(2, 2), complete).results[0].cases
        == 20
    )
    flaky = run_merge(complete, make_shard(2, 2, make_failed_result(make_failure(), cases=10)))
    assert (flaky.exit_code, flaky.results[0].cases, len(flaky.results[0].failures)) == (1, 20, 1)


def test_equal_signatures_merge_and_keep_the_smaller_case(run_merge):
    first = make_failed_result(
        make_failure(input="longer", count=2), make_failure(features=[], case=1), mended=[1, 2]
    )
    second = make_failed_result(
        make_failure(input="short", count=3), make_failure(features=[], case=2), mended=[2]
    )
    (merged_result,) = run_merge(
        make_shard(1, 2, first), make_shard(2, 2, second), make_shard(2, 2, second)
    ).results
    assert [(failure.input, failure.count) for failure in merged_result.failures] == [
        ("x", 1),
        ("x", 1),
        ("short", 5),
    ]
    assert merged_result.mended == [2]


@pytest.mark.parametrize("other", ["error", "failed", "known", "unsupported", "unexercised"])
def test_a_rule_has_the_status_that_one_run_would_give_it(run_merge, other):
    (merged_result,) = run_merge(
        make_shard(1, 2), make_shard(2, 2, make_result(status=other))
    ).results
    assert merged_result.status == ("passed" if other == "unexercised" else other)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (make_shard(2, seed=1), "has seed 0 and"),
        (make_shard(2, engine="hypothesis"), "has the engine hypothesis"),
        (make_shard(2, version="2"), "has mine 1 and"),
        (make_shard(2, 4), "in 3 and in 4 shards"),
    ],
)
def test_reports_of_different_runs_are_rejected(run_command, other, message):
    outcome = run_command("report", [make_shard(1), other])
    assert outcome.exit_code == 2 and message in outcome.stderr


def test_partially_overlapping_merged_reports_are_rejected(run_merge, run_command):
    outcome = run_command(
        "report", [run_merge(make_shard(1), make_shard(2)), run_merge(make_shard(2), make_shard(3))]
    )
    assert outcome.exit_code == 2 and "would count twice" in outcome.stderr


OLD_FAILURE = make_failure(input="old case")
NEW_FAILURE = make_failure(input="new case", features=["g"])


@pytest.mark.parametrize(
    ("old", "new", "exit_code", "message"),
    [
        (
            make_result(),
            make_failed_result(NEW_FAILURE),
            1,
            "BROKE a.rule · mine: passed -> 1 failed\n  new case",
        ),
        (
            make_failed_result(OLD_FAILURE),
            make_result(),
            0,
            "MENDED a.rule · mine: 1 failed -> passed\n  old case",
        ),
        (
            make_failed_result(OLD_FAILURE),
            make_failed_result(NEW_FAILURE),
            1,
            "broke: 1, mended: 1",
        ),
        (
            make_failed_result(OLD_FAILURE),
            make_failed_result(make_failure(features=["f", "g"])),
            0,
            "no change",
        ),
        (
            make_failed_result(OLD_FAILURE),
            make_result(status="known", failures=[OLD_FAILURE]),
            0,
            "no change",
        ),
        (
            make_failed_result(OLD_FAILURE, NEW_FAILURE),
            make_failed_result(NEW_FAILURE, reason="stopped early"),
            0,
            "no change",
        ),
        (make_failed_result(OLD_FAILURE), make_result(status="error"), 1, "BROKEN · broke: 1\n"),
        (
            make_failed_result(OLD_FAILURE),
            make_result(status="unsupported"),
            1,
            "BROKEN · no longer runs: 1\n",
        ),
        (
            make_result("a.gone"),
            make_failed_result(NEW_FAILURE),
            1,
            "no longer runs: 1, newly runs: 1",
        ),
    ],
)
def test_diff_classifies_each_change(run_command, old, new, exit_code, message):
    common_result = make_result("a.both")
    outcome = run_command(
        "diff", [make_report(common_result, old), make_report(common_result, new, version="2")]
    )
    assert outcome.exit_code == exit_code and message in outcome.output


def test_diff_pairs_single_targets_and_rejects_reports_without_a_common_rule(run_command):
    original = make_report(make_result())
    fork = make_report(make_failed_result(make_failure(), target="fork"))
    assert run_command("diff", [original, fork]).exit_code == 1
    outcome = run_command("diff", [original, make_report(make_result("b.other"))])
    assert outcome.exit_code == 2 and "no rule of any target in common" in outcome.stderr
