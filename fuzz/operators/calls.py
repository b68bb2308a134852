"""An operator's schema and its calls, as plain data."""

from collections.abc import Collection, Iterator, Mapping
from math import isfinite, prod
from typing import Literal

from msgspec import Struct, field
from msgspec.structs import replace

from opconform.reference_impl.tensor.dtypes import DTYPES, get_dtypes_of_kind
from opconform.reference_impl.tensor.layout import Ints
from opconform.reference_impl.tensor.model import Scalar, validate_name

INEXACT_DTYPES = get_dtypes_of_kind("float", "float8", "complex")
LayoutKind = Literal[
    "permuted", "channels-last", "gaps", "padded", "broadcast", "offset", "unit-strides"
]
FillKind = Literal["uniform", "whole", "distinct", "sorted", "even", "simplex", "ramp", "given"]
FakeKernel = Literal["registered", "derived", "decomposition", "promised", "none"]
"""How a compiler learns the metadata of an operator's results.

derived: the runtime generates a fake kernel, or tries the real one without data.
decomposition: the operator is replaced by the operators that it calls.
promised: there is no way, although the operator declares that it can be compiled.
"""
_MAX_SHOWN_VALUES = 8
_MAX_SHOWN_ELEMENTS = 12


class Fill(Struct, frozen=True, omit_defaults=True):
    """How to compute a tensor's values. It is stored, so its meaning must never change."""

    kind: FillKind = "uniform"
    low: int | float = -2
    high: int | float = 2
    """Exclusive for the kinds whole and distinct. The last value for sorted and even."""
    seed: int = 0
    special_value: Scalar | None = field(default=None, name="spot")
    """A value that overwrites one element, or one whole row if `fills_row` is set."""
    fills_row: bool = field(default=False, name="row")
    values: tuple[Scalar, ...] = ()
    """The literal values of the kind "given", repeated to fill the tensor."""

    @property
    def is_constant(self) -> bool:
        return self.kind == "uniform" and self.low == self.high

    def __str__(self) -> str:
        """Describe the values. The shrinker orders cases by the length of this text."""
        if self.kind == "given":
            ellipsis = ", ..." if len(self.values) > _MAX_SHOWN_VALUES else ""
            return f"of {', '.join(map(str, self.values[:_MAX_SHOWN_VALUES]))}{ellipsis}"
        text = self._describe_range()
        if self.special_value is not None:
            text += f" with {'a row of' if self.fills_row else 'one'} {self.special_value}"
        return text.strip()

    def _describe_range(self) -> str:
        if self.is_constant:
            return f"of {self.low}"
        if self.kind == "simplex":
            return "of rows that sum to 1"
        if self.kind in ("uniform", "ramp"):
            is_default_range = (self.low, self.high) == (-2, 2)
            return "" if is_default_range else f"of {self.low} to {self.high}"
        if self.kind in ("whole", "distinct"):
            maximum = self.high - 1
            return f"of {self.low} to {maximum}" if maximum > self.low else f"of {self.low}"
        return f"rising from {self.low} to {self.high}"


class Layout(Struct, frozen=True, omit_defaults=True):
    """A non-contiguous layout. Unlike explicit strides, it stays valid when the sizes change."""

    kind: LayoutKind
    dim: int = 0

    def __str__(self) -> str:
        return {
            "permuted": f"with dim {self.dim} innermost",
            "gaps": f"with gaps in dim {self.dim}",
            "padded": f"cut from one longer in dim {self.dim}",
            "broadcast": f"with stride 0 in dim {self.dim}",
            "offset": "at a storage offset",
            "unit-strides": "with odd strides on its size-1 dims",
        }.get(self.kind, self.kind)


