"""Import hooks that install the interpreter when user code first imports Triton.

PyTorch's compiler imports Triton by itself. That installs nothing but the hooks.
"""

import atexit
import builtins
import functools
import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec
from types import FunctionType, ModuleType
from typing import Any

from opconform.adapters.torch.triton.callers import (
    get_user_package,
    list_referenced_packages,
    triton_packages,
)

_has_user_kernels = False


class _TritonFinder:
    """Calls `_observe_triton` after the first import of Triton."""

    def __init__(self) -> None:
        self._is_searching = False

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name != "triton" or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec is None or spec.origin is None:
            return None
        loader: Any = spec.loader
        execute_module = loader.exec_module

        def execute_and_observe(module: ModuleType) -> None:
            # With this variable, Triton would define its functions for the stock interpreter.
            setting = os.environ.pop("TRITON_INTERPRET", None)
            try:
                execute_module(module)
            finally:
                if setting is not None:
                    os.environ["TRITON_INTERPRET"] = setting
            _observe_triton()
            frame = sys._getframe(1)
            while frame.f_back and "importlib" in frame.f_globals.get("__name__", ""):
                frame = frame.f_back
            _register_importer(frame.f_globals)

        loader.exec_module = execute_and_observe
        return spec


@functools.cache
def enable_interpreter() -> None:
    """Make Triton kernels run on CPU tensors, whether Triton is imported already or later."""
    if sys.modules.get("triton") is None:
        sys.meta_path.insert(0, _TritonFinder())
        return
    _observe_triton()
    for module in list(sys.modules.values()):
        if type(module) is not ModuleType or get_user_package(vars(module)) is None:
            continue
        if "triton" in list_referenced_packages(vars(module)):
            _register_importer(vars(module))
            for value in list(vars(module).values()):
                _register_existing_kernel(value)


def has_user_kernels() -> bool:
    """Return whether code outside PyTorch and Triton has defined a Triton kernel."""
    return _has_user_kernels


@functools.cache
def _observe_triton() -> None:
    """Observe the later imports of Triton, and the definitions of kernels."""
    from triton.runtime.jit import JITFunction

    import_module = builtins.__import__
    initialize_kernel = JITFunction.__init__

    def import_and_register(
        name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> ModuleType:
        module = import_module(name, globals, locals, fromlist, level)
        if globals and level == 0 and name.partition(".")[0] == "triton":
            _register_importer(globals)
        return module

    @functools.wraps(initialize_kernel)
    def initialize_and_register(kernel: Any, *args: Any, **kwargs: Any) -> None:
        initialize_kernel(kernel, *args, **kwargs)
        _register_kernel(kernel)

    builtins.__import__ = import_and_register
    atexit.register(setattr, builtins, "__import__", import_module)
    JITFunction.__init__ = initialize_and_register


def _register_existing_kernel(value: object) -> None:
    from triton.runtime.jit import KernelInterface

    while issubclass(type(value), KernelInterface):
        kernel, value = value, getattr(value, "fn", None)
        if isinstance(value, FunctionType):
            _register_kernel(kernel)


def _register_kernel(kernel: Any) -> None:
    global _has_user_kernels
    if get_user_package(kernel.fn.__globals__) is not None:
        _has_user_kernels = True
        _register_importer(kernel.fn.__globals__)


def _register_importer(module_globals: dict[str, Any]) -> None:
    package = get_user_package(module_globals)
    if package is not None and package not in triton_packages:
        triton_packages.add(package)
        _install_interpreter()


@functools.cache
def _install_interpreter() -> None:
    import triton

    if tuple(int(part) for part in triton.__version__.split(".")[:2]) < (3, 4):
        raise ImportError(f"opconform needs Triton 3.4 or later, and found {triton.__version__}")
    from opconform.adapters.torch.triton import cuda_emulation, launching

    cuda_emulation.install_emulation()
    launching.install_launcher()
