"""Read the YAML files in which ExecuTorch's code generator finds kernels and their schemas."""

from collections.abc import Iterable
from pathlib import Path

import msgspec
import yaml
from msgspec import Struct

from opconform.reports.errors import UsageError

_DECLARATION_FILES = (
    "kernels/portable/functions.yaml",
    "kernels/portable/custom_ops.yaml",
    "kernels/quantized/quantized.yaml",
)
_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


class KernelFunction(Struct, frozen=True):
    kernel_name: str
    """The qualified name of the C++ function."""
    arg_meta: dict[str, object] | None = None
    """The dtypes and dim orders that it is specialized for, or None if it accepts all."""


class Entry(Struct, frozen=True):
    """An operator: `op` names one of ATen's, and `func` gives the schema of any other."""

    op: str = ""
    func: str = ""
    kernels: tuple[KernelFunction, ...] = ()

    def __post_init__(self) -> None:
        if not self.op and "(" not in self.func:
            raise ValueError("expected `op: NAME` or `func: SCHEMA`")

    @property
    def name(self) -> str:
        """The name under which the kernel is registered, such as `aten::add.out`."""
        name = self.op or self.func.partition("(")[0].strip()
        return name if "::" in name else f"aten::{name}"

    @property
    def function_name(self) -> str:
        """The C++ function for all dtypes, which the generator expects in a `native` namespace."""
        for kernel in self.kernels:
            if kernel.arg_meta is None:
                namespace, _, name = kernel.kernel_name.rpartition("::")
                return f"{namespace or 'at'}::native::{name}"
        return ""

    @property
    def schema(self) -> str:
        """The schema with its namespace, or "" for an operator of ATen."""
        return "" if self.op else self.name + self.func[self.func.index("(") :].strip()


def read_entries(path: Path) -> list[Entry]:
    try:
        return msgspec.convert(yaml.load(path.read_bytes(), _Loader) or [], list[Entry])
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except (yaml.YAMLError, msgspec.ValidationError) as error:
        cause = " ".join(str(error).split())
        raise UsageError(f"{path} is not a list of kernel declarations: {cause}") from None


def read_declarations(paths: Iterable[Path]) -> dict[str, str]:
    """Return the schema of each `func` entry in the files `paths`, by registered name."""
    return {
        entry.name: entry.schema for path in paths for entry in read_entries(path) if entry.schema
    }


def read_package_declarations(root: Path) -> dict[str, str]:
    """Return the schemas that the wheel or source tree in `root` declares."""
    return read_declarations(path for name in _DECLARATION_FILES if (path := root / name).is_file())