class Operand(Struct, frozen=True, omit_defaults=True, tag="tensor", cache_hash=True):
    """A tensor argument."""

    dtype: str
    sizes: Ints
    fill: Fill = Fill()
    layout: Layout | None = None
    storage_slot: tuple[str, int] | None = None
    """An earlier argument whose storage this one shares, if their other fields are equal."""

    def __post_init__(self) -> None:
        if self.dtype not in DTYPES:
            validate_name(self.dtype, DTYPES, "dtype")

    @property
    def numel(self) -> int:
        return prod(self.sizes)

    def __str__(self) -> str:
        parts = [f"{self.dtype}{list(self.sizes)}"]
        if self.numel:
            parts.append(self._describe_elements())
        if self.layout:
            parts.append(str(self.layout))
        if self.storage_slot:
            parts.append(f"sharing the storage of {format_slot(self.storage_slot)}")
        return " ".join(filter(None, parts))

    def _describe_elements(self) -> str:
        """List the elements of a small tensor in row-major order, or else describe its fill."""
        fill = self.fill
        # Shrinking keeps a layout only if the failure needs it, and default values would hide it.
        if self.numel > _MAX_SHOWN_ELEMENTS or (self.layout and not str(fill)):
            return str(replace(fill, values=fill.values[: self.numel]))
        # That module imports this one.
        from opconform.fuzz.operators.contents import compute_unrounded_values

        elements = [
            str(element) if isinstance(element, int) else f"{element:.6g}"
            for element in compute_unrounded_values(self).ravel().tolist()
        ]
        return f"of {', '.join(elements if len(set(elements)) > 1 else elements[:1])}"


class Constant(Struct, frozen=True, tag="constant"):
    """An argument that JSON cannot represent, such as a dtype or an infinity."""

    kind: Literal["float", "complex", "dtype", "layout", "memory_format", "device"] = field(
        name="of"
    )
    name: str

    def __str__(self) -> str:
        return self.name


Atom = bool | int | float | str | Operand | Constant | None
"""An argument that is not a list, or one item of a list."""
Value = Atom | tuple[Atom, ...]
Slot = tuple[str, int]
"""The position of an atom: the argument's name, and the index in its list or else -1."""


def encode_float(number: float) -> Atom:
    return float(number) if isfinite(number) else Constant("float", str(number))


class Call(Struct, frozen=True):
    operator: str
    arguments: dict[str, Value]
    """An argument that is left to its default is absent."""

    def iterate_atoms(self) -> Iterator[tuple[Slot, Atom]]:
        for name, value in self.arguments.items():
            if isinstance(value, tuple):
                for index, atom in enumerate(value):
                    yield (name, index), atom
            else:
                yield (name, -1), value

    @property
    def operands(self) -> dict[Slot, Operand]:
        # This loop takes a third of the time of filtering `iterate_atoms`.
        operands: dict[Slot, Operand] = {}
        for name, value in self.arguments.items():
            if type(value) is Operand:
                operands[name, -1] = value
            elif type(value) is tuple:
                for index, atom in enumerate(value):
                    if type(atom) is Operand:
                        operands[name, index] = atom
        return operands

    def with_argument(self, name: str, value: Value) -> "Call":
        return Call(self.operator, {**self.arguments, name: value})

    def without_argument(self, name: str) -> "Call":
        arguments = dict(self.arguments)
        arguments.pop(name, None)
        return Call(self.operator, arguments)

    def with_atoms(self, atoms: Mapping[Slot, Atom]) -> "Call":
        arguments = dict(self.arguments)
        for (name, index), atom in atoms.items():
            items = arguments[name]
            if isinstance(items, tuple):
                arguments[name] = (*items[:index], atom, *items[index + 1 :])
            else:
                arguments[name] = atom
        return Call(self.operator, arguments)

    def reseed_fills(self, step: int, dtypes: Collection[str] = DTYPES) -> "Call":
        """Give each operand of `dtypes` other random values, which differ for each `step`."""
        operands: dict[Slot, Atom] = {}
        for slot, operand in self.operands.items():
            if operand.dtype in dtypes:
                fill = replace(operand.fill, seed=operand.fill.seed + 101 * step)
                operands[slot] = replace(operand, fill=fill)
        return self.with_atoms(operands)

    def __str__(self) -> str:
        arguments = [f"{name}={_format_value(value)}" for name, value in self.arguments.items()]
        return f"{self.operator}({', '.join(arguments)})"


def _format_value(value: Value) -> str:
    if isinstance(value, tuple):
        return f"[{', '.join(map(_format_value, value))}]"
    if isinstance(value, Operand):
        return f"<{value}>"
    return repr(value) if isinstance(value, str) else str(value)


def format_slot(slot: Slot) -> str:
    name, index = slot
    return name if index < 0 else f"{name}[{index}]"


