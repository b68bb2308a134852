"""Generators of programs in which steps overlap, for a dispatcher and for a function registry.

A case runs at every line of a step, so a rule has few cases. The first choice of each generator is
therefore a conflict from a table, which the enumeration of small cases covers completely.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

from opconform.fuzz.generators.dispatch.concurrent_steps import (
    CallHeldStep,
    CollectStep,
    ConcurrentProgram,
    HoldStep,
    Schedule,
)
from opconform.fuzz.generators.dispatch.function_steps import FunctionStep, RegistryFunction
from opconform.fuzz.generators.dispatch.steps import (
    CallStep,
    DefineStep,
    FindStep,
    Kernel,
    RegisterStep,
    ReleaseStep,
    Value,
)
from opconform.fuzz.source import Source
from opconform.reference_impl.keys import EXPLICIT

CALL_ARGUMENTS: tuple[Value, ...] = ({"tensor": "CPU"},)
_SIGNATURES = {
    "ns::f": "(Tensor a) -> ()",
    "ns::f.b": "(Tensor b) -> ()",
    "ns::g": "(Tensor a) -> ()",
}
_FUNCTION_ACTIONS = {
    "define": "register",
    "register": "override",
    "release": "remove",
    "undefine": "remove",
}


class Conflict(NamedTuple):
    """The first actions of two threads, after those in `setup`. Spaces separate actions.

    `release` and `collect` remove a kernel, and `undefine` and `collect_definition` a definition.
    An action that ends in `_other` concerns a second name.
    """

    setup: str
    first: str
    second: str


def _list_both_orders(setup: str, first: str, second: str) -> tuple[Conflict, Conflict]:
    return Conflict(setup, first, second), Conflict(setup, second, first)


_CONFLICTS = (
    Conflict("", "define", "define"),
    Conflict("define", "register", "register"),
    Conflict("define register register", "release", "release"),
    *_list_both_orders("define register", "register", "release"),
    *_list_both_orders("define register", "register", "call"),
    *_list_both_orders("define register register", "release", "call"),
    *_list_both_orders("", "define", "register"),
    *_list_both_orders("define register", "undefine", "call"),
    *_list_both_orders("define register", "undefine", "define"),
    *_list_both_orders("define register", "undefine", "define_other"),
    *_list_both_orders("register", "define", "call"),
    Conflict("register", "define", "define_other"),
    Conflict("define", "register", "register_other"),
    Conflict("define register", "undefine", "register"),
    Conflict("define register", "call", "call"),
    Conflict("define register", "register", "find"),
    Conflict("define register", "list", "define_other"),
    Conflict("define register", "find", "undefine"),
    Conflict("define", "call", "undefine"),
    Conflict("define register call", "undefine", "define undefine"),
)
_HANDLE_CONFLICTS = (
    *_list_both_orders("define register hold", "call_held", "register"),
    *_list_both_orders("define register register hold", "call_held", "release"),
    *_list_both_orders("define register hold", "call_held", "undefine"),
    Conflict("define hold", "call_held", "undefine"),
)
_COLLECTION_CONFLICTS = (
    *(
        Conflict("define register register", action, "collect")
        for action in ("register", "call", "release", "define_other")
    ),
    *(
        Conflict("define register", action, "collect_definition")
        for action in ("call", "define", "define_other")
    ),
    Conflict("define register register", "collect", "call"),
    Conflict("define register register", "collect", "register"),
)
_EXTRA_ACTIONS = ("call", "register", "release", "find", "define", "undefine", "register_other")


class ConcurrentBuilder(ABC):
    """Collects the steps of a program. A subclass translates each action for one contract."""

    names: Sequence[str]

    def __init__(self, source: Source) -> None:
        self.source = source
        self.steps: list[Any] = []
        self.threads: list[tuple[int, ...]] = []
        self.overlapping_indices: list[int] = []
        """The indices of the steps that may overlap with the next step."""
        self._overlapping_actions: set[str] = set()
        self._other_name = source.choice(self.names[1:])

    @abstractmethod
    def add_step(self, action: str, name: str) -> None: ...

    @abstractmethod
    def create_program(self, schedule: Schedule) -> ConcurrentProgram: ...

    def add_actions(self, actions: Sequence[str]) -> None:
        for action in actions:
            name = self._other_name if action.endswith("_other") else self.names[0]
            self.add_step(action.removesuffix("_other"), name)

    def add_setup(self, conflict: Conflict, call_action: str = "call") -> None:
        """Add the setup of `conflict`, and sometimes a call that fills the target's caches."""
        self.add_actions(conflict.setup.split())
        if self.source.chance(0.25):
            self.add_actions(["register"])
        if self.source.chance(0.5):
            self.add_actions([call_action])

    def add_thread(self, first_actions: str, max_extra_count: int = 0) -> None:
        source, start = self.source, len(self.steps)
        actions = [source.choice(_EXTRA_ACTIONS) for _ in source.repeat(max_extra_count, 0.5)]
        actions = [*first_actions.split(), *actions][: max_extra_count + 1]
        self.add_actions(actions)
        self._overlapping_actions.update(actions)
        self.threads.append(tuple(range(start, len(self.steps))))
        self.overlapping_indices += self.threads[-1]

    def finish_program(self, schedule: Schedule) -> ConcurrentProgram:
        """Add the steps that observe the final state. A release shows what was overridden."""
        self.overlapping_indices.clear()
        actions = self._overlapping_actions
        self.add_actions(["call"])
        if not actions.isdisjoint(("define", "undefine", "collect_definition")):
            self.add_actions(["find"])
        if "register" in actions:
            self.add_actions(["release", "call"])
        if "define_other" in actions or "register_other" in actions:
            # The other name can be called once it has both a definition and a kernel.
            missing_action = "register_other" if "define_other" in actions else "define_other"
            self.add_actions(["find_other", missing_action, "call_other"])
        return self.create_program(schedule)


