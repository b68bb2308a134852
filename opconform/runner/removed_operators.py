"""The operators that a baseline records and that their modules no longer register."""

import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from zlib import crc32

from opconform.adapters.operator_selection import (
    ImportedModule,
    ImportSummary,
    OperatorSelection,
    get_namespace,
    matches_operator,
)
from opconform.reports.baseline import OperatorRecord, OperatorSource, TargetBaseline
from opconform.reports.formatting import format_names
from opconform.reports.model import Result
from opconform.runner.options import Options
from opconform.runner.rule_registry import get_all_rules


class OperatorHistory:
    """Detects removed operators, and computes the operator records of an updated baseline.

    Several modules may share a baseline, so each operator is recorded with its sources.
    """

    def __init__(self, options: Options) -> None:
        self._options = options
        self._directory = Path(os.path.realpath(options.baseline or ".")).parent
        self.records: dict[str, OperatorRecord | None] = {}
        """By operator, the record that `--update-baseline` stores. None deletes its entries."""
        self.warnings: list[str] = []

    def compare_with_baseline(
        self,
        baseline: TargetBaseline,
        selection: OperatorSelection,
        imports: ImportSummary,
        rule_ids: Sequence[str],
    ) -> list[Result]:
        """Update `records`, and return a result for each removed operator of this shard."""
        records = {**baseline.operators, **self.records}
        for name, tags in imports.tags.items():
            modules = [module for module in imports.modules if name in module.operators]
            sources = {self._create_source(module) for module in modules}
            if not sources:
                sources.add(OperatorSource(imports.default_source))
            if record := records.get(name):
                sources.update(self._list_other_sources(record, selection, imports))
            self.records[name] = OperatorRecord(sorted(sources), tags)
        namespaces = set(map(get_namespace, imports.tags))
        results, unattributed = [], []
        for name, rule_id in _find_absent_operators(baseline, selection, imports, rule_ids).items():
            if not (record := records.get(name)):
                if name not in records and get_namespace(name) in namespaces:
                    unattributed.append(name)
                continue
            if selection.tags and set(record.tags).isdisjoint(selection.tags):
                continue
            other_sources = self._list_other_sources(record, selection, imports)
            former_sources = [source for source in record.sources if source not in other_sources]
            if former_sources:
                self.records[name] = (
                    OperatorRecord(other_sources, record.tags) if other_sources else None
                )
                results.append(self._create_result(name, rule_id, former_sources))
        if unattributed:
            self.warnings.append(
                f"the baseline has {format_names(unattributed)}, which this run does not register, "
                "and no record of the module: run --update-baseline on that module, or delete the "
                "entries if the operator was removed"
            )
        # Shard by hash, not by index: an update by one shard shortens the list for the next.
        index, count = self._options.shard
        return [
            result for result in results if crc32(result.task_name.encode()) % count == index - 1
        ]

    def _create_source(self, module: ImportedModule) -> OperatorSource:
        if module.is_installed:
            return OperatorSource(module.name)
        return OperatorSource(module.name, os.path.relpath(module.file, self._directory))

    def _list_other_sources(
        self, record: OperatorRecord, selection: OperatorSelection, imports: ImportSummary
    ) -> list[OperatorSource]:
        return [
            source for source in record.sources if not self._is_in_run(source, selection, imports)
        ]

    def _is_in_run(
        self, source: OperatorSource, selection: OperatorSelection, imports: ImportSummary
    ) -> bool:
        """Return whether this run has imported `source`."""
        if source == OperatorSource(imports.default_source):
            return bool(selection.namespaces) or not imports.modules
        matching_modules = [module for module in imports.modules if module.name == source.module]
        if not source.file:
            return bool(matching_modules)
        path = Path(os.path.realpath(self._directory / source.file))
        # `Path.exists` raises `OSError` for a name that is too long.
        if os.path.exists(path):  # noqa: PTH110
            return str(path) in imports.files or any(
                module.is_installed for module in matching_modules
            )
        # A deleted source file belongs to the run on its directory. A library may just be unbuilt.
        directories = {Path(module.file).parent for module in imports.modules}
        return bool(matching_modules) or (path.suffix == ".py" and path.parent in directories)

    def _create_result(self, name: str, rule_id: str, sources: list[OperatorSource]) -> Result:
        is_accepted = self._options.update_baseline
        modules = " or ".join(source.file or source.module for source in sources)
        action = "removed from the baseline" if is_accepted else "accept with --update-baseline"
        return Result(
            target="",
            rule=rule_id,
            subject=name,
            status="unsupported",
            statement=get_all_rules()[rule_id].statement,
            reason=f"{modules} no longer registers {name} ({action})",
            lost=not is_accepted,
        )


def _find_absent_operators(
    baseline: TargetBaseline,
    selection: OperatorSelection,
    imports: ImportSummary,
    rule_ids: Sequence[str],
) -> dict[str, str]:
    """Map each selected, unregistered operator of `baseline` to its first rule in `rule_ids`."""
    recorded_rules = defaultdict(set)
    for title in baseline.rules:
        rule_id, _, name = title.partition(" ")
        if rule_id in rule_ids and name not in imports.registered:
            recorded_rules[name].add(rule_id)
    return {
        name: min(recorded, key=rule_ids.index)
        for name, recorded in recorded_rules.items()
        if not selection.namespaces or get_namespace(name) in selection.namespaces
        if not selection.globs or any(matches_operator(name, glob) for glob in selection.globs)
        if not selection.excludes_operator(name)
    }
