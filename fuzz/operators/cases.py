"""The base class of the cases of every rule on operators."""

from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, Self

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from opconform.fuzz.operators.calls import Call
from opconform.fuzz.operators.features import list_features
from opconform.fuzz.operators.triggers import list_conditions


class _ExampleFlag(Struct, frozen=True, omit_defaults=True, kw_only=True):
    is_example: bool = False
    """The user supplied the call, so it is valid. It is keyword-only, and is stored last."""


class OperatorCase(_ExampleFlag, frozen=True):
    """A call, to which each rule's subclass adds its own options, all with defaults."""

    call: Call
    probes_invalid_calls: ClassVar[bool] = False
    """The check also makes calls that are not in `calls`, and that may be invalid."""
    enlarges_tensors: ClassVar[bool] = False
    """The check makes tensors so large that a correct kernel may exceed the memory limit or the
    timeout, as one does that copies a tensor with its strides."""

    @property
    def calls(self) -> tuple[Call, ...]:
        """The calls that the case makes, of which `call` is the last."""
        return (self.call,)

    @property
    def is_shrinkable(self) -> bool:
        return True

    def with_calls(self, calls: Sequence[Call]) -> Self:
        """Return this case with `calls`, of which there are no more than it has."""
        return replace(self, call=calls[-1])

    def list_simpler_options(self) -> list[Self]:
        """Return this case with other options, which the shrinker prefers."""
        return []

    def list_features(self) -> Iterator[str]:
        """Yield the features for the signature of a wrong result."""
        return list_features(self.call)

    def list_crash_features(self) -> Iterator[str]:
        """Yield the features from which the signature of a crash or a hang is selected."""
        return list_conditions(self.call)

    def verify(self, backend: Any) -> Iterator[str]:
        """Raise `MismatchError`, or yield a label for each behaviour that the case reached."""
        raise NotImplementedError

    def to_stored(self) -> Struct:
        """Return the value that reports and baselines store for this case."""
        return self

    @classmethod
    def from_stored(cls, data: Any) -> Self:
        return msgspec.convert(data, cls)

    def __str__(self) -> str:
        return "\n".join(map(str, self.calls))


class StoredVariant(OperatorCase, frozen=True):
    """The stored form of a case whose options format 1 records as a string and an index."""

    argument: str = ""
    variant: int = 0
