"""Third-party operator backends, in process and over the wire, with `import torch` failing."""

import json
import os
import runpy
import shlex
import shutil
import sys
from pathlib import Path

import jsonschema
import ml_dtypes
import numpy as np
import pytest
from msgspec.structs import replace
from paths import ROOT
from runner_helpers import invoke_cli
from soak import IS_SOAK_RUN, soak_only

import opconform
from opconform.adapters.checked_backend import CheckedBackend
from opconform.adapters.operator_selection import OperatorSelection, matches_operator
from opconform.adapters.wire.backend_methods import get_backend_methods
from opconform.adapters.wire.loading import load_wire_target
from opconform.adapters.wire.messages import encode
from opconform.conformance.ops.buffers import build_inputs
from opconform.contracts import Call, ExecutionConfig, Gradients, Operand, OperatorSchema
from opconform.reports.files import read_report

EXAMPLE = ROOT / "examples/numpy_backend.py"
SERVE = f"{shlex.quote(sys.executable)} -m opconform serve"
QUICK_FLAGS = ("--cases=10", "--jobs=1")
INJECTED_FAULTS = """
import ctypes, os
from numpy.lib.stride_tricks import as_strided

def ignore_strides(x):
    return as_strided(x, x.shape, x.copy().strides).copy()

def write_past_end(x):
    if x.size and x.flags.c_contiguous:
        ctypes.memset(x.ctypes.data + x.nbytes, 1, 1)
    return x.copy()

def mutate_input(x):
    output = x.copy()
    x[...] = 1
    return output

def crash_on_true(flag):
    if flag:
        os.abort()
    return np.zeros(1)

for function in ignore_strides, write_past_end, mutate_input:
    OPERATORS[f"faulty::{function.__name__}"] = function, (X,), (X,)
OPERATORS["faulty::crash_on_true"] = crash_on_true, (OperatorParameter("flag", "bool"),), (X,)
"""
NEW_RULE = """
from opconform.conformance.ops.buffers import execute_call
from opconform.conformance.ops.rule import define_operator_rule
from opconform.fuzz.operators.cases import OperatorCase
from opconform.fuzz.rule import MismatchError

class ScalarCase(OperatorCase, frozen=True):
    max_rank: int = 8

    def verify(self, backend):
        if any(len(x.sizes) > self.max_rank for x in execute_call(backend, self.call).results):
            raise MismatchError("rank", "a scalar", "an array")
        yield "scalar"

def derive_cases(snapshot):
    return [ScalarCase(call, 0) for call in snapshot.accepted]

RULE = define_operator_rule("scalar", ScalarCase, derive_cases, statement="Scalar.", rests_on="")
"""
ADD_CALL = Call("numpy::add", {"x": Operand("int32", (2, 2)), "y": Operand("int32", (2, 2))})
NumPyBackend = runpy.run_path(str(EXAMPLE))["NumPyBackend"]


@pytest.fixture(scope="module")
def blocker(tmp_path_factory):
    """A directory that makes `import torch` fail if it is in PYTHONPATH."""
    directory = tmp_path_factory.mktemp("blocker")
    (directory / "sitecustomize.py").write_text("import sys\nsys.modules['torch'] = None\n")
    return directory


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch, blocker):
    """The working directory has a copy of the example, and `import torch` fails in children."""
    monkeypatch.chdir(tmp_path)
    Path("backend.py").write_text(EXAMPLE.read_text())
    Path("faulty.py").write_text(EXAMPLE.read_text() + INJECTED_FAULTS)
    monkeypatch.setenv("PYTHONPATH", str(blocker), prepend=os.pathsep)


def check_fault(runtime, operator, rule, **options):
    return opconform.check_operators(
        runtime=runtime, op=operator, rule=rule, cases=10, jobs=1, **options
    )


def summarize_operator_results(report):
    return [
        (
            result.title,
            result.status,
            [(failure.what, failure.input) for failure in result.failures],
        )
        for result in report.results
    ]


def test_example_is_short_and_passes_without_pytorch(python, cli):
    assert len(EXAMPLE.read_text().splitlines()) < 100
    assert python("-c", "import torch").exit_code == 1
    outcome = cli("ops", "--runtime=backend.py", *QUICK_FLAGS, "--json=report.json")
    report = read_report("report.json")
    assert (outcome.exit_code, report.targets[0].name) == (0, "numpy.ops"), outcome.stdout
    passed = [result for result in report.results if result.status == "passed"]
    assert len({result.subject for result in passed}) == len(NumPyBackend().list_operators())
    expected_rules = {"survives", "layout", "memory", "schema", "dim", "repeatable"}
    assert {result.rule.removeprefix("ops.") for result in passed} >= expected_rules
    statuses = {result.status for result in report.results if result.rule == "ops.gradient"}
    assert statuses == {"unsupported"}


