"""Which code sees an emulated CUDA device: the packages that use Triton, and their importers."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FunctionType, ModuleType
from typing import Any

_INFRASTRUCTURE = frozenset(
    {"torch", "functorch", "torchgen", "triton", "opconform", "pytest", "_pytest", "pluggy"}
    | sys.stdlib_module_names
) - {"__main__"}

triton_packages: set[str] = set()
"""The top-level names of the user's packages that use Triton."""
_emulation_depth = 0
_is_calling: Callable[[], bool] | None = None
# For each module without Triton, the sizes of its globals and of `triton_packages` when inspected.
_inspected_sizes: dict[str, tuple[int, int]] = {}


def get_user_package(module_globals: dict[str, Any]) -> str | None:
    """Return the top-level package of a module, or None if it is not user code."""
    package = str(module_globals.get("__name__")).partition(".")[0]
    return None if package in _INFRASTRUCTURE else package


def list_referenced_packages(module_globals: dict[str, Any]) -> set[str]:
    """Return the packages that define the modules, functions and classes in `module_globals`."""
    names = set()
    for value in list(module_globals.values()):
        value_type = type(value)
        if value_type is ModuleType:
            names.add(value.__name__)
        elif value_type is FunctionType or issubclass(value_type, type):
            names.add(getattr(value, "__module__", ""))
        else:
            names.add(value_type.__module__)
    return {str(name).partition(".")[0] for name in names}


def restrict_emulation(is_calling: Callable[[], bool]) -> None:
    """Show the device only while `is_calling`, and only to a module that has a Triton kernel.

    A library of registered operators that can use Triton has other code for a CPU, which it must
    still select when it is imported.
    """
    global _is_calling
    _is_calling = is_calling


def _has_kernels(module_globals: dict[str, Any]) -> bool:
    """Return whether a module has defined or imported a Triton kernel."""
    jit = sys.modules.get("triton.runtime.jit")
    return jit is not None and any(
        issubclass(type(value), jit.KernelInterface) for value in list(module_globals.values())
    )


def reaches_kernels(module_globals: dict[str, Any]) -> bool:
    """Return whether a module has a kernel, or imports a module or a function of one that has."""
    values = [*module_globals.values()]
    namespaces = [vars(value) for value in values if type(value) is ModuleType]
    namespaces += [value.__globals__ for value in values if type(value) is FunctionType]
    distinct = {id(namespace): namespace for namespace in (module_globals, *namespaces)}
    return any(map(_has_kernels, filter(get_user_package, distinct.values())))


def is_emulated_module(module_globals: dict[str, Any]) -> bool:
    """Return whether the module with `module_globals` sees the emulated device."""
    package = get_user_package(module_globals)
    if package is None:
        return False
    if _is_calling:
        return _is_calling() and reaches_kernels(module_globals)
    if _emulation_depth or package in triton_packages:
        return True
    name = str(module_globals.get("__name__"))
    sizes = (len(module_globals), len(triton_packages))
    if _inspected_sizes.get(name) == sizes:
        return False
    if list_referenced_packages(module_globals).isdisjoint({"triton", *triton_packages}):
        _inspected_sizes[name] = sizes
        return False
    triton_packages.add(package)
    return True


@contextmanager
def emulate_cuda() -> Iterator[None]:
    """Show the emulated device to all user code in the block, once any has imported Triton."""
    global _emulation_depth
    _emulation_depth += 1
    try:
        yield
    finally:
        _emulation_depth -= 1
