"""Generators of programs for a registry that maps names to functions."""

from collections.abc import Sequence

from opconform.fuzz.generators.dispatch.function_steps import (
    UNPREFIXED_NAMES,
    Action,
    FunctionProgram,
    FunctionStep,
    RegistryFunction,
    ValueType,
)
from opconform.fuzz.generators.dispatch.steps import Value
from opconform.fuzz.generators.weights import expand_weights
from opconform.fuzz.source import Source

_NAME_GROUPS: tuple[tuple[str, ...], ...] = expand_weights(
    # "Aa" and "BB" have the same hash under the common multiplier 31.
    (("f", "g", "ff", "F", "f_", "f1", "f_g", "Aa", "BB"), 5),
    (("f", "f.g", "f.h", "f.g.h", "f_g", "f.", "g"), 2),
    (("f", "f\0g", "f\0h", "f\0"), 1),
    (("f", "f ", "f g", "f\n", "f/g", "f::g", "f-g", "f*", "f%s"), 1),
    (("f", "fé", "fè", "f日", "f😀", "f😁"), 1),
    (("f", *(f"{'f' * length}{suffix}" for length in (255, 4096) for suffix in "gh")), 1),
    (("f", *UNPREFIXED_NAMES), 1),
)
"""The names of one program come from one group, which an inexact lookup would confuse."""
_SEPARATORS = ("_", ".", "", "::", "/", ":")
_LABELLED_FUNCTIONS = tuple(RegistryFunction(f"v{number}") for number in range(1, 65))
_LIST_STEP = FunctionStep("list")
_FLOATS = ("0.5", "1.0", "0.0", "-0.0", "0.1", "1e+300", "5e-324", "inf", "-inf", "nan")
PORTABLE_VALUES: tuple[Value, ...] = (0, 1, -1, 7, "a", "mean")
"""The arguments that every registry must accept. It may reject the others."""
_VALUE_GROUPS: tuple[tuple[Value, ...], ...] = (
    PORTABLE_VALUES,
    (None, False, True),
    (2**31 - 1, 2**31, -(2**31) - 1, 2**32, 2**53 + 1, 2**63 - 1, -(2**63), 2**63, 2**64 - 1),
    tuple({"float": text} for text in _FLOATS),
    # A string of up to 7, 15 or 23 bytes is often stored inline.
    ("", "a\0b", "\0", "é日😀", '"\\', "a\n", "1", "a" * 8, "a" * 16, "a" * 24 + "\0b", "a" * 4096),
)
_VALUE_TYPES: dict[type, ValueType] = {
    type(None): "none", bool: "bool", int: "int", dict: "float", str: "str", list: "list"
}  # fmt: skip
_MESSAGES = ("error1", "two words", "a: b", "first\nsecond", "é日😀", "100%s {0}", "e" * 4096 + "1")


class _FunctionProgramBuilder:
    def __init__(self, source: Source) -> None:
        self.source = source
        self.steps: list[FunctionStep] = []
        self._functions = iter(_LABELLED_FUNCTIONS)

    def choose_names(self, min_count: int, max_count: int) -> list[str]:
        """Return distinct names from one group."""
        source = self.source
        unused_names = list(source.choice(_NAME_GROUPS))
        return [source.take(unused_names) for _ in source.repeat(max_count, 0.6, min_count)]

    def add_step(self, action: Action, name: str, namespace: str | None = None) -> None:
        """Add a step. A registration gets a function with a new label."""
        function = next(self._functions) if action in ("register", "override") else None
        self.steps.append(FunctionStep(action, name, function, (), namespace))

    def add_steps(self, name: str, *actions: Action) -> None:
        for action in actions:
            self.add_step(action, name)

    def add_random_step(self, actions: Sequence[Action], names: Sequence[str]) -> str:
        """Add one of `actions` on one of `names`, and return that name."""
        name = self.source.choice(names)
        self.add_step(self.source.choice(actions), name)
        return name

    def build_program(self) -> FunctionProgram:
        return FunctionProgram(tuple(self.steps))


_CHANGES: tuple[Action, ...] = expand_weights(("register", 2), ("remove", 1), ("override", 1))
_LIFECYCLE_ACTIONS: tuple[Action, ...] = (*_CHANGES, "call", "call", "find")


def generate_lifecycle(source: Source) -> FunctionProgram:
    """Generate arbitrary steps, including duplicates and the removal of unregistered names."""
    builder = _FunctionProgramBuilder(source)
    names = builder.choose_names(1, 3)
    for _ in source.repeat(14, 0.88):
        builder.add_random_step(_LIFECYCLE_ACTIONS, names)
    for name in names:
        if source.chance(0.95):  # so that shrinking can delete it
            builder.add_step("call", name)
    return builder.build_program()


def generate_overrides(source: Source) -> FunctionProgram:
    """Generate overrides of one name, with a call after each, and sometimes one before."""
    builder = _FunctionProgramBuilder(source)
    (name,) = builder.choose_names(1, 1)
    builder.add_step("register", name)
    if source.chance(0.5):
        builder.add_step("call", name)
    for _ in source.repeat(5, 0.6, min_count=1):
        builder.add_steps(name, "override", "call")
        if source.chance(0.2):
            builder.add_steps(name, "remove", "call", "register")
    return builder.build_program()


