"""The factory of the ONNX Runtime backend. Only a child process imports the runtime."""

import tomllib
from collections.abc import Callable
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from msgspec import Struct

from opconform.adapters.backends import format_generic_reproducer, summarize_backend
from opconform.adapters.heap_check import get_allocator_environment
from opconform.adapters.operator_listing import MISSING_FAKE_KERNELS, OperatorListing, format_schema
from opconform.adapters.operator_selection import ImportSummary, OperatorSelection
from opconform.reports.errors import UsageError

TARGET_NAME = "onnxruntime.ops"


class OnnxRuntimeBackendFactory(Struct, frozen=True):
    selection: OperatorSelection
    scratch_directory: str
    """The directory in which operators may write files."""

    def validate_selection(self) -> None:
        selection = self.selection
        if "source" in dict(selection.options):
            raise UsageError("-o source is for `opconform run`: `ops` calls the installed package")
        if selection.tags:
            raise UsageError("the operators of onnxruntime have no tags: use --op or --namespace")
        if selection.reference not in ("", "cpu"):
            raise UsageError(f"--reference takes cpu for onnxruntime, not {selection.reference!r}")
        for library in selection.modules:
            if not Path(library).is_file():
                raise UsageError(f"there is no file {library}: name a custom-op shared library")

    def get_environment(self) -> dict[str, str]:
        return {"ORT_DISABLE_TELEMETRY": "1", **get_allocator_environment()}

    def import_target(self) -> Callable[[], Any]:
        loader: Callable[[], Any] = resolve_name(f"{__package__}.loader:BackendLoader")(self)
        return loader

    def summarize_imports(self, backend: Any) -> ImportSummary:
        return summarize_backend(backend, TARGET_NAME, backend.registered_operators, self.selection)

    def describe_operators(self, backend: Any) -> list[OperatorListing]:
        return [
            OperatorListing(
                name=schema.name,
                schema=format_schema(schema),
                unsupported_reason=schema.unsupported_reason,
                has_fake_kernel=schema.fake_kernel not in MISSING_FAKE_KERNELS,
                has_backward=False,
            )
            for schema in backend.list_operators()
        ]

    def read_default_settings(self) -> dict[str, Any]:
        return tomllib.loads(Path(__file__).with_name("settings.toml").read_text("utf-8"))

    def write_reproducer(self, rule_id: str, cases: list[Any]) -> str:
        return format_generic_reproducer(self.selection, rule_id, cases)
