"""A call's arguments as Python source, with a variable for each tensor."""

import builtins
import keyword
import re
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from opconform.adapters.torch.ops import runtime_api, tensors
from opconform.fuzz.operators.calls import (
    INEXACT_DTYPES,
    Atom,
    Call,
    Constant,
    Operand,
    OperatorSchema,
    Slot,
)
from opconform.fuzz.operators.contents import (
    RAMP_PERIOD,
    compute_unrounded_values,
    format_uniform_values,
    get_values,
)
from opconform.fuzz.operators.layouts import compute_strides_and_offset
from opconform.reference_impl.tensor.dtypes import DTYPES

_RESERVED_NAMES = {
    *vars(runtime_api),
    *(vars(builtins).keys() - {"input"}),
    *keyword.kwlist,
    *("op", "actual", "expected", "result", "results", "real", "fake", "mode", "calls"),
    *("shift", "upstream", "copy", "operators", "faulthandler", "importlib", "runpy"),
    *("inputs", "fakes", "function", "make_inputs", "poison", "is_static"),
    *("pages", "guard", "mmap", "resource", "error", "aot_function", "nop", "numpy"),
}
_MAX_LITERAL_ELEMENTS = 1024
_NUMPY_IMPORT = "import numpy"
OperandFormatter = Callable[[Slot, Operand], str]


class _SourceCode(str):
    """A string that `repr` leaves unquoted."""

    def __repr__(self) -> str:
        return str(self)


