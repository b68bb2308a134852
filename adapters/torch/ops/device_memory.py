"""Transfer of a guarded buffer to a device and back, with as few of its operators as possible."""

import signal
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
import torch

from opconform.adapters.torch.ops import devices, runtime_api
from opconform.adapters.torch.ops.implementations import has_kernel
from opconform.conformance.ops.contract import REDZONE_BYTES, GuardedBuffer
from opconform.fuzz.rule import InapplicableError
from opconform.fuzz.workers.forked import try_in_fork
from opconform.reports.errors import UsageError

Transfer = Literal["sliced", "viewed", "dense"]
"""How a tensor is placed in device memory, from the most to the least that can be checked.

- sliced: data pointers are addresses, so its storage is a slice between two redzones.
- viewed: it is an `as_strided` view of a storage that ends with a redzone. A redzone before it
  would change its storage offset.
- dense: it is a contiguous copy, without redzones.
"""
ImageReader = Callable[[], bytes]
"""Returns the current bytes of a tensor's storage, with its redzones."""
transfers: dict[str, Transfer] = {"cpu": "sliced"}
"""By device, what `probe_device` has found."""
_PROBE_SECONDS = 30
_PROBE_LENGTH = 6
_MAX_MESSAGE_LENGTH = 200
_HANDLE_DEVICE_TYPES = ("mps",)
"""The data pointer of these is an object of the driver, which must not get an offset."""


class TransferError(InapplicableError):
    """The device rejects a tensor, as it does one of a dtype that it lacks."""


def has_views(device: str) -> bool:
    """Return whether `device` has tensors that are not contiguous."""
    return has_kernel("aten::as_strided", devices.get_dispatch_key(device))


def has_layouts(device: str) -> bool:
    """Return whether a buffer of any layout can be copied to `device`."""
    return has_views(device) and transfers[device] != "dense"


def upload_buffer(buffer: GuardedBuffer, device: str) -> tuple[Any, ImageReader]:
    """Copy `buffer` to `device`. Return its tensor, and a function that reads its image back."""
    try:
        return _upload_buffer(buffer, device, transfers[device])
    except (RuntimeError, TypeError, ValueError, LookupError, AssertionError) as error:
        cause = _describe_error(error)
        raise TransferError(f"{device} rejects a {buffer.dtype} tensor: {cause}") from None


def _describe_error(error: Exception) -> str:
    message = f"{type(error).__name__}: {error}".partition("\n")[0][:_MAX_MESSAGE_LENGTH]
    return devices.describe_missing_kernel(error) or message


def _upload_buffer(
    buffer: GuardedBuffer, device: str, transfer: Transfer
) -> tuple[Any, ImageReader]:
    dtype, image = getattr(torch, buffer.dtype), buffer.image
    geometry = buffer.sizes, buffer.strides, buffer.offset
    is_plain = not buffer.offset and buffer.strides == _get_contiguous_strides(buffer)
    if not buffer.storage_bytes:
        tensor = torch.empty(buffer.sizes, dtype=dtype, device=device)
        return tensor if is_plain else tensor.as_strided(*geometry).detach(), lambda: image
    if not (is_plain or has_views(device)):
        raise TransferError(f"{device} has no aten::as_strided, so its tensors are contiguous")
    start = 0 if transfer == "sliced" else REDZONE_BYTES
    end = REDZONE_BYTES + buffer.storage_bytes if transfer == "dense" else len(image)
    host = torch.frombuffer(bytearray(image[start:end]), dtype=dtype)
    if transfer == "dense":
        if not is_plain:
            raise TransferError(f"the views of {device} do not share the memory of their base")
        host = host.view(buffer.sizes)
    tensor = memory = host.to(device)
    if transfer == "sliced":
        tensor = torch.empty(0, dtype=dtype, device=device)
        runtime_api.set_sliced_storage(tensor, memory, buffer.storage_bytes, *geometry)
    elif transfer == "viewed":
        tensor = memory.as_strided(*geometry).detach()

    def read_image() -> bytes:
        current = _download_bytes(memory)
        if current == image[start:end] or len(current) != end - start:
            return image
        # A copy may change bytes that hold no valid value, such as poison in a bool tensor.
        initial, final, original = (
            np.frombuffer(data, f"V{dtype.itemsize}")
            for data in (_download_bytes(host.to(device)), current, image[start:end])
        )
        return image[:start] + np.where(initial == final, original, final).tobytes() + image[end:]

    return tensor, read_image


def _get_contiguous_strides(buffer: GuardedBuffer) -> tuple[int, ...]:
    return tuple(torch.empty(buffer.sizes, device="meta").stride())


def _download_bytes(tensor: Any) -> bytes:
    with torch.no_grad():
        return bytes(tensor.cpu().reshape(-1).view(torch.uint8).numpy())


def probe_device(device: str) -> bool:
    """Add `device` to `transfers`, and return whether a fork of this process can use it.

    Raise `UsageError` if it cannot store a tensor.
    """
    candidates: list[Transfer] = ["viewed"] if has_views(device) else []
    if devices.get_device_type(device) not in _HANDLE_DEVICE_TYPES:
        candidates.insert(0, "sliced")
    is_fork_safe = not _probe_in_fork(device, "dense")
    if not is_fork_safe and (error := _probe_transfer(device, "dense")):
        raise UsageError(f"cannot copy a float32 tensor to {device} and back: {error}")
    probe = _probe_in_fork if is_fork_safe else _probe_transfer
    transfers[device] = next((item for item in candidates if not probe(device, item)), "dense")
    return is_fork_safe


def _probe_in_fork(device: str, transfer: Transfer) -> str:
    def probe_with_timeout() -> str:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(_PROBE_SECONDS)  # a fork lacks the threads on which a driver may wait
        return _probe_transfer(device, transfer)

    error = try_in_fork(probe_with_timeout)
    return "the process crashes" if error is None else error


def _probe_transfer(device: str, transfer: Transfer) -> str:
    """Return why a tensor cannot be read and written with `transfer`, or "" if it can."""
    values = torch.arange(1, 1 + _PROBE_LENGTH, dtype=torch.float32)
    redzone = bytes(REDZONE_BYTES)
    image, expected = (redzone + _download_bytes(part) + redzone for part in (values, -values))
    buffer = GuardedBuffer("float32", (_PROBE_LENGTH,), (1,), 0, image, values.nbytes)
    try:
        devices.select_device(device)
        if transfer == "sliced" and not values.to(device).data_ptr():
            return "its tensors have no data pointer"
        tensor, read_image = _upload_buffer(buffer, device, transfer)
        if not tensor.cpu().equal(values):
            return f"{values.tolist()} becomes {tensor.cpu().tolist()}"
        if transfer != "dense":
            tensor.copy_(-values)
            if read_image() != expected:
                return "a view does not share the memory of its base"
    except Exception as error:
        return _describe_error(error)
    return ""