@pytest.mark.parametrize(
    ("operator", "rule", "expected_what"),
    [
        ("ignore_strides", "ops.layout", "result"),
        ("write_past_end", "ops.memory", "stray write"),
        ("mutate_input", "ops.schema", "mutation of x"),
        ("crash_on_true", "ops.survives", "died"),
    ],
)
def test_injected_fault_is_found_in_process_and_over_the_wire(operator, rule, expected_what):
    local = check_fault("faulty.py", operator, rule)
    (result,) = local.results
    assert local.exit_code == 1 and expected_what in {failure.what for failure in result.failures}
    if not (IS_SOAK_RUN or rule == "ops.memory"):
        return  # each restart of the server takes a second
    served = check_fault(f"exec:{SERVE} faulty.py", operator, rule)
    assert summarize_operator_results(served) == summarize_operator_results(local)


@soak_only
def test_thread_started_at_import_runs_in_each_process():
    Path("threaded.py").write_text(
        EXAMPLE.read_text() + "from concurrent.futures import ThreadPoolExecutor\n"
        "EXECUTOR = ThreadPoolExecutor(1)\n"
        "EXECUTOR.submit(int).result()\n"
        "OPERATORS['threaded::copy'] = lambda x: EXECUTOR.submit(x.copy).result(), (X,), (X,)\n"
    )
    (result,) = check_fault("threaded.py", "copy", "ops.repeatable", timeout=0.2).results
    assert result.status == "passed"


def test_reproducer_and_replay_fail_until_the_fault_is_fixed(python):
    selection = "--runtime=faulty.py", "--op=mutate_input", "--rule=ops.schema"
    outcome = invoke_cli("ops", *selection, *QUICK_FLAGS, "--json=report.json")
    assert "opconform replay report.json --runtime faulty.py --rule ops.schema" in outcome.output
    reproducer = read_report("report.json").results[0].failures[0].repro
    assert "AssertionError" in python("-c", reproducer).stderr
    outcome = invoke_cli("replay", "report.json")
    assert outcome.exit_code == 2 and "name its backend with --runtime" in outcome.stderr
    assert invoke_cli("replay", "report.json", "--runtime=faulty.py").exit_code == 1
    Path("faulty.py").write_text(Path("faulty.py").read_text().replace("x[...] = 1", ""))
    assert python("-c", reproducer).exit_code == 0
    assert invoke_cli("replay", "report.json", "--runtime=faulty.py").exit_code == 0


def test_baseline_accepts_failures_and_detects_a_removed_operator():
    arguments = "faulty.py", ["mutate_input", "add"], "ops.schema"
    assert check_fault(*arguments, baseline="baseline.json", update_baseline=True).exit_code == 0
    report = check_fault(*arguments, baseline="baseline.json")
    assert [result.status for result in report.results] == ["passed", "known"]
    report = check_fault("backend.py", "[am]*", "ops.schema", baseline="baseline.json")
    assert [result.subject for result in report.results if result.lost] == ["faulty::mutate_input"]


def test_known_abort_does_not_disable_the_rule_on_repetition():
    source = EXAMPLE.read_text() + (
        "import os\n"
        "CACHE = {}\n"
        "def copy_or_abort(x):\n"
        "    if not x.size: os.abort()\n"
        "    return CACHE.setdefault(KEY, x.copy()).copy()\n"
        "OPERATORS['cached::copy'] = copy_or_abort, (X,), (X,)\n"
    )
    options = {"rule": ["ops.survives", "ops.repeatable"], "baseline": "known.json", "cases": 30}
    Path("cached.py").write_text(source.replace("KEY", "object()"))
    recorded = opconform.check_operators(
        runtime="cached.py", op="copy", update_baseline=True, **options
    )
    assert recorded.exit_code == 0
    Path("cached.py").write_text(source.replace("KEY", "(x.shape, x.dtype)"))
    report = opconform.check_operators(runtime="cached.py", op="copy", **options)
    assert [result.status for result in report.results] == ["known", "failed"]


def test_shards_merge_only_if_they_ran_the_same_backend():
    for runtime, shard in ("backend.py", 1), ("backend.py", 2), ("faulty.py", 2):
        files = {"shard": f"{shard}/2", "json": f"{runtime}.{shard}.json"}
        assert len(check_fault(runtime, ["add", "sort"], "ops.schema", **files).results) == 1
    assert invoke_cli("report", "backend.py.1.json", "backend.py.2.json").exit_code == 0
    assert invoke_cli("report", "backend.py.1.json", "faulty.py.2.json").exit_code == 2


