"""Reproducers without helpers, for the rules that make eager calls and compare their results."""

import re
from collections.abc import Sequence

from opconform.adapters.torch.ops.devices import list_synchronization_lines
from opconform.adapters.torch.ops.plain_script import NotExpressibleError, PlainScript
from opconform.conformance.ops.buffers import (
    ALL_ARGUMENTS,
    build_inputs,
    execute_cached,
    get_storage_owner,
    has_changed_elements,
)
from opconform.conformance.ops.contract import ExecutionResult, OutputValue
from opconform.conformance.ops.execution import Execution
from opconform.conformance.ops.rules import schema
from opconform.conformance.ops.rules.dim import DimCase
from opconform.conformance.ops.rules.layout import LayoutCase
from opconform.fuzz.operators.calls import Call, Slot

_BUILTIN_ERROR = re.compile(
    r"(Attribute|Name|UnboundLocal|Import|ModuleNotFound|Syntax|Recursion|Memory|Type|Lookup|Key"
    r"|Index|Arithmetic|ZeroDivision|Overflow)Error\b"
)


def write_call(call: Call, script: PlainScript) -> None:
    """Write `call` alone, for a crash, a hang, or an error that is not a clean rejection."""
    script.define_tensors(call)
    statement, failure = script.format_call(call), script.failure
    if error := _BUILTIN_ERROR.match(failure.actual):
        script.add_lines("try:", f"    {statement}", f"except {error[0]}:", "    raise")
        script.add_lines("except Exception as error:", "    print('rejected:', error)")
    elif failure.exceeded_memory_limit and (limit := re.search(r"(\d+) MB", failure.actual)):
        peak = "resource.getrusage(resource.RUSAGE_SELF).ru_maxrss"
        initial_peak = script.define_variable("initial_peak_kb", peak)
        script.add_suppressed(statement)
        script.add_lines(f"assert {peak} - {initial_peak} < {limit[1]} * 1024, 'excessive memory'")
    else:
        script.add_suppressed(statement)
        script.add_lines(*list_synchronization_lines(script.arguments.device))


def write_two_calls(
    script: PlainScript,
    calls: tuple[Call, Call],
    result: ExecutionResult,
    overrides: dict[Slot, str] | None = None,
    between: Sequence[str] = (),
) -> None:
    """Compare two `calls` on the variables of `script`, of which the first gives `result`.

    The second takes the variables in `overrides` instead, and follows the statements `between`.
    """
    overrides, inputs = dict(overrides or {}), build_inputs(calls[0])
    for slot, operand in calls[1].operands.items():
        is_mutated = slot in result.written or (
            slot in result.images
            and len(result.images[slot]) == len(inputs[slot].image)
            and has_changed_elements(inputs[slot], result.images[slot])
        )
        if is_mutated and slot not in overrides:
            variable = script.variables[slot]
            copy = script.format_copy(variable, operand)
            overrides[slot] = script.define_variable(f"{variable}_copy", copy)
    statements = [script.format_call(calls[0]), script.format_call(calls[1], overrides)]
    expected = [script.variables[slot] for slot in result.written]
    actual = [overrides[slot] for slot in result.written]
    if script.operator.results:
        statements = [f"expected = {statements[0]}", f"actual = {statements[1]}"]
        expected, actual = ["expected", *expected], ["actual", *actual]
    if not expected:
        raise NotExpressibleError
    seeding = script.list_seeding(result)
    script.add_rejectable(*seeding, statements[0], *between, *seeding, statements[1])
    script.add_comparison(
        calls[0], result, script.format_tuple(actual), script.format_tuple(expected)
    )


def write_layout(case: LayoutCase, script: PlainScript) -> None:
    call = case.call
    if any(get_storage_owner(call, slot) for slot in call.operands):
        _write_shared_storage(case, script)
        return
    operands = {
        slot: operand
        for slot, operand in call.operands.items()
        if operand.layout and case.argument in (ALL_ARGUMENTS, slot[0])
    }
    script.define_tensors(call, contiguous_slots=operands)
    overrides = {}
    for slot, operand in operands.items():
        variable = script.variables[slot]
        copy = script.format_copy(variable, operand)
        overrides[slot] = script.define_variable(f"strided_{variable}", copy)
    result = Execution(script.backend, call, case.argument).run()
    write_two_calls(script, (call, call), result, overrides)


