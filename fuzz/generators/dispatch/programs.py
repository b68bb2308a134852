"""Programs that test kernel selection and registration lifetimes."""

from collections.abc import Sequence
from typing import Literal

from opconform.fuzz.generators.dispatch.steps import (
    REGISTRATION_STEP_TYPES,
    CallStep,
    DefineStep,
    ExplainStep,
    FallbackStep,
    FindStep,
    Kernel,
    Program,
    RegisterStep,
    ReleaseStep,
    Step,
)
from opconform.fuzz.generators.dispatch.values import TENSORS
from opconform.fuzz.generators.weights import expand_weights
from opconform.fuzz.source import Source
from opconform.reference_impl.keys import (
    ALIASES,
    AUTOGRAD,
    EXPLICIT,
    IMPLICIT,
    NON_FUNCTIONAL,
)

OPERATOR = "ns::f"
OPERATORS = (OPERATOR, "ns::f.out", "ns::ff", "other::f", "ns::F")
"""Similar names, which an inexact lookup would confuse."""
UNARY_SIGNATURE = "(Tensor a) -> ()"

BACKENDS = (
    "CPU",
    "SparseCPU",
    "Meta",
    "QuantizedCPU",
    "SparseCsrCPU",
    "MkldnnCPU",
    "NestedTensorCPU",
)
_COMPOSITE_KEYS = (IMPLICIT, EXPLICIT, NON_FUNCTIONAL)
# The keys that are dispatched before the backend keys.
_NON_BACKEND_KEYS = ("AutogradCPU", AUTOGRAD, "AutogradOther", "AutogradMeta", "BackendSelect")
_COMMON_KEYS = ("CPU", IMPLICIT, EXPLICIT)
KEYS = (*_COMMON_KEYS, *BACKENDS, *_COMPOSITE_KEYS, *_NON_BACKEND_KEYS)
"""The keys that `TENSORS` can reach. The common keys have weight 2."""
_ADDITIONAL_KEYS = (
    "CUDA", "XLA", "MPS", "Lazy", "SparseCUDA", "SparseMeta", "QuantizedCUDA", "SparseCsrCUDA",
    "AutogradCUDA", "AutogradXLA", "AutogradLazy", "NestedTensorCUDA",
)  # fmt: skip
_ALL_KEYS = (*KEYS, *_ADDITIONAL_KEYS)
_RUNTIME_KEYS = tuple(dict.fromkeys(key for key in _ALL_KEYS if key not in ALIASES))
# CPU has weight 2.
_FALLBACK_KEYS = ("CPU", "SparseCPU", "QuantizedCPU", "CPU", "SparseCsrCPU", "MkldnnCPU", "CUDA")
_MAX_LENGTH_ARGUMENT_LIST = ", ".join(f"int a{index}" for index in range(64))
Action = Literal["return", "redispatch", "fallthrough"]


