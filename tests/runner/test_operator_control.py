"""Listing and excluding operators, missing kernels, the corpus directory and the time limit.

The backend is a NumPy one, so that no test imports PyTorch.
"""

import json
import time
from pathlib import Path

import pytest
from paths import TESTS_DIRECTORY
from runner_helpers import invoke_cli

import opconform
from opconform.adapters.operator_selection import matches_operator
from opconform.fuzz.triage.reproduction import NOT_TRIAGED
from opconform.reports.files import read_report
from opconform.runner import session
from opconform.runner.corpus_directory import DISABLING_VARIABLES

BACKEND = f"""
import os, sys, time
sys.path.insert(0, {str(TESTS_DIRECTORY.parent / "examples")!r})
import numpy as np
import numpy_backend as base
from opconform.contracts import OperatorSchema

def hang(x):
    time.sleep(600)

def crash_then_hang(x):
    if os.path.exists("crashed"):
        time.sleep(600)
    open("crashed", "w").close()
    os._exit(3)

class Backend(base.NumPyBackend):
    def __init__(self, names="first,second,remote", missing="remote"):
        self.names, self.missing = names.split(","), missing.split(",")
        for name in self.names:
            base.OPERATORS[f"mine::{{name}}"] = globals().get(name, np.copy), (base.X,), (base.X,)

    def list_operators(self):
        return [
            OperatorSchema(
                f"mine::{{name}}", (base.X,), (base.X,),
                unsupported_reason="it has no kernel" if name in self.missing else "",
            )
            for name in self.names
        ]

    def execute_call(self, call, inputs, config):
        with open("calls", "a") as file:
            print(call.operator, file=file)
        return super().execute_call(call, inputs, config)
"""
RUNTIME = "backend.py:Backend"
QUICK_FLAGS = ("--rule=ops.survives", "--cases=1")
BASELINE_FLAG = "--baseline=baseline.json"


@pytest.fixture(autouse=True)
def _write_backend(tmp_path, use_temporary_directory):
    (tmp_path / "backend.py").write_text(BACKEND)


def run_ops(*arguments):
    return invoke_cli("ops", f"--runtime={RUNTIME}", "-j1", "--json=report.json", *arguments)


def get_statuses():
    return {result.subject: result.display_status for result in read_report("report.json").results}


@pytest.mark.parametrize(
    ("glob", "expected"),
    [
        ("total.default", ["mine::total"]),
        ("mine::total.default", ["mine::total"]),
        ("torch.ops.mine.total.default", ["mine::total"]),
        ("mine.total.out", ["mine::total.out"]),
        ("*.default", ["mine::total"]),
        ("total", ["mine::total", "mine::total.out"]),
        ("*lt", []),
        ("other.total.default", []),
    ],
)
def test_glob_may_be_spelled_as_in_a_reproducer(glob, expected):
    names = "mine::total", "mine::total.out"
    assert [name for name in names if matches_operator(name, glob)] == expected


def test_list_makes_no_call_and_keeps_the_report():
    assert run_ops(*QUICK_FLAGS).exit_code == 0
    report_text = Path("report.json").read_text()
    Path("calls").unlink()
    outcome = run_ops("--list", "--exclude=second")
    assert [line.split(maxsplit=3) for line in outcome.output.splitlines()[1:3]] == [
        ["yes", "no", "no", "mine::first(Tensor x) -> Tensor x"],
        ["no", "no", "no", "mine::remote(Tensor x) -> Tensor x"],
    ]
    assert outcome.exit_code == 0 and "2 operators, 1 with a kernel for cpu" in outcome.output
    assert Path("report.json").read_text() == report_text and not Path("calls").exists()


@pytest.mark.parametrize(
    ("glob", "message"),
    [("absent", "--exclude: no operator matches 'absent'"), ("*", "every selected operator")],
)
def test_exclusion_must_match_some_operators_and_not_all(glob, message):
    with pytest.raises(opconform.UsageError, match=message):
        opconform.list_operators(runtime=RUNTIME, exclude=glob)


def test_excluded_operator_is_kept_and_one_without_its_kernel_is_lost():
    assert run_ops(*QUICK_FLAGS, BASELINE_FLAG, "--update-baseline").exit_code == 0
    assert "mine::remote" not in Path("calls").read_text()
    baseline = json.loads(Path("baseline.json").read_text())["baselines"]["numpy.ops"]["rules"]
    flags = "--exclude=[sr]*", "-onames=first,remote", "--update-baseline"
    assert run_ops(*QUICK_FLAGS, BASELINE_FLAG, *flags).exit_code == 0
    assert get_statuses() == {"mine::first": "passed"}
    assert (
        json.loads(Path("baseline.json").read_text())["baselines"]["numpy.ops"]["rules"] == baseline
    )
    assert run_ops(*QUICK_FLAGS, BASELINE_FLAG, "-omissing=second,remote").exit_code == 1
    assert [*get_statuses().values()] == ["passed", "lost", "unsupported"]


def test_rule_that_applies_by_chance_is_not_lost():
    assert run_ops(*QUICK_FLAGS, BASELINE_FLAG, "--update-baseline").exit_code == 0
    baseline = json.loads(Path("baseline.json").read_text())
    titles = "ops.padding mine::first", "ops.dim mine::first"
    baseline["baselines"]["numpy.ops"]["rules"] |= {title: [] for title in titles}
    Path("baseline.json").write_text(json.dumps(baseline))
    run_ops(*QUICK_FLAGS, "--rule=ops.padding", "--rule=ops.dim", BASELINE_FLAG)
    assert [result.title for result in read_report("report.json").results if result.lost] == [
        "ops.dim mine::first"
    ]


