"""The settings that exclude rules and inputs for one operator."""

from fnmatch import fnmatchcase
from typing import Annotated, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from opconform.fuzz.operators.calls import (
    INEXACT_DTYPES,
    Atom,
    Call,
    Constant,
    Fill,
    LayoutKind,
    Operand,
    encode_float,
)
from opconform.fuzz.operators.features import classify_atom
from opconform.reference_impl.tensor.model import decode_scalar

InputCategory = Literal["empty", "rank-0", "non-finite", "zeros", "huge"]


class OperatorLimits(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, rename="kebab"):
    reason: Annotated[str, Meta(min_length=1)]
    skip_rules: tuple[str, ...] = ()
    skip_layouts: tuple[LayoutKind | Literal["shared-storage"], ...] = ()
    skip_inputs: tuple[InputCategory, ...] = ()
    skip_dtypes: tuple[str, ...] = ()
    constants: tuple[str, ...] = ()
    """Arguments that need no gradient."""
    ranges: dict[str, tuple[int | float, int | float]] = {}
    """By argument name: the minimum and the maximum of its value, or of each element."""
    constraints: tuple[str, ...] = ()
    """Conditions that every valid call meets."""
    not_constraints: tuple[str, ...] = ()
    """Conditions that must not be inferred, or "*" for all."""
    precondition: str = ""
    """The name of a Python function that says whether a call is valid."""

    def skips_rule(self, rule_id: str) -> bool:
        return any(fnmatchcase(rule_id, glob) for glob in self.skip_rules)

    @property
    def description(self) -> str:
        """The excluded inputs as a sentence for the report, or an empty string."""
        parts = [
            *(f"no {layout} layout" for layout in self.skip_layouts),
            *(f"no {category} input" for category in (*self.skip_inputs, *self.skip_dtypes)),
            *(f"no gradient of {name}" for name in self.constants),
            *(f"{name} from {low} to {high}" for name, (low, high) in self.ranges.items()),
            *(
                f"calls with {condition}"
                for condition in (*self.constraints, self.precondition)
                if condition
            ),
        ]
        return f"narrowed in settings to {', '.join(parts)}: {self.reason}" if parts else ""

    def constrain_call(self, call: Call) -> Call | None:
        """Clamp the values of `call` to `ranges`. Return None if it has an excluded input."""
        if self.ranges:
            clamped = {
                (name, index): clamp_atom(atom, *self.ranges[name])
                for (name, index), atom in call.iterate_atoms()
                if name in self.ranges
            }
            call = call.with_atoms(clamped)
        if self.skip_inputs or self.skip_dtypes:
            for _, atom in call.iterate_atoms():
                categories = set(classify_atom(atom))
                if isinstance(atom, Operand):
                    categories.add(atom.dtype)
                if not categories.isdisjoint((*self.skip_inputs, *self.skip_dtypes)):
                    return None
        return call


NO_LIMITS = OperatorLimits(reason="none")


def clamp_atom(atom: Atom, minimum: float, maximum: float) -> Atom:
    def clamp(number: float) -> float:
        return max(minimum, min(number, maximum))  # NaN becomes the minimum

    if isinstance(atom, Operand):
        fill = atom.fill
        if fill.kind == "given":
            values = tuple(
                value if minimum <= (number := decode_scalar(value)) <= maximum else clamp(number)
                for value in fill.values
            )
            return replace(atom, fill=replace(fill, values=values))
        is_high_exclusive = fill.kind in ("whole", "distinct")
        low = clamp(fill.low)
        high = clamp(fill.high - 1) + 1 if is_high_exclusive else clamp(fill.high)
        if fill.kind == "simplex" or (is_high_exclusive and atom.dtype in INEXACT_DTYPES):
            fill, low, high = Fill(seed=fill.seed), clamp(0), clamp(1)
        special_value = fill.special_value
        if special_value is not None and not minimum <= decode_scalar(special_value) <= maximum:
            special_value = None
        return replace(atom, fill=replace(fill, low=low, high=high, special_value=special_value))
    if isinstance(atom, Constant) and atom.kind == "float":
        return encode_float(clamp(float(atom.name)))
    if isinstance(atom, int | float):
        return type(atom)(clamp(atom))
    return atom