def test_pytest_runs_several_selections_of_a_backend(python):
    Path("tests").mkdir()
    Path("faulty.py").rename("tests/faulty.py")
    Path("tests/test_backend.py").write_text(
        "from opconform import operator_tests\n"
        "test_correct = operator_tests(runtime='faulty.py:NumPyBackend', op='add')\n"
        "test_faulty = operator_tests(runtime='faulty.py:NumPyBackend', op='mutate_input')\n"
    )
    flags = "--opconform-rule=ops.schema", "--opconform-cases=10", "--opconform-json=report.json"
    outcome = python("-m", "pytest", "-p", "no:cacheprovider", *flags)
    assert "1 failed, 1 passed" in outcome.stdout
    assert [target["name"] for target in outcome.report["targets"]] == ["numpy.ops"]


def test_sources_device_and_options_reach_the_adapter():
    Path("configured.py").write_text(
        "import backend\n"
        "class Configured(backend.NumPyBackend):\n"
        "    def __init__(self, sources, device, build):\n"
        "        self.version = f'{sources} {device} {build}'\n"
    )
    selection = "kernels", "--runtime=configured:Configured", "--device=npu:1", "-obuild=debug"
    flags = "--op=add", "--rule=ops.survives", "--json=report.json"
    assert invoke_cli("ops", *selection, *flags, *QUICK_FLAGS).exit_code == 0
    (target,) = read_report("report.json").targets
    assert (target.version, target.baseline_name) == ("('kernels',) npu:1 debug", "numpy.ops+npu")


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("--runtime=torhc", "did you mean torch?"),
        ("--runtime=reference", "has no operator backend"),
        ("--runtime=opconform.adapters.reference:ReferenceTarget", "no method list_operators"),
        ("--runtime=backend.py --op=missing", "no operator matches 'missing'"),
        ("--runtime=backend.py --namespace=missing", "the namespaces are numpy"),
        ("--runtime=backend.py --tag=core", "have no tags"),
        ("--runtime=backend.py --examples=faulty.py", "implement list_examples"),
        ("--runtime=backend.py faulty.py", "unexpected keyword argument 'sources'"),
        ("--runtime=backend.py --json=backend.py", "would overwrite"),
        ("--runtime=exec:true --device=cuda", "add it to the command"),
        ("backend.py -o key=value", "torch takes none"),
    ],
)
def test_invalid_selection_exits_2(arguments, expected_message):
    outcome = invoke_cli("ops", *arguments.split())
    assert outcome.exit_code == 2 and expected_message in outcome.stderr


def test_adapter_error_is_an_error_and_not_a_failure():
    Path("backend.py").write_text(EXAMPLE.read_text().replace("bytes(storage)", "b''"))
    report = check_fault("backend.py", "add", "ops.memory")
    (result,) = report.results
    assert (report.exit_code, result.status, result.failures) == (2, "error", [])
    assert "backend.py, line" in result.reason and "`images` needs" in result.reason


def test_error_that_only_follows_earlier_calls_is_a_crash():
    """It stands for a kernel that corrupts the worker's own data."""
    Path("corrupting.py").write_text(
        EXAMPLE.read_text() + "CALLS = []\n"
        "def copy_and_corrupt(x):\n"
        "    CALLS.append(x)\n"
        "    if len(CALLS) == 5: globals()['describe_array'] = lambda *_: None\n"
        "    return x.copy()\n"
        "OPERATORS['corrupting::copy'] = copy_and_corrupt, (X,), (X,)\n"
    )
    (result,) = check_fault("corrupting.py", "copy", "ops.survives").results
    assert result.status == "failed"
    assert all(
        "internal error after earlier calls" in failure.actual for failure in result.failures
    )


def test_new_rule_needs_only_its_own_file(python, tmp_path):
    package = tmp_path / "copy/opconform"
    shutil.copytree(ROOT / "opconform", package, ignore=shutil.ignore_patterns("baselines"))
    (package / "conformance/ops/rules/scalar.py").write_text(NEW_RULE)
    selection = "--runtime=backend.py", "--op=transpose", "--rule=ops.scalar", "--json=report.json"
    process = python(
        "-m", "opconform", "ops", *selection, *QUICK_FLAGS, PYTHONPATH=str(package.parent)
    )
    (failure,) = process.failures
    assert (failure["what"], failure["case"]["max_rank"]) == ("rank", 0)
    assert "check_cases" in failure["repro"]


def create_backend(**attributes):
    return CheckedBackend(type("Modified", (NumPyBackend,), attributes)(), OperatorSelection())


