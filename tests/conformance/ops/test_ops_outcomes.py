"""What `opconform ops` reports for calls that it could not check, or that fail only sometimes."""

import json
import textwrap

import pytest
from conftest import run_cli_in_process
from soak import IS_SOAK_RUN, soak_only

HEADER = """\
import ctypes, os, time, torch

LIBRARY = torch.library.Library("sample", "FRAGMENT")

def register(schema, kernel, fake=None, backward=None):
    name = schema.partition("(")[0]
    LIBRARY.define(schema)
    LIBRARY.impl(name, torch.no_grad()(kernel), "CPU")
    if fake:
        torch.library.register_fake(f"sample::{name}", fake)
    if backward:
        torch.library.register_autograd(f"sample::{name}", backward)

def copy_tensor(x, *_):
    torch._check(x.is_floating_point() and x.itemsize > 1)
    return x.new_empty(x.shape).copy_(x)

def allocate_output(x):
    return x.new_empty(x.shape)

def count_call(name):
    with open(os.path.join(os.path.dirname(__file__), name), "ab") as file:
        file.write(b".")
        return file.tell()

def crash_if(condition):
    if condition:
        ctypes.string_at(0)
"""


def check_operators(directory, source, *options):
    """Return the exit code, and the results by operator and rule, without their prefixes."""
    (directory / "sample.py").write_text(HEADER + textwrap.dedent(source))
    process = run_cli_in_process(directory, "ops", "sample.py", "--json=report.json", *options)
    assert (directory / "report.json").exists(), process.stderr
    results = {}
    for result in process.report["results"]:
        key = result["subject"].removeprefix("sample::"), result["rule"].removeprefix("ops.")
        results[key] = result
    return process.exit_code, results


def list_failures(results):
    """Return each failure in `results`, as a tuple of its operator, its rule and itself."""
    return [(*key, failure) for key, result in results.items() for failure in result["failures"]]


UNCHECKED_SOURCE = """
    torch.set_grad_enabled(False)
    torch.set_num_threads(2)
    WEIGHTS = torch.ones(400 * 2**20, dtype=torch.uint8)

    def reject_always(*arguments):
        assert arguments[-1].dim() < 0

    def reject_nearly_always(x):
        assert x.dim() == 0 and x.dtype == torch.float64
        return allocate_output(x)

    def raise_unsupported(ctx, gradient):
        raise RuntimeError("for inference only")

    def add_intermittently(x):
        is_wrong = not x.is_contiguous() and count_call("strided") == 20
        return copy_tensor(x) + (1000 if is_wrong else 0)

    def crash_once(x):
        crash_if(count_call("crash") == 30)
        return copy_tensor(x)

    def copy_slowly(x):
        time.sleep(0.03 if count_call("slow") < 100 else 0)
        return copy_tensor(x)

    register("fake_rejects(Tensor x) -> Tensor", copy_tensor, reject_always)
    register("fake_rejects_most(Tensor x) -> Tensor", copy_tensor, reject_nearly_always)
    register("backward_rejects(Tensor x) -> Tensor", copy_tensor, backward=reject_always)
    register("inference_only(Tensor x) -> Tensor", copy_tensor, backward=raise_unsupported)
    register("wrong_backward(Tensor x) -> Tensor", copy_tensor, backward=lambda ctx, x: 3 * x)
    register("intermittent(Tensor x) -> Tensor", add_intermittently)
    register("crash_once(Tensor x) -> Tensor", crash_once)
    register("crash_always(Tensor x) -> Tensor", lambda x: crash_if(True))
    register("slow(Tensor x) -> Tensor", copy_slowly)
    register("parallel(Tensor x) -> Tensor", lambda x: copy_tensor(x) * WEIGHTS[: 2**17].max())
"""


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    rules = [f"--rule=ops.{name}" for name in ("survives", "layout", "fake", "gradient")]
    directory = tmp_path_factory.mktemp("unchecked")
    return check_operators(directory, UNCHECKED_SOURCE, "--cases=100", "--memory=300", *rules)[1]


