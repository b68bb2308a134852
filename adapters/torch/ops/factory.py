"""The factory of the PyTorch backend. Only a child process imports PyTorch."""

import tomllib
from collections.abc import Callable
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from opconform.adapters.backends import format_generic_reproducer
from opconform.adapters.heap_check import get_allocator_environment
from opconform.adapters.operator_listing import OperatorListing
from opconform.adapters.operator_selection import ImportSummary, OperatorSelection
from opconform.fuzz.workers.collection import suspend_collection
from opconform.reports.errors import UsageError

__all__ = ["TARGET_NAME", "OperatorSelection", "TorchBackendFactory"]

TARGET_NAME = "torch.ops"


class TorchBackendFactory(Struct, frozen=True):
    selection: OperatorSelection
    scratch_directory: str
    """The directory in which operators may write files."""

    def validate_selection(self) -> None:
        selection = self.selection
        has_filter = selection.namespaces or selection.globs or selection.tags
        if not (selection.modules or has_filter or selection.device != "cpu"):
            raise UsageError(
                "name a Python file, a module or a shared library, or give --namespace"
            )

    def get_environment(self) -> dict[str, str]:
        return {
            # Otherwise the query for a GPU initializes CUDA, which is unusable after a fork.
            "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
            **get_allocator_environment(),
        }

    def import_target(self) -> Callable[[], Any]:
        with suspend_collection():
            loader_class = resolve_name(f"{__package__}.loader:BackendLoader")
        loader: Callable[[], Any] = loader_class(self)
        return loader

    def summarize_imports(self, backend: Any) -> ImportSummary:
        load_operators = resolve_name(f"{__package__}.loading:load_operators")
        imports: ImportSummary = load_operators(self.selection).imports
        find_library_versions = resolve_name(f"{__package__}.libraries:find_library_versions")
        listings = self.describe_operators(backend) if self.selection.device != "cpu" else []
        return replace(
            imports,
            libraries=find_library_versions(imports),
            implementations={
                listing.name: listing.implementation
                for listing in listings
                if listing.implementation
            },
        )

    def describe_operators(self, backend: Any) -> list[OperatorListing]:
        build_listing = resolve_name(f"{__package__}.schemas:build_listing")
        get_dispatch_key = resolve_name(f"{__package__}.devices:get_dispatch_key")
        dispatch_key = get_dispatch_key(self.selection.device)
        return [build_listing(schema, dispatch_key) for schema in backend.list_operators()]

    def read_default_settings(self) -> dict[str, Any]:
        return tomllib.loads(Path(__file__).with_name("settings.toml").read_text("utf-8"))

    def write_reproducer(self, rule_id: str, cases: list[Any]) -> str:
        return format_generic_reproducer(self.selection, rule_id, cases)
