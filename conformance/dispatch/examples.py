"""Fixed scenarios for the 25 behaviours in PyTorch's tests of legacy function registration."""

from collections.abc import Sequence

from msgspec import Struct

from opconform.conformance.dispatch.checks import ACCEPTED, REFUSED
from opconform.conformance.dispatch.contract import Called
from opconform.fuzz.cases import CaseKind
from opconform.fuzz.generators.dispatch.steps import (
    CallStep,
    FindStep,
    LegacyStep,
    Program,
    ReleaseStep,
    Step,
    Value,
)

ExpectedOutcome = Called | bool | str | None
ScenarioStep = tuple[Step, ExpectedOutcome]
_OP = "example::op"
_OTHER_OP = "example::other"
_CPU = {"tensor": "CPU"}
_META = {"tensor": "Meta"}


class Scenario(Struct, frozen=True):
    """A fixed program with its expected outcomes."""

    name: str
    program: Program
    expected: tuple[ExpectedOutcome, ...]
    """One outcome for each step of `program`."""

    def __str__(self) -> str:
        return f"{self.name}:\n{self.program}"


SCENARIO_KIND = CaseKind(Scenario, lambda case: [case.name.replace(" ", "-")])


def build_scenario(name: str, *scenario_steps: ScenarioStep) -> Scenario:
    steps, expected = zip(*scenario_steps, strict=True)
    return Scenario(name, Program(steps), expected)


def _expect_registration(
    signature: str, function: str, outcome: str = ACCEPTED, name: str = _OP
) -> ScenarioStep:
    return LegacyStep(((name + signature, function),)), outcome


def _expect_call(arguments: Sequence[Value], log_entry: str, *results: Value) -> ScenarioStep:
    """Return a boxed call step whose kernel must log `log_entry` and return `results`."""
    return CallStep(_OP, tuple(arguments), boxed=True), Called([log_entry], list(results))


def _build_call_scenario(
    name: str, signature: str, function: str, *calls: ScenarioStep
) -> Scenario:
    """Build a scenario that registers `function` under `signature`, finds it, and runs `calls`."""
    return build_scenario(
        name, _expect_registration(signature, function), (FindStep(_OP), True), *calls
    )


def _build_mismatch_scenario(name: str, *groups: tuple[str, str, Sequence[str]]) -> Scenario:
    """Build a scenario in which only signatures that match a function are accepted.

    Each of `groups` has a function name, a matching signature, and mismatching signatures.
    """
    scenario_steps: list[ScenarioStep] = []
    for function, matching_signature, mismatching_signatures in groups:
        scenario_steps.append(_expect_registration(matching_signature, function))
        scenario_steps.append((ReleaseStep(len(scenario_steps)), None))
        for signature in mismatching_signatures:
            scenario_steps += [
                _expect_registration(signature, function, REFUSED),
                (FindStep(_OP), False),
            ]
    return build_scenario(name, *scenario_steps)


_UNARY = "(Tensor dummy, int input) -> int"
_INCREMENT_CALL = _expect_call([_CPU, 5], "increment", 6)

REGISTRATION_SCENARIOS = (
    _build_call_scenario(
        "a registered function can be called", _UNARY, "increment", _INCREMENT_CALL
    ),
    build_scenario(
        "one registrar holds two operators",
        (LegacyStep(((_OP + _UNARY, "increment"), (_OTHER_OP + _UNARY, "decrement"))), ACCEPTED),
        _INCREMENT_CALL,
    ),
    build_scenario(
        "two registrars hold one operator each",
        _expect_registration(_UNARY, "increment"),
        _expect_registration(_UNARY, "decrement", name=_OTHER_OP),
        _INCREMENT_CALL,
    ),
    build_scenario(
        "a released operator is gone",
        _expect_registration(_UNARY, "increment"),
        _INCREMENT_CALL,
        (ReleaseStep(1), None),
        (FindStep(_OP), False),
    ),
)

