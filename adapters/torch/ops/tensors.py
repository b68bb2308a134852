"""Conversion between the rules' plain data and PyTorch's values."""

import ctypes
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, Literal

import numpy as np
import torch

from opconform.adapters.guard_pages import GuardedMemory
from opconform.adapters.torch.ops.device_memory import ImageReader, upload_buffer
from opconform.adapters.torch.ops.runtime_api import shares_memory
from opconform.conformance.ops.contract import (
    REDZONE_BYTES,
    CallInputs,
    GuardedBuffer,
    OutputValue,
    PageAccess,
)
from opconform.fuzz.operators.calls import (
    Atom,
    Call,
    Constant,
    Operand,
    OperatorSchema,
    Slot,
    Value,
)
from opconform.fuzz.operators.contents import Array

_MAX_READ_ELEMENTS = 2**22
_ALIGNMENT = 64
_DTYPE_NAMES = {
    dtype: str(dtype).removeprefix("torch.")
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype)
}
_INTEGER_DTYPES_BY_ITEMSIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


class GuardedTensors:
    """Builds CPU tensors between guard pages, placed as `ExecutionConfig.guard_pages` says."""

    def __init__(self, placement: Literal["around", "before", "after"]) -> None:
        self._placement = placement
        self._memories: dict[Slot, GuardedMemory] = {}

    def build_tensor(self, slot: Slot, buffer: GuardedBuffer) -> tuple[Any, ImageReader]:
        if self._placement == "around":
            memory = self._memories[slot] = GuardedMemory(buffer.image, "before")
            read_image = partial(_read_image, memory.view, buffer.image)
            return _view_storage(memory.view, buffer, REDZONE_BYTES), read_image
        storage = memoryview(buffer.image)[REDZONE_BYTES : REDZONE_BYTES + buffer.storage_bytes]
        memory = self._memories[slot] = GuardedMemory(storage, self._placement)
        return _view_storage(memory.view, buffer, 0), lambda: buffer.image

    def find_access(self) -> PageAccess | None:
        for slot, memory in self._memories.items():
            if side := memory.find_accessed_side():
                return PageAccess(slot, is_after=side == "after")
        return None


def _view_storage(memory: memoryview, buffer: GuardedBuffer, byte_offset: int) -> Any:
    """Return the tensor of `buffer`, whose storage starts at `byte_offset` in `memory`."""
    dtype = getattr(torch, buffer.dtype)
    element_count = buffer.storage_bytes // dtype.itemsize
    flat = torch.frombuffer(memory, dtype=dtype, count=element_count, offset=byte_offset)
    return flat.as_strided_(buffer.sizes, buffer.strides, buffer.offset)


def build_tensors(
    buffers: CallInputs, device: str, guarded: GuardedTensors | None = None
) -> dict[Slot, tuple[Any, ImageReader]]:
    """Copy `buffers` to `device`. One with a `storage_slot` shares that argument's storage."""
    tensors: dict[Slot, tuple[Any, ImageReader]] = {}
    for slot, buffer in buffers.items():
        if buffer.storage_slot is None and guarded and buffer.storage_bytes:
            tensors[slot] = guarded.build_tensor(slot, buffer)
        elif buffer.storage_slot is None:
            tensors[slot] = build_tensor(buffer, device)
        else:
            base, read_image = tensors[buffer.storage_slot]
            tensors[slot] = make_alias(base, buffer), read_image
    return tensors


def build_input_tensors(buffers: CallInputs, device: str) -> dict[Slot, Any]:
    """Return the tensors of `build_tensors`, for a caller that does not read their images."""
    return {slot: tensor for slot, (tensor, _) in build_tensors(buffers, device).items()}


def make_alias(base: Any, buffer: GuardedBuffer) -> Any:
    """Make an autograd leaf on the storage of `base`, with the geometry of `buffer`."""
    return base.as_strided(buffer.sizes, buffer.strides, buffer.offset).detach()


