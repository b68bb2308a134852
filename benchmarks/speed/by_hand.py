"""Compares one rule of each suite with an idiomatic Hypothesis test of the same property.

The Hypothesis tests call the reference directly, without the contract that the rule uses.
"""

from math import prod
from statistics import mean
from time import process_time

import engines
import pytest
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule
from rates import measure_fast_rate
from tables import print_table

from opconform import reference_impl as reference
from opconform.fuzz.cases import IndexedCases

case_sizes = []
"""The size of each case that a Hypothesis test has run."""

plain_types = st.sampled_from(["Tensor", "Tensor(a)", "Tensor(a!)", "int", "float", "str", "bool"])
types = st.builds(
    str.__add__,
    plain_types | st.builds("Dict(str, {})".format, plain_types),
    st.sampled_from(["", "?", "[]", "[]?", "?[]", "[2]"]),
)
defaults = st.one_of(
    st.tuples(st.just("int"), st.integers(-(2**63), 2**63 - 1)),
    st.tuples(st.just("float"), st.floats(allow_nan=False, allow_infinity=False)),
    st.tuples(st.just("str"), st.text("ab ,)é", max_size=5).map('"{}"'.format)),
    st.tuples(st.just("int[]"), st.lists(st.integers(-9, 9), max_size=4)),
)


@st.composite
def schema_texts(draw):
    name = draw(st.sampled_from(["f", "ns::f", "ns::add_.out"]))
    arguments = [
        f"{type_} a{index}" for index, type_ in enumerate(draw(st.lists(types, max_size=3)))
    ]
    default_arguments = draw(st.lists(defaults, max_size=1))
    if default_arguments and draw(st.booleans()):
        arguments.append("*")
    arguments += [
        f"{type_} b{index}={value}" for index, (type_, value) in enumerate(default_arguments)
    ]
    return f"{name}({', '.join(arguments)}) -> ({', '.join(draw(st.lists(types, max_size=2)))})"


@given(schema_texts())
def check_schema_round_trip(text):
    schema = reference.parse_schema(text)
    assert reference.parse_schema(str(schema)) == schema
    case_sizes.append(len(schema.arguments) + len(schema.results))


class NewestKernelWins(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.dispatcher = reference.Dispatcher()
        self.registrations = []
        self.step_count = 0
        self.dispatcher.registrar().define("ns::f(Tensor a) -> int")

    @rule()
    def register_kernel(self):
        self.step_count += 1
        kernel_id = self.step_count
        registrar = self.dispatcher.registrar().kernel("ns::f", lambda _: kernel_id, "CPU")
        self.registrations.append((kernel_id, registrar))

    @precondition(lambda self: self.registrations)
    @rule(data=st.data())
    def release_kernel(self, data):
        self.step_count += 1
        index = data.draw(st.integers(0, len(self.registrations) - 1))
        _, registrar = self.registrations.pop(index)
        registrar.release()

    @invariant()
    def check_newest_kernel_runs(self):
        if self.registrations:
            assert self.dispatcher["ns::f"](reference.Tensor()) == self.registrations[-1][0]
        else:
            with pytest.raises(reference.CallError):
                self.dispatcher["ns::f"](reference.Tensor())

    def teardown(self):
        case_sizes.append(self.step_count)


@given(st.lists(st.integers(1, 7), max_size=16), st.sampled_from([*reference.DTYPES]), st.data())
def check_index_round_trip(shape, dtype, data):
    tensor = reference.Tensor(dtype=dtype, sizes=tuple(shape))
    index = data.draw(st.integers(0, prod(shape) - 1))
    coordinate = reference.indexing.index_to_coordinate(tensor, index)
    assert all(0 <= component < size for component, size in zip(coordinate, shape, strict=True))
    assert reference.indexing.coordinate_to_index(tensor, coordinate) == index
    case_sizes.append(len(shape))


versions = st.tuples(st.sampled_from(["Foo", "Bar", "Fo", "foo"]), st.integers(1, 12))


@given(st.lists(versions, min_size=1, max_size=6, unique=True), st.data())
def check_newest_version_lookup(schemas, data):
    table = reference.SchemaTable(
        reference.OpSchema("test", name, since) for name, since in schemas
    )
    opset = data.draw(st.integers(0, max(since for _, since in schemas)))
    actual = table.find("test", "Foo", opset)
    eligible_versions = [since for name, since in schemas if name == "Foo" and since <= opset]
    assert (actual and actual.since) == max(eligible_versions, default=None)
    case_sizes.append(len(schemas))


entries = st.sampled_from(["a::f", "a::f.out", "a::ff", "b::f", "a::F", "", "a::", "out"])


@given(st.sampled_from(["a::f", "a::f_", "b::f"]), st.lists(entries, max_size=1), st.data())
def check_name_admits_overloads(name, other_entries, data):
    all_entries = data.draw(st.permutations([name, *other_entries]))
    overload = data.draw(st.sampled_from(["out", "o"]))
    assert reference.Build(";".join(all_entries)).keeps_operator(f"{name}.{overload}")
    case_sizes.append(len(all_entries))


def _get_schema_size(case):
    schema = reference.parse_schema(case.text)
    return len(schema.arguments) + len(schema.results)


# For each rule: the Hypothesis test, the unit of case size, and a function that measures a case.
TESTS = {
    "schema.print-parses-back": (
        check_schema_round_trip,
        "arguments and results",
        _get_schema_size,
    ),
    "dispatch.newest-kernel-wins": (NewestKernelWins, "changes", lambda case: len(case.steps) // 2),
    "tensor.index-and-coordinate-are-inverses": (
        check_index_round_trip,
        "dims",
        lambda case: case.arguments[0].rank,
    ),
    "opset.newest-not-above-request": (
        check_newest_version_lookup,
        "schemas",
        lambda case: len(case.schemas),
    ),
    "allowlist.name-admits-overloads": (
        check_name_admits_overloads,
        "entries",
        lambda case: case.subject.operators.count(";") + 1,
    ),
}


def _measure_test(_exit_with_result, test, options):
    """Return the cases per CPU second and the mean case size of the Hypothesis test `test`."""
    apply_settings = settings(
        max_examples=options.hypothesis_cases,
        stateful_step_count=6,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    test = seed(options.seed)(apply_settings(test))
    start_time = process_time()
    if isinstance(test, type):
        test.TestCase().runTest()
    else:
        test()
    return len(case_sizes) / (process_time() - start_time), mean(case_sizes)


def run_benchmark(rules, options):
    engines.warm_up_hypothesis()
    table = []
    for suite_rule in rules:
        if suite_rule.id not in TESTS:
            continue
        test, size_unit, get_size = TESTS[suite_rule.id]
        rule_rate = engines.call_in_fork(
            measure_fast_rate, suite_rule, options.seed
        ).cases_per_second
        test_rate, test_size = engines.call_in_fork(_measure_test, test, options)
        cases = IndexedCases(suite_rule.cases, options.seed, suite_rule.id)
        rule_size = mean(
            get_size(cases.get_case(index)) for index in range(suite_rule.default_case_count)
        )
        rates = f"{rule_rate:,.0f}", f"{test_rate:,.0f}", f"{rule_rate / test_rate:.1f}"
        sizes = f"{rule_size:.1f} and {test_size:.1f} {size_unit}"
        table.append([f"`{suite_rule.id}`", *rates, sizes])
    print_table(["rule", "`fast`", "by hand", "ratio", "mean size of a case in each"], table)
