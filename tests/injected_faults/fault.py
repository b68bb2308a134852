from typing import NamedTuple


class InjectedFault(NamedTuple):
    """A text substitution in one source file of `reference_impl`."""

    file: str
    old_text: str
    """Must occur exactly once in `file`."""
    new_text: str
    caught_by: str
    """The space-separated ids of the rules that must each detect the fault."""
    tensor_dialect: dict | None = None
    """The `TensorDialect` fields that the target declares, if the fault needs any."""
    opset_dialect: dict | None = None
    """The same for `OpsetDialect`."""