@pytest.mark.xdist_group("unchecked")
@pytest.mark.parametrize(
    ("operator", "rule", "status"),
    [
        ("fake_rejects", "fake", "unexercised"),
        ("fake_rejects_most", "fake", "unexercised"),
        ("backward_rejects", "gradient", "unexercised"),
        ("inference_only", "gradient", "unsupported"),
        ("inference_only", "fake", "unsupported"),
        ("wrong_backward", "gradient", "failed"),
        ("crash_always", "survives", "failed"),
        ("crash_always", "layout", "unexercised"),
        ("parallel", "survives", "passed"),
    ],
)
def test_status_reflects_what_was_checked(results, operator, rule, status):
    assert results[operator, rule]["status"] == status


@pytest.mark.xdist_group("unchecked")
def test_discarded_cases_are_counted_by_reason(results):
    ((reason, count),) = results["fake_rejects", "fake"]["discarded"].items()
    assert "fake kernel rejects" in reason and count > 50


@pytest.mark.xdist_group("unchecked")
@pytest.mark.parametrize("key", [("intermittent", "layout"), ("crash_once", "survives")])
def test_failure_that_does_not_recur_is_intermittent(results, key):
    assert results[key]["status"] == "failed"
    assert [failure["intermittent"] for failure in results[key]["failures"]] == [True]


@pytest.mark.xdist_group("unchecked")
def test_slow_calls_do_not_reduce_the_case_count(results):
    assert results["slow", "survives"]["reached"]["accepted"] == 100
    assert results["slow", "layout"]["cases"] >= 100


def test_cause_is_reported_when_its_own_rule_is_not_selected(tmp_path):
    source = """
        def hang_once(x):
            time.sleep(3600 if x.dim() == 1 and count_call("hang") == 3 else 0)
            return copy_tensor(x)

        register("counter(Tensor x) -> Tensor", lambda x: copy_tensor(x) + count_call("calls"))
        register("wrong_fake(Tensor x) -> Tensor", copy_tensor, lambda x: x.new_empty(1))
        register("hang_once(Tensor x) -> Tensor", hang_once)
    """
    rules = "--rule=ops.survives", "--rule=ops.layout", "--rule=ops.trace"
    _, results = check_operators(tmp_path, source, "--cases=20", "--timeout=0.1", *rules)
    failures = {(operator, failure["what"]) for operator, _, failure in list_failures(results)}
    assert failures == {
        ("counter", "result varies"),
        ("wrong_fake", "fake kernel"),
        ("hang_once", "hung"),
    }


@soak_only  # test_backends.py has a quicker one without PyTorch
def test_thread_started_at_import_runs_in_each_pytorch_process(tmp_path):
    source = """
        from concurrent.futures import ThreadPoolExecutor
        EXECUTOR = ThreadPoolExecutor(1)
        EXECUTOR.submit(int).result()
        register("copy(Tensor x) -> Tensor", lambda x: EXECUTOR.submit(copy_tensor, x).result())
    """
    options = "--cases=1", "--timeout=0.2", "--rule=ops.repeatable"
    exit_code, results = check_operators(tmp_path, source, *options)
    assert (exit_code, results["copy", "repeatable"]["status"]) == (0, "passed")


@pytest.mark.parametrize(
    ("operator", "rule"),
    [("strict_fake", "fake"), pytest.param("large", "layout", marks=soak_only)],
)
def test_example_is_valid_at_any_size(tmp_path, operator, rule):
    (tmp_path / "example.py").write_text(
        "import sample, torch\n"
        "torch.ops.sample.large(torch.rand(4099, 1031))\n"
        "torch.ops.sample.strict_fake(torch.rand(2, 3, 5))\n"
    )
    source = """
        def copy_large(x):
            torch._check(x.shape[1:] == (1031,))
            return copy_tensor(x) + (0 if x.is_contiguous() else 1)

        def reject_rank_3(x):
            assert x.dim() != 3
            return allocate_output(x)

        register("large(Tensor x) -> Tensor", copy_large)
        register("strict_fake(Tensor x) -> Tensor", copy_tensor, reject_rank_3)
    """
    options = "--cases=4", "--examples=example.py", "--rule=ops.layout", "--rule=ops.fake"
    _, results = check_operators(tmp_path, source, *options, f"--op={operator}")
    failed = {key for key, result in results.items() if result["status"] == "failed"}
    assert failed == {(operator, rule)}


