"""Dispatcher programs and their steps, as plain data."""

from typing import Any, Literal, get_args

from msgspec import Struct, field

Value = Any
"""An argument or result. It is a JSON value, in which an object has one of these forms:

- {"tensor": KEY}, optionally with "autograd": false
- {"tuple": [...]}
- {"dict": [[key, value], ...]}
- {"float": "inf"}, {"float": "-inf"} or {"float": "nan"}
"""


def format_value(value: Value) -> str:
    """Format `value` for a report."""
    if isinstance(value, list):
        return f"[{', '.join(map(format_value, value))}]"
    if not isinstance(value, dict):
        return repr(value)
    if "tensor" in value:
        kind = "tensor" if value.get("autograd", True) else "inference tensor"
        return f"<{value['tensor']} {kind}>"
    if "tuple" in value:
        return f"({', '.join(map(format_value, value['tuple']))})"
    if "dict" in value:
        entries = [f"{format_value(key)}: {format_value(item)}" for key, item in value["dict"]]
        return "{" + ", ".join(entries) + "}"
    return str(value["float"])


class Kernel(Struct, frozen=True, omit_defaults=True, gc=False):
    """A kernel for an adapter to build. When it runs, it logs its name."""

    name: str
    action: Literal["return", "redispatch", "fallthrough"] = "return"
    """`redispatch` dispatches again without the highest key. A `fallthrough` never runs."""
    returns: tuple[int, ...] = ()
    """The indices of the arguments that the kernel returns."""
    form: Literal["function", "functor", "boxed"] = "function"
    signature: str | None = None
    """The kernel's signature, as a schema, which the runtime checks against the operator's."""

    def __str__(self) -> str:
        if self.action == "fallthrough":
            return "a fallthrough"
        text = f"{self.form.replace('function', 'kernel')} {self.name!r}"
        if self.signature:
            text += f" of type {self.signature[1:]}"
        if self.returns:
            text += f" returning arguments {list(self.returns)}"
        return f"{text}, which redispatches," if self.action == "redispatch" else text


class _Step(Struct, frozen=True, omit_defaults=True, tag_field="do", gc=False):
    """The base of all steps. Each subclass's tag is stored in reports and baselines."""


class DefineStep(_Step, frozen=True, tag="define"):
    schema: str

    def __str__(self) -> str:
        return f"define {self.schema}"


class RegisterStep(_Step, frozen=True, tag="register"):
    operator: str
    key: str
    kernel: Kernel

    def __str__(self) -> str:
        return f"register {self.kernel} for {self.operator} at {self.key}"


class FallbackStep(_Step, frozen=True, tag="fallback"):
    key: str
    kernel: Kernel

    def __str__(self) -> str:
        return f"register {self.kernel} as the fallback at {self.key}"


class LegacyStep(_Step, frozen=True, tag="legacy"):
    """A chain of `.op()` calls on one legacy registrar."""

    links: tuple[tuple[str, str], ...]
    """For each call: a schema or an operator name, and the name of a legacy kernel function."""

    def __str__(self) -> str:
        return "registrar" + "".join(f".op({schema!r}, {name})" for schema, name in self.links)


class ReleaseStep(_Step, frozen=True, tag="release"):
    registration_number: int = field(name="step")
    """The 1-based number of the registration step to undo."""

    def __str__(self) -> str:
        return f"release step {self.registration_number}"


class CallStep(_Step, frozen=True, tag="call"):
    operator: str
    arguments: tuple[Value, ...] = ()
    keywords: tuple[tuple[str, Value], ...] = ()
    boxed: bool = False
    keys: tuple[str, ...] = ()
    """The dispatch keys to enable, for a call that has no arguments."""

    def __str__(self) -> str:
        arguments = [format_value(value) for value in self.arguments]
        arguments += [f"{name}={format_value(value)}" for name, value in self.keywords]
        action = "call boxed" if self.boxed else "call"
        keys = f" with keys {', '.join(self.keys)}" if self.keys else ""
        return f"{action} {self.operator}({', '.join(arguments)}){keys}"


class FindStep(_Step, frozen=True, tag="find"):
    operator: str

    def __str__(self) -> str:
        return f"find {self.operator}"


class ExplainStep(_Step, frozen=True, tag="explain"):
    operator: str
    keys: tuple[str, ...]

    def __str__(self) -> str:
        return f"read the table of {self.operator} at {', '.join(self.keys)}"


RegistrationStep = DefineStep | RegisterStep | FallbackStep | LegacyStep
REGISTRATION_STEP_TYPES = frozenset(get_args(RegistrationStep))
Step = RegistrationStep | ReleaseStep | CallStep | FindStep | ExplainStep


class Program(Struct, frozen=True, gc=False):
    steps: tuple[Step, ...]

    def __str__(self) -> str:
        return "\n".join(f"{number}. {step}" for number, step in enumerate(self.steps, 1))
