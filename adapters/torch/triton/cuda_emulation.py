"""An emulated CUDA device for the Python code that launches kernels.

Every tensor stays on the CPU. Queries answer for the device only if `callers` selects the calling
module, and a request to allocate on it yields a CPU tensor.
"""

import atexit
import contextlib
import ctypes
import functools
import gc
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import torch.jit._builtins
import torch.utils._device
from triton.backends.compiler import GPUTarget
from triton.runtime import driver

from opconform.adapters.torch.triton.buffers import exposed_storages
from opconform.adapters.torch.triton.callers import is_emulated_module
from opconform.adapters.torch.triton.definedness import has_host_memory
from opconform.adapters.torch.triton.monitor import active_monitors

TARGET = GPUTarget("cuda", 80, 32)
_SHARED_MEMORY_BYTES = 166_912
_PROPERTIES = SimpleNamespace(
    name="NVIDIA A100 (emulated)",
    major=8,
    minor=0,
    # Few multiprocessors make a persistent kernel iterate even on small inputs.
    multi_processor_count=8,
    total_memory=80 << 30,
    warp_size=32,
    max_threads_per_block=1024,
    max_threads_per_multi_processor=2048,
    regs_per_multiprocessor=65_536,
    shared_memory_per_block=49_152,
    shared_memory_per_block_optin=_SHARED_MEMORY_BYTES,
    shared_memory_per_multiprocessor=167_936,
    L2_cache_size=40 << 20,
    is_integrated=0,
    is_multi_gpu_board=0,
    gcnArchName="",
)
_HAS_DEVICE = torch.cuda.is_available()
_CPU = torch.device("cpu")
_EMPTY_FACTORIES = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")
_FACTORIES = (
    *("zeros", "ones", "full", "rand", "randn", "randint", "randperm", "normal", "arange", "eye"),
    *("zeros_like", "ones_like", "full_like", "rand_like", "randn_like", "randint_like"),
    *("tensor", "as_tensor", "asarray", "scalar_tensor", "linspace", "logspace"),
    *("tril_indices", "triu_indices", "new_zeros", "new_ones", "new_full", "new_tensor"),
)


class _Stream(contextlib.nullcontext[None]):
    """A stream or an event. Launches are synchronous, so there is nothing to wait for."""

    cuda_stream = 0
    device = _CPU

    def synchronize(self, *args: Any) -> None:
        return None

    wait_stream = wait_event = wait = record = synchronize

    def record_event(self, event: Any = None) -> "_Stream":
        return self

    def query(self) -> bool:
        return True


_STREAM = _Stream()
_CUDA_RESULTS: dict[str, Any] = {
    "is_available": True,
    "is_initialized": True,
    "is_bf16_supported": True,
    "is_current_stream_capturing": False,
    "device_count": 1,
    "current_device": 0,
    "get_device_name": _PROPERTIES.name,
    "get_device_capability": (_PROPERTIES.major, _PROPERTIES.minor),
    "get_device_properties": _PROPERTIES,
    "mem_get_info": (_PROPERTIES.total_memory, _PROPERTIES.total_memory),
    **dict.fromkeys(("init", "set_device", "set_stream", "synchronize")),
    **dict.fromkeys(("current_stream", "default_stream", "stream"), _STREAM),
}
_CUDA_CLASSES = ("device", "device_of", "Stream", "Event")


class _Driver:
    """Answers the queries to `triton.runtime.driver.active`."""

    def __init__(self) -> None:
        self.utils = self

    def get_current_target(self) -> Any:
        return TARGET

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: Any = None) -> int:
        return 0

    def get_active_torch_device(self) -> torch.device:
        return _CPU

    def get_device_interface(self) -> Any:
        return torch.cuda

    def get_device_capability(self, device: Any = None) -> tuple[int, int]:
        return (_PROPERTIES.major, _PROPERTIES.minor)

    def get_device_properties(self, device: Any = None) -> dict[str, int]:
        return {
            "max_shared_mem": _SHARED_MEMORY_BYTES,
            "max_num_regs": _PROPERTIES.regs_per_multiprocessor,
            "multiprocessor_count": _PROPERTIES.multi_processor_count,
            "warpSize": _PROPERTIES.warp_size,
            "sm_clock_rate": 1_410_000,
            "mem_clock_rate": 1_593_000,
            "mem_bus_width": 5120,
        }


