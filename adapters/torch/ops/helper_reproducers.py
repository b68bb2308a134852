"""The general reproducer of each rule, which copies helpers to repeat the rule's own check."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from opconform.adapters.torch.ops.autograd_reproducers import (
    write_autograd,
    write_fake,
    write_gradient,
    write_trace,
)
from opconform.adapters.torch.ops.reproducer_context import NO_POISON, ReproducerContext
from opconform.conformance.ops.buffers import ALL_ARGUMENTS, execute_cached, get_storage_owner
from opconform.conformance.ops.deferrals import FAKE_KERNEL, READS_POISON, VARIES
from opconform.conformance.ops.rules import memory, schema, signature
from opconform.conformance.ops.rules.autograd import AutogradCase
from opconform.conformance.ops.rules.dim import DimCase
from opconform.conformance.ops.rules.fake import FakeCase
from opconform.conformance.ops.rules.gradient import GradientCase
from opconform.conformance.ops.rules.layout import ACCIDENTAL_ERROR, LayoutCase
from opconform.conformance.ops.rules.repeatable import RepeatCase
from opconform.conformance.ops.rules.survives import SurvivalCase
from opconform.conformance.ops.rules.trace import TraceCase
from opconform.fuzz.operators.calls import Call, Operand, Slot
from opconform.fuzz.operators.cases import OperatorCase
from opconform.fuzz.operators.corpus import make_contiguous
from opconform.fuzz.workers.forked import can_fork

_LAYOUT_POISON = 0xA5
_DEFECTS = "(RecursionError, AttributeError, NameError, ImportError, SyntaxError)"
_ACCIDENTAL_ERRORS = (
    "(AttributeError, NameError, ImportError, TypeError, LookupError, ArithmeticError)"
)


def write_with_helpers(context: ReproducerContext, case: OperatorCase) -> list[str]:
    """Return the lines that check `case`, or none if its failure has no writer here."""
    if type(case) not in _WRITERS or context.what == memory.PAGE_ACCESS:
        return []
    return list(_write_check(context, case))


def _write_check(context: ReproducerContext, case: OperatorCase) -> Iterator[str]:
    if context.what in (VARIES, READS_POISON):
        return _write_variation(context, case)
    if context.what == ACCIDENTAL_ERROR:
        return _write_call(context, case, _ACCIDENTAL_ERRORS)
    if context.what == FAKE_KERNEL:
        return write_fake(context, FakeCase(case.call, is_symbolic=True))
    return _WRITERS[type(case)](context, case)


def _write_call(
    context: ReproducerContext, case: OperatorCase, failing_errors: str = _DEFECTS
) -> Iterator[str]:
    """Write a call that may raise any error but `failing_errors`."""
    yield f"try:\n    op({context.arguments.format_arguments(case.call)})"
    yield f"except {failing_errors}:\n    raise"
    yield "except Exception as error:\n    print('rejected:', error)"


def _write_redzone_check(context: ReproducerContext, call: Call, poison: int) -> Iterator[str]:
    yield from context.arguments.write_assignments(call, poison)
    yield context.format_call(call, context.arguments.declare_variable)
    yield f"assert_redzones_intact({context.format_variables(call)}, poison={poison:#x})"


def _write_layout(context: ReproducerContext, case: LayoutCase) -> Iterator[str]:
    call, arguments = case.call, context.arguments
    if context.what == memory.OUT_OF_BOUNDS_WRITE:
        yield from _write_redzone_check(context, call, _LAYOUT_POISON)
        return
    owners = {slot: owner for slot in call.operands if (owner := get_storage_owner(call, slot))}

    def format_contiguous(slot: Slot, operand: Operand) -> str:
        is_contiguous = case.argument in (ALL_ARGUMENTS, slot[0])
        slot = owners.get(slot, slot)
        return arguments.format_new_tensor(slot, call.operands[slot], is_contiguous)

    def format_actual(slot: Slot, operand: Operand) -> str:
        if slot in owners or slot in owners.values():
            slot = owners.get(slot, slot)
            return arguments.declare_variable(slot, call.operands[slot])
        return arguments.format_new_tensor(slot, operand)

    yield f"expected = {context.format_call(call, format_contiguous)}"
    yield f"actual = {context.format_call(call, format_actual)}"
    yield context.format_comparison(make_contiguous(call))


def _write_dim(context: ReproducerContext, case: DimCase) -> Iterator[str]:
    if context.is_fatal:
        yield from map(context.format_suppressed_call, case.list_probed_calls())
        return
    yield f"expected = {context.format_call(case.find_equivalent_call(context.backend))}"
    yield f"actual = {context.format_call(case.call)}"
    yield context.format_comparison(case.call)


def _write_memory(context: ReproducerContext, case: memory.MemoryCase) -> Iterator[str]:
    call, what, arguments = case.call, context.what, context.arguments
    if what == memory.OUT_OF_BOUNDS_WRITE:
        yield from _write_redzone_check(context, call, case.poison)
    elif what == memory.ALLOCATION_OVERFLOW:
        kernel_arguments = f"op, {context.dispatch_key!r}, {arguments.format_arguments(call)}"
        yield f"mode = RedzoneMode({case.poison:#x})\nwith contextlib.suppress(Exception):"
        yield f"    mode.call_kernel({kernel_arguments})"
        yield "assert not mode.find_overflow(), f'it wrote outside a new {mode.find_overflow()}'"
    else:
        for variable, poison in (("expected", 0), ("actual", case.poison)):
            redzone_poison = NO_POISON if what == memory.UNINITIALISED_READ else poison
            format_operand = partial(arguments.format_new_tensor, poison=redzone_poison)
            assignment = f"{variable} = {context.format_call(call, format_operand)}"
            if what == memory.OUT_OF_BOUNDS_READ:
                yield assignment
            else:
                yield f"with poison_allocations({poison:#x}):\n    {assignment}"
        yield context.format_comparison(call)


def _write_schema(context: ReproducerContext, case: schema.SchemaCase) -> Iterator[str]:
    call, what, arguments = case.call, context.what, context.arguments
    yield from arguments.write_assignments(call)
    plain_call = f"op({arguments.format_arguments(call, arguments.declare_variable)})"
    checked_call = context.format_call(call, arguments.declare_variable)
    if what.startswith(schema.MUTATION):
        tensors = f"[{context.format_variables(call, what.rpartition(' ')[2])}]"
        yield f"expected = [(x.clone(), x.stride()) for x in {tensors}]"
        yield checked_call
        yield f"actual = [(x, x.stride()) for x in {tensors}]"
        yield "torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)"
    elif what == schema.NEGATIVE_SIZE:
        yield f"result = torch.utils._pytree.tree_leaves({checked_call})"
        yield "assert all(size >= 0 for x in result if torch.is_tensor(x) for size in x.shape)"
    elif what == schema.RETURNED_INPUT:
        yield f"result = torch.utils._pytree.tree_leaves({plain_call})"
        yield f"assert set(map(id, result)).isdisjoint(map(id, [{context.format_variables(call)}]))"
    elif what == schema.RESULT_COUNT:
        count = len(arguments.operator.results)
        yield f"actual = record_kernel_events(lambda: {plain_call}, 'return')[-1][1]"
        yield f"assert isinstance(actual, (tuple, list)) and len(actual) == {count}, actual"
    else:
        yield f"result = {plain_call}"
        if not context.is_fatal:
            yield from _write_result_assertions(context, call)


def _write_result_assertions(context: ReproducerContext, call: Call) -> Iterator[str]:
    arguments, operator = context.arguments, context.arguments.operator

    def format_result(slot: tuple[int, int]) -> str:
        result = f"result[{slot[0]}]" if len(operator.results) > 1 else "result"
        return f"{result}[{slot[1]}]" if slot[1] >= 0 else result

    for output in execute_cached(context.backend, call).results:
        declared, result = operator.results[output.slot[0]], format_result(output.slot)
        if context.what == schema.RESULT_TYPES:
            if output.kind == "None" and not declared.is_optional:
                yield f"assert {result} is not None"
        elif context.what == schema.WRITTEN_RESULT and declared.is_written:
            tensors = context.format_variables(call)
            yield f"assert any(shares_memory({result}, x) for x in [{tensors}])"
        elif context.what == schema.ALIASING:
            slots, result_slots = schema.list_undeclared_aliases(operator, output)
            aliases = [arguments.declare_variable(slot, call.operands[slot]) for slot in slots]
            for alias in (*aliases, *map(format_result, result_slots)):
                yield f"assert not shares_memory({result}, {alias}), 'the schema has no such alias'"


def _write_signature(context: ReproducerContext, case: signature.SignatureCase) -> Iterator[str]:
    default = None
    if context.what == signature.DEFAULT:
        result = schema.execute_with_coverage(context.backend, case.call)
        default = case.find_wrong_default(context.arguments.operator, result)
    if not default:
        yield from _write_call(context, case, "TypeError")
        return
    name, arguments = repr(default.name), context.arguments.format_arguments(case.call)
    actual = "tuple(actual)" if isinstance(default.expected, tuple) else "actual"
    yield f"calls = record_kernel_events(lambda: op({arguments}), 'call')"
    yield f"actual = next(variables[{name}] for variables, _ in calls if {name} in variables)"
    yield f"assert {actual} == {default.expected!r}, actual"


def _write_repeat(context: ReproducerContext, case: RepeatCase) -> Iterator[str]:
    isolate = "run_in_new_process" if can_fork() else "run_in_new_interpreter"
    reverse_order = "calls[-1:] + calls[::-1]" if len(case.calls) % 2 else "calls[::-1]"
    yield "calls = ["
    yield from (f"    lambda: {context.format_call(call)}," for call in case.calls)
    yield f"]\nexpected = {isolate}(lambda: [call() for call in calls])"
    yield f"actual = {isolate}(lambda: [copy.deepcopy(call()) for call in {reverse_order}])"
    yield context.format_comparison(case.calls[0], "actual[::-1][: len(calls)]", is_isolated=True)


def _write_variation(context: ReproducerContext, case: OperatorCase) -> Iterator[str]:
    call = case.call
    format_operand = partial(context.arguments.format_new_tensor, poison=0x7F)
    yield f"expected = copy.deepcopy({context.format_call(call)})"
    yield "for poison in (0, 0, 0, 0x7F, 0xFF):\n    with poison_allocations(poison):"
    yield f"        actual = {context.format_call(call, format_operand)}"
    yield f"    {context.format_comparison(call, is_isolated=isinstance(case, RepeatCase))}"


_WRITERS: dict[type, Callable[[ReproducerContext, Any], Iterator[str]]] = {
    SurvivalCase: _write_call,
    LayoutCase: _write_layout,
    memory.MemoryCase: _write_memory,
    schema.SchemaCase: _write_schema,
    signature.SignatureCase: _write_signature,
    DimCase: _write_dim,
    RepeatCase: _write_repeat,
    FakeCase: write_fake,
    GradientCase: write_gradient,
    AutogradCase: write_autograd,
    TraceCase: write_trace,
}
