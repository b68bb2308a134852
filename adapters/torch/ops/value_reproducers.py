"""The reproducers of the rules on NaN, mutation and aliased outputs."""

from collections.abc import Iterator
from functools import partial

from opconform.adapters.torch.ops.plain_reproducers import write_two_calls
from opconform.adapters.torch.ops.plain_script import NotExpressibleError, PlainScript, PlainWriter
from opconform.conformance.ops.buffers import execute_cached
from opconform.conformance.ops.comparison import format_result_name
from opconform.conformance.ops.contract import ExecutionResult
from opconform.conformance.ops.deferrals import DEFERRALS
from opconform.conformance.ops.probes import format_gradient_name, list_upstream_operands
from opconform.conformance.ops.rules.finite import FiniteCase
from opconform.conformance.ops.rules.mutation import MutationCase
from opconform.conformance.ops.rules.overlap import OverlapCase, list_shared_pairs, separate_tensors
from opconform.conformance.ops.rules.padding import PaddingCase
from opconform.fuzz.operators.calls import Slot, format_slot
from opconform.fuzz.operators.cases import OperatorCase
from opconform.fuzz.outcomes import Failed


def list_writers(case: OperatorCase, failure: Failed) -> Iterator[PlainWriter]:
    """Yield the writers for `failure`, or none if `case` is of another rule."""
    if failure.kind != "wrong" or failure.what in DEFERRALS:
        return
    if isinstance(case, FiniteCase):
        slots = [slot for slot in case.call.operands if format_gradient_name(slot) == failure.what]
        if slots:
            yield partial(_write_finite_gradient, case, slots[0])
        else:
            yield partial(_write_finite_result, case)
    elif isinstance(case, PaddingCase):
        yield partial(_write_padding, case)
    elif isinstance(case, OverlapCase):
        yield partial(_write_overlap, case)
    elif isinstance(case, MutationCase):
        yield partial(_write_mutation, case)


def _format_outputs(script: PlainScript, result: ExecutionResult) -> dict[str, str]:
    """Return an expression for each output by its name, if `result` holds the returned value."""
    expressions = {
        format_result_name(result, output.slot): script.format_result("result", output.slot)
        for output in result.results
    }
    return expressions | {format_slot(slot): script.variables[slot] for slot in result.written}


def _format_finite_assertion(expression: str) -> str:
    # PyTorch has no `isfinite` for some 8-bit floats.
    return f"assert {expression}.double().isfinite().all(), {expression}"


def _write_finite_result(case: FiniteCase, script: PlainScript) -> None:
    result = execute_cached(script.backend, case.call)
    script.define_tensors(case.call)
    script.add_rejectable(*script.list_seeding(result), f"result = {script.format_call(case.call)}")
    script.add_lines(_format_finite_assertion(_format_outputs(script, result)[script.failure.what]))


def _write_finite_gradient(case: FiniteCase, slot: Slot, script: PlainScript) -> None:
    call, result = case.call, execute_cached(script.backend, case.call)
    script.define_tensors(call, gradient_slots=case.list_gradient_slots())
    copies = {written: f"{script.variables[written]}.clone()" for written in result.written}
    statements = [*script.list_seeding(result), f"result = {script.format_call(call, copies)}"]
    terms = [
        f"({script.format_result('result', result.results[index].slot)}.double()"
        f" * {script.define_tensor(('grad_output', -1), operand)}.double()).sum()"
        for index, operand in list_upstream_operands(result).items()
    ]
    script.add_rejectable(*statements, f"({' + '.join(terms)}).backward()")
    script.add_lines(_format_finite_assertion(f"{script.variables[slot]}.grad"))


def _write_padding(case: PaddingCase, script: PlainScript) -> None:
    if not (leak := case.find_leak(script.backend)):
        raise NotExpressibleError
    call, result = case.call, execute_cached(script.backend, case.call)
    script.define_tensors(call)
    variable = script.variables[leak.slot]
    padded = script.define_variable(f"{variable}_with_nan", f"{variable}.clone()")
    script.add_lines(f"{padded}[{', '.join(map(str, leak.element_index)) or '()'}] = torch.nan")
    write_two_calls(script, (call, call), result, {leak.slot: padded})


def _write_overlap(case: OverlapCase, script: PlainScript) -> None:
    call, separate_call = case.call, separate_tensors(case.call)
    script.define_tensors(call)
    shared: dict[Slot, str] = {}
    for pair in list_shared_pairs(script.operator, call):
        variable = script.variables[pair[0]]
        shared |= dict.fromkeys(
            pair, script.define_variable(f"shared_{variable}", f"{variable}.clone()")
        )
        script.variables[pair[1]] = script.define_variable(pair[1][0], f"{variable}.clone()")
    result = execute_cached(script.backend, separate_call)
    write_two_calls(script, (separate_call, separate_call), result, shared)


def _write_mutation(case: MutationCase, script: PlainScript) -> None:
    names, _ = case.find_unwritten_arguments(script.backend)
    if not names:
        raise NotExpressibleError
    call, slot = next(
        (call, slot)
        for call in (case.call, *case.other_calls)
        for slot, operand in call.operands.items()
        if slot[0] in names and operand.numel
    )
    script.define_tensors(call)
    variable = script.variables[slot]
    original = script.define_variable("original", f"{variable}.tolist()")
    script.add_rejectable(script.format_call(call))
    position = [parameter.name for parameter in script.operator.parameters].index(slot[0])
    script.add_lines(
        f"if op._schema.arguments[{position}].is_write:",
        f"    assert {variable}.tolist() != {original}, 'mutable, but not written'",
    )