def build_tensor(buffer: GuardedBuffer, device: str) -> tuple[Any, ImageReader]:
    """Copy `buffer` to `device`, as a tensor whose storage lies between the redzones."""
    if device != "cpu":
        return upload_buffer(buffer, device)
    dtype, image, storage_bytes = getattr(torch, buffer.dtype), buffer.image, buffer.storage_bytes
    geometry = buffer.sizes, buffer.strides, buffer.offset
    if not storage_bytes:
        return torch.empty(0, dtype=dtype, device=device).as_strided(*geometry), lambda: image
    allocation = bytearray(len(image) + _ALIGNMENT)
    start = -ctypes.addressof(ctypes.c_char.from_buffer(allocation)) % _ALIGNMENT
    aligned = memoryview(allocation)[start : start + len(image)]
    aligned[:] = image
    return _view_storage(aligned, buffer, REDZONE_BYTES), partial(_read_image, aligned, image)


def _read_image(memory: memoryview, initial_image: bytes) -> bytes:
    """Return the bytes of `memory`, without a copy if they still equal `initial_image`."""
    return initial_image if initial_image.startswith(memory) else memory.tobytes()


def get_geometry(tensor: Any) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.data_ptr(), tensor.dtype


def build_arguments(
    operator: OperatorSchema, call: Call, convert: Callable[[Slot, Atom], Any]
) -> tuple[list[Any], dict[str, Any]]:
    """Convert the atoms of `call` with `convert`, and return its `args` and `kwargs`.

    The arguments are positional up to the first that is omitted or keyword-only. A plain callable
    gets the defaults before a later argument too, since `Function.apply` takes no keyword.
    """
    args: list[Any] = []
    kwargs: dict[str, Any] = {}
    values = call.arguments if operator.is_registered else _fill_defaults(operator, call)
    for position, parameter in enumerate(operator.parameters):
        name = parameter.name
        if name not in values:
            continue
        value = values[name]
        if isinstance(value, tuple):
            argument = [convert((name, index), atom) for index, atom in enumerate(value)]
        else:
            argument = convert((name, -1), value)
        if position == len(args) and not parameter.is_keyword_only:
            args.append(argument)
        else:
            kwargs[name] = argument
    return args, kwargs


def _fill_defaults(operator: OperatorSchema, call: Call) -> dict[str, Value]:
    """Return the arguments of `call`, with the defaults that precede a positional one."""
    values, has_later_argument = dict(call.arguments), False
    for parameter in reversed(operator.parameters):
        if parameter.name in call.arguments:
            has_later_argument |= not parameter.is_keyword_only
        elif has_later_argument and (parameter.default is not None or parameter.is_optional):
            values[parameter.name] = parameter.default
    return values


def make_converter(tensors: Mapping[Slot, Any], device: str) -> Callable[[Slot, Atom], Any]:
    """Make a `convert` function for `build_arguments` that takes its operands from `tensors`."""

    def convert_atom(slot: Slot, atom: Atom) -> Any:
        if isinstance(atom, Operand):
            return tensors[slot]
        if not isinstance(atom, Constant):
            return atom
        if atom.kind in ("float", "complex"):
            return float(atom.name) if atom.kind == "float" else complex(atom.name)
        return torch.device(device) if atom.kind == "device" else resolve_constant(atom)

    return convert_atom


def resolve_constant(constant: Constant) -> Any:
    """Look up `constant`, and check its type so that a stored case reaches nothing else."""
    value = getattr(torch, constant.name, None)
    if not isinstance(value, getattr(torch, constant.kind)):
        raise ValueError(f"PyTorch has no {constant.kind} named {constant.name!r}")
    return value


def flatten_results(
    operator: OperatorSchema, returned: Any
) -> Iterator[tuple[tuple[int, int], Any]]:
    """Yield each value in `returned` with its slot: its index, and its list index or else -1."""
    result_count = len(operator.results)
    if not result_count:
        return
    if (
        not operator.is_registered
        and result_count == 1
        and isinstance(returned, dict | list | tuple)
    ):
        returned = torch.utils._pytree.tree_leaves(returned)
    results = returned if isinstance(returned, tuple) and result_count > 1 else [returned]
    for index, result in enumerate(results):
        if isinstance(result, list | tuple):
            yield from (((index, item_index), item) for item_index, item in enumerate(result))
        else:
            yield (index, -1), result


