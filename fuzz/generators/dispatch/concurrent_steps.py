"""Programs in which some steps overlap, as plain data."""

from itertools import permutations
from typing import Literal

from msgspec import Struct

from opconform.fuzz.generators.dispatch.function_steps import FunctionStep
from opconform.fuzz.generators.dispatch.steps import (
    CallStep,
    DefineStep,
    FindStep,
    RegisterStep,
    ReleaseStep,
)

Schedule = Literal["preempt", "finalizer", "parallel"]
"""How the threads overlap. Under the first two, the first thread's only step stops at each line in
turn while the second thread runs: as a real thread, or as a finalizer in the first."""


class HoldStep(Struct, frozen=True, tag_field="do", tag="hold", gc=False):
    operator: str

    def __str__(self) -> str:
        return f"hold a handle to {self.operator}"


class CallHeldStep(Struct, frozen=True, tag_field="do", tag="call_held", gc=False):
    operator: str

    def __str__(self) -> str:
        return f"call the handle to {self.operator}"


class CollectStep(Struct, frozen=True, tag_field="do", tag="collect", gc=False):
    registration_number: int

    def __str__(self) -> str:
        return f"garbage-collect the owner of step {self.registration_number}"


DispatcherStep = (
    DefineStep
    | RegisterStep
    | ReleaseStep
    | CallStep
    | FindStep
    | HoldStep
    | CallHeldStep
    | CollectStep
)


class ConcurrentProgram(Struct, frozen=True, omit_defaults=True, gc=False):
    """Steps for a dispatcher, or for a function registry. Those outside `threads` run alone."""

    schedule: Schedule
    threads: tuple[tuple[int, ...], ...]
    """The 0-based indices of each thread's steps. Together they form one range."""
    steps: tuple[DispatcherStep, ...] = ()
    function_steps: tuple[FunctionStep, ...] = ()

    def __str__(self) -> str:
        labels = {
            "preempt": ("thread 1, paused at each line: ", "thread 2, during the pause: "),
            "finalizer": ("interrupted at each line: ", "during the interruption: "),
            "parallel": [f"thread {index + 1}: " for index in range(len(self.threads))],
        }[self.schedule]
        label_by_index = {
            index: label
            for label, thread in zip(labels, self.threads, strict=True)
            for index in thread
        }
        return "\n".join(
            f"{index + 1}. {label_by_index.get(index, '')}{step}"
            for index, step in enumerate(self.steps or self.function_steps)
        )

    def classify_step(self, index: int) -> tuple[str, str]:
        """Return the kind of the step at `index`, and the operator or name that it concerns."""
        if self.function_steps:
            function_step = self.function_steps[index]
            return function_step.action.replace("_", "-"), function_step.name
        step = self.steps[index]
        kind = str(step.__struct_config__.tag).replace("_", "-")
        if isinstance(step, ReleaseStep | CollectStep):
            registration_kind, operator = self.classify_step(step.registration_number - 1)
            return f"{kind}-{'definition' if registration_kind == 'define' else 'kernel'}", operator
        if isinstance(step, DefineStep):
            return kind, step.schema.partition("(")[0]
        return kind, step.operator

    def has_call_during_change(self) -> bool:
        """Return whether one thread calls an operator or name that another thread changes."""
        threads = [set(map(self.classify_step, thread)) for thread in self.threads]
        return any(
            ("call", name) in calling_thread and kind not in ("call", "find", "list")
            for calling_thread, changing_thread in permutations(threads, 2)
            for kind, name in changing_thread
        )


def extract_concurrent_features(program: ConcurrentProgram) -> set[str]:
    """Return the kinds of the overlapping steps, and whether one concerns a second overload."""
    steps = [program.classify_step(index) for thread in program.threads for index in thread]
    return {kind for kind, _ in steps} | {"overload" for _, name in steps if "." in name}
