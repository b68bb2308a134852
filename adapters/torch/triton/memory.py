"""Loads, stores and atomic operations, each of which is checked before it touches memory."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from opconform.adapters.torch.triton.buffers import Region
from opconform.adapters.torch.triton.definedness import UNWRITTEN, unknown_storages
from opconform.adapters.torch.triton.execution import Launch, running_launches
from opconform.adapters.torch.triton.monitor import UnsupportedKernelError
from opconform.adapters.torch.triton.values import (
    BOOL,
    ElementType,
    Value,
    broadcast_array,
    convert_value,
    merge_origins,
    to_value,
)
from opconform.conformance.ops.kernel_errors import WRAPPED
from opconform.conformance.ops.marks import summarize_stray_offsets

_MAX_IDENTICAL_POLLS = 2000
_SHIFTS = {1: 0, 2: 1, 4: 2, 8: 3}

AccessName = Literal["a load", "a store", "an atomic operation"]


class Access(NamedTuple):
    """The lanes of one operation that access one region, all within its bounds."""

    region: Region
    indices: NDArray[np.int64]
    """The index in the storage for each lane, in units of the pointer's element."""
    lanes: Any
    """A boolean mask of the flattened block, or a slice for all of it."""


_ALL_LANES = slice(None)


def _get_pointee(pointer: Value) -> ElementType:
    if pointer.element_type.pointee is None:
        raise ValueError(f"expected a pointer, got a value of type {pointer.dtype}")
    return pointer.element_type.pointee


def _flatten_array(array: Any, shape: tuple[int, ...]) -> Any:
    return (array if array.shape == shape else broadcast_array(array, shape)).ravel()


def _restrict_lanes(lanes: Any, is_kept: NDArray[np.bool_]) -> Any:
    """Return those of `lanes` for which `is_kept`, which has an item for each of them, is true."""
    if lanes is _ALL_LANES:
        return is_kept
    restricted = np.zeros(lanes.size, np.bool_)
    restricted[lanes] = is_kept
    return restricted


def _resolve_accesses(
    launch: Launch, pointer: Value, mask: Value | None, name: AccessName
) -> list[Access]:
    """Report the invalid lanes of an operation, and return the valid ones."""
    if launch.is_partial or launch.is_replay:
        launch.count_step()
    shape = pointer.data.shape
    lanes: Any = _ALL_LANES
    if mask is not None:
        if mask.element_type is not BOOL:
            raise ValueError(f"a mask must be boolean, and has type {mask.dtype}")
        if np.count_nonzero(mask.data) < mask.data.size:
            lanes = _flatten_array(mask.data, shape)
    if pointer.origins is not None or (mask is not None and mask.origins is not None):
        origins = np.zeros(pointer.data.size, np.uint8)
        if pointer.origins is not None:
            origins[lanes] = pointer.origins.ravel()[lanes]
        origins = np.maximum(origins, _flatten_origins(mask, shape))
        if not launch.is_partial:
            launch.report_use(origins, f"the address or mask of {name}")
        lanes = _restrict_lanes(lanes, origins[lanes] == 0)
    addresses = pointer.data.ravel()[lanes]
    if addresses.size == 0:
        return []
    itemsize = _get_pointee(pointer).numpy_dtype.itemsize
    if pointer.region is not None:
        return [_check_bounds(launch, pointer.region, addresses, lanes, itemsize, name)]
    accesses: list[Access] = []
    while addresses.size:
        region = launch.find_region(int(addresses[0]))
        if region is None:
            raise UnsupportedKernelError(f"{name} has an address that is in no known tensor")
        offsets = addresses - region.buffer.address
        is_inside = (offsets >= 0) & (offsets < region.buffer.byte_count)
        outside = addresses[~is_inside]
        if outside.size and launch.find_region(int(outside[0])) is None:
            is_inside[:] = True
        inner_lanes = _restrict_lanes(lanes, is_inside)
        accesses.append(
            _check_bounds(launch, region, addresses[is_inside], inner_lanes, itemsize, name)
        )
        addresses, lanes = addresses[~is_inside], _restrict_lanes(lanes, ~is_inside)
    return accesses