def read_metadata(slot: tuple[int, int], value: Any) -> OutputValue:
    """Describe the real or fake `value` without reading its elements."""
    if not isinstance(value, torch.Tensor):
        return OutputValue(slot, "None" if value is None else type(value).__name__)
    if value.is_nested:
        return OutputValue(slot, "Tensor", _DTYPE_NAMES[value.dtype])
    output = OutputValue(slot, "Tensor", _DTYPE_NAMES[value.dtype], _resolve_symbols(value.shape))
    output.device = value.device.type
    if value.layout is torch.strided:
        *strides, offset = _resolve_symbols((*value.stride(), value.storage_offset()))
        output.strides, output.storage_offset = tuple(strides), offset
    if value.is_conj():
        output.flags += ("conjugate",)
    if value.is_neg():
        output.flags += ("negative",)
    return output


def _resolve_symbols(sizes: Any) -> tuple[int | None, ...]:
    """Replace each symbol in `sizes` with its value, or with None if it depends on the data."""
    return tuple([size if type(size) is int else size.node.hint for size in sizes])


def describe_results(
    results: Mapping[tuple[int, int], Any],
    inputs: Mapping[Slot, Any],
    describe: Callable[[tuple[int, int], Any], OutputValue],
) -> list[OutputValue]:
    """Describe each result, with the inputs and the earlier results whose memory it shares."""
    outputs = []
    earlier_results: dict[Any, Any] = {}
    for slot, value in results.items():
        output = describe(slot, value)
        output.aliased_arguments = _find_aliases(value, inputs)
        output.aliased_results = _find_aliases(value, earlier_results)
        output.identical_argument = next(
            (alias for alias in output.aliased_arguments if inputs[alias] is value), None
        )
        earlier_results[slot] = value
        outputs.append(output)
    return outputs


def read_output(slot: tuple[int, int], value: Any, input_size: int = 0) -> OutputValue:
    """Describe `value` with its elements, unless it is large and far exceeds `input_size`."""
    output = read_metadata(slot, value)
    if isinstance(value, torch.Tensor):
        output.is_too_large = value.numel() > max(_MAX_READ_ELEMENTS, 4 * input_size)
        output.values = None if output.is_too_large else copy_to_numpy(value)
    elif isinstance(value, int | float | complex):
        output.values = np.asarray(value)
        output.dtype = output.values.dtype.name
    return output


def copy_to_numpy(tensor: Any) -> Array | None:
    """Copy `tensor`, as integers if NumPy lacks its dtype. Return None if it has no data."""
    if tensor.is_nested:
        return copy_to_numpy(tensor.to_padded_tensor(0)) if tensor.numel() else None
    if tensor.is_meta or min(tensor.shape, default=0) < 0:
        return None
    if not tensor.is_cpu:  # the device need not have the operators below
        with torch.no_grad():
            tensor = tensor.cpu()
    if tensor.layout is not torch.strided:
        tensor = tensor.float() if tensor.itemsize == 1 else tensor
        is_half = tensor.dtype in (torch.float16, torch.bfloat16)  # duplicates are summed
        tensor = tensor.float().to_dense().to(tensor.dtype) if is_half else tensor.to_dense()
    if tensor.is_quantized:
        tensor = tensor.int_repr()
    try:
        values = tensor.numpy(force=True)
    except TypeError:
        dtype_name = _DTYPE_NAMES[tensor.dtype]
        integer_dtype = _INTEGER_DTYPES_BY_ITEMSIZE[tensor.itemsize]
        values = tensor.detach().resolve_conj().resolve_neg().view(integer_dtype).numpy(force=True)
        if dtype_name in np.sctypeDict and not tensor.is_complex():
            values = values.view(dtype_name)
    return np.array(values, order="C")


def _find_aliases(value: Any, candidates: Mapping[Any, Any]) -> tuple[Any, ...]:
    """Return the keys of the `candidates` that share memory with `value`."""
    if not isinstance(value, torch.Tensor):
        return ()
    keys = [
        key
        for key, candidate in candidates.items()
        if isinstance(candidate, torch.Tensor) and shares_memory(value, candidate)
    ]
    return tuple(keys)
