"""Turns selections of operators into tasks: one for each operator, and for each removed one."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from functools import partial
from tempfile import TemporaryDirectory
from time import time
from typing import TYPE_CHECKING, TypeVar

from msgspec.structs import replace

from opconform.adapters.operator_selection import DEFAULT_RUNTIME, ImportSummary, OperatorSelection
from opconform.fuzz.engine.tasks import SearchTask
from opconform.fuzz.settings import Settings
from opconform.fuzz.workers.fork_server import AdapterError, ForkServer
from opconform.fuzz.workers.worker import Worker
from opconform.reports.baseline import Baseline, BaselineEntry, TargetBaseline
from opconform.reports.errors import UsageError
from opconform.reports.model import Result
from opconform.runner.options import Options
from opconform.runner.removed_operators import OperatorHistory
from opconform.runner.rule_registry import get_all_rules, is_operator_rule, select_rules
from opconform.runner.run_files import ListLoadedFiles
from opconform.runner.shard_identity import (
    describe_adapter,
    describe_operator_settings,
    describe_operators,
)
from opconform.runner.target_pool import ProgressCallback, TargetPool, Task, ignore_progress

# The modules for operators are slow to import, so `opconform run` does not import them.
if TYPE_CHECKING:
    from opconform.adapters.backends import BackendFactory
    from opconform.adapters.operator_listing import OperatorListing
    from opconform.fuzz.operators.calls import Call, OperatorSchema
    from opconform.runner.operator_settings import OperatorSettings

StoredEntries = Mapping[str, Sequence[BaselineEntry]]
"""The entries of a baseline or a replay, by the title of their result."""
SearchFactory = Callable[[Settings, StoredEntries, bool], SearchTask]
OperatorT = TypeVar("OperatorT", "OperatorSchema", "OperatorListing")


class OperatorTasks:
    def __init__(
        self,
        options: Options,
        settings: Settings,
        baseline: Baseline,
        pool: TargetPool,
        exit_stack: ExitStack,
    ) -> None:
        """`exit_stack` deletes the scratch directories."""
        self._options = options
        self._settings = settings
        self._baseline = baseline
        self._pool = pool
        self._exit_stack = exit_stack
        self._factories: dict[str, BackendFactory] = {}
        self._operator_names: list[str] = []
        self.history = OperatorHistory(options)
        self.search_factories: dict[Task, SearchFactory] = {}
        self.fixed_results: dict[Task, list[Result]] = {}
        """The results of each operator that cannot run: it was removed, or it has no kernel."""
        self.sampled_tasks: set[Task] = set()
        """The operators with so few calls that the seed decides which rules have a case."""
        self.warnings: list[str] = []

    def add_backend(self, selection: OperatorSelection) -> "BackendFactory":
        """Add the backend of `selection` to the pool, without importing it."""
        spec = selection.spec
        if spec not in self._factories:
            self._pool.factories[spec] = self._factories[spec] = self._create_factory(selection)
            self._pool.selections[spec] = selection
        if self._pool.selections[spec].options != selection.options:
            raise UsageError(
                f"{spec} is selected twice with different options: run each separately"
            )
        return self._factories[spec]

    def add_selection(
        self,
        selection: OperatorSelection,
        operator_settings: "OperatorSettings",
        on_progress: ProgressCallback,
    ) -> list[Task]:
        """Import the operators of `selection`, and return the tasks of this shard."""
        selection.check_files()
        factory = self.add_backend(selection)
        factory.validate_selection()
        operator_settings.add_defaults(factory.read_default_settings())
        rule_ids = self._select_rule_ids()
        spec, start_time = selection.spec, time()
        self._pool.start_server(spec)  # its imports run at the same time as these
        from opconform.conformance.ops.results import build_unsupported_results
        from opconform.conformance.ops.saved_run import create_operator_task

        self._pool.load_targets([spec], on_progress)
        imports, operators, examples = self._query_backend(factory)
        targets = self._pool.targets
        targets[spec] = replace(
            targets[spec], libraries=imports.libraries, implementations=imports.implementations
        )
        names = [operator.name for operator in operators]
        self._operator_names += names
        limits = {operator.name: operator_settings.get_limits(operator) for operator in operators}
        fingerprints = self._compute_fingerprints(selection, imports, names, start_time)
        for operator in operators:
            if operator.unsupported_reason:
                self.fixed_results[spec, operator.name] = build_unsupported_results(
                    operator, limits[operator.name], rule_ids
                )
                continue
            if operator.default_call_count:
                self.sampled_tasks.add((spec, operator.name))
            calls = [call for call in examples if call.operator == operator.name]
            fingerprint = fingerprints.get(operator.name, "")
            self.search_factories[spec, operator.name] = partial(
                create_operator_task, operator, limits[operator.name], calls, rule_ids, fingerprint
            )
        if self._settings.shard[1] > 1:
            self._record_shard_identity(selection, imports, limits)
        removed_names = self._find_removed_operators(selection, imports, rule_ids)
        self._operator_names += filter(selection.excludes_operator, imports.registered)
        unused_tables = operator_settings.find_unused_tables(
            self._operator_names, imports.registered, imports.closed_namespaces
        )
        self.warnings = [*unused_tables, *self.history.warnings]
        shard_names = [operator.name for operator in self._select_shard(operators)]
        return [(spec, name) for name in (*shard_names, *removed_names)]

    def _compute_fingerprints(
        self,
        selection: OperatorSelection,
        imports: ImportSummary,
        names: list[str],
        start_time: float,
    ) -> dict[str, str]:
        """Return the fingerprints of the operators `names`, or none if the run must be in full."""
        from opconform.runner.code_fingerprints import compute_fingerprints

        settings = self._settings
        has_size = settings.case_count is not None or settings.time_limit or settings.is_recording
        # The code of another runtime or of a device may be outside the worker's process.
        is_local = selection.runtime == DEFAULT_RUNTIME and selection.device == "cpu"
        if has_size or not (settings.corpus_directory and is_local):
            return {}
        with self._pool.create_worker(selection.spec) as worker:
            loaded_files = worker.send_query(ListLoadedFiles())
        fingerprints = compute_fingerprints(names, imports, loaded_files, start_time)
        return {name: f"{digest} {selection.reference}" for name, digest in fingerprints.items()}

    def describe_selection(self, selection: OperatorSelection) -> list["OperatorListing"]:
        """Import the operators of `selection`, and describe those of this shard without a call."""
        from opconform.adapters.backends import DescribeImports, DescribeOperators

        selection.check_files()
        factory, spec = self.add_backend(selection), selection.spec
        factory.validate_selection()
        self._pool.load_targets([spec], ignore_progress)
        try:
            with self._pool.create_worker(spec) as worker:
                imports = worker.send_query(DescribeImports(factory))
                operators = worker.send_query(DescribeOperators(factory))
        except AdapterError as error:
            raise UsageError(f"cannot load {self._pool.describe_spec(spec)}: {error}") from None
        self._pool.targets[spec] = replace(self._pool.targets[spec], libraries=imports.libraries)
        return self._select_shard(operators)

    def _select_shard(self, operators: Sequence[OperatorT]) -> list[OperatorT]:
        """Return the `operators` of this shard. Those that can run are divided evenly."""
        shard_number, shard_count = self._settings.shard
        ordered = sorted(operators, key=lambda operator: bool(operator.unsupported_reason))
        names = {operator.name for operator in ordered[shard_number - 1 :: shard_count]}
        return [operator for operator in operators if operator.name in names]

    def _create_factory(self, selection: OperatorSelection) -> "BackendFactory":
        from opconform.adapters.backends import create_backend_factory

        scratch_directory = TemporaryDirectory(prefix="opconform-", ignore_cleanup_errors=True)
        return create_backend_factory(selection, self._exit_stack.enter_context(scratch_directory))

    def _select_rule_ids(self) -> list[str]:
        rules = select_rules(self._options.rule, get_all_rules())
        if not (rule_ids := [rule.id for rule in rules if is_operator_rule(rule.id)]):
            raise UsageError(
                "none of those rules is on operators: `opconform rules 'ops.*'` lists them"
            )
        return rule_ids

    def _query_backend(
        self, factory: "BackendFactory"
    ) -> tuple[ImportSummary, list["OperatorSchema"], list["Call"]]:
        """Return the imports, the selected operators and the examples of `factory`'s backend."""
        from opconform.adapters.backends import DescribeImports
        from opconform.conformance.ops.requests import ListOperators

        spec = factory.selection.spec
        error_prefix = f"cannot load {self._pool.describe_spec(spec)}"
        try:
            with self._pool.create_worker(spec) as worker:
                imports = worker.send_query(DescribeImports(factory))
                error_prefix = "cannot read the examples"
                operators, examples = worker.send_query(ListOperators())
        except AdapterError as error:
            raise UsageError(f"{error_prefix}: {error}") from None
        return self._check_module_registrations(factory.selection, imports), operators, examples

    def _check_module_registrations(
        self, selection: OperatorSelection, imports: ImportSummary
    ) -> ImportSummary:
        """Raise `UsageError` for a module without operators, and return the completed `imports`.

        A module whose import added nothing may share its operators with an earlier module, so it
        is imported again, alone, in a new process.
        """
        from opconform.adapters.backends import DescribeImports

        if selection.namespaces:
            return imports
        modules = list(imports.modules)
        for index, module in enumerate(modules):
            if module.has_registrations:
                continue
            factory = self._create_factory(
                replace(
                    selection,
                    modules=(module.argument,),
                    globs=(),
                    excluded_globs=(),
                    tags=(),
                    examples=(),
                    reference="",
                )
            )
            fork_server = ForkServer(factory, get_all_rules)
            try:
                with closing(fork_server), Worker(fork_server, self._settings) as worker:
                    (modules[index],) = worker.send_query(DescribeImports(factory)).modules
            except AdapterError as error:
                raise UsageError(f"cannot load {module.argument}: {error}") from None
        return replace(imports, modules=modules)

    def _record_shard_identity(
        self, selection: OperatorSelection, imports: ImportSummary, limits: Mapping[str, object]
    ) -> None:
        """Store what all shards must share. `limits` has each selected operator, in order."""
        configuration = describe_operator_settings(selection, [*limits.values()])
        if selection.runtime != DEFAULT_RUNTIME:
            adapter = describe_adapter(selection.runtime, selection.options)
            configuration = f"{adapter} as {imports.default_source}, {configuration}"
        targets = self._pool.targets
        targets[selection.spec] = replace(
            targets[selection.spec],
            operators=describe_operators(imports.modules, [*limits]),
            configuration=configuration,
        )

    def _find_removed_operators(
        self, selection: OperatorSelection, imports: ImportSummary, rule_ids: Sequence[str]
    ) -> list[str]:
        """Add the removed operators of this shard to `fixed_results`, and return their names."""
        # The built-in baseline describes one release, whose operators another may lack.
        if self._options.baseline in (None, "builtin"):
            return []
        baseline_name = self._pool.targets[selection.spec].baseline_name
        baseline = self._baseline.baselines.get(baseline_name, TargetBaseline("", {}))
        results = self.history.compare_with_baseline(baseline, selection, imports, rule_ids)
        self.fixed_results |= {(selection.spec, result.task_name): [result] for result in results}
        return [result.task_name for result in results]