class ProgramBuilder:
    """Collects the steps of a program, and tracks its unreleased registrations."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.steps: list[Step] = []
        self.active_registrations: list[int] = []
        """The 1-based step numbers of the registrations that have not been released."""
        self._name_counts: dict[str, int] = {}

    def add_steps(self, *steps: Step) -> None:
        for step in steps:
            self.steps.append(step)
            if type(step) in REGISTRATION_STEP_TYPES:
                self.active_registrations.append(len(self.steps))

    def create_kernel(self, name: str, action: Action = "return") -> Kernel:
        """Return a kernel called `name`, with a numeric suffix if that name is already in use."""
        count = self._name_counts.get(name, 0) + 1
        self._name_counts[name] = count
        return Kernel(name if count == 1 else f"{name} #{count}", action)

    def register_kernel(
        self, key: str, operator: str = OPERATOR, action: Action = "return"
    ) -> None:
        """Register a kernel for `operator` at `key`, named after `key`."""
        self.steps.append(RegisterStep(operator, key, self.create_kernel(key, action)))
        self.active_registrations.append(len(self.steps))

    def register_random_kernels(
        self, keys: Sequence[str], max_count: int, probability: float
    ) -> None:
        """Register kernels at up to `max_count` distinct keys from `keys`."""
        source = self.source
        chosen_keys = [source.choice(keys) for _ in source.repeat(max_count, probability)]
        for key in dict.fromkeys(chosen_keys):
            self.register_kernel(key)

    def release_random_registration(self, keep_count: int = 0) -> None:
        """Release one active registration, other than the first `keep_count`."""
        registrations = self.active_registrations
        if len(registrations) > keep_count:
            index = self.source.integer(keep_count, len(registrations) - 1)
            self.steps.append(ReleaseStep(registrations.pop(index)))

    def release_registrations(self, keep_count: int = 0) -> None:
        """Release all active registrations except the first `keep_count`, in random order."""
        while len(self.active_registrations) > keep_count:
            self.release_random_registration(keep_count)

    def generate_calls(self, max_count: int = 3, operator: str = OPERATOR) -> list[Step]:
        """Return 1 to `max_count` calls of `operator`, without adding them to the program."""
        source = self.source
        return [
            CallStep(operator, (source.choice(TENSORS),))
            for _ in source.repeat(max_count, 0.6, min_count=1)
        ]

    def build_program(self) -> Program:
        return Program(tuple(self.steps))


def _start_program(source: Source, signature: str = UNARY_SIGNATURE) -> ProgramBuilder:
    """Return a builder whose first step defines `OPERATOR` with `signature`."""
    builder = ProgramBuilder(source)
    builder.add_steps(DefineStep(OPERATOR + signature))
    return builder


def generate_kernel_set(source: Source) -> Program:
    """Generate kernels at any keys, then calls with real tensors."""
    builder = _start_program(source)
    builder.register_random_kernels(KEYS, 6, 0.75)
    builder.add_steps(*builder.generate_calls())
    return builder.build_program()


def generate_key_set_calls(source: Source) -> Program:
    """Generate kernels at any keys, then calls with explicit key sets, which need no hardware."""
    builder = _start_program(source, "() -> ()")
    builder.register_random_kernels(_ALL_KEYS, 8, 0.8)
    registered_keys = [step.key for step in builder.steps[1:] if isinstance(step, RegisterStep)]
    preferred_keys = [key for key in registered_keys if key not in ALIASES] or _RUNTIME_KEYS
    for _ in source.repeat(3, 0.6, min_count=1):
        keys = [
            source.choice(preferred_keys if source.chance(0.5) else _RUNTIME_KEYS)
            for _ in source.repeat(4, 0.7)
        ]
        builder.add_steps(CallStep(OPERATOR, keys=tuple(dict.fromkeys(keys))))
    return builder.build_program()


_TABLE_KEYS = (*_RUNTIME_KEYS, "Undefined")


def generate_table_query(source: Source) -> Program:
    """Generate kernels at any keys, then a query of the operator's dispatch table."""
    builder = _start_program(source)
    builder.register_random_kernels(_ALL_KEYS, 6, 0.75)
    if source.chance(0.3):
        builder.release_random_registration(keep_count=1)
    queried_keys = [source.choice(_TABLE_KEYS) for _ in source.repeat(8, 0.85, min_count=1)]
    builder.add_steps(ExplainStep(OPERATOR, tuple(dict.fromkeys(queried_keys))))
    return builder.build_program()


# AutogradCPU, CPU, CompositeExplicitAutograd and redispatch each have weight 2.
_FORWARDING_KEYS = (*_NON_BACKEND_KEYS, "AutogradCPU", *BACKENDS)
_TERMINAL_KEYS = (*BACKENDS, EXPLICIT, IMPLICIT, EXPLICIT, "CPU")
_FORWARDING_ACTIONS: tuple[Action, ...] = ("redispatch", "fallthrough", "redispatch")
_OPTIONAL_TENSORS = (None, *TENSORS)


def generate_redispatch_chain(source: Source) -> Program:
    """Generate kernels that forward the call to a lower key, by redispatch or fallthrough."""
    builder = _start_program(source, "(Tensor a, Tensor? b) -> ()")
    keys = [source.choice(_FORWARDING_KEYS) for _ in source.repeat(5, 0.75)]
    for key in dict.fromkeys(keys):
        builder.register_kernel(key, action=source.choice(_FORWARDING_ACTIONS))
    unused_keys = [key for key in _TERMINAL_KEYS if key not in keys]
    builder.register_random_kernels(unused_keys, 3, 0.8)
    for _ in source.repeat(2, 0.5, min_count=1):
        arguments = source.choice(TENSORS), source.choice(_OPTIONAL_TENSORS)
        builder.add_steps(CallStep(OPERATOR, arguments))
    return builder.build_program()