# For each operator: the condition of its known crash, and that of the crash that is added later.
CRASHES = {
    "negative": ("k < 0", "x.dim() == 3"),
    "rank": ("x.dim() == 3", "k < 0"),
    "empty": ("not x.numel()", "x.dtype == torch.float64"),
    "value": ("k == 3", "k == 4"),
    "size": ("x.shape[-1:] == (5,)", "x.dim() == 1 and x.numel() > 16"),
}
if not IS_SOAK_RUN:
    del CRASHES["rank"]  # it has the conditions of "negative", in the other order


def make_crashing_source(has_new_faults):
    lines = [
        f'register("{name}(Tensor x, int k) -> Tensor", lambda x, k: '
        f"crash_if(({known}) or ({has_new_faults} and {new})) or copy_tensor(x))"
        for name, (known, new) in CRASHES.items()
    ]
    return "\n".join(lines)


@soak_only
def test_known_crash_hides_no_other(tmp_path):
    options = "--cases=100", "--rule=ops.survives", "--baseline=known.json"
    assert (
        check_operators(tmp_path, make_crashing_source(False), *options, "--update-baseline")[0]
        == 0
    )
    exit_code, results = check_operators(
        tmp_path, make_crashing_source(False), *options, "--seed=5"
    )
    assert (exit_code, {result["status"] for result in results.values()}) == (0, {"known"})

    # An earlier release stored no conditions, and no passing cases, for a crash.
    baseline = json.loads((tmp_path / "known.json").read_text())
    for entry in baseline["baselines"]["torch.ops"]["rules"]["ops.survives sample::negative"]:
        entry.update(features=["sample::negative"], passing=[])
    (tmp_path / "known.json").write_text(json.dumps(baseline))
    _, results = check_operators(tmp_path, make_crashing_source(True), *options, "--seed=5")
    known_flags = {
        operator: {failure["known"] for failure in result["failures"]}
        for (operator, _), result in results.items()
    }
    assert known_flags == {name: {True, False} for name in CRASHES}


def test_known_failure_hides_no_other_with_the_same_inputs(tmp_path):
    source = """
        def crash_at_two_sites(x):
            if x.numel() % 3 == 2:
                crash_if(True)
            if HAS_NEW_FAULTS and x.numel() == 6:
                crash_if(True)
            return copy_tensor(x)

        def leave_scalar_unwritten(x):
            is_wrong = HAS_NEW_FAULTS and not x.is_contiguous() and count_call("strided") == 20
            return copy_tensor(x) + (1000 if is_wrong else 0) if x.dim() else allocate_output(x)

        register("sites(Tensor x) -> Tensor", crash_at_two_sites)
        register("unwritten(Tensor x) -> Tensor", leave_scalar_unwritten)
    """
    rules = [f"--rule=ops.{name}" for name in ("survives", "layout", "memory")]
    options = "--cases=60", "--baseline=known.json", *rules
    original_source = "HAS_NEW_FAULTS = False\n" + textwrap.dedent(source)
    assert check_operators(tmp_path, original_source, *options, "--update-baseline")[0] == 0
    edited_source = "\n\nHAS_NEW_FAULTS = True\n" + textwrap.dedent(source).replace(
        "== 2:", "== 2:  # known"
    )
    _, results = check_operators(tmp_path, edited_source, *options)
    failures = {
        (operator, rule, failure["known"]) for operator, rule, failure in list_failures(results)
    }
    assert failures == {
        ("sites", "survives", True),
        ("sites", "survives", False),
        ("unwritten", "memory", True),
        ("unwritten", "layout", False),
    }


@soak_only  # test_backends.py has a quicker one without PyTorch
def test_known_abort_does_not_disable_the_repeatability_rule(tmp_path):
    source = """
        CACHE = {{}}

        def copy_or_abort(x):
            if not x.numel():
                os.abort()
            return CACHE.setdefault((x.shape, x.dtype) if {} else object(), x.clone()).clone()

        register("copy(Tensor x) -> Tensor", copy_or_abort)
    """
    options = "--cases=60", "--rule=ops.survives", "--rule=ops.repeatable", "--baseline=known.json"
    assert check_operators(tmp_path, source.format(False), *options, "--update-baseline")[0] == 0
    _, results = check_operators(tmp_path, source.format(True), *options)
    assert [result["status"] for result in results.values()] == ["known", "failed"]
