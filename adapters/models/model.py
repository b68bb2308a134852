"""The result, the options and the error type that all model readers share."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from opconform.reference_impl.oplists.model import CallRequirement, KernelRequirement, Runtime


class UnreadableModelError(Exception):
    """A model cannot be read. The message is a predicate, to be printed after the file name."""


@dataclass(frozen=True)
class ModelRequirements:
    runtime: Runtime
    required_operators: Collection[KernelRequirement | CallRequirement]
    notes: Sequence[str] = ()
    known_operators: Collection[str] = ()
    """The names of all operators of the runtime, if the reader can list them."""
    data_files: Collection[Path] = ()
    """The external weight files that the model refers to, whether or not they exist."""


@dataclass(frozen=True)
class OptimizationOptions:
    """The graph optimizations that ONNX Runtime will apply to the model."""

    level: str
    as_ort: bool = False
    """The model is converted to `.ort` ahead of time, so the build loads only the final graph."""