class ArgumentWriter:
    def __init__(
        self, operator: OperatorSchema, device: str, reserved_names: Iterable[str]
    ) -> None:
        self.operator, self.device = operator, device
        self._used_names = _RESERVED_NAMES | {*reserved_names}
        self._variables: dict[tuple[Slot, Operand], str] = {}
        self.definitions: list[str] = []

    def allocate_name(self, slot: Slot) -> str:
        """Return an unused variable name for the tensor in `slot`."""
        name = re.sub(r"\W", "_", slot[0]) + (str(slot[1]) if slot[1] >= 0 else "")
        while name in self._used_names:
            name += "_"
        self._used_names.add(name)
        return name

    def declare_variable(self, slot: Slot, operand: Operand) -> str:
        """Return the name of a contiguous tensor with the values of `operand`, defined once."""
        if (slot, operand) not in self._variables:
            name = self._variables[slot, operand] = self.allocate_name(slot)
            self.definitions.append(f"{name} = {self.format_values(operand)}")
        return self._variables[slot, operand]

    def format_new_tensor(
        self, slot: Slot, operand: Operand, contiguous: bool = False, poison: int = -1
    ) -> str:
        """Return an expression for a new copy of `operand`, since a call may mutate its input.

        `contiguous` ignores its layout. A non-negative `poison` adds redzones of that byte.
        """
        name = self.declare_variable(slot, operand)
        layout = None if contiguous else operand.layout
        if layout is None and poison < 0:
            return f"{name}.clone()"
        layout_arguments = ""
        if layout:
            strides, offset = compute_strides_and_offset(operand.sizes, layout)
            layout_arguments = f", strides={strides}"
            if offset:
                layout_arguments += f", offset={offset}"
        if poison < 0:
            return f"make_strided({name}{layout_arguments})"
        return f"add_redzones({name}, {poison:#x}{layout_arguments})"

    def write_assignments(self, call: Call, poison: int = -1) -> list[str]:
        """Return lines that give the variables of `call` their layouts, and `poison` redzones."""
        lines = []
        for slot, operand in call.operands.items():
            name = self.declare_variable(slot, operand)
            if operand.layout or poison >= 0:
                lines.append(f"{name} = {self.format_new_tensor(slot, operand, poison=poison)}")
        return lines

    def build_arguments(
        self, call: Call, format_operand: OperandFormatter
    ) -> tuple[list[Any], dict[str, Any]]:
        """Return the `args` and `kwargs` of `call`, as values whose `repr` is their source."""

        def format_atom(slot: Slot, atom: Atom) -> Any:
            if isinstance(atom, Operand):
                return _SourceCode(format_operand(slot, atom))
            return _SourceCode(self._format_constant(atom)) if isinstance(atom, Constant) else atom

        return tensors.build_arguments(self.operator, call, format_atom)

    def format_arguments(self, call: Call, format_operand: OperandFormatter | None = None) -> str:
        """Format the argument list of `call`. `format_operand` defaults to a new tensor."""
        args, kwargs = self.build_arguments(call, format_operand or self.format_new_tensor)
        keywords = [
            f"**{{{name!r}: {value!r}}}" if keyword.iskeyword(name) else f"{name}={value!r}"
            for name, value in kwargs.items()
        ]
        return ", ".join([*map(repr, args), *keywords])

    def _format_constant(self, constant: Constant) -> str:
        if constant.kind in ("float", "complex"):
            return f"{constant.kind}({constant.name!r})"
        if constant.kind == "device":
            return f"torch.device({self.device!r})"
        return str(tensors.resolve_constant(constant))

    def format_values(self, operand: Operand) -> str:
        """Return an expression for a contiguous tensor with the values of `operand`."""
        fill, sizes = operand.fill, list(operand.sizes)
        options = ""
        if operand.dtype != "float32":
            options += f", dtype=torch.{operand.dtype}"
        if self.device != "cpu":
            options += f", device={self.device!r}"
        is_broadcast = operand.layout and operand.layout.kind == "broadcast"
        has_closed_form = fill.special_value is None and not is_broadcast
        if not operand.numel:
            return f"torch.empty({sizes}{options})"
        values = compute_unrounded_values(operand)
        if DTYPES[operand.dtype].kind == "float8":
            # PyTorch saturates some values that `ml_dtypes` converts to NaN.
            values = get_values(operand).astype(float)
            has_closed_form &= not np.isnan(values).any()
        if has_closed_form and fill.is_constant and operand.numel > 4:
            fill_value = _format_literal(values.flat[0].item(), operand)
            if self.device != "cpu":  # it may have no fill kernel
                full = f"torch.full({sizes}, {fill_value}, dtype=torch.{operand.dtype})"
                return f"{full}.to({self.device!r})"
            return f"torch.full({sizes}, {fill_value}{options})"
        if has_closed_form and fill.kind == "ramp":
            steps = f"torch.arange({operand.numel}).double() % {RAMP_PERIOD}"
            ramp = f"({steps} * ({fill.high - fill.low!r} / {RAMP_PERIOD}) + {fill.low!r})"
            if operand.dtype not in INEXACT_DTYPES:
                ramp += ".floor()"
            return f"{ramp}.reshape({sizes}).to({self.device!r}, torch.{operand.dtype})"
        is_long = operand.numel > _MAX_LITERAL_ELEMENTS and values.dtype.kind == "f"
        if has_closed_form and fill.kind == "uniform" and is_long:
            if _NUMPY_IMPORT not in self.definitions:
                self.definitions.insert(0, _NUMPY_IMPORT)
            flat = f"torch.from_numpy({format_uniform_values(fill, operand.numel)})"
            return f"{flat}.reshape({sizes}).to({self.device!r}, torch.{operand.dtype})"
        return f"torch.tensor({_format_literal(values.tolist(), operand)}{options})"


def _format_literal(value: Any, operand: Operand) -> str:
    if isinstance(value, list):
        return f"[{', '.join(_format_literal(item, operand) for item in value)}]"
    if isinstance(value, complex):
        real, imaginary = _format_literal(value.real, operand), _format_literal(value.imag, operand)
        return f"complex({real}, {imaginary})"
    if operand.dtype not in INEXACT_DTYPES:
        return repr(bool(value) if operand.dtype == "bool" else value)
    text = repr(float(value if operand.fill.kind == "given" else f"{value:.12g}"))
    return re.sub("(inf|nan)", r"torch.\1", text)