RESULT_SCENARIOS = (
    _build_call_scenario(
        "no result", "(Tensor dummy) -> ()", "nothing", _expect_call([_CPU], "nothing")
    ),
    _build_call_scenario(
        "zero results", "(Tensor dummy) -> ()", "empty_tuple", _expect_call([_CPU], "empty_tuple")
    ),
    _build_call_scenario(
        "an int result",
        "(Tensor dummy, int a, int b) -> int",
        "add",
        _expect_call([_CPU, 3, 6], "add", 9),
    ),
    _build_call_scenario(
        "a tensor result",
        "(Tensor input) -> Tensor",
        "same_by_reference",
        *(_expect_call([tensor], "same_by_reference", tensor) for tensor in (_CPU, _META)),
    ),
    _build_call_scenario(
        "a tensor list result",
        "(Tensor a, Tensor b, Tensor c) -> Tensor[]",
        "list_tensors",
        _expect_call([_CPU, _META, _CPU], "list_tensors", [_CPU, _META, _CPU]),
    ),
    _build_call_scenario(
        "an int list result",
        "(Tensor dummy, int a, int b, int c) -> int[]",
        "list_ints",
        _expect_call([_CPU, 2, 4, 6], "list_ints", [2, 4, 6]),
    ),
    _build_call_scenario(
        "several results",
        "(Tensor dummy) -> (Tensor, int, Tensor[])",
        "assorted",
        _expect_call([_CPU], "assorted", _META, 5, [_CPU, _META]),
    ),
)

ARGUMENT_SCENARIOS = (
    *(
        _build_call_scenario(
            f"a tensor by {passing_mode}, with a result",
            "(Tensor input) -> Tensor",
            f"same_by_{passing_mode}",
            *(
                _expect_call([tensor], f"same_by_{passing_mode}", tensor)
                for tensor in (_CPU, _META)
            ),
        )
        for passing_mode in ("reference", "value")
    ),
    *(
        _build_call_scenario(
            f"a tensor by {passing_mode}, without a result",
            "(Tensor input) -> ()",
            f"note_by_{passing_mode}",
            _expect_call([_CPU], f"note_by_{passing_mode} CPU"),
            _expect_call([_META], f"note_by_{passing_mode} Meta"),
        )
        for passing_mode in ("reference", "value")
    ),
    _build_call_scenario(
        "an int, without a result",
        "(Tensor dummy, int input) -> ()",
        "note_int",
        _expect_call([_CPU, 3], "note_int 3"),
    ),
    _build_call_scenario(
        "an int, with a result", _UNARY, "increment", _expect_call([_CPU, 3], "increment", 4)
    ),
    _build_call_scenario(
        "an int list, without a result",
        "(Tensor dummy, int[] input) -> ()",
        "note_int_count",
        _expect_call([_CPU, [2, 4, 6]], "note_int_count 3"),
    ),
    _build_call_scenario(
        "an int list, with a result",
        "(Tensor dummy, int[] input) -> int",
        "count_ints",
        _expect_call([_CPU, [2, 4, 6]], "count_ints", 3),
    ),
    _build_call_scenario(
        "a tensor list, without a result",
        "(Tensor[] input) -> ()",
        "note_tensor_count",
        _expect_call([[_CPU, _CPU]], "note_tensor_count 2"),
    ),
    _build_call_scenario(
        "a tensor list, with a result",
        "(Tensor[] input) -> int",
        "count_tensors",
        _expect_call([[_CPU, _CPU]], "count_tensors", 2),
    ),
)


def _build_signatures(*results: str) -> list[str]:
    return [f"(Tensor a) -> {result}" for result in results]


MISMATCH_SCENARIOS = (
    _build_mismatch_scenario(
        "another number of arguments",
        ("zero", "(Tensor a) -> int", ["(Tensor a, Tensor b) -> int"]),
        (
            "nothing_of_two",
            "(Tensor a, Tensor b) -> ()",
            ["() -> ()", "(Tensor a) -> ()", "(Tensor a, Tensor b, Tensor c) -> ()"],
        ),
    ),
    _build_mismatch_scenario(
        "another argument type",
        ("increment", _UNARY, ["(Tensor a, float b) -> int", "(int a, int b) -> int"]),
    ),
    _build_mismatch_scenario(
        "another number of results",
        ("zero", "(Tensor a) -> int", _build_signatures("()", "(int, int)")),
        ("nothing", "(Tensor a) -> ()", _build_signatures("Tensor", "(Tensor, Tensor)")),
        (
            "twice",
            "(Tensor a) -> (Tensor, Tensor)",
            _build_signatures("()", "Tensor", "(Tensor, Tensor, Tensor)"),
        ),
    ),
    _build_mismatch_scenario(
        "another result type",
        ("zero", "(Tensor a) -> int", _build_signatures("Tensor", "float")),
        ("same_by_value", "(Tensor a) -> Tensor", _build_signatures("float")),
        (
            "with_zero",
            "(Tensor a) -> (Tensor, int)",
            _build_signatures("(Tensor, float)", "(int, int)"),
        ),
    ),
)