def _flatten_origins(value: Value | None, shape: tuple[int, ...]) -> Any:
    if value is None or value.origins is None:
        return np.uint8(0)
    return _flatten_array(value.origins, shape)


def _check_bounds(
    launch: Launch, region: Region, addresses: Any, lanes: Any, itemsize: int, name: AccessName
) -> Access:
    buffer = region.buffer
    offsets = addresses - buffer.address
    if itemsize != buffer.itemsize:
        if np.count_nonzero(offsets & (itemsize - 1)):
            raise UnsupportedKernelError(f"{name} through {region.name} is misaligned")
        # The arrays that have an item for each element no longer apply.
        buffer.itemsize, buffer.shadow = 0, None
        launch.histories.pop(buffer, None)
        launch.definedness.discard_shadow(buffer.storage)
    is_valid = None
    last_offset = buffer.byte_count - itemsize
    # A negative offset is a large unsigned one.
    unsigned = offsets.view(np.uint64)
    if int(unsigned[unsigned.argmax()]) > last_offset:
        is_valid = (offsets >= 0) & (offsets <= last_offset)
    if name != "a load" and not region.fills_buffer:
        is_viewed = np.any([view.contains_offsets(offsets) for view in buffer.regions], axis=0)
        if not is_viewed.all():
            is_valid = is_viewed if is_valid is None else is_valid & is_viewed
    if is_valid is not None:
        _report_bounds(launch, region, offsets[~is_valid], itemsize, name)
        offsets, lanes = offsets[is_valid], _restrict_lanes(lanes, is_valid)
    if buffer.accessed_bytes is not None:
        buffer.accessed_bytes[offsets[:, None] + np.arange(itemsize)] = True
    return Access(region, offsets >> _SHIFTS[itemsize], lanes)


def _report_bounds(
    launch: Launch, region: Region, offsets: Any, itemsize: int, name: AccessName
) -> None:
    if launch.monitor.error is not None:
        return
    offset = int(offsets.min() if offsets.min() < region.start else offsets.max())
    is_wrapped = launch.has_overflowed and region.is_wrapped_offset(offset)
    if launch.is_speculative and not is_wrapped:
        return
    if offset < region.end < offset + itemsize and offset + itemsize > region.buffer.byte_count:
        offset = region.end
    description = f"{name} {region.describe_offset(offset)}"
    if is_wrapped:
        description += f"; {WRAPPED}"
    stray = summarize_stray_offsets(
        "read" if name == "a load" else "write", offsets, region.itemsize
    )
    launch.report_error(
        "load" if name == "a load" else "store", description, region.mark_access(stray)
    )


def _read_origins(launch: Launch, access: Access, is_atomic: bool) -> Any:
    """Return the origins of the elements that `access` reads, or None if all are defined."""
    region, indices, _ = access
    buffer, tracker = region.buffer, launch.definedness
    origins = buffer.shadow.read_origins(indices) if buffer.shadow else None
    if origins is not None and (is_unwritten := origins == UNWRITTEN).any():
        element = region.describe_element(int(indices[is_unwritten][0]))
        error = launch.create_error("uninitialized", f"a load of unwritten memory at {element}")
        origins[is_unwritten] = tracker.register_origin(error)
    history = launch.histories.get(buffer)
    if history is None or is_atomic or launch.is_ordered:
        return origins
    history.record_load(launch.program, indices)
    writers = history.find_other_writers(launch.program, indices)
    if writers is None:
        return origins
    lane = int(writers.argmax())
    description = (
        f"{launch.describe_program(launch.program)} loads "
        f"{region.describe_element(int(indices[lane]))}, which "
        f"{launch.describe_program(int(writers[lane]))} stores in the same launch"
    )
    origin = np.uint8(tracker.register_origin(launch.create_error("race", description)))
    return np.where(writers != 0, origin, np.uint8(0) if origins is None else origins)


