"""The targets of a session: their factories, their fork servers and their identities."""

from collections.abc import Callable, Collection
from contextlib import ExitStack

from msgspec.structs import replace

from opconform.adapters.operator_selection import DEFAULT_RUNTIME, OperatorSelection
from opconform.adapters.targets import ResolvedTarget
from opconform.fuzz.settings import Settings
from opconform.fuzz.workers.fork_server import AdapterError, ForkServer
from opconform.fuzz.workers.requests import IdentifyTarget, ListAlternativeRules, TargetFactory
from opconform.fuzz.workers.worker import Worker
from opconform.reports.errors import UsageError
from opconform.reports.model import TargetInfo
from opconform.reports.render.progress import Progress
from opconform.runner.rule_registry import get_target_rules, load_backend_rules
from opconform.runner.run_files import ListLoadedFiles, OutputGuard, describe_inputs
from opconform.runner.shard_identity import describe_adapter

ProgressCallback = Callable[[Progress], None]
Task = tuple[str, str]
"""The spec of a target, and a rule's id or an operator's name."""


def ignore_progress(progress: Progress) -> None:
    """The `ProgressCallback` of a run without a display."""


class TargetPool:
    """Each mapping is keyed by spec: a target as the user named it, or a selection of operators."""

    def __init__(self, settings: Settings, guard: OutputGuard, exit_stack: ExitStack) -> None:
        """`exit_stack` closes the fork servers."""
        self._settings = settings
        self._guard = guard
        self._exit_stack = exit_stack
        self.factories: dict[str, TargetFactory] = {}
        self.selections: dict[str, OperatorSelection] = {}
        """The selection of each factory that creates an operator backend."""
        self.fork_servers: dict[str, ForkServer] = {}
        self.targets: dict[str, TargetInfo] = {}
        self.alternative_rule_ids: dict[str, list[str]] = {}

    def start_server(self, spec: str) -> None:
        """Start to import `spec` in the background."""
        if spec not in self.fork_servers:
            load_rules = load_backend_rules if spec in self.selections else get_target_rules
            self.fork_servers[spec] = ForkServer(self.factories[spec], load_rules)
            self._exit_stack.callback(self.fork_servers[spec].close)

    def load_targets(self, specs: Collection[str], on_progress: ProgressCallback) -> None:
        """Import `specs` concurrently, and add them to `targets`."""
        pending_specs = [spec for spec in specs if spec not in self.targets]
        for spec in pending_specs:
            self.start_server(spec)
        for spec in pending_specs:
            on_progress(Progress(activity=f"loading {spec}"))
            target = self._identify_target(spec)
            self._check_name_is_unique(target)
            self.targets[spec] = target

    def create_worker(self, spec: str) -> Worker:
        return Worker(self.fork_servers[spec], self._settings)

    def describe_spec(self, spec: str) -> str:
        """Name `spec` in an error message."""
        selection = self.selections.get(spec)
        if not selection:
            return f"the target {spec}"
        if selection.runtime != DEFAULT_RUNTIME:
            return f"the backend {selection.runtime}"
        return " ".join(selection.modules) or "the operators"

    def list_report_targets(self) -> list[TargetInfo]:
        """List the loaded targets in the order given, with one target for each backend."""
        specs = [spec for spec in (*self.factories, *self.targets) if spec in self.targets]
        targets_by_name: dict[str, TargetInfo] = {}
        for spec in dict.fromkeys(specs):
            target = self.targets[spec]
            if earlier := targets_by_name.get(target.name):
                target = replace(
                    earlier,
                    spec=f"{earlier.spec} {target.spec}",
                    libraries=earlier.libraries | target.libraries,
                    implementations=earlier.implementations | target.implementations,
                    operators=f"{earlier.operators} {target.operators}".strip(),
                    configuration=f"{earlier.configuration} {target.configuration}".strip(),
                )
            targets_by_name[target.name] = target
        return [*targets_by_name.values()]

    def _identify_target(self, spec: str) -> TargetInfo:
        try:
            with self.create_worker(spec) as worker:
                name, version, variant = worker.send_query(IdentifyTarget())
                self.alternative_rule_ids[spec] = worker.send_query(ListAlternativeRules())
                if self._guard.has_hard_link:
                    loaded_files = worker.send_query(ListLoadedFiles())
                    self._guard.protect_inputs(describe_inputs(loaded_files))
        except AdapterError as error:
            raise UsageError(f"cannot load {self.describe_spec(spec)}: {error}") from None
        factory = self.factories[spec]
        configuration = ""
        if self._settings.shard[1] > 1 and isinstance(factory, ResolvedTarget):
            configuration = describe_adapter(factory.spec, factory.options)
        return TargetInfo(name or spec, version, spec, variant, "", configuration)

    def _check_name_is_unique(self, target: TargetInfo) -> None:
        selection = self.selections.get(target.spec)
        for other in self.targets.values():
            other_selection = self.selections.get(other.spec)
            is_same_backend = (
                selection and other_selection and selection.runtime == other_selection.runtime
            )
            if other.name == target.name and not is_same_backend:
                raise UsageError(
                    f"{other.spec} and {target.spec} are both named {target.name!r}: "
                    "give one adapter another `name`, or run them separately"
                )
