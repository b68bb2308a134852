"""Autocast on a device, and on the CPU for code that was written for CUDA's."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.amp import autocast_mode

from opconform.adapters.torch.ops import devices, implementations
from opconform.fuzz.operators.calls import OperatorSchema
from opconform.fuzz.rule import InapplicableError

_LINKED_DEVICE_TYPES = ("cpu", "cuda")


def create_autocast(device: str, dtype: Any) -> Any:
    """Return the autocast context of `device`. Raise `InapplicableError` if it has none."""
    device_type = devices.get_device_type(device)
    try:
        return torch.autocast(device_type, dtype)
    except (AssertionError, RuntimeError):
        raise InapplicableError(f"{device_type} has no autocast to {dtype}") from None


@contextmanager
def redirect_cuda_autocast(operator: OperatorSchema, device: str) -> Iterator[None]:
    """If `device` is the CPU, make its autocast and CUDA's one state, which casts CPU tensors.

    `custom_fwd`, `custom_bwd` and `autocast` with `device_type="cuda"` then act as on a GPU.
    """
    with ExitStack() as stack:
        if device == "cpu":
            _require_cpu_autocast_kernel(operator)
            # Leaving a region restores one dtype for both device types, so they must start equal.
            stack.callback(torch.set_autocast_dtype, "cpu", torch.get_autocast_dtype("cpu"))
            torch.set_autocast_dtype("cpu", torch.get_autocast_dtype("cuda"))
            for owner, name, wrap in (
                (torch, "set_autocast_enabled", _wrap_setter),
                (torch, "set_autocast_dtype", _wrap_setter),
                (torch.autocast, "__init__", _wrap_device_type),
                (autocast_mode, "_cast", _wrap_device_type),
            ):
                original = getattr(owner, name)
                stack.callback(setattr, owner, name, original)
                setattr(owner, name, wrap(original))
        yield


def _require_cpu_autocast_kernel(operator: OperatorSchema) -> None:
    """Raise if `operator` has an autocast kernel for CUDA alone, which no CPU tensor reaches."""
    if (
        operator.is_registered
        and implementations.has_kernel(operator.name, "AutocastCUDA")
        and not implementations.has_kernel(operator.name, "AutocastCPU")
    ):
        raise InapplicableError("its autocast kernel is for CUDA only: add --device cuda")


def _wrap_setter(set_state: Callable[..., None]) -> Callable[..., None]:
    def set_linked_states(*args: Any) -> None:
        *device_types, value = args  # the deprecated form has no device type, and means CUDA
        is_linked = not device_types or device_types[0] in _LINKED_DEVICE_TYPES
        for device_type in _LINKED_DEVICE_TYPES if is_linked else device_types:
            set_state(device_type, value)

    return set_linked_states


def _wrap_device_type(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `function`, whose second parameter is a device type, to take CUDA for the CPU."""

    def call_for_cpu(first: Any, device_type: str, *args: Any, **kwargs: Any) -> Any:
        return function(first, "cpu" if device_type == "cuda" else device_type, *args, **kwargs)

    return call_for_cpu