def _is_emulating() -> bool:
    """A machine with a real device is emulated only within a monitor."""
    return not _HAS_DEVICE or bool(active_monitors)


def _is_emulated_caller(depth: int = 2) -> bool:
    return _is_emulating() and is_emulated_module(sys._getframe(depth).f_globals)


def _translate_device(device: Any) -> Any:
    """Return the CPU for any spelling of a CUDA device, and any other value unchanged."""
    is_cuda = type(device) is int or (
        isinstance(device, str | torch.device) and str(device).startswith("cuda")
    )
    return _CPU if is_cuda and _is_emulating() else device


def _replace_operator(name: str, function: Callable[..., Any]) -> None:
    """Replace `torch.<name>`, and keep it callable from TorchScript."""
    setattr(torch, name, function)
    torch.jit._builtins._register_builtin(function, f"aten::{name}")


def _wrap_factory(owner: Any, name: str) -> None:
    factory = getattr(owner, name)
    is_unwritten = name in _EMPTY_FACTORIES

    @functools.wraps(factory)
    def create_tensor(*args: Any, **kwargs: Any) -> Any:
        if "device" in kwargs:
            kwargs["device"] = _translate_device(kwargs["device"])
        if not _HAS_DEVICE:
            kwargs.pop("pin_memory", None)
        tensor = factory(*args, **kwargs)
        if is_unwritten and not torch.compiler.is_dynamo_compiling() and active_monitors:
            active_monitors[-1].definedness.register_allocation(tensor)
        return tensor

    if owner is torch:
        _replace_operator(name, create_tensor)
    else:
        setattr(owner, name, create_tensor)


def _wrap_query(owner: Any, name: str, emulate: Callable[..., Any]) -> None:
    query = getattr(owner, name)

    @functools.wraps(query)
    def answer_query(*args: Any, **kwargs: Any) -> Any:
        return (emulate if _is_emulated_caller() else query)(*args, **kwargs)

    setattr(owner, name, answer_query)


def _wrap_cuda_class(name: str) -> None:
    """Make `torch.cuda.<name>(...)` return `_STREAM`, which is also an empty context manager."""
    cuda_class = getattr(torch.cuda, name)
    create_instance = cuda_class.__new__

    def create_or_emulate(subclass: Any, *args: Any, **kwargs: Any) -> Any:
        if _is_emulated_caller():
            return _STREAM
        if create_instance is object.__new__:
            return object.__new__(subclass)
        return create_instance(subclass, *args, **kwargs)

    cuda_class.__new__ = staticmethod(create_or_emulate)


def _wrap_tensor_methods() -> None:
    move_tensor, get_address = torch.Tensor.to, torch.Tensor.data_ptr
    move_to_cuda, is_cuda = torch.Tensor.cuda, torch.Tensor.is_cuda

    def to(tensor: Any, *args: Any, **kwargs: Any) -> Any:
        if args:
            args = (_translate_device(args[0]), *args[1:])
        if "device" in kwargs:
            kwargs["device"] = _translate_device(kwargs["device"])
        return move_tensor(tensor, *args, **kwargs)

    def cuda(tensor: Any, *args: Any, **kwargs: Any) -> Any:
        return tensor if _is_emulating() else move_to_cuda(tensor, *args, **kwargs)

    def data_ptr(tensor: Any) -> Any:
        if _is_emulated_caller() and has_host_memory(tensor):
            exposed_storages.add(tensor.untyped_storage())
        return get_address(tensor)

    def get_is_cuda(tensor: Any) -> Any:
        return is_cuda.__get__(tensor) or (tensor.is_cpu and _is_emulated_caller())

    torch.Tensor.to, torch.Tensor.cuda, torch.Tensor.data_ptr = to, cuda, data_ptr
    torch.Tensor.is_cuda = property(get_is_cuda)
    _wrap_query(torch.Tensor, "get_device", lambda tensor: 0)
    _wrap_query(torch.Tensor, "pin_memory", lambda tensor: tensor)
    _wrap_query(torch.Tensor, "record_stream", lambda tensor, stream: None)


