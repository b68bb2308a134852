"""The requirements that a model places on a build, and the interface of an operator list."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple, Protocol, TypeVar


class Runtime(StrEnum):
    ONNXRUNTIME = "ONNX Runtime"
    PYTORCH = "PyTorch"
    EXECUTORCH = "ExecuTorch"


UNTYPED = ""
"""The registration names no type."""
COMBINED_TYPES = "a combination of types"
"""The registration joins several types into one string, such as `string_int64`."""


@dataclass(frozen=True)
class KernelRequirement:
    """A node's use of an ONNX Runtime kernel for `first_opset` to `last_opset`."""

    domain: str
    operator: str
    since: int
    first_opset: int
    last_opset: int | None
    inputs: tuple[str | None, ...] = ()
    """C++ names of the types. None is a type that is not known, and "" an omitted argument."""
    outputs: tuple[str | None, ...] = ()
    registered_type: str | None = None
    """The type in its registration, `UNTYPED` or `COMBINED_TYPES`. None if that is not known."""
    always_built: bool = False
    """Whether the kernel comes from a custom library, which no list reduces."""

    @property
    def name(self) -> str:
        return f"{self.domain};{self.operator}"

    def __str__(self) -> str:
        return f"{self.domain};{self.since};{self.operator}"


@dataclass(frozen=True)
class TensorArgument:
    dtype: int
    """ExecuTorch's number for the `ScalarType`."""
    dim_order: tuple[int, ...]


@dataclass(frozen=True)
class NumberArgument:
    """An integer or floating-point argument. Its value selects no dtype, and is not kept."""

    is_float: bool


Argument = TensorArgument | tuple[TensorArgument, ...] | NumberArgument | bool | str | None
"""A tuple holds the non-null tensors of a list. None is a null, or a list of other values."""


@dataclass(frozen=True)
class CallRequirement:
    """A call of a PyTorch or ExecuTorch operator, `ns::name[.overload]`."""

    name: str
    arguments: tuple[Argument, ...] = ()
    """In ExecuTorch: the inputs, the `out` arguments, then the return value."""
    always_built: bool = False
    """Whether the runtime registers the operator regardless of the list."""

    def __str__(self) -> str:
        return self.name


class ListEntry(NamedTuple):
    """One operator in a list. `text` includes the opset, and `name` does not."""

    name: str
    text: str
    line: int


RequirementT_contra = TypeVar("RequirementT_contra", contravariant=True)


class OperatorList(Protocol[RequirementT_contra]):
    @property
    def entries(self) -> Sequence[ListEntry]:
        """The entries to report as unused if no model requires them."""

    @property
    def caveats(self) -> Sequence[str]:
        """Notes on what a coverage result for this list does not guarantee."""

    def find_entries(self, requirement: RequirementT_contra, /) -> Iterable[ListEntry]:
        """Return the entries that match `requirement`."""

    def explain_gap(self, requirement: RequirementT_contra, check_types: bool, /) -> str | None:
        """Return why the real build would not meet `requirement`, or None if it would.

        If `check_types` is false, type restrictions are ignored.
        """

    def format_minimal_list(self, requirements: Collection[RequirementT_contra], /) -> str:
        """Return the text of a list in the same format that meets exactly `requirements`."""


MAX_ENTRIES = 100_000
TOO_MANY_ENTRIES = f"a list has at most {MAX_ENTRIES:,} entries"
NOT_LISTED = "not in the list"
KEEPS_ALL = "The list keeps every operator, so the build is not reduced."
