"""Reproducers without helpers, for out-of-bounds accesses and uninitialized reads."""

import re
from collections.abc import Iterator
from functools import partial

from opconform.adapters.torch.ops.plain_reproducers import write_call, write_two_calls
from opconform.adapters.torch.ops.plain_script import NotExpressibleError, PlainScript, PlainWriter
from opconform.conformance.ops.buffers import execute_cached
from opconform.conformance.ops.contract import REDZONE_BYTES
from opconform.fuzz.operators.calls import Call, Operand, Slot, format_slot
from opconform.fuzz.operators.layouts import compute_strides_and_offset
from opconform.fuzz.outcomes import Failed
from opconform.reference_impl.tensor.dtypes import DTYPES
from opconform.reference_impl.tensor.layout import compute_extent

_MIN_GUARD_EXPONENT = 22
_MAX_GUARDED_SLOTS = 6
_LOCATIONS = {True: "past the end", False: "before the start"}
"""As a failure describes an access, by whether it is after the tensor."""
_SENTINEL = 113
"""Fits every numeric dtype, and is an unlikely value for a kernel to write."""


def list_suspected_slots(call: Call, failure: Failed) -> list[Slot]:
    """Return the tensor that `failure` names, or else those that have a storage of their own."""
    slots = [
        slot
        for slot, operand in call.operands.items()
        if operand.numel and not operand.storage_slot
    ]
    named_slots = [
        slot
        for slot in slots
        if re.search(rf"\b(of|around) {re.escape(format_slot(slot))}(?![\w\[])", failure.actual)
    ]
    return named_slots or slots[:_MAX_GUARDED_SLOTS]


def list_guard_page_writers(call: Call, failure: Failed) -> Iterator[PlainWriter]:
    """Yield a writer for each side of each tensor whose bounds `call` may exceed."""
    named_sides = [is_after for is_after, text in _LOCATIONS.items() if text in failure.actual]
    for is_after in named_sides or _LOCATIONS:
        for slot in list_suspected_slots(call, failure):
            yield partial(_write_guard_page, call, slot, is_after)


def _write_guard_page(call: Call, slot: Slot, is_after: bool, script: PlainScript) -> None:
    """Write `call` with the tensor in `slot` next to pages whose access is a segmentation fault."""
    if script.arguments.device != "cpu":
        raise NotExpressibleError
    operand = call.operands[slot]
    script.define_tensors(call, contiguous_slots=[slot])
    variable, extent = script.variables[slot], _compute_storage_length(operand)
    exponent = max(_MIN_GUARD_EXPONENT, (extent * DTYPES[operand.dtype].itemsize).bit_length())
    halves, index = ("pages, guard", f"-{extent}:") if is_after else ("guard, pages", f":{extent}")
    mapping = f"mmap.mmap(-1, 2**{exponent + 1})"
    script.add_lines(
        f"# Make an access {_LOCATIONS[is_after]} of {variable} a segmentation fault.",
        f"{halves} = torch.frombuffer({mapping}, dtype={variable}.dtype).chunk(2)",
        "ctypes.CDLL(None).mprotect(ctypes.c_void_p(guard.data_ptr()), guard.nbytes, 0)",
        f"{variable} = {_format_copy_into(f'pages[{index}]', variable, operand)}",
    )
    script.add_suppressed(script.format_call(call))
    script.detects_memory_error = True


def _compute_storage_length(operand: Operand) -> int:
    strides, offset = compute_strides_and_offset(operand.sizes, operand.layout)
    return offset + compute_extent(operand.sizes, strides)


def _format_copy_into(memory: str, variable: str, operand: Operand) -> str:
    """Return an expression that copies `variable` to the 1-D `memory`, laid out as `operand`."""
    sizes, layout = operand.sizes, operand.layout
    strides, offset = compute_strides_and_offset(sizes, layout)
    if offset:
        memory += f"[{offset}:]"
    if strides == compute_strides_and_offset(sizes, None)[0]:
        return f"{memory}.view_as({variable}).copy_({variable})"
    if layout and layout.kind == "broadcast":
        row = f"{variable}[{':, ' * (layout.dim % len(sizes))}:1]"
        return f"{memory}.view_as({row}).copy_({row}).expand_as({variable})"
    return f"{memory}.as_strided({sizes}, {strides}).copy_({variable})"


def write_redzone_check(call: Call, slot: Slot, script: PlainScript) -> None:
    """Write `call` with the tensor in `slot` inside a buffer, whose other elements must stay."""
    operand = call.operands[slot]
    if operand.dtype == "bool" or (operand.layout and operand.layout.kind == "broadcast"):
        raise NotExpressibleError
    script.define_tensors(call, contiguous_slots=[slot])
    variable, extent = script.variables[slot], _compute_storage_length(operand)
    margin = REDZONE_BYTES // DTYPES[operand.dtype].itemsize
    length = 2 * (margin + extent)
    if script.arguments.device != "cpu":
        _write_device_redzone_check(call, slot, margin, length, script)
        return
    buffer = script.define_variable("buffer", f"{variable}.new_full([{length}], {_SENTINEL})")
    memory = f"{buffer}[{margin}:{margin + extent}]"
    script.add_lines(f"{variable} = {_format_copy_into(memory, variable, operand)}")
    script.add_suppressed(script.format_call(call))
    script.add_lines(
        f"{variable}.fill_({_SENTINEL})",
        f"assert ({buffer} == {_SENTINEL}).all(), 'a write outside the elements of {variable}'",
    )


def _write_device_redzone_check(
    call: Call, slot: Slot, margin: int, length: int, script: PlainScript
) -> None:
    """Write the check with no other operators of the device than a copy and `as_strided`."""
    operand, variable = call.operands[slot], script.variables[slot]
    strides, offset = compute_strides_and_offset(operand.sizes, operand.layout)
    if _LOCATIONS[True] not in script.failure.actual:
        offset += margin
    sentinels = f"torch.full([{length}], {_SENTINEL}, dtype={variable}.dtype)"
    buffer = script.define_variable("buffer", f"{sentinels}.to({script.arguments.device!r})")
    view = f"{buffer}.as_strided({operand.sizes}, {strides}, {offset})"
    script.add_lines(f"{variable} = {view}.copy_({variable})")
    script.add_suppressed(script.format_call(call))
    script.add_lines(
        f"{buffer} = {buffer}.cpu()",
        f"{view}.fill_({_SENTINEL})",
        f"assert ({buffer} == {_SENTINEL}).all(), 'a write outside the elements of {variable}'",
    )


def write_heap_overflow(call: Call, script: PlainScript) -> None:
    """Write `call` alone, which glibc's heap check aborts when it frees the overflowed block."""
    write_call(call, script)
    script.detects_memory_error = True


def write_uninitialized_read(call: Call, script: PlainScript) -> None:
    script.define_tensors(call)
    poisoning = "torch.use_deterministic_algorithms(True, warn_only=True)  # poisons torch.empty"
    write_two_calls(script, (call, call), execute_cached(script.backend, call), between=[poisoning])