_FALLBACK_ACTIONS: tuple[Action, ...] = expand_weights(
    ("return", 3), ("fallthrough", 1), ("redispatch", 1)
)


def generate_fallback_set(source: Source) -> Program:
    """Generate fallbacks that are registered and released around an operator's kernels."""
    builder = ProgramBuilder(source)
    registrations: list[Step] = [DefineStep(OPERATOR + UNARY_SIGNATURE)]
    for _ in source.repeat(2, 0.3, min_count=1):
        key = source.choice(("Meta", "AutogradCPU") if source.chance(0.2) else _FALLBACK_KEYS)
        action = source.choice(_FALLBACK_ACTIONS)
        registrations.append(FallbackStep(key, builder.create_kernel(f"{key} fallback", action)))
    builder.add_steps(*source.shuffled(registrations))
    builder.register_random_kernels(KEYS, 3, 0.45)
    calls = builder.generate_calls(4)
    builder.add_steps(*calls)
    if source.chance(0.4):
        builder.release_random_registration()
        builder.add_steps(*calls)
    return builder.build_program()


# CPU, register and call each have weight 2.
_LIFECYCLE_KEYS = ("CPU", EXPLICIT, "CPU", "SparseCPU")
_LIFECYCLE_STEPS = ("register", "define", "call", "release", "register", "call", "find")


def generate_lifecycle(source: Source) -> Program:
    """Generate arbitrary steps, including duplicates and kernels for undefined operators."""
    builder = ProgramBuilder(source)
    operators = OPERATORS if source.chance(0.3) else OPERATORS[:1]
    keys = KEYS if source.chance(0.4) else _LIFECYCLE_KEYS
    for _ in source.repeat(14, 0.88):
        operator = source.choice(operators)
        match source.choice(_LIFECYCLE_STEPS):
            case "register":
                builder.register_kernel(source.choice(keys), operator)
            case "define":
                signature = source.choice((UNARY_SIGNATURE, "(Tensor b) -> ()"))
                builder.add_steps(DefineStep(operator + signature))
            case "call":
                builder.add_steps(CallStep(operator, (source.choice(TENSORS[:5]),)))
            case "release":
                builder.release_random_registration()
            case "find":
                builder.add_steps(FindStep(operator))
    builder.add_steps(*builder.generate_calls(2))
    return builder.build_program()


def generate_stacked_overrides(source: Source) -> Program:
    """Generate kernels at one key, released in any order, with a call after every change."""
    builder = _start_program(source)
    key = source.choice(("CPU", "SparseCPU", IMPLICIT, EXPLICIT, "AutogradCPU", AUTOGRAD, "Meta"))
    call = CallStep(OPERATOR, ({"tensor": key if key in BACKENDS else "CPU"},))
    for _ in source.repeat(8, 0.8, min_count=1):
        if len(builder.active_registrations) > 1 and source.chance(0.4):
            builder.release_random_registration(keep_count=1)
        else:
            builder.register_kernel(key)
        builder.add_steps(call)
    return builder.build_program()


def generate_released_overloads(source: Source) -> Program:
    """Generate overloads of one name, each with a kernel named after it, then release each."""
    builder = ProgramBuilder(source)
    overloads = ["", ".out", ".b"]
    signatures = [UNARY_SIGNATURE, "(Tensor b) -> ()", "(Tensor c) -> ()"]
    calls = []
    for _ in source.repeat(3, 0.6, min_count=1):
        operator = OPERATOR + source.take(overloads)
        signature = UNARY_SIGNATURE if source.chance(0.15) else source.take(signatures)
        builder.add_steps(DefineStep(operator + signature))
        builder.steps.append(RegisterStep(operator, EXPLICIT, Kernel(operator)))
        calls.append(CallStep(operator, (TENSORS[0],)))
    builder.add_steps(*calls)
    while builder.active_registrations:
        builder.release_random_registration()
        builder.add_steps(*calls, FindStep(calls[0].operator))
    return builder.build_program()


