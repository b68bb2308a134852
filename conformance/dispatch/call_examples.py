"""Fixed scenarios for edge cases of calls and registrations that no generator produces."""

from opconform.conformance.dispatch.checks import ACCEPTED, REFUSED
from opconform.conformance.dispatch.contract import Called
from opconform.conformance.dispatch.examples import Scenario, ScenarioStep, build_scenario
from opconform.conformance.dispatch.programs import REJECTED_CALL
from opconform.fuzz.generators.dispatch.steps import (
    CallStep,
    DefineStep,
    Kernel,
    RegisterStep,
    Value,
)
from opconform.reference_impl.keys import EXPLICIT

_OP = "example::op"
_KERNEL_RAN = Called(["kernel"])


def _define_operator(signature: str, *returns: int) -> tuple[ScenarioStep, ScenarioStep]:
    """Return the steps that define an operator with `signature` and register its kernel.

    The kernel returns its arguments at the indices in `returns`.
    """
    kernel = Kernel("kernel", returns=returns)
    return (DefineStep(_OP + signature), ACCEPTED), (RegisterStep(_OP, EXPLICIT, kernel), ACCEPTED)


def _expect_call(outcome: Called, *arguments: Value) -> ScenarioStep:
    return CallStep(_OP, arguments), outcome


def _build_type_scenario(
    type_: str, valid_values: list[Value], invalid_values: list[Value]
) -> Scenario:
    """Build a scenario in which `type_` accepts `valid_values` and rejects `invalid_values`."""
    return build_scenario(
        f"values for {type_}",
        *_define_operator(f"({type_} a) -> ()"),
        *(_expect_call(_KERNEL_RAN, value) for value in valid_values),
        *(_expect_call(REJECTED_CALL, value) for value in invalid_values),
    )


CALL_SCENARIOS = (
    _build_type_scenario("int", [2**63 - 1, -(2**63)], [2**63, -(2**63) - 1]),
    _build_type_scenario("complex", [1, 0.5], ["a", [1]]),
    _build_type_scenario("SymBool", [True], ["a"]),
    _build_type_scenario("Device", ["cpu"], [0.5]),
    _build_type_scenario("NoneType", [None], [0]),
    # Forwarding of variadic arguments is unspecified, and PyTorch's binding rejects them.
    build_scenario(
        "an ellipsis",
        *_define_operator("(int a, ...) -> ()"),
        _expect_call(_KERNEL_RAN, 1),
        _expect_call(REJECTED_CALL),
    ),
    build_scenario(
        "a redispatch with a keyword",
        (DefineStep(f"{_OP}(Tensor a, *, int b) -> int"), ACCEPTED),
        (RegisterStep(_OP, "CPU", Kernel("below", returns=(1,))), ACCEPTED),
        (RegisterStep(_OP, "AutogradCPU", Kernel("above", "redispatch")), ACCEPTED),
        (CallStep(_OP, ({"tensor": "CPU"},), (("b", 7),)), Called(["above", "below"], [7])),
    ),
    build_scenario(
        "a kernel under no key or no name",
        (DefineStep(f"{_OP}() -> ()"), ACCEPTED),
        (RegisterStep(_OP, "NoSuchKey", Kernel("kernel")), REFUSED),
        (RegisterStep(f"{_OP}.a.b", EXPLICIT, Kernel("kernel")), REFUSED),
        _expect_call(REJECTED_CALL),
    ),
)
