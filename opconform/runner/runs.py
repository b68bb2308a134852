"""Complete runs, which the command line and the Python API share."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from msgspec.structs import replace

from opconform.adapters.operator_selection import OperatorSelection
from opconform.reports.errors import UsageError
from opconform.reports.model import Report, TargetInfo
from opconform.runner.options import Options
from opconform.runner.rule_registry import select_rules, selects_operator_rule
from opconform.runner.session import Session
from opconform.runner.target_pool import ProgressCallback, ignore_progress

if TYPE_CHECKING:
    from opconform.adapters.operator_listing import OperatorListing
    from opconform.runner.operator_settings import OperatorSettings


def run_targets(
    targets: Sequence[str],
    options: Options,
    on_progress: ProgressCallback = ignore_progress,
    inputs: Sequence[str] = (),
) -> Report:
    """Run the selected rules on `targets`. No report may overwrite one of `inputs`."""
    select_rules(options.rule)  # raises for an operator rule, which `run_operators` runs
    with Session(targets, options, inputs) as session:
        with session.save_periodically():
            results = session.run_tasks(session.list_target_tasks(), on_progress)
        return session.write_final_report(results)


def run_operators(
    selection: OperatorSelection,
    operator_settings: "OperatorSettings",
    options: Options,
    on_progress: ProgressCallback = ignore_progress,
    inputs: Sequence[str] = (),
    start_time: float | None = None,
) -> Report:
    """Check the operators of `selection`. No report may overwrite one of `inputs`."""
    with Session(
        None, options, [*selection.input_names, *inputs], start_time=start_time
    ) as session:
        for glob in options.rule:
            if not selects_operator_rule(glob):
                raise UsageError(
                    f"no rule on operators matches {glob!r}: `opconform rules 'ops.*'` lists them"
                )
        tasks = session.add_operators(selection, operator_settings, on_progress)
        if not tasks:
            raise UsageError("this shard has none of the operators: use fewer shards")
        with session.save_periodically():
            results = session.run_tasks(tasks, on_progress)
        return session.write_final_report(results)


def describe_operators(
    selection: OperatorSelection, shard: tuple[int, int] = (1, 1)
) -> tuple[TargetInfo, list["OperatorListing"]]:
    """Describe the backend and the operators of `selection` in `shard`. No example is run."""
    with Session(None, Options(shard=shard, option=selection.options)) as session:
        operators = session.operators.describe_selection(
            replace(selection, examples=(), lists_only=True)
        )
        return session.pool.targets[selection.spec], operators