def generate_backend_kernel_call(source: Source) -> Program:
    """Generate a kernel at a tensor's backend key among other kernels, then a call with it."""
    builder = _start_program(source)
    tensor = source.choice(TENSORS)
    other_keys = [source.choice((*_COMPOSITE_KEYS, *BACKENDS)) for _ in source.repeat(4, 0.7)]
    for key in source.shuffled(list(dict.fromkeys([tensor["tensor"], *other_keys]))):
        builder.register_kernel(key)
    builder.add_steps(CallStep(OPERATOR, (tensor,)))
    return builder.build_program()


# Each program below makes the same calls before and after a change that must not affect them.


def generate_reverted_registrations(source: Source) -> Program:
    """Generate the same calls before and after registering and releasing more kernels."""
    builder = _start_program(source)
    builder.register_random_kernels(KEYS, 4, 0.7)
    keep_count = len(builder.active_registrations)
    calls = builder.generate_calls()
    builder.add_steps(*calls)
    for _ in source.repeat(3, 0.5, min_count=1):
        builder.register_kernel(source.choice(KEYS))
    builder.release_registrations(keep_count)
    builder.add_steps(*calls)
    return builder.build_program()


def generate_reordered_registrations(source: Source) -> Program:
    """Generate the same calls after the same registrations in two different orders."""
    builder = _start_program(source)
    builder.register_random_kernels(KEYS, 5, 0.75)
    registrations = list(builder.steps)
    calls = builder.generate_calls()
    builder.add_steps(*calls, *map(ReleaseStep, reversed(builder.active_registrations)))
    builder.add_steps(*source.shuffled(registrations), *calls)
    return builder.build_program()


def generate_unrelated_registrations(source: Source) -> Program:
    """Generate the same calls before and after registrations for similarly named operators."""
    builder = ProgramBuilder(source)
    unused_operators = list(OPERATORS)
    operator = source.take(unused_operators)
    builder.add_steps(DefineStep(operator + UNARY_SIGNATURE))
    for key in dict.fromkeys([source.choice(KEYS) for _ in source.repeat(3, 0.6, min_count=1)]):
        builder.register_kernel(key, operator)
    keep_count = len(builder.active_registrations)
    calls = builder.generate_calls(operator=operator)
    builder.add_steps(*calls)
    for _ in source.repeat(2, 0.4, min_count=1):
        other_operator = source.take(unused_operators)
        builder.add_steps(DefineStep(other_operator + UNARY_SIGNATURE))
        builder.register_kernel(source.choice(KEYS), other_operator)
    for _ in source.repeat(3, 0.5):
        builder.release_random_registration(keep_count)
    builder.add_steps(*calls)
    return builder.build_program()


def generate_rejected_registration(source: Source) -> Program:
    """Generate the same calls before and after one registration that must be rejected."""
    builder = _start_program(source)
    builder.register_random_kernels(KEYS, 3, 0.6)
    if source.chance(0.02):
        builder.add_steps(DefineStep(f"ns::h({_MAX_LENGTH_ARGUMENT_LIST}) -> ()"))
    invalid_step: Step
    if source.chance(0.1):
        key = source.choice(_FALLBACK_KEYS)
        builder.add_steps(FallbackStep(key, builder.create_kernel(f"{key} fallback")))
        second_key = EXPLICIT if source.chance(0.1) else key
        invalid_step = FallbackStep(second_key, builder.create_kernel("second fallback"))
    else:
        has_too_many_arguments = source.chance(0.2)
        invalid_arguments = (
            f"{_MAX_LENGTH_ARGUMENT_LIST}, int z" if has_too_many_arguments else "Tensor"
        )
        invalid_schemas = (
            OPERATOR + UNARY_SIGNATURE,
            OPERATOR + "(Tensor a, int b) -> int",
            OPERATOR + "() -> ()",
            "ns::g(Tensor a) ->",
            "ns::g(Tensr a) -> ()",
            f"ns::g({invalid_arguments}) -> ()",
        )
        invalid_step = DefineStep(source.choice(invalid_schemas))
    queries = [*builder.generate_calls(), FindStep("ns::g")]
    builder.add_steps(*queries, invalid_step, *queries)
    return builder.build_program()
