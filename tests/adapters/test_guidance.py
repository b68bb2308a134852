"""The advice for an adapter's author, and the errors that name the adapter's own mistakes."""

import sys
from pathlib import Path

import pytest
from runner_helpers import invoke_cli

import opconform
from opconform.reports.guidance import suggest_methods

pytestmark = pytest.mark.usefixtures("use_temporary_directory")
PREAMBLE = """\
from opconform import OpsetDialect, TensorDialect
from opconform.adapters.reference import ReferenceTarget
"""
# It has the behaviour of other dialects, and does not declare them.
UNDECLARED_DIALECTS = """
class Mine:
    def __init__(self):
        runtime = ReferenceTarget(
            tensor_dialect=TensorDialect(scalar_has_dim=False, rank_limit=8),
            opset_dialect=OpsetDialect(newest_registry_wins=False),
        )
        for name in ("has_dim", "has_dim_order", "find_layered"):
            setattr(self, name, getattr(runtime, name))

    def same_rank(self, a, b):
        return a.rank <= b.rank
"""


def run_adapter(source, *rules, **options):
    Path("mine.py").write_text(PREAMBLE + source)
    report = opconform.run("mine.py", rule=rules, **{"cases": 60, "jobs": 1, **options})
    return {result.rule: result for result in report.results}


def test_suggested_methods_unlock_exactly_the_counted_rules():
    template = "class Mine:\n" + "".join(
        f"    {name} = ReferenceTarget().{name}\n" for name in ("list_schemas", "find_schema")
    )
    before = run_adapter(template, "opset.*", cases=1)
    suggestions = {item.methods: item.results for item in suggest_methods([*before.values()])}
    assert ("find_layered",) in [*suggestions][:5]
    unsupported = {rule for rule, result in before.items() if result.status == "unsupported"}
    assert {result.rule for group in suggestions.values() for result in group} == unsupported
    methods = "list_kernels", "list_types"
    additions = "".join(f"    {name} = ReferenceTarget().{name}\n" for name in methods)
    after = run_adapter(template + additions, *unsupported, cases=1)
    unlocked = {rule for rule, result in after.items() if result.status != "unsupported"}
    assert len(unlocked) == 2 and unlocked == {result.rule for result in suggestions[methods]}


def test_a_dialect_field_is_suggested_only_if_it_explains_the_failure():
    expected_changes = {
        "tensor.has-dim": {"tensor_dialect.scalar_has_dim": False},
        "tensor.has-dim-order": {"tensor_dialect.rank_limit": 8},
        "opset.layering-agrees": {"opset_dialect.newest_registry_wins": False},
        "tensor.same-rank": {},
    }
    results = run_adapter(UNDECLARED_DIALECTS, *expected_changes, cases=300)
    for rule, changes in expected_changes.items():
        assert results[rule].failures, rule
        assert all(failure.dialect_changes == changes for failure in results[rule].failures), rule


def test_guidance_for_a_registry_that_replaces_duplicates():
    source = """
class Mine:
    _functions = {}

    def register_function(self, name, function):
        self._functions[name] = function

    def call_function(self, name, arguments):
        return arguments.apply(lambda *values: self._functions[name](*values))
"""
    failing_rule = "dispatch.operators-are-independent"
    rules = failing_rule, "dispatch.newest-*", "dispatch.lookup-is-exact", "dispatch.*key*"
    results = run_adapter(source, *rules)
    (failure,) = results[failing_rule].failures
    assert failure.dialect_changes == {"dispatch_dialect.duplicate_names": "replace"}
    assert "remove" not in failure.input and "override" not in failure.input
    first_methods = [suggestion.methods for suggestion in suggest_methods([*results.values()])[:2]]
    assert first_methods == [("has_function",), ("override_function",)]


def test_a_dialect_field_is_not_suggested_if_other_cases_contradict_it():
    source = """
class Mine(ReferenceTarget):
    def has_dim(self, tensor, dim):
        return (tensor.rank, dim) != (0, -1) and super().has_dim(tensor, dim)
"""
    (failure,) = run_adapter(source, "tensor.has-dim", cases=300)["tensor.has-dim"].failures
    assert failure.dialect_changes == {}


def test_guidance_is_printed_for_a_wire_server():
    negative_sizes = "    def resize(self, tensor, sizes): return Resized(True, (-7,), (1,), 1)\n"
    contiguity = "    def is_contiguous(self, tensor): return True\n"
    source = "from opconform import Resized" + UNDECLARED_DIALECTS + negative_sizes + contiguity
    Path("mine.py").write_text(PREAMBLE + source)
    rules = "tensor.has-dim", "tensor.same-shape", "tensor.resized-stays-contiguous"
    server = f"exec:{sys.executable} -m opconform serve mine.py"
    output = invoke_cli("run", server, "-j1", "--cases=60", *(f"--rule={r}" for r in rules)).output
    assert "if this is deliberate, set tensor_dialect.scalar_has_dim to false" in output
    assert "add same_shape (1 rule)" in output
    assert "cannot use the adapter's results" in output and "resize returned" in output


@pytest.mark.parametrize(
    ("method", "rule", "message"),
    [
        (
            "def newest_opsets(self): return {'': 21}",
            "opset.built-ins-resolve-alike",
            "omits the domain 'ai.onnx.ml'",
        ),
        (
            "def newest_opsets(self): return {'': 2**31 - 1, 'ai.onnx.ml': 5}",
            "opset.operator-keeps-loading",
            "gives 2147483647 for the domain ''",
        ),
        (
            "def list_schemas(self): return super().list_schemas() * 2",
            "opset.imports-agree",
            "lists Gemm-1 in the domain '' twice",
        ),
        (
            "def choose_kernel(self, kernels, opset, dtype): return 7",
            "opset.kernel-order-does-not-matter",
            "returned 7, which is not an index",
        ),
        (
            "def dim_is_valid(self, dim, rank): return len([1] * rank) > dim >= -rank",
            "tensor.dim-is-valid",
            "the adapter itself used too much memory",
        ),
        (
            "def dim_is_valid(self, dim, rank): return all(1 for _ in range(rank >> 30 << 30))"
            " and -rank <= dim < rank",
            "tensor.dim-is-valid",
            "the adapter itself used too much time",
        ),
    ],
)
def test_an_adapters_mistake_is_an_error_with_its_line(method, rule, message):
    source = f"class Mine(ReferenceTarget):\n    {method}\n"
    result = run_adapter(source, rule, cases=300, timeout=0.1, memory=100)[rule]
    assert (result.status, result.failures) == ("error", [])
    assert message in result.reason and "mine.py, line 4" in result.reason


@pytest.mark.usefixtures("limit_shrinking")
def test_an_allocation_in_the_runtime_remains_its_crash():
    Path("runtime.py").write_text("def allocate(rank): return [1] * (rank >> 30 << 50)\n")
    source = """from runtime import allocate
class Mine(ReferenceTarget):
    def dim_is_valid(self, dim, rank):
        allocate(min(rank, 2**30))
        return super().dim_is_valid(dim, rank)
"""
    result = run_adapter(source, "tensor.dim-is-valid", cases=100)["tensor.dim-is-valid"]
    assert result.status == "failed" and {failure.kind for failure in result.failures} == {"crash"}