def _write_shared_storage(case: LayoutCase, script: PlainScript) -> None:
    call = case.call
    script.define_tensors(call)
    shared = {
        slot: script.variables[slot] for slot in call.operands if get_storage_owner(call, slot)
    }
    script.variables |= {slot: f"{variable}.clone()" for slot, variable in shared.items()}
    result = Execution(script.backend, call, case.argument).run()
    write_two_calls(script, (call, call), result, shared)


def write_dim(case: DimCase, script: PlainScript) -> None:
    equivalent_call = case.find_equivalent_call(script.backend)
    result = execute_cached(script.backend, equivalent_call)
    script.define_tensors(case.call)
    write_two_calls(script, (equivalent_call, case.call), result)


def write_repetition(call: Call, script: PlainScript) -> None:
    """Write `call` twice, for an operator whose identical calls give different results."""
    script.define_tensors(call)
    write_two_calls(script, (call, call), execute_cached(script.backend, call))


def write_mutation(call: Call, script: PlainScript) -> None:
    """Assert that `call` leaves unchanged the argument that the failure names."""
    name = script.failure.what.rpartition(" ")[2]
    script.define_tensors(call)
    variables = [variable for slot, variable in script.variables.items() if slot[0] == name]
    copies = script.format_tuple([f"{variable}.clone()" for variable in variables])
    original = script.define_variable("original", copies)
    script.add_suppressed(script.format_call(call))
    arguments = f"{script.format_tuple(variables)}, {original}, rtol=0, atol=0, equal_nan=True"
    script.add_lines(f"torch.testing.assert_close({arguments})")


def write_result_check(call: Call, script: PlainScript) -> None:
    """Assert what the schema declares about the first result of `call` that violates it."""
    result = execute_cached(script.backend, call)
    script.define_tensors(call)
    if result.rejection:  # the runtime raises an error for the types of the results
        script.add_lines(script.format_call(call))
        return
    assertions = (_format_result_assertion(script, output) for output in result.results)
    if not (assertion := next(filter(None, assertions), None)):
        raise NotExpressibleError
    script.add_rejectable(f"result = {script.format_call(call)}")
    script.add_lines(f"assert {assertion}")


def _format_result_assertion(script: PlainScript, output: OutputValue) -> str | None:
    """Return the operands of an `assert` that `output` fails, in the aspect that has failed."""
    what, operator, variables = script.failure.what, script.operator, script.variables
    declared, result = operator.results[output.slot[0]], script.format_result("result", output.slot)
    storage = f"{result}.untyped_storage()"
    if what == schema.RESULT_TYPES and output.kind == "None" and not declared.is_optional:
        return f"{result} is not None"
    if what == schema.NEGATIVE_SIZE and any(size and size < 0 for size in output.sizes):
        return f"all(size >= 0 for size in {result}.shape), {result}.shape"
    if what == schema.RETURNED_INPUT and (slot := output.identical_argument):
        is_written = operator.get_parameter(slot[0]).is_written
        return None if is_written else f"{result} is not {variables[slot]}, 'expected a view'"
    if what == schema.WRITTEN_RESULT and declared.is_written and not output.aliased_arguments:
        for (name, _), variable in variables.items():
            if operator.get_parameter(name).aliases == declared.aliases:
                return f"{storage} is {variable}.untyped_storage(), 'the schema declares an alias'"
    if what == schema.ALIASING:
        slots, result_slots = schema.list_undeclared_aliases(operator, output)
        aliases = [variables[slot] for slot in slots]
        aliases += [script.format_result("result", slot) for slot in result_slots]
        if aliases:
            return f"{storage} is not {aliases[0]}.untyped_storage(), 'undeclared alias'"
    return None