def generate_removals(source: Source) -> FunctionProgram:
    """Generate registrations, and the removal of each name, which may be registered again."""
    builder = _FunctionProgramBuilder(source)
    names = builder.choose_names(1, 3)
    for name in names:
        builder.add_steps(name, "register", "call")
    for name in source.shuffled(names):
        builder.add_steps(name, "remove", "call", "find")
        if source.chance(0.4):
            builder.add_steps(name, "register", "call")
    return builder.build_program()


def generate_unrelated_changes(source: Source) -> FunctionProgram:
    """Generate a call of one name after each change to a similar name."""
    builder = _FunctionProgramBuilder(source)
    name, *other_names = builder.choose_names(2, 4)
    builder.add_step("register", name)
    for _ in source.repeat(6, 0.7, min_count=1):
        builder.add_random_step(_CHANGES, other_names)
        builder.add_step("call", name)
    return builder.build_program()


def generate_duplicates(source: Source) -> FunctionProgram:
    """Generate further registrations of a registered name, each followed by queries."""
    builder = _FunctionProgramBuilder(source)
    (name,) = builder.choose_names(1, 1)
    builder.add_step("register", name)
    if source.chance(0.2):
        builder.add_step("override", name)
    for _ in source.repeat(3, 0.4, min_count=1):
        builder.add_steps(name, "register", "call", "find")
    if source.chance(0.3):
        builder.add_steps(name, "remove", "call")
    return builder.build_program()


def generate_lookups(source: Source) -> FunctionProgram:
    """Generate lookups of similar names, of which only some are registered."""
    builder = _FunctionProgramBuilder(source)
    names = builder.choose_names(1, 4)
    for _ in source.repeat(5, 0.7, min_count=1):
        if source.chance(0.7):
            builder.add_step("register", source.choice(names))
        builder.add_step("find", source.choice(names))
    return builder.build_program()


def generate_listings(source: Source) -> FunctionProgram:
    """Generate changes and failed lookups, with a listing among them and one at the end."""
    builder = _FunctionProgramBuilder(source)
    names = builder.choose_names(1, 4)
    for _ in source.repeat(8, 0.75):
        builder.add_random_step(_LIFECYCLE_ACTIONS, names)
    if source.chance(0.3):
        builder.steps.insert(source.integer(0, len(builder.steps)), _LIST_STEP)
    builder.steps.append(_LIST_STEP)
    return builder.build_program()


def generate_namespace_changes(source: Source) -> FunctionProgram:
    """Generate changes to names in similar namespaces, some of which concatenate equally."""
    builder = _FunctionProgramBuilder(source)
    separator = source.choice(_SEPARATORS)
    unused_pairs = [("a", "f"), ("b", "f"), (f"a{separator}b", "f"), ("a", f"b{separator}f")]
    pairs = [source.take(unused_pairs) for _ in source.repeat(4, 0.8, min_count=1)]
    for _ in source.repeat(6, 0.75, min_count=1):
        namespace, name = source.choice(pairs)
        builder.add_step(source.choice(_CHANGES), name, namespace)
    query: Action = source.choice(("call", "find"))
    for namespace, name in pairs:
        if source.chance(0.95):  # so that shrinking can delete it
            builder.add_step(query, name, namespace)
    if source.chance(0.2):
        builder.add_step("list", "", source.choice(pairs)[0])
    return builder.build_program()


def _generate_value(source: Source, depth: int = 0) -> Value:
    if depth < 2 and source.chance(0.15):
        return [_generate_value(source, depth + 1) for _ in source.repeat(3, 0.6)]
    return source.choice(source.choice(_VALUE_GROUPS))


def generate_echo_call(source: Source) -> FunctionProgram:
    """Generate a call of a function that returns one of its arguments."""
    arguments = [source.choice(PORTABLE_VALUES) for _ in source.repeat(11, 0.6)]
    index = source.integer(0, len(arguments))
    arguments.insert(index, _generate_value(source))
    types = tuple([_VALUE_TYPES[type(argument)] for argument in arguments])
    function = RegistryFunction("echo", "return_argument", types, index)
    return FunctionProgram(
        (FunctionStep("register", "f", function), FunctionStep("call", "f", None, (*arguments,)))
    )


def generate_raising_calls(source: Source) -> FunctionProgram:
    """Generate calls of functions that raise different errors, and of one that returns."""
    builder = _FunctionProgramBuilder(source)
    unused_messages = list(_MESSAGES)
    names = []
    for index in source.repeat(2, 0.5, min_count=1):
        names.append(f"f{index}")
        function = RegistryFunction(source.take(unused_messages), "raise_label")
        builder.steps.append(FunctionStep("register", names[-1], function))
    if source.chance(0.6):
        names.append("g")
        builder.add_step("register", "g")
    builder.add_step("call", names[0])
    for _ in source.repeat(4, 0.6):
        builder.add_step("call", source.choice(names))
    return builder.build_program()


_HANDLE_CHANGES: tuple[Action, ...] = ("remove", "register", "override", "remove")


def generate_held_handles(source: Source) -> FunctionProgram:
    """Generate a call through a handle after each change to its name, or to another."""
    builder = _FunctionProgramBuilder(source)
    builder.add_steps("f", "register", "hold")
    for _ in source.repeat(5, 0.7, min_count=1):
        if source.chance(0.85):
            builder.add_random_step(_HANDLE_CHANGES, ("f", "f", "g"))
        builder.add_step("call_held", "f")
    return builder.build_program()
