"""Selection of the callables of a module, as `MODULE_OR_FILE:GLOB` names them."""

import inspect
import sys
from fnmatch import fnmatchcase
from types import ModuleType
from typing import Any, Literal, NamedTuple

import torch

from opconform.adapters.torch.ops.sources import Source
from opconform.reports.errors import UsageError
from opconform.reports.formatting import format_names

CallableKind = Literal["function", "autograd", "module"]


class PlainCallable(NamedTuple):
    name: str
    """The name of the operator, `package.module:Name`."""
    target: Any
    kind: CallableKind
    module: ModuleType
    """The module that the user named."""
    expression: str
    """Evaluates to `target` in a reproducer, after `import_lines`."""
    import_lines: list[str]

    @property
    def body(self) -> Any:
        """The function that receives the tensors of a call."""
        is_instance = isinstance(self.target, torch.nn.Module)
        return self.target if self.kind == "function" and not is_instance else self.target.forward


def classify_callable(value: Any) -> CallableKind | None:
    """Return how `value` is called, or None if it cannot be an operator."""
    if not isinstance(value, type):
        return "function" if callable(value) and not _is_triton_kernel(value) else None
    if issubclass(value, torch.autograd.Function):
        return "autograd"
    return "module" if issubclass(value, torch.nn.Module) else None


def _is_triton_kernel(value: Any) -> bool:
    return any(base.__name__ == "KernelInterface" for base in type(value).__mro__)


def get_registered_names(value: Any) -> list[str]:
    """Return the names of the overloads that `value` stands for, if it is a registered operator."""
    if isinstance(value, torch.library.CustomOpDef):
        return [value._opoverload.name()]
    if isinstance(value, torch._ops.OpOverloadPacket):
        return [getattr(value, overload).name() for overload in value.overloads()]
    return [value.name()] if isinstance(value, torch._ops.OpOverload) else []


def select_attributes(source: Source, glob: str) -> dict[str, Any]:
    """Return the callables of `source` that match `glob`, by their dotted paths.

    A pattern leaves out private names and what the module has imported from other packages.
    """
    *parents, pattern = glob.split(".")
    module = source.module
    assert module
    owner: Any = module
    for parent in parents:
        if (owner := getattr(owner, parent, None)) is None:
            raise UsageError(f"{source.name} has no attribute {'.'.join(parents)}")
    prefix = "".join(f"{parent}." for parent in parents)
    if (value := getattr(owner, pattern, None)) is not None:
        if _is_triton_kernel(value):
            raise UsageError(f"{glob} is a Triton kernel: name the function that launches it")
        if not classify_callable(value):
            raise UsageError(f"{glob} is no function, autograd.Function or nn.Module")
        return {glob: value}
    candidates = {
        name: value
        for name, value in vars(owner).items()
        if classify_callable(value) and (owner is not module or _is_defined_in(value, module))
        if pattern.startswith("_") or not name.startswith("_")
    }
    matches = {
        prefix + name: value for name, value in candidates.items() if fnmatchcase(name, pattern)
    }
    if not matches:
        available = f"it has {format_names([*candidates])}" if candidates else "it defines none"
        raise UsageError(f"no function or class of {source.name} matches {glob!r}: {available}")
    return matches


def _is_defined_in(value: Any, module: ModuleType) -> bool:
    if get_registered_names(value):
        return True
    owner = getattr(value, "__self__", None)  # as for `name = SomeFunction.apply`
    origin = getattr(owner if isinstance(owner, type) else value, "__module__", None) or ""
    if inspect.isbuiltin(value) and not isinstance(owner, type):
        return origin.partition(".")[0] not in {"torch", "numpy", *sys.stdlib_module_names}
    return f"{origin}.".startswith(f"{module.__name__}.")


def list_sibling_names(operator: PlainCallable) -> list[str]:
    """Return the name of `operator`, and those of the other attributes of its module."""
    module_name = operator.name.partition(":")[0]
    return [operator.name, *(f"{module_name}:{name}" for name in vars(operator.module))]


def create_callable(source: Source, path: str, value: Any) -> PlainCallable:
    """Describe `value`, which is the attribute `path` of `source`."""
    name, expression, module = f"{source.name}:{path}", f"{source.expression}.{path}", source.module
    assert module
    owner = getattr(value, "__self__", None)
    if classify_callable(owner) == "autograd" and value.__name__ == "apply":
        return PlainCallable(
            name, owner, "autograd", module, f"{expression}.__self__", source.lines
        )
    kind = classify_callable(value)
    assert kind
    return PlainCallable(name, value, kind, module, expression, source.lines)
