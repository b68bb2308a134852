"""Finds an operator backend through the target registry: built in, third-party or served."""

from collections.abc import Callable
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, Protocol

from msgspec import Struct

from opconform.adapters.checked_backend import CheckedBackend
from opconform.adapters.operator_listing import MISSING_FAKE_KERNELS, OperatorListing, format_schema
from opconform.adapters.operator_selection import ImportSummary, OperatorSelection
from opconform.adapters.targets import (
    BUILT_IN_TARGETS,
    EXEC_PREFIX,
    ResolvedTarget,
    resolve_targets,
)
from opconform.adapters.wire.backend_methods import get_backend_methods
from opconform.fuzz.workers.requests import TargetFactory, WorkerContext
from opconform.reports.errors import UsageError


class BackendFactory(TargetFactory, Protocol):
    """The factory of one backend for one selection of operators. It is pickled."""

    @property
    def selection(self) -> OperatorSelection: ...

    def validate_selection(self) -> None:
        """Raise `UsageError` if this backend cannot take `selection`."""

    def summarize_imports(self, backend: Any) -> ImportSummary:
        """Describe the operators that `backend` has loaded. This runs in a worker."""

    def describe_operators(self, backend: Any) -> list[OperatorListing]:
        """Describe the selected operators of `backend` without a call. This runs in a worker."""

    def read_default_settings(self) -> dict[str, Any]:
        """Return the default tables of `[tool.opconform.operators]`."""


class DescribeImports(Struct):
    """A worker request for the `ImportSummary` of its backend."""

    factory: BackendFactory

    def run(self, context: WorkerContext) -> ImportSummary:
        return self.factory.summarize_imports(context.target)


class DescribeOperators(Struct):
    """A worker request for the `OperatorListing` of each selected operator of its backend."""

    factory: BackendFactory

    def run(self, context: WorkerContext) -> list[OperatorListing]:
        return self.factory.describe_operators(context.target)


class AdapterBackendFactory(Struct, frozen=True):
    """The factory of a third party's backend, which is a Python adapter or a wire server."""

    selection: OperatorSelection
    target: ResolvedTarget

    def validate_selection(self) -> None:
        selection = self.selection
        if selection.tags:
            raise UsageError(f"the operators of {selection.runtime} have no tags: use --op")
        if selection.examples:
            raise UsageError(
                f"{selection.runtime} cannot take --examples: implement list_examples in it"
            )
        if selection.runtime.startswith(EXEC_PREFIX) and self._get_selection_keywords():
            raise UsageError("an exec: runtime takes no SOURCE or --device: add it to the command")

    def get_environment(self) -> dict[str, str]:
        return {}

    def import_target(self) -> Callable[[], CheckedBackend]:
        import ml_dtypes  # noqa: F401  (slow, so it is imported once and not by each worker)

        create_adapter = self.target.import_adapter(**self._get_selection_keywords())
        return lambda: CheckedBackend(create_adapter(), self.selection)

    def summarize_imports(self, backend: CheckedBackend) -> ImportSummary:
        return summarize_backend(
            backend, backend.name, backend.registered_operators, self.selection
        )

    def describe_operators(self, backend: CheckedBackend) -> list[OperatorListing]:
        can_run_fake, can_differentiate = (
            hasattr(backend, method) for method in ("execute_fake", "differentiate")
        )
        return [
            OperatorListing(
                name=schema.name,
                schema=format_schema(schema),
                unsupported_reason=schema.unsupported_reason,
                has_fake_kernel=can_run_fake and schema.fake_kernel not in MISSING_FAKE_KERNELS,
                has_backward=can_differentiate and schema.has_autograd_kernel,
            )
            for schema in backend.list_operators()
        ]

    def read_default_settings(self) -> dict[str, Any]:
        return {}

    def write_reproducer(self, rule_id: str, cases: list[Any]) -> str:
        return format_generic_reproducer(self.selection, rule_id, cases)

    def _get_selection_keywords(self) -> dict[str, Any]:
        """Return the adapter's arguments `sources` and `device`, each only if it was given."""
        keywords: dict[str, Any] = {}
        if self.selection.modules:
            keywords["sources"] = self.selection.modules
        if self.selection.device != "cpu":
            keywords["device"] = self.selection.device
        return keywords


def create_backend_factory(selection: OperatorSelection, scratch_directory: str) -> BackendFactory:
    """Look up `selection.runtime`. A built-in backend runs its operators in `scratch_directory`."""
    runtime = selection.runtime
    built_in = BUILT_IN_TARGETS.get(runtime)
    if built_in and not built_in.backend_factory:
        names = [name for name, target in BUILT_IN_TARGETS.items() if target.backend_factory]
        raise UsageError(
            f"the target {runtime} has no operator backend: --runtime takes {', '.join(names)}, "
            "module:Name, file.py[:Name] or exec:COMMAND"
        )
    backend_keys = built_in.backend_options if built_in else ()
    options = tuple(option for option in selection.options if option[0] not in backend_keys)
    target = resolve_targets([runtime], options)[runtime]
    if not (built_in and built_in.backend_factory):
        return AdapterBackendFactory(selection, target)
    factory: BackendFactory = resolve_name(built_in.backend_factory)(selection, scratch_directory)
    return factory


def add_backend_methods(served_target: Any, adapter: Any, spec: str) -> None:
    """Give `served_target` the validated operator-backend methods of `adapter`."""
    backend = CheckedBackend(adapter, OperatorSelection(runtime=spec))
    for name in get_backend_methods():
        setattr(served_target, name, getattr(backend, name, None))


def summarize_backend(
    backend: Any, target_name: str, registered: frozenset[str], selection: OperatorSelection
) -> ImportSummary:
    """Return the summary of a `backend` that does not attribute its operators to modules."""
    source_names = sorted(Path(module).name for module in selection.modules)
    return ImportSummary(
        modules=[],
        registered=registered,
        files=frozenset(),
        tags={schema.name: [] for schema in backend.list_operators()},
        default_source=" ".join([target_name, *source_names]),
    )


def format_generic_reproducer(selection: OperatorSelection, rule_id: str, cases: list[Any]) -> str:
    """Return a reproducer that runs `cases` through opconform, for a backend that writes none."""
    arguments = [repr(selection.runtime), repr(rule_id), "cases", repr(dict(selection.options))]
    if selection.modules:
        arguments.append(f"sources={list(selection.modules)!r}")
    if selection.device != "cpu":
        arguments.append(f"device={selection.device!r}")
    if selection.reference:
        arguments.append(f"reference={selection.reference!r}")
    return f"import opconform\n\ncases = {cases!r}\nopconform.check_cases({', '.join(arguments)})\n"
