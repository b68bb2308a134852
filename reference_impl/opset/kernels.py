"""A registry of kernels with version ranges and type constraints."""

from collections.abc import Mapping

from ..errors import RegistrationError
from .ranges import OpKernel, has_conflict, serves_version
from .schemas import OpSchema


class KernelRegistry:
    def __init__(self) -> None:
        self._kernels: dict[tuple[str, str], list[OpKernel]] = {}

    def register(self, domain: str, name: str, kernel: OpKernel) -> None:
        """Add `kernel` to the operator `domain::name`. Reject an invalid range or a conflict."""
        first, last, _ = kernel
        if first < 1 or (last is not None and last < first):
            raise RegistrationError(f"{_format_range(kernel)} is not a valid opset range")
        registered = self._kernels.setdefault((domain, name), [])
        for other in registered:
            if has_conflict(kernel, other):
                raise RegistrationError(
                    f"{name}{_format_range(kernel)} conflicts with {_format_range(other)}"
                )
        registered.append(kernel)

    def kernels(self, domain: str, name: str) -> list[OpKernel]:
        return self._kernels.get((domain, name), [])

    def find(self, schema: OpSchema, types: Mapping[str, str]) -> OpKernel | None:
        """Return the kernel for `schema` that supports `types`, or None.

        `types` maps each type parameter of the node to its type.
        """
        for kernel in self.kernels(schema.domain, schema.name):
            if (
                serves_version(kernel, schema.since)
                and _find_unsupported_parameter(kernel, types) is None
            ):
                return kernel
        return None

    def explain(self, schema: OpSchema, types: Mapping[str, str]) -> str:
        """Return one line for each kernel of `schema`, stating why it matches `types` or not."""
        lines = []
        for kernel in self.kernels(schema.domain, schema.name):
            if not serves_version(kernel, schema.since):
                explanation = f"does not serve version {schema.since}"
            elif name := _find_unsupported_parameter(kernel, types):
                explanation = f"does not take {types[name]} for {name}"
            else:
                explanation = "is chosen"
            lines.append(f"{schema.name}{_format_range(kernel)} {explanation}")
        return "\n".join(lines) or f"{schema} has no kernel"


def _find_unsupported_parameter(kernel: OpKernel, types: Mapping[str, str]) -> str | None:
    for name, supported_types in kernel[2].items():
        if name in types and types[name] not in supported_types:
            return name
    return None


def _format_range(kernel: OpKernel) -> str:
    first, last, _ = kernel
    return f"[{first}, {'open' if last is None else last}]"
