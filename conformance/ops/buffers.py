"""Laying out a call's tensors between redzones, running it, and inspecting the bytes afterwards."""

from collections import OrderedDict
from collections.abc import Iterable, Mapping
from functools import lru_cache
from weakref import WeakKeyDictionary

import numpy as np
from msgspec.structs import replace

from opconform.conformance.ops.contract import (
    REDZONE_BYTES,
    CallInputs,
    ExecutionConfig,
    ExecutionResult,
    GuardedBuffer,
    OperatorBackend,
)
from opconform.conformance.ops.marks import compare_elements, mark_buffer
from opconform.fuzz.cases import encode_json
from opconform.fuzz.operators.calls import Call, Layout, Operand, Slot
from opconform.fuzz.operators.contents import Array, cache_by_size, get_values
from opconform.fuzz.operators.layouts import compute_strides_and_offset
from opconform.reference_impl.tensor.layout import Ints, compute_extent
from opconform.reports.marks import Marks

POISON_BYTES = (0x7F, 0xFF, 0xFE)
"""As floats, a huge number, a NaN and a huge negative number. Each survives other reductions."""
ALL_ARGUMENTS = ""
"""In place of the name of an argument, stands for all of them."""
_MAX_ITEM_BYTES = 8
_MAX_PADDING_BYTES = 2**20
_MAX_PRELOADED_ELEMENTS = 2**12
_MAX_CACHED_RESULTS = 1200
_MAX_CACHED_RESULT_BYTES = 2**20
_DEFAULT_CONFIG = ExecutionConfig()
_result_caches: WeakKeyDictionary[OperatorBackend, OrderedDict[bytes, ExecutionResult]] = (
    WeakKeyDictionary()
)


@cache_by_size
def get_buffer(operand: Operand, is_contiguous: bool = False, poison: int = 0) -> GuardedBuffer:
    """Return the cached buffer of `operand`. With `is_contiguous`, its layout is ignored."""
    layout = None if is_contiguous else operand.layout
    return build_buffer(operand, get_values(operand), layout, poison)


@lru_cache(maxsize=4096)
def _compute_geometry(sizes: Ints, layout: Layout | None) -> tuple[Ints, int, int]:
    """Return the strides, the storage offset and the number of elements in the storage."""
    strides, offset = compute_strides_and_offset(sizes, layout)
    return strides, offset, offset + compute_extent(sizes, strides)


def build_buffer(
    operand: Operand, values: Array, layout: Layout | None, poison: int = 0
) -> GuardedBuffer:
    """Store `values` in `layout`, with the byte `poison` in the redzones and in any gaps."""
    sizes, item_bytes = operand.sizes, values.itemsize
    strides, offset, storage_size = _compute_geometry(sizes, layout)
    storage_bytes = storage_size * item_bytes
    # The padding holds the accesses of a kernel that ignores strides or assumes a wider dtype.
    padding_bytes = max(
        min(_MAX_ITEM_BYTES * values.size, _MAX_PADDING_BYTES), values.nbytes - storage_bytes
    )
    filler, trailing_bytes = bytes([poison]), REDZONE_BYTES + padding_bytes
    if layout is None:
        image = (filler * REDZONE_BYTES + values.tobytes()).ljust(
            REDZONE_BYTES + storage_bytes + trailing_bytes, filler
        )
    else:
        memory = bytearray(filler) * (REDZONE_BYTES + storage_bytes + trailing_bytes)
        byte_strides = [stride * item_bytes for stride in strides]
        start = REDZONE_BYTES + offset * item_bytes
        np.ndarray(sizes, values.dtype, memory, start, byte_strides)[...] = values
        image = bytes(memory)
    return GuardedBuffer(operand.dtype, sizes, strides, offset, image, storage_bytes)


def build_inputs(
    call: Call,
    poison: int = 0,
    contiguous: str | None = None,
    values: Mapping[Slot, Array] | None = None,
) -> dict[Slot, GuardedBuffer]:
    """Return a buffer for each tensor of `call`, with the byte `poison` around it.

    The argument named by `contiguous`, or `ALL_ARGUMENTS`, gets the default layout and a storage
    of its own. `values` replace those of the tensors in their slots.
    """
    inputs: dict[Slot, GuardedBuffer] = {}
    for slot, operand in call.operands.items():
        is_contiguous = contiguous is not None and contiguous in (ALL_ARGUMENTS, slot[0])
        if operand.storage_slot and (owner := get_storage_owner(call, slot)):
            inputs[slot] = replace(inputs[owner], storage_slot=None if is_contiguous else owner)
        elif values and slot in values:
            layout = None if is_contiguous else operand.layout
            inputs[slot] = build_buffer(operand, values[slot], layout, poison)
        else:
            inputs[slot] = get_buffer(operand, is_contiguous and bool(operand.layout), poison)
    return inputs


def preload_inputs(calls: Iterable[Call]) -> None:
    """Cache the small buffers of `calls`. In one loop, that is faster than between the calls."""
    for call in calls:
        for operand in call.operands.values():
            if operand.numel < _MAX_PRELOADED_ELEMENTS:
                get_buffer(operand, False, 0)