def _wrap_device_attribute(name: str, emulated_value: object) -> None:
    """Make the CPU device report `emulated_value`, while PyTorch still allocates on the CPU."""
    descriptor = getattr(torch.device, name)

    def get_attribute(device: Any) -> Any:
        is_emulated = device == _CPU and _is_emulated_caller()
        return emulated_value if is_emulated else descriptor.__get__(device)

    # `torch.device` can be neither subclassed nor assigned to, so this edits its dictionary.
    def set_descriptor(replacement: object) -> None:
        gc.get_referents(vars(torch.device))[0][name] = replacement
        ctypes.pythonapi.PyType_Modified(ctypes.py_object(torch.device))

    set_descriptor(property(get_attribute))
    atexit.register(set_descriptor, descriptor)


def _wrap_autocast() -> None:
    """Make CUDA autocast, which `custom_fwd` and wrappers refer to, mean CPU autocast."""

    def translate_device_type(function: Callable[..., Any]) -> Callable[..., Any]:
        def call_for_cpu(*args: Any, **kwargs: Any) -> Any:
            if args and args[0] == "cuda":
                args = ("cpu", *args[1:])
            elif not args or callable(args[0]):
                kwargs["device_type"] = "cpu"
            return function(*args, **kwargs)

        return call_for_cpu

    for name in ("custom_fwd", "custom_bwd"):
        _wrap_query(torch.amp, name, translate_device_type(getattr(torch.amp, name)))
    is_enabled, get_dtype = torch.is_autocast_enabled, torch.get_autocast_dtype
    _wrap_query(torch, "is_autocast_enabled", lambda device_type=None: is_enabled("cpu"))
    _wrap_query(torch, "get_autocast_dtype", lambda device_type: get_dtype("cpu"))
    _wrap_query(torch, "get_autocast_gpu_dtype", lambda: get_dtype("cpu"))
    initialize = torch.autocast.__init__
    _wrap_query(
        torch.autocast,
        "__init__",
        lambda self, device_type, *args, **kwargs: initialize(self, "cpu", *args, **kwargs),
    )


def _wrap_matrix_product(name: str) -> None:
    """Implement the `out_dtype` parameter, which PyTorch has only for CUDA."""
    product = getattr(torch, name)

    @functools.wraps(product)
    def compute_product(*args: Any, **kwargs: Any) -> Any:
        is_positional = bool(args) and isinstance(args[-1], torch.dtype)
        if (is_positional or "out_dtype" in kwargs) and _is_emulated_caller():
            dtype = args[-1] if is_positional else kwargs.pop("out_dtype")
            args = tuple(item.to(dtype) for item in args if isinstance(item, torch.Tensor))
        return product(*args, **kwargs)

    _replace_operator(name, compute_product)


def _skip_compilation(model: Any = None, **options: Any) -> Any:
    """Replace `torch.compile`, which would try to compile the launches for a device."""
    return _skip_compilation if model is None else model


def _make_constant_function(result: object) -> Callable[..., Any]:
    return lambda *args, **kwargs: result


def install_emulation() -> None:
    # `with torch.device(...)` recognizes the original factories through this cached set.
    torch.utils._device._device_constructors()
    for name in (*_EMPTY_FACTORIES, *_FACTORIES):
        _wrap_factory(torch.Tensor if name.startswith("new_") else torch, name)
    for name, result in _CUDA_RESULTS.items():
        _wrap_query(torch.cuda, name, _make_constant_function(result))
    for name in _CUDA_CLASSES:
        _wrap_cuda_class(name)
    for name in ("mm", "bmm", "addmm", "baddbmm"):
        _wrap_matrix_product(name)
    _wrap_tensor_methods()
    _wrap_device_attribute("type", "cuda")
    _wrap_device_attribute("index", 0)
    _wrap_autocast()
    set_default_device = torch.set_default_device
    _wrap_query(
        torch, "set_default_device", lambda device: set_default_device(_translate_device(device))
    )
    _wrap_query(torch, "compile", _skip_compilation)
    if not _HAS_DEVICE:
        driver.set_active(_Driver())
