"""Writes a concurrent program as plain PyTorch code, with a copy of the scheduler."""

from pprint import pformat

from opconform.adapters.reproducer_source import build_python_reproducer
from opconform.adapters.torch import runtime_api, runtime_api_steps
from opconform.conformance.dispatch import histories, interleaving
from opconform.conformance.dispatch.concurrent_checks import ConcurrentCheck
from opconform.fuzz.generators.dispatch import concurrent_steps, steps
from opconform.fuzz.outcomes import DIED


def write_concurrent_reproducer(check: ConcurrentCheck, what: str) -> str:
    """Return a program that tries every interleaving of `check`, and fails on a violation."""
    program = check.program
    lines = [
        "def create_steps():",
        "    run = TorchSteps()",
        "    return [",
        *(
            f"        lambda: run.{_format_step(number, step)},"
            for number, step in enumerate(program.steps, 1)
        ),
        "        run.clean_up,",
        "    ]",
        "",
        "",
        "# Each order of the overlapping steps, with the allowed outcomes of all steps.",
        f"explanations = {pformat(check.explanations, width=100, compact=True)}",
        *(["poison_freed_memory()"] if what == DIED else []),
        f"history = find_violation(create_steps, {program.threads}, {program.schedule!r}, "
        "explanations)",
        "assert history is None, (history.outcomes, history.location)",
    ]
    modules = runtime_api, interleaving, histories, runtime_api_steps
    return build_python_reproducer("\n".join(lines), *modules)


def _format_step(number: int, step: concurrent_steps.DispatcherStep) -> str:
    """Return the call of a `TorchSteps` method that performs `step`."""
    method = step.__struct_config__.tag
    if isinstance(step, steps.DefineStep):
        return f"register({number}, 'define', {step.schema.partition('::')[2]!r})"
    if isinstance(step, steps.ReleaseStep | concurrent_steps.CollectStep):
        return f"{method}({step.registration_number})"
    name = step.operator.partition("::")[2]
    if isinstance(step, steps.RegisterStep):
        return f"impl({number}, {name!r}, {step.key!r}, {step.kernel.name!r})"
    return (
        "call_held()" if isinstance(step, concurrent_steps.CallHeldStep) else f"{method}({name!r})"
    )
