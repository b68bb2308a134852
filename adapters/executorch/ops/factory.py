"""The factory of the ExecuTorch backend. Only a child process imports PyTorch or loads kernels."""

import tomllib
from collections.abc import Callable
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from msgspec import Struct

from opconform.adapters.backends import format_generic_reproducer, summarize_backend
from opconform.adapters.executorch.package import get_worker_environment
from opconform.adapters.heap_check import get_allocator_environment
from opconform.adapters.operator_listing import OperatorListing
from opconform.adapters.operator_selection import ImportSummary, OperatorSelection
from opconform.adapters.targets import BUILT_IN_TARGETS
from opconform.reports.errors import UsageError

TARGET_NAME = "executorch.ops"
_ASSERTION_SETTINGS = ("crash", "reject")


class ExecuTorchBackendFactory(Struct, frozen=True):
    selection: OperatorSelection
    scratch_directory: str

    @property
    def rejects_by_assertion(self) -> bool:
        return dict(self.selection.options).get("assertions") == "reject"

    def validate_selection(self) -> None:
        selection, torch = self.selection, BUILT_IN_TARGETS["torch"]
        if not torch.is_installed:
            raise UsageError(
                f"ExecuTorch's kernels are compared with PyTorch's: run `{torch.install_command}`"
            )
        setting = dict(selection.options).get("assertions", "crash")
        if setting not in _ASSERTION_SETTINGS:
            raise UsageError(f"-o assertions takes crash or reject, not {setting!r}")
        unsupported_flags = {
            "--tag": selection.tags,
            "--device": selection.device != "cpu",
            "--reference": selection.reference,
        }
        for flag, is_given in unsupported_flags.items():
            if is_given:
                raise UsageError(f"--runtime executorch does not take {flag}")

    def get_environment(self) -> dict[str, str]:
        # With the heap check, an overflow in ATen ends its own call, and no kernel is blamed.
        sanitizer_environment = get_worker_environment(dict(self.selection.options))
        return sanitizer_environment or get_allocator_environment()

    def import_target(self) -> Callable[[], Any]:
        loader: Callable[[], Any] = resolve_name(f"{__package__}.loader:BackendLoader")(self)
        return loader

    def summarize_imports(self, backend: Any) -> ImportSummary:
        registered = frozenset(backend.loaded.registered_names)
        return summarize_backend(backend, TARGET_NAME, registered, self.selection)

    def describe_operators(self, backend: Any) -> list[OperatorListing]:
        signatures = backend.loaded.signatures
        return [
            OperatorListing(
                name=schema.name,
                schema=signatures[schema.name].text if schema.name in signatures else schema.name,
                unsupported_reason=schema.unsupported_reason,
                has_fake_kernel=False,
                has_backward=False,
            )
            for schema in backend.list_operators()
        ]

    def read_default_settings(self) -> dict[str, Any]:
        return tomllib.loads(Path(__file__).with_name("settings.toml").read_text("utf-8"))

    def write_reproducer(self, rule_id: str, cases: list[Any]) -> str:
        return format_generic_reproducer(self.selection, rule_id, cases)