@pytest.mark.parametrize(
    ("modify_result", "expected_message"),
    [
        (lambda result: None, "expected ExecutionResult, got None"),
        (lambda result: replace(result, images={}), "`images` needs"),
        (lambda result: replace(result, results=[]), "declares 1 results"),
        (lambda result: replace(result, results=[np.zeros(1)]), "expected OutputValue"),
        (
            lambda result: replace(result, results=[replace(result.results[0], sizes=(3,))]),
            "but `sizes` is",
        ),
    ],
)
def test_invalid_result_is_an_adapter_error(modify_result, expected_message):
    def execute_call(self, *arguments):
        return modify_result(NumPyBackend().execute_call(*arguments))

    backend = create_backend(execute_call=execute_call)
    with pytest.raises(opconform.UsageError, match=expected_message):
        backend.execute_call(ADD_CALL, build_inputs(ADD_CALL), ExecutionConfig())


@pytest.mark.parametrize(
    ("attributes", "expected_message"),
    [
        ({"list_operators": lambda self: []}, "at least one operator"),
        ({"list_operators": lambda self: [OperatorSchema("add", (), ())]}, "such as 'mine::add'"),
        ({"list_operators": lambda self: [OperatorSchema("a::b", (), ())] * 2}, "listed twice"),
        ({"list_operators": lambda: None}, "see opconform.contracts.OperatorBackend"),
        ({"list_examples": lambda self: [Call("numpy::add", {"z": 1})]}, "no parameter 'z'"),
        ({"list_example": lambda self: []}, "name it list_examples"),
        ({"supported_layouts": {"transposed"}}, "must be a subset of"),
    ],
)
def test_invalid_declaration_is_an_adapter_error(attributes, expected_message):
    with pytest.raises(opconform.UsageError, match=expected_message):
        backend = create_backend(**attributes)
        backend.list_operators()
        backend.list_examples()


def test_wrapper_derives_methods_and_leaves_the_optional_ones_absent():
    backend = create_backend(supported_layouts={"offset"}, inspect_autograd=lambda *_: "none")
    unsupported_layouts = backend.get_schema("numpy::add").unsupported_layouts
    assert "gaps" in unsupported_layouts and "offset" not in unsupported_layouts
    assert backend.list_examples() == []
    assert len(backend.execute_calls([(ADD_CALL, build_inputs(ADD_CALL))] * 2)) == 2
    assert backend.inspect_autograd(ADD_CALL, {}, []) == "none"
    for name in "execute_fake", "execute_with_backward", "differentiate":
        assert not hasattr(backend, name)


def test_arguments_share_a_storage_in_process_and_over_the_wire():
    """`out` and `x` are the two halves of one storage."""
    (buffer,) = build_inputs(Call("", {"x": Operand("float32", (4,))})).values()
    inputs = {
        ("out", -1): replace(buffer, sizes=(2,)),
        ("x", -1): replace(buffer, sizes=(2,), offset=2, storage_slot=("out", -1)),
    }
    call = Call("numpy::copyto", dict.fromkeys(("out", "x"), Operand("float32", (2,))))
    served = load_wire_target(f"{SERVE} backend.py")()
    for backend in NumPyBackend(), served:
        images = backend.execute_call(call, inputs, ExecutionConfig()).images
        assert images["out", -1] == images["x", -1] != buffer.image
    served._get_client().close()


def test_backend_messages_match_the_published_schema():
    definitions = json.loads((ROOT / "docs/schemas/wire.json").read_text())["$defs"]
    inputs = build_inputs(ADD_CALL)
    gradients = Gradients(by_slot={("x", -1): np.ones(2, ml_dtypes.bfloat16), ("y", -1): None})
    backend = create_backend(differentiate=lambda *_: gradients)

    def validate_message(name, message):
        validator = jsonschema.Draft202012Validator({**definitions[name], "$defs": definitions})
        validator.validate(json.loads(encode(message)))

    def send_request(name, *arguments):
        validate_message(f"{name}.request", {"id": 1, "method": name, "arguments": arguments})
        answer = get_backend_methods()[name].call_local(getattr(backend, name), *arguments)
        validate_message(f"{name}.answer", answer)
        return answer

    methods = get_backend_methods()
    assert methods["list_operators"].call_remote(send_request) == backend.list_operators()
    (result,) = methods["execute_calls"].call_remote(send_request, [(ADD_CALL, inputs)])
    assert result.results[0].values.shape == (2, 2) and result.images.keys() == inputs.keys()
    decoded = methods["differentiate"].call_remote(send_request, ADD_CALL, inputs, [], {})
    assert decoded.by_slot["x", -1].dtype == "bfloat16" and decoded.by_slot["y", -1] is None


@pytest.mark.parametrize("glob", ["Unique", "ai.onnx::Unique", "*::Unique.out", "Uni*"])
def test_glob_matches_in_a_namespace_with_a_dot(glob):
    assert matches_operator("ai.onnx::Unique.out", glob)