def get_storage_owner(call: Call, slot: Slot) -> Slot | None:
    """Return the earlier tensor of `call` whose storage the one in `slot` shares, if any.

    An edit that makes the two tensors differ, as in shrinking, separates them.
    """
    operands = call.operands
    slots, owner = list(operands), operands[slot].storage_slot
    if owner in slots[: slots.index(slot)]:
        return owner if replace(operands[slot], storage_slot=None) == operands[owner] else None
    return None


def replace_input_values(
    inputs: CallInputs, call: Call, values: Mapping[Slot, Array]
) -> dict[Slot, GuardedBuffer]:
    """Return `inputs` with a contiguous buffer for each of `values`."""
    operands = call.operands
    buffers = {slot: build_buffer(operands[slot], array, None) for slot, array in values.items()}
    return {**inputs, **buffers}


def apply_layouts(call: Call, layouts: Mapping[Slot, Layout | None]) -> Call:
    operands = call.operands
    return call.with_atoms(
        {slot: replace(operands[slot], layout=layout) for slot, layout in layouts.items()}
    )


def execute_call(backend: OperatorBackend, call: Call, poison: int = 0) -> ExecutionResult:
    """Run `call` with the byte `poison` around its tensors and in newly allocated memory."""
    config = ExecutionConfig(allocation_poison=poison) if poison else _DEFAULT_CONFIG
    return backend.execute_call(call, build_inputs(call, poison), config)


def execute_cached(backend: OperatorBackend, call: Call) -> ExecutionResult:
    """Return the result of `call`, which all rules share and none may modify."""
    if result := get_result_cache(backend).get(encode_json(call)):
        return result
    result = execute_call(backend, call)
    cache_result(backend, call, result)
    return result


def cache_result(backend: OperatorBackend, call: Call, result: ExecutionResult) -> None:
    """Keep `result` for `execute_cached`, unless it is large."""
    byte_count = sum(map(len, result.images.values()))
    byte_count += sum(value.values.nbytes for value in result.results if value.values is not None)
    if byte_count <= _MAX_CACHED_RESULT_BYTES:
        store_result(backend, encode_json(call), result)


def store_result(backend: OperatorBackend, key: bytes, result: ExecutionResult) -> None:
    cache = get_result_cache(backend)
    cache[key] = result
    if len(cache) > _MAX_CACHED_RESULTS:
        cache.popitem(last=False)


def get_result_cache(backend: OperatorBackend) -> OrderedDict[bytes, ExecutionResult]:
    if backend not in _result_caches:
        _result_caches[backend] = OrderedDict()
    return _result_caches[backend]


def find_stray_bytes(buffer: GuardedBuffer, image: bytes) -> Array:
    """Return the storage's byte offsets outside the elements where `image` and `buffer` differ."""
    is_changed = np.frombuffer(buffer.image, np.uint8) != np.frombuffer(image, np.uint8)
    item_bytes = np.dtype(buffer.dtype).itemsize
    start = buffer.offset * item_bytes
    byte_strides = [*(stride * item_bytes for stride in buffer.strides), 1]
    shape = (*buffer.sizes, item_bytes)
    np.ndarray(shape, bool, is_changed, REDZONE_BYTES + start, byte_strides)[...] = False
    return np.flatnonzero(is_changed) - REDZONE_BYTES


def describe_out_of_bounds_write(buffer: GuardedBuffer, image: bytes) -> str:
    """Return where `image` differs from `buffer` outside the elements, or an empty string."""
    if image == buffer.image or not (offsets := find_stray_bytes(buffer, image)).size:
        return ""
    start = buffer.offset * np.dtype(buffer.dtype).itemsize
    if offsets[-1] >= buffer.storage_bytes:
        return f"up to {offsets[-1] + 1 - buffer.storage_bytes} bytes past the end of"
    return "before the start of" if offsets[0] < start else "between the elements of"


def has_changed_elements(buffer: GuardedBuffer, image: bytes) -> bool:
    """Return whether an element of the tensor differs between `buffer` and `image`."""
    if image == buffer.image:
        return False
    return _view_elements(buffer, buffer.image).tobytes() != _view_elements(buffer, image).tobytes()


def mark_changed_elements(name: str, buffer: GuardedBuffer, image: bytes) -> Marks:
    """Mark the elements of the tensor `name` whose bytes differ between `buffer` and `image`."""
    before, after = _view_elements(buffer, buffer.image), _view_elements(buffer, image)
    bytes_dtype = f"V{before.itemsize}"
    is_changed = np.asarray(before.view(bytes_dtype) != after.view(bytes_dtype))
    elements = compare_elements(before, after, is_changed)
    tensor = mark_buffer(name, buffer)
    return (replace(tensor, elements=elements, wrong_count=int(is_changed.sum())),)


def _view_elements(buffer: GuardedBuffer, image: bytes) -> Array:
    dtype = np.dtype(buffer.dtype)
    start = REDZONE_BYTES + buffer.offset * dtype.itemsize
    byte_strides = [stride * dtype.itemsize for stride in buffer.strides]
    return np.ndarray(buffer.sizes, dtype, image, start, byte_strides)
