"""The device that `--device` names: its dispatch key, and the optional functions of its module."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import torch

from opconform.conformance.ops.kernel_errors import MISSING_KERNEL
from opconform.reports.errors import UsageError

PRIVATE_KEY = "PrivateUse1"
_OPERATOR_IN_ERROR = re.compile(r"'(\w+::[\w.]+)'|\b(\w+_overrideable)\b")
_resolved_devices: set[str] = set()
"""The devices of this process, other than the CPU."""


def get_device_type(device: str) -> str:
    return device.partition(":")[0]


def find_dispatch_key(name: str) -> str:
    """Return the dispatch key of the device `name`, or "" if PyTorch has none for it yet."""
    try:
        return str(torch._C._dispatch_key_for_device(torch.device(name).type))
    except RuntimeError:
        return ""


get_dispatch_key = cache(find_dispatch_key)
"""Do what `find_dispatch_key` does, for a device that has been resolved."""


def is_private_device(device: str) -> bool:
    """Return whether the backend of `device` is from outside PyTorch."""
    return get_dispatch_key(device) == PRIVATE_KEY


def list_kernel_operators(dispatch_key: str) -> frozenset[str]:
    """Return the operators with a kernel for the backend `dispatch_key`, or for its autograd."""
    keys = filter(torch._C._parse_dispatch_key, (dispatch_key, f"Autograd{dispatch_key}"))
    list_registrations = torch._C._dispatch_get_registrations_for_dispatch_key
    names = (name for key in keys for name in list_registrations(key))
    # PyTorch itself registers its collective operators for every backend.
    return frozenset(name for name in names if not name.startswith("c10d::"))


def resolve_device(name: str) -> str:
    """Return the canonical name of the device `name`. Raise `UsageError` if PyTorch lacks it."""
    if not (dispatch_key := find_dispatch_key(name)):
        private_name = torch._C._get_privateuse1_backend_name()
        raise UsageError(
            f"PyTorch {torch.__version__} has no device named {name!r}: --device takes a type "
            f"such as cpu, cuda, mps, xpu or {private_name}, with an optional :INDEX. "
            "If a module sets up the device, name it as a SOURCE"
        )
    device = torch.device(name)
    if device.type == "cpu":
        return "cpu"
    if device.type == "meta":
        raise UsageError("--device meta holds no values: ops.fake checks the meta kernels")
    count_devices = _find_function(device.type, "device_count")
    if count_devices and (device.index or 0) >= (count := count_devices()):
        detail = f": it has {count} of that type" if count else ""
        raise UsageError(f"PyTorch {torch.__version__} finds no device {name} here{detail}")
    if not (count_devices or _can_allocate(dispatch_key)):
        raise UsageError(
            f"PyTorch {torch.__version__} finds no device {name} here: "
            "name the module that sets it up as a SOURCE"
        )
    _resolved_devices.add(str(device))
    return str(device)


def _can_allocate(dispatch_key: str) -> bool:
    has_kernel = torch._C._dispatch_has_computed_kernel_for_dispatch_key
    names = "aten::empty.memory_format", "aten::empty_strided"
    return any(has_kernel(name, dispatch_key) for name in names)


def _find_function(device: str, *names: str) -> Any:
    """Return the first of the functions `names` that the module of `device` has, or None."""
    if device == "cpu":
        return None
    module = getattr(torch, get_device_type(device), None)
    return next(filter(None, (getattr(module, name, None) for name in names)), None)


def select_device(device: str) -> None:
    """Make `device` the current one of its type, to which the other functions apply."""
    index = torch.device(device).index
    if index is not None and (set_device := _find_function(device, "set_device")):
        set_device(index)


def synchronize_device(device: str) -> None:
    if synchronize := _find_function(device, "synchronize"):
        synchronize()


def list_synchronization_lines(device: str) -> list[str]:
    """Return the statements of a reproducer that wait for `device`."""
    if not _find_function(device, "synchronize"):
        return []
    argument = repr(device) if torch.device(device).index else ""
    return [f"torch.{get_device_type(device)}.synchronize({argument})"]


def seed_generators(device: str, seed: int) -> None:
    """Seed the default generators of the CPU and of `device`."""
    torch.default_generator.manual_seed(seed)
    if manual_seed := _find_function(device, "manual_seed", "manual_seed_all"):
        manual_seed(seed)


def read_generator_states(device: str) -> list[bytes]:
    """Return the states of the generators that `seed_generators` seeds, if they can be read."""
    states = [torch.default_generator.get_state().numpy().tobytes()]
    if device != "cpu" and (state := _read_device_state(device)) is not None:
        states.append(state.numpy().tobytes())
    return states


def _read_device_state(device: str) -> Any:
    with suppress(RuntimeError, TypeError):  # a backend need not have a generator
        if get_state := _find_function(device, "get_rng_state"):
            return get_state(torch.device(device))
    return None


@contextmanager
def restore_generators(device: str) -> Iterator[None]:
    """Restore the default generators of the CPU and of `device` when the context ends."""
    state = _read_device_state(device)
    with torch.random.fork_rng([]):
        yield
    if state is not None and (set_state := _find_function(device, "set_rng_state")):
        set_state(state, torch.device(device))


def describe_missing_kernel(error: Exception) -> str:
    """Describe the operator that `error` names, if the device has no kernel for it."""
    match = isinstance(error, NotImplementedError) and _OPERATOR_IN_ERROR.search(str(error))
    if not match:
        return ""
    name = match[1] or f"aten::{match[2]}"
    has_kernel = torch._C._dispatch_has_computed_kernel_for_dispatch_key
    if match[2]:  # the default kernel of an overrideable operator only raises
        has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for device in _resolved_devices if torch._C._dispatch_has_kernel(name) else ():
        if not has_kernel(name, get_dispatch_key(device)):
            return f"{MISSING_KERNEL} {name}"
    return ""
