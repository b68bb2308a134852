"""What `opconform ops --list` shows of an operator."""

from msgspec import Struct

from opconform.fuzz.operators.calls import OperatorParameter, OperatorSchema
from opconform.reports.model import Implementation

MISSING_FAKE_KERNELS = ("none", "promised")


class OperatorListing(Struct, frozen=True, kw_only=True):
    """An operator's registrations, which are read without calling it."""

    name: str
    schema: str
    unsupported_reason: str
    """Why it cannot run on the selected device, or an empty string."""
    has_fake_kernel: bool
    has_backward: bool
    implementation: Implementation | None = None
    """None on the CPU, and for a plain callable."""

    @property
    def has_kernel(self) -> bool:
        return not self.unsupported_reason


def format_schema(schema: OperatorSchema) -> str:
    """Format `schema` in PyTorch's notation, for a backend that has no notation of its own."""
    parameters = [*map(_format_parameter, schema.parameters)]
    keyword_flags = [parameter.is_keyword_only for parameter in schema.parameters]
    if any(keyword_flags):
        parameters.insert(keyword_flags.index(True), "*")
    results = ", ".join(map(_format_parameter, schema.results))
    results = results if len(schema.results) == 1 else f"({results})"
    return f"{schema.name}({', '.join(parameters)}) -> {results}"


def _format_parameter(parameter: OperatorParameter) -> str:
    text = parameter.kind
    if parameter.aliases or parameter.is_written:
        aliases = "|".join(sorted(parameter.aliases or ()))
        text += f"({aliases}{'!' * parameter.is_written})" if aliases else "!"
    if parameter.is_list:
        text += f"{'?' * parameter.has_optional_items}[{parameter.length or ''}]"
    text = f"{text}{'?' * parameter.is_optional} {parameter.name}".rstrip()
    if not parameter.has_default:
        return text
    default = parameter.default
    return f"{text}={[*default] if isinstance(default, tuple) else default!r}"