class DispatcherBuilder(ConcurrentBuilder):
    names = tuple(_SIGNATURES)

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self._unreleased_numbers: list[int] = []

    def add_step(self, action: str, name: str) -> None:
        number = len(self.steps) + 1
        if action == "define":
            self.steps.append(DefineStep(name + _SIGNATURES[name]))
            self._unreleased_numbers.append(number)
        elif action == "register":
            key = EXPLICIT if self.source.chance(0.2) else "CPU"
            self.steps.append(RegisterStep(name, key, Kernel(f"k{number}")))
            self._unreleased_numbers.append(number)
        elif action == "call":
            self.steps.append(CallStep(name, CALL_ARGUMENTS))
        elif action in ("hold", "call_held"):
            self.steps.append(HoldStep(name) if action == "hold" else CallHeldStep(name))
        elif action in ("find", "list") or not self._add_removal(action):
            self.steps.append(FindStep(name))

    def _add_removal(self, action: str) -> bool:
        """Remove a registration that has certainly finished. Return whether there is one."""
        step_type = RegisterStep if action in ("release", "collect") else DefineStep
        numbers = [
            number
            for number in self._unreleased_numbers
            if type(self.steps[number - 1]) is step_type
            and number - 1 not in self.overlapping_indices
        ]
        if not numbers:
            return False
        # The simplest choice is the first registration of a thread, or else the newest one.
        setup_count = self.threads[0][0] if self.threads else len(self.steps)
        numbers.sort(key=lambda number: (number <= setup_count, abs(number - setup_count)))
        number = self.source.choice(numbers)
        self._unreleased_numbers.remove(number)
        self.steps.append((CollectStep if action.startswith("collect") else ReleaseStep)(number))
        return True

    def create_program(self, schedule: Schedule) -> ConcurrentProgram:
        return ConcurrentProgram(schedule, tuple(self.threads), tuple(self.steps))


class FunctionBuilder(ConcurrentBuilder):
    names = ("f", "g")

    def add_step(self, action: str, name: str) -> None:
        function_action: Any = _FUNCTION_ACTIONS.get(action, action)
        label = f"v{len(self.steps) + 1}"
        function = RegistryFunction(label) if action in ("define", "register") else None
        self.steps.append(FunctionStep(function_action, name, function))

    def create_program(self, schedule: Schedule) -> ConcurrentProgram:
        return ConcurrentProgram(schedule, tuple(self.threads), (), tuple(self.steps))


def generate_preemption(builder_type: type[ConcurrentBuilder], source: Source) -> ConcurrentProgram:
    """Generate one step that is paused while another thread runs up to three."""
    conflict = source.choice(_CONFLICTS)
    builder = builder_type(source)
    builder.add_setup(conflict)
    builder.add_thread(conflict.first)
    builder.add_thread(conflict.second, 2)
    return builder.finish_program("preempt")


def generate_handle_calls(
    builder_type: type[ConcurrentBuilder], source: Source
) -> ConcurrentProgram:
    """Generate a call through a handle that overlaps with a change, and one after it."""
    conflict = source.choice(_HANDLE_CONFLICTS)
    builder = builder_type(source)
    builder.add_setup(conflict, "call_held")
    builder.add_thread(conflict.first)
    builder.add_thread(conflict.second)
    builder.add_actions(["call_held"])
    return builder.finish_program("preempt")


def generate_collection(builder_type: type[DispatcherBuilder], source: Source) -> ConcurrentProgram:
    """Generate the collection of a registration during a step, or a step during a collection."""
    conflict = source.choice(_COLLECTION_CONFLICTS)
    builder = builder_type(source)
    builder.add_setup(conflict)
    builder.add_thread(conflict.first)
    builder.add_thread(conflict.second)
    is_in_other_thread = conflict.first == "collect" or source.chance(0.5)
    return builder.finish_program("preempt" if is_in_other_thread else "finalizer")


def generate_parallel_threads(
    builder_type: type[ConcurrentBuilder], source: Source
) -> ConcurrentProgram:
    """Generate two or three threads, of up to two steps each."""
    conflict = source.choice(_CONFLICTS)
    builder = builder_type(source)
    builder.add_setup(conflict)
    builder.add_thread(conflict.first, 1)
    builder.add_thread(conflict.second, 1)
    if source.chance(0.7):
        builder.add_thread(source.choice((conflict.first, *_EXTRA_ACTIONS)), 1)
    return builder.finish_program("parallel")
