"""Whether an exported program reaches a failure, which running one shows."""

import re
from typing import TYPE_CHECKING

from opconform.adapters.executorch.export import programs
from opconform.adapters.executorch.export.running import ProgramOutcome, run_program
from opconform.adapters.executorch.ops.scenarios import (
    POISON_BYTE,
    compute_expectation,
    find_scenario,
    get_failing_call,
)
from opconform.adapters.executorch.ops.specification import build_arguments
from opconform.adapters.torch.ops.tensors import build_input_tensors
from opconform.conformance.ops.buffers import build_inputs
from opconform.conformance.ops.rules.out import OutCase
from opconform.fuzz.operators.cases import OperatorCase
from opconform.fuzz.outcomes import Failed

if TYPE_CHECKING:
    from opconform.adapters.executorch.ops.backend import ExecuTorchBackend

_MAX_QUOTED_LENGTH = 160
_TIMESTAMP = re.compile(r"^\w [\d:.]+ executorch:")


def describe_reachability(backend: "ExecuTorchBackend", case: OperatorCase, failure: Failed) -> str:
    """Export the call of `case`, run the program, and return `yes: ...`, `no: ...` or why not."""
    call, sources = get_failing_call(case), backend.loaded.sources
    if not (counterpart := backend.loaded.signatures[call.operator].counterpart):
        return "unknown: PyTorch has no such operator to export"
    if problem := programs.find_exporter_problem():
        return f"unknown: {problem}"
    if failure.kind == "hang" or failure.exceeded_memory_limit:
        return "unknown: the call is too expensive to run again"
    tensors = build_input_tensors(build_inputs(call), "cpu")
    args, kwargs = build_arguments(backend.get_schema(call.operator), call, tensors)
    try:
        program = programs.export_call(counterpart, args, kwargs)
    except programs.ExportError as error:
        return f"no: export rejects the call: {str(error)[:_MAX_QUOTED_LENGTH]}"
    program_inputs = programs.collect_tensors(args, kwargs)
    outcome = run_program(sources.package, program, program_inputs, sources.libraries, POISON_BYTE)
    verdict = _describe_outcome(backend, case, failure, outcome)
    if program.required_setting and verdict.startswith("yes"):
        return f"{verdict}, if exported with {program.required_setting}"
    return verdict


def _get_first_error(log: str) -> str:
    """Return the first line of `log`, without the timestamp that would differ between runs."""
    return _TIMESTAMP.sub("", log.strip().partition("\n")[0])[:_MAX_QUOTED_LENGTH]


def _describe_outcome(
    backend: "ExecuTorchBackend", case: OperatorCase, failure: Failed, outcome: ProgramOutcome
) -> str:
    call, log = get_failing_call(case), _get_first_error(outcome.log)
    if outcome.status in ("unavailable", "timeout"):
        return f"unknown: the exported program did not finish: {log or outcome.status}"
    if call.operator not in outcome.kernel_names:
        return f"no: export replaces the kernel by {', '.join(outcome.kernel_names) or 'nothing'}"
    if outcome.status == "error" or outcome.stage == "load":
        return f"no: the exported program fails to {outcome.stage}: {log}"
    if outcome.status != "ok":
        return f"yes: the exported program ends with {outcome.signal_name or 'an exit'}"
    if isinstance(case, OutCase):
        return "no: the exported program has out tensors that fit"
    # A program returns the inputs that it has written before its results.
    expectation = compute_expectation(backend, call)
    written_count = sum(item.is_written for item in backend.get_schema(call.operator).parameters)
    outputs = outcome.outputs[written_count:] or outcome.outputs
    if expectation.is_violated(outputs):
        return "yes: the exported program gives a wrong result, with no error"
    scenario = None if backend.loaded.is_sanitized else find_scenario(backend, case)
    if not scenario:
        return "unknown: the failure needs more than one plain call"
    if scenario.expectation.outputs or failure.is_abort:
        return "no: the exported program gives the right result"
    return "yes: the exported program makes the call, and its memory error goes unnoticed"