def _detect_spin(launch: Launch, pointer: Value, data: Any) -> None:
    """Record a synchronizing read, and abandon a program that waits for another one."""
    launch.is_ordered = True
    poll = pointer.data.tobytes() + data.tobytes()
    launch.poll_count = launch.poll_count + 1 if poll == launch.last_poll else 0
    launch.last_poll = poll
    if launch.poll_count > _MAX_IDENTICAL_POLLS:
        raise UnsupportedKernelError("a program waits for one that runs after it")


def _broadcast_pointer(pointer: Value, *operands: Value | None) -> Value:
    for operand in operands:
        if operand is not None and operand.data.shape not in ((), pointer.data.shape):
            if pointer.data.ndim == 0:
                raise ValueError(f"a scalar pointer has an operand of shape {operand.shape}")
            pointer = pointer.broadcast(np.broadcast(pointer.data, operand.data).shape)
    return pointer


def load_elements(pointer: Value, mask: Any, other: Any, is_volatile: bool = False) -> Value:
    """Load a block. Masked lanes without `other` are 0, as in NVIDIA's generated code."""
    launch, pointee = running_launches[-1], _get_pointee(pointer)
    if mask is None and other is not None:
        raise ValueError("`other` cannot be provided without `mask`")
    mask = None if mask is None else to_value(mask)
    other = None if other is None else to_value(other)
    pointer = _broadcast_pointer(pointer, mask, other)
    shape, size = pointer.data.shape, pointer.data.size
    accesses = _resolve_accesses(launch, pointer, mask, "a load")
    data: Any = None
    origins: Any = None
    if len(accesses) != 1 or accesses[0].lanes is not _ALL_LANES:
        data = np.zeros(size, pointee.numpy_dtype)
        if other is not None and (other.data.ndim or other.data or other.origins is not None):
            data.reshape(shape)[...] = convert_value(other, pointee).data
            if other.origins is not None:
                origins = broadcast_array(other.origins, shape).ravel()
    for access in accesses:
        elements = access.region.buffer.get_array(pointee.numpy_dtype)[access.indices]
        if data is None:
            data = elements
        else:
            data[access.lanes] = elements
        loaded_origins: Any = None
        if not launch.is_partial:
            loaded_origins = _read_origins(launch, access, is_volatile)
        elif access.region.buffer.storage in unknown_storages:
            loaded_origins = UNWRITTEN
        if loaded_origins is not None or origins is not None:
            origins = np.zeros(size, np.uint8) if origins is None else origins
            origins[access.lanes] = 0 if loaded_origins is None else loaded_origins
    if is_volatile:
        _detect_spin(launch, pointer, data)
    result = Value(data.reshape(shape) if shape else data[0], pointee)
    result.origins = None if origins is None else origins.reshape(shape)
    if launch.is_partial:
        result.origins = merge_origins(shape, result, pointer, mask)
    return result


def _write_elements(launch: Launch, access: Access, elements: Any, origins: Any) -> None:
    """Write `elements`. Undefined ones are an error, unless a shadow can record them."""
    buffer, indices = access.region.buffer, access.indices
    array, shadow = buffer.get_array(elements.dtype), buffer.shadow
    if launch.is_partial:
        unknown_storages.add(buffer.storage)
        origins = None
    if origins is not None:
        for origin in np.unique(origins[origins != 0]):
            has_origin = origins == origin
            is_race = launch.definedness.get_origin(int(origin)).kind == "race"
            if is_race and not _find_changes(array[indices], elements)[has_origin].any():
                origins = origins * ~has_origin
            elif is_race or shadow is None:
                launch.report_use(origin, f"a store to {access.region.name}")
                origins = origins * ~has_origin
    if launch.is_replay:
        return
    array[indices] = elements
    if shadow:
        shadow.origins[indices] = 0 if origins is None else origins
        if origins is not None and origins.any():
            shadow.bits[indices[origins != 0]] = shadow.sentinel
            launch.definedness.has_stored_undefined = True


def _find_changes(old: Any, new: Any) -> NDArray[np.bool_]:
    is_changed: NDArray[np.bool_] = old != new
    is_nan = new != new
    return is_changed & ~(is_nan & (old != old)) if np.count_nonzero(is_nan) else is_changed


