"""The reproducer of a call whose result differs from that of the same call on the CPU."""

from collections.abc import Iterator
from functools import partial

from opconform.adapters.torch.ops.plain_script import NotExpressibleError, PlainScript, PlainWriter
from opconform.conformance.ops.buffers import execute_call
from opconform.conformance.ops.deferrals import DEFERRALS
from opconform.conformance.ops.rules.reference import ReferenceCase
from opconform.conformance.ops.specification import get_specification_call
from opconform.fuzz.operators.calls import Call
from opconform.fuzz.operators.cases import OperatorCase
from opconform.fuzz.outcomes import Failed


def list_writers(case: OperatorCase, failure: Failed) -> Iterator[PlainWriter]:
    """Yield the writers for `failure`, or none if `case` is not compared with a specification."""
    is_compared = isinstance(case, ReferenceCase) and case.uses_specification
    if is_compared and failure.kind == "wrong" and failure.what not in DEFERRALS:
        yield partial(_write_comparison, case.call)


def _write_comparison(call: Call, script: PlainScript) -> None:
    result = execute_call(script.backend, get_specification_call(script.backend, call))
    script.define_tensors(call)
    copies = {
        slot: script.define_variable(f"{variable}_cpu", f"{variable}.cpu()")
        if script.operator.may_write(slot[0])
        else f"{variable}.cpu()"
        for slot, variable in script.variables.items()
    }
    statements = [script.format_cpu_call(call, copies), script.format_call(call)]
    expected = [copies[slot] for slot in result.written]
    actual = [script.variables[slot] for slot in result.written]
    if not all(parameter.is_written for parameter in script.operator.results):
        statements = [f"expected = {statements[0]}", f"actual = {statements[1]}"]
        expected, actual = ["expected", *expected], ["actual", *actual]
    if not expected:
        raise NotExpressibleError
    script.add_lines(statements[0])
    script.add_rejectable(statements[1])
    script.add_comparison(call, result, *map(script.format_tuple, (actual, expected)))
