"""Inline PTX that consists of predicated float32 arithmetic. Any other is unsupported."""

import operator
import re
import struct
from collections.abc import Callable
from typing import Any

import numpy as np

from opconform.adapters.torch.triton.libdevice import FUNCTIONS
from opconform.adapters.torch.triton.monitor import UnsupportedKernelError
from opconform.adapters.torch.triton.values import FLOAT32, Value, merge_origins, to_value

_INSTRUCTION = re.compile(r"(?:@(!?)(\S+)\s+)?([\w.]+)\.f32\s+(.+)", re.DOTALL)
_IGNORED_MODIFIERS = re.compile(r"\.(approx|ftz|rn|full)\b")
_SHARED_NAMES = ("add", "sub", "mul", "div", "fma", "abs", "rcp", "sqrt", "rsqrt", "sin", "cos")
_OPERATIONS: dict[str, Callable[..., Any]] = {
    **{name: FUNCTIONS[name] for name in (*_SHARED_NAMES, "tanh")},
    **{f"setp.{name}": getattr(operator, name) for name in ("lt", "le", "gt", "ge", "eq")},
    "mov": np.positive,
    "neg": np.negative,
    "min": np.fmin,
    "max": np.fmax,
    "ex2": np.exp2,
    "lg2": np.log2,
    "selp": lambda if_true, if_false, condition: np.where(condition, if_true, if_false),
}


def _read_operand(registers: dict[str, Any], text: str) -> Any:
    if text in registers:
        return registers[text]
    if re.fullmatch("0[fF][0-9a-fA-F]{8}", text):
        return np.float32(struct.unpack(">f", bytes.fromhex(text[2:]))[0])
    return np.float32(text)


def execute_assembly(
    asm: str, constraints: str, args: Any, dtype: Any, is_pure: bool, pack: int
) -> Value:
    """Execute `tl.inline_asm_elementwise` with one float32 result."""
    operands = [to_value(operand) for operand in args]
    unsupported = UnsupportedKernelError(f"inline assembly is not implemented: {asm.strip()[:60]}")
    is_float32 = all(operand.element_type is FLOAT32 for operand in operands)
    if pack != 1 or dtype != FLOAT32.dtype or not operands or not is_float32:
        raise unsupported
    shape = np.broadcast_shapes(*(operand.shape for operand in operands))
    registers = {f"${index + 1}": operand.data for index, operand in enumerate(operands)}
    source = re.sub(r"\$\{(\d+)\}", r"$\1", re.sub("//.*", "", asm))
    for statement in filter(None, (part.strip("{} \t\n") for part in source.split(";"))):
        if statement.startswith(".reg"):
            continue
        match = _INSTRUCTION.fullmatch(statement)
        operation = match and _OPERATIONS.get(_IGNORED_MODIFIERS.sub("", match[3]))
        if not match or not operation:
            raise unsupported
        target, *sources = (text.strip() for text in match[4].split(","))
        result = operation(*(_read_operand(registers, text) for text in sources))
        if match[2]:
            is_enabled = registers[match[2]] != bool(match[1])
            result = np.where(is_enabled, result, registers.get(target, result))
        registers[target] = result if result.dtype == np.bool_ else result.astype(np.float32)
    data = np.broadcast_to(registers["$0"], shape)
    return Value(data, FLOAT32, merge_origins(shape, *operands))