def test_run_of_only_unsupported_operators_fails():
    outcome = run_ops("--op=remote")
    assert outcome.exit_code == 2 and "it has no kernel" in outcome.output
    assert not Path("calls").exists()


def test_shards_with_different_exclusions_are_incomplete():
    flags = *QUICK_FLAGS, "-onames=a,b,c"
    assert run_ops(*flags, "--shard=1/2", "--exclude=c", "--json=1.json").exit_code == 0
    assert run_ops(*flags, "--shard=2/2", "--json=2.json").exit_code == 0
    assert invoke_cli("report", "1.json", "2.json").exit_code == 2


def test_pytest_excludes_and_skips_operators(python):
    Path("test_mine.py").write_text(
        f"import opconform\ntest_mine = opconform.operator_tests(runtime={RUNTIME!r}, exclude='s*')"
    )
    outcome = python("-m", "pytest", "--opconform-cases=1", "--opconform-rule=ops.survives")
    assert outcome.exit_code == 0 and "1 passed, 1 skipped" in outcome.stdout


@pytest.fixture
def start_clock_after_loading(monkeypatch):
    """Leave the backend's import, which is slow on a busy machine, out of the time limit."""
    run_tasks = session.Session.run_tasks

    def run_tasks_from_now(self, *arguments):
        self.start_time = time.time()
        return run_tasks(self, *arguments)

    monkeypatch.setattr(session.Session, "run_tasks", run_tasks_from_now)


@pytest.mark.usefixtures("start_clock_after_loading")
def test_hang_leaves_time_for_other_operators_and_does_not_pass():
    start_time = time.monotonic()
    outcome = run_ops("-onames=hang,first", "--rule=ops.s[uc]*", "--cases=2", "--time=4")
    assert time.monotonic() - start_time < 30  # the extended timeout is 60 s
    assert get_statuses() == {"mine::hang": "unexercised", "mine::first": "passed"}
    assert outcome.exit_code == 1 and "INCOMPLETE: 1 operator not reached" in outcome.output


@pytest.mark.usefixtures("start_clock_after_loading")
def test_failure_is_reported_if_the_time_limit_ends_its_triage():
    outcome = run_ops("-onames=crash_then_hang", "--rule=ops.survives", "--time=2")
    (result,) = read_report("report.json").results
    (failure,) = result.failures
    assert (outcome.exit_code, failure.kind, failure.note) == (1, "crash", NOT_TRIAGED)
    assert failure.repro


def test_operators_that_never_start_are_not_reached_and_not_lost():
    assert run_ops(*QUICK_FLAGS, BASELINE_FLAG, "--update-baseline").exit_code == 0
    outcome = run_ops(BASELINE_FLAG, "--time=0.001")
    assert "time limit (2 operators): mine::first, mine::second" in outcome.output
    assert outcome.exit_code == 1
    assert [*get_statuses().values()] == ["unexercised", "unexercised", "unsupported"]


@pytest.fixture
def get_corpus_directory(monkeypatch):
    """Return a function that gives the corpus directory of a command, which it does not run."""
    for name in DISABLING_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    directories = []

    def record_settings(self, *_):
        directories.append(self.settings.corpus_directory)
        raise opconform.UsageError("recorded")

    monkeypatch.setattr(session.Session, "add_operators", record_settings)

    def get_directory(arguments):
        assert "recorded" in run_ops(*arguments.split()).stderr
        return directories[-1]

    return get_directory


@pytest.mark.parametrize(
    ("settings", "arguments", "expected"),
    [
        ("", "", ".opconform/corpus"),
        ("", "--seed=random", ".opconform/corpus"),
        ("seed = 0", "--seed=random", ".opconform/corpus"),
        ("", "--seed=0", None),
        ("seed = 0", "", None),
        ("", "--shard=1/2", None),
        ("", "--baseline=b.json --update-baseline", None),
        ("", "--no-corpus", None),
        ("no-corpus = true", "", None),
        ("corpus = 'saved'", "--no-corpus", None),
        ("corpus = 'saved'", "--seed=1", "saved"),
        ("no-corpus = true", "--corpus=saved --shard=1/2", "inner/saved"),
    ],
)
def test_corpus_directory(
    get_corpus_directory, monkeypatch, tmp_path, settings, arguments, expected
):
    Path("pyproject.toml").write_text(f"[tool.opconform]\n{settings}")
    Path("inner").mkdir()
    monkeypatch.chdir("inner")
    assert get_corpus_directory(arguments) == (expected and str(tmp_path / expected))


def test_ci_has_only_an_explicit_corpus(get_corpus_directory, monkeypatch, tmp_path):
    monkeypatch.setenv("CI", "true")
    assert get_corpus_directory("") is None
    assert get_corpus_directory("--corpus=saved") == str(tmp_path / "saved")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("corpus = 'backend.py/inner'", "backend.py is not a directory"),
        ("corpus = false", "corpus takes the name of a directory"),
        ("no-corpus = 'false'", "no-corpus takes true or false"),
    ],
)
def test_invalid_corpus_is_a_usage_error(settings, message):
    Path("pyproject.toml").write_text(f"[tool.opconform]\n{settings}")
    outcome = run_ops()
    assert outcome.exit_code == 2 and message in outcome.stderr