class OperatorParameter(Struct, frozen=True):
    """An argument or a result, as the schema declares it."""

    name: str
    kind: str
    """Tensor, int, float, bool, str, Scalar, ScalarType and so on. For a list, the item type."""
    is_optional: bool = False
    is_list: bool = False
    length: int | None = None
    has_optional_items: bool = False
    has_default: bool = False
    default: Value = None
    is_keyword_only: bool = False
    aliases: frozenset[str] | None = None
    """The alias sets in the annotation. An empty set is the wildcard."""
    is_written: bool = False
    is_constant: bool = False
    """The backward of a plain callable returns no gradient for it, and no example needs one."""
    dtypes: tuple[str, ...] = ()
    """The dtypes that a tensor may have, most common first. Empty if they are not declared."""
    type_variable: str = ""
    """The tensors with the same non-empty variable have the same dtype."""
    shapes: tuple[tuple[str, ...], ...] = ()
    """Documented shapes, such as `("N", "2 * C")`. A name may be that of an integer parameter."""
    choices: tuple[int | str, ...] = ()
    """Documented values. As `shapes` does, they only guide the search."""
    holds_sizes: bool = False
    """A small tensor of sizes, axes or pads, whose values the fake kernel gets."""


class OperatorSchema(Struct, frozen=True):
    """An operator's signature, and the properties that its runtime declares."""

    name: str
    parameters: tuple[OperatorParameter, ...]
    results: tuple[OperatorParameter, ...]
    has_python_kernel: bool = False
    unsupported_reason: str = ""
    """Why no call can succeed on this device, or an empty string."""
    fake_kernel: FakeKernel = "none"
    has_autograd_kernel: bool = False
    needs_contiguous_inputs: bool = False
    """Its behaviour for other layouts is undefined."""
    may_alias_or_mutate: bool = False
    """Its schema cannot say which arguments it writes or returns."""
    is_seeded: bool = False
    """It declares that it draws random numbers, possibly from a generator of its own."""
    is_bitwise_nondeterministic: bool = False
    """It declares that identical calls may round differently."""
    only_changes_metadata: bool = False
    """It declares that it changes an argument's sizes or strides, which no compiler traces."""
    has_data_dependent_results: bool = False
    """It declares that a fake kernel cannot compute its results' metadata."""
    unsupported_layouts: frozenset[str] = frozenset()
    """The kinds of layout that its backend cannot represent."""
    is_registered: bool = True
    """False for a plain callable, whose schema is observed and so promises nothing."""
    is_interpreted: bool = False
    """Its kernels run in an interpreter, where each call takes milliseconds or more."""
    reference: str = ""
    """The name of an operator with the same parameters, whose results are taken to be correct."""
    has_specification: bool = False
    """`reference` is right for every call that it accepts, whatever its dtypes, sizes or values."""
    has_planned_outputs: bool = False
    """The backend allocates out tensors like the results of the specification. It rejects a call
    that the specification rejects, unless it is given `ExecutionConfig.outputs`."""
    max_rank: int = 0
    """The highest rank that the runtime supports, or 0 if it states no limit."""
    default_call_count: int = 0
    """The accepted calls that a default run checks, or 0 for the usual number."""
    size_definitions: tuple[tuple[str, str], ...] = ()
    """Names in `OperatorParameter.shapes`, each with an expression that may define it."""

    @property
    def is_composite(self) -> bool:
        return self.fake_kernel == "decomposition"

    def may_write(self, name: str) -> bool:
        return self.may_alias_or_mutate or self.get_parameter(name).is_written

    def reports_write(self, name: str) -> bool:
        """Return whether the final value of the argument `name` is one of the outputs.

        A plain callable that returns its argument may work in place for some layouts only.
        """
        parameter = self.get_parameter(name)
        return parameter.is_written and (self.is_registered or not parameter.aliases)

    def get_parameter(self, name: str) -> OperatorParameter:
        for parameter in self.parameters:
            if parameter.name == name:
                return parameter
        raise KeyError(f"{self.name} has no parameter {name!r}")

    def order_arguments(self, call: Call) -> Call:
        """Return `call` with its arguments in the order of the parameters."""
        names = [parameter.name for parameter in self.parameters]
        arguments = {name: call.arguments[name] for name in names if name in call.arguments}
        return Call(self.name, arguments)