def store_elements(pointer: Value, value: Any, mask: Any) -> None:
    launch, pointee = running_launches[-1], _get_pointee(pointer)
    if pointer.dtype.is_const():
        raise ValueError("cannot store to a constant pointer")
    shape = pointer.data.shape
    value = convert_value(to_value(value), pointee)
    mask = None if mask is None else to_value(mask)
    if _broadcast_pointer(pointer, value, mask).data.shape != shape:
        raise ValueError(f"a store to shape {shape} has a larger value or mask")
    data = _flatten_array(value.data, shape)
    for access in _resolve_accesses(launch, pointer, mask, "a store"):
        region, indices, lanes = access
        elements = data[lanes]
        origins = None if value.origins is None else _flatten_origins(value, shape)[lanes]
        history = launch.histories.get(region.buffer)
        conflict = None
        if history is not None and not launch.is_replay:
            is_changed = _find_changes(region.buffer.get_array(data.dtype)[indices], elements)
            if origins is not None:
                is_changed &= origins == 0
            conflict = history.record_store(launch.program, indices, is_changed, launch.is_ordered)
        if conflict is not None:
            launch.report_error(
                "race",
                f"{launch.describe_program(conflict[1])} and "
                f"{launch.describe_program(launch.program)} store different values to "
                f"{region.describe_element(int(indices[conflict[0]]))}",
            )
        _write_elements(launch, access, elements, origins)


def update_atomically(
    pointer: Value,
    operands: tuple[Value, ...],
    mask: Value | None,
    combine: Callable[..., Any] | None,
) -> Value:
    """Replace each element by `combine(element, *operands)`, and return the old elements.

    If `combine` is None, the element is exchanged for the only operand.
    """
    launch, pointee = running_launches[-1], _get_pointee(pointer)
    shape, size = pointer.data.shape, pointer.data.size
    data = [_flatten_array(convert_value(item, pointee).data, shape) for item in operands]
    operand_origins = merge_origins(shape, *operands)
    result = np.zeros(size, pointee.numpy_dtype)
    result_origins = np.full(size, UNWRITTEN if launch.is_partial else 0, np.uint8)
    for region, indices, lanes in _resolve_accesses(launch, pointer, mask, "an atomic operation"):
        if combine is not None and len(operands) == 1:
            _check_atomic_order(launch, region, indices)
        lane_numbers = np.arange(size)[lanes]
        # Lanes with the same address take effect one after another.
        while indices.size:
            unique, first = np.unique(indices, return_index=True)
            access = Access(region, unique, lane_numbers[first])
            old = result[access.lanes] = region.buffer.get_array(result.dtype)[unique]
            origins = _read_origins(launch, access, is_atomic=True)
            if origins is not None:
                result_origins[access.lanes] = origins
            origins = None if combine is None else origins
            if operand_origins is not None:
                added = operand_origins.ravel()[access.lanes]
                origins = added if origins is None else np.maximum(origins, added)
            arguments = [item[access.lanes] for item in data]
            new = arguments[0] if combine is None else combine(old, *arguments)
            _write_elements(launch, access, new.astype(result.dtype), origins)
            if unique.size == indices.size:
                break
            indices, lane_numbers = np.delete(indices, first), np.delete(lane_numbers, first)
    _detect_spin(launch, pointer, np.concatenate([result, *data]))
    has_origins = result_origins.any()
    return Value(
        result.reshape(shape), pointee, result_origins.reshape(shape) if has_origins else None
    )


def _check_atomic_order(launch: Launch, region: Region, indices: NDArray[np.int64]) -> None:
    """Report an atomic update of an element that another program initializes with a plain store."""
    history = launch.histories.get(region.buffer)
    if history is None or launch.is_ordered:
        return
    writers = history.find_other_writers(launch.program, indices)
    if writers is not None:
        lane = int(writers.argmax())
        launch.report_error(
            "race",
            f"{launch.describe_program(launch.program)} atomically updates "
            f"{region.describe_element(int(indices[lane]))}, which "
            f"{launch.describe_program(int(writers[lane]))} stores in the same launch",
        )
