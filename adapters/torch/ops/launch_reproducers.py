"""The reproducers of the errors in Triton kernels, and of `ops.large` and `ops.autotune`."""

from collections.abc import Iterator
from functools import partial
from typing import cast

from opconform.adapters.torch.ops.plain_script import NotExpressibleError, PlainScript, PlainWriter
from opconform.conformance.ops.buffers import build_inputs
from opconform.conformance.ops.kernel_errors import is_kernel_error
from opconform.conformance.ops.launches import LaunchBackend, execute_with_gradients
from opconform.conformance.ops.long_dims import LONG_DIM, get_repeat_count
from opconform.conformance.ops.rules.autotune import AutotuneCase
from opconform.conformance.ops.rules.gradient import list_inexact_slots
from opconform.conformance.ops.rules.large import LARGE_OFFSET, LargeCase
from opconform.conformance.ops.rules.layout import ACCIDENTAL_ERROR
from opconform.fuzz.operators.calls import INEXACT_DTYPES, Call, Slot
from opconform.fuzz.operators.cases import OperatorCase
from opconform.fuzz.operators.size_groups import multiply_sizes
from opconform.fuzz.outcomes import DIED, Failed

_MAX_LITERAL_ELEMENTS = 4096


def list_writers(case: OperatorCase, failure: Failed) -> Iterator[PlainWriter]:
    """Yield the writers for `failure`, or none if it is of another kind."""
    if isinstance(case, LargeCase):
        if case.kind == "stride":
            for has_backward in (False, True):
                yield partial(_write_stride, case, has_backward)
        elif failure.what in (LONG_DIM, DIED):
            yield partial(_write_long_dim, case)
        else:
            yield partial(_write_corners, case)
    elif isinstance(case, AutotuneCase):
        for has_backward in (False, True):
            yield partial(_write_configs, case, has_backward)
    elif is_kernel_error(failure.what):
        for has_backward in (False, True):
            yield partial(_write_checked_call, case.call, has_backward)


def _define_inputs(script: PlainScript, call: Call, has_backward: bool) -> dict[Slot, str]:
    """Define the tensors of `call`, and return copies of those that the operator may write."""
    script.define_tensors(call, gradient_slots=list_inexact_slots(call) if has_backward else ())
    return {
        slot: f"{variable}.clone()"
        for slot, variable in script.variables.items()
        if script.operator.may_write(slot[0]) and not call.operands[slot].layout
    }


def _add_checked(
    script: PlainScript, call_source: str, has_backward: bool, options: str = ""
) -> None:
    """Add `call_source`, and its backward, in a block that raises for a kernel's memory error."""
    script.error_pattern = r"AssertionError: .+:\d+: in "
    script.add_lines(f"with opconform.check_triton({options}):")
    if not has_backward:
        script.add_lines(f"    {call_source}")
        return
    script.add_lines(
        f"    results = torch.utils._pytree.tree_leaves({call_source})",
        "    results = [item for item in results if getattr(item, 'requires_grad', False)]",
        "    torch.autograd.backward(results, [torch.ones_like(item) for item in results])",
    )


def _write_checked_call(call: Call, has_backward: bool, script: PlainScript) -> None:
    copies = _define_inputs(script, call, has_backward)
    _add_checked(script, script.format_call(call, copies), has_backward)


def _format_outputs(
    script: PlainScript, call: Call, overrides: dict[Slot, str], has_backward: bool
) -> str:
    """Return an expression for the results of `call` and its gradients, or its written tensors."""
    expressions = script.variables | overrides
    if has_backward:
        leaves = ", ".join(
            expression.removesuffix(".clone()") for expression in expressions.values()
        )
        return f"run_with_backward(lambda _: {script.format_call(call, overrides)}, [{leaves}])"
    arguments = script.arguments.format_arguments(call, lambda slot, _: expressions[slot])
    has_writes = any(parameter.is_written for parameter in script.operator.parameters)
    return f"call_and_collect_tensors(op, {arguments})" if has_writes else f"op({arguments})"


def _write_configs(case: AutotuneCase, has_backward: bool, script: PlainScript) -> None:
    backend, call = cast(LaunchBackend, script.backend), case.call
    if script.failure.kind != "wrong" or not (failure := case.find_failing_config(backend)):
        raise NotExpressibleError
    copies, options = _define_inputs(script, call, has_backward), f"config_index={failure[0]}"
    if is_kernel_error(script.failure.what) or script.failure.what == ACCIDENTAL_ERROR:
        _add_checked(script, script.format_call(call, copies), has_backward, options)
        if script.failure.what == ACCIDENTAL_ERROR:  # the script raises the error itself
            script.error_pattern = ""
        return
    outputs = _format_outputs(script, call, copies, has_backward)
    script.add_lines(f"expected = {outputs}", f"with opconform.check_triton({options}):")
    script.add_lines(f"    actual = {outputs}")
    result = execute_with_gradients(backend, call, build_inputs(call))[1]
    script.add_comparison(call, result, "actual", "expected")


def _write_stride(case: LargeCase, has_backward: bool, script: PlainScript) -> None:
    call, (slot, stride) = case.call, case.row_stride
    copies = _define_inputs(script, call, has_backward)
    variable, operand = script.variables[slot], call.operands[slot]
    element_count = 2**31 + stride * operand.sizes[0]
    script.add_lines(
        "# Only the pages of these rows are touched. A wrapped offset lands in the first 2**31.",
        f"pages = mmap.mmap(-1, {element_count} * {variable}.itemsize, mmap.MAP_PRIVATE | 0x4000)",
        f"rows = torch.frombuffer(pages, dtype={variable}.dtype)[2**31 :]",
        f"rows = rows.as_strided({variable}.shape, ({stride}, *{variable}.stride()[1:]))",
        f"rows.copy_({variable}.detach()){'.requires_grad_()' if has_backward else ''}",
    )
    if script.failure.what.startswith(f"{LARGE_OFFSET} in "):
        _add_checked(script, script.format_call(call, copies | {slot: "rows"}), has_backward)
        return
    expected = _format_outputs(script, call, copies, has_backward)
    actual = _format_outputs(script, call, copies | {slot: "rows"}, has_backward)
    result = script.backend.execute_with_backward(call, build_inputs(call), (), False)
    script.add_comparison(call, result, actual, expected)


def _write_corners(case: LargeCase, script: PlainScript) -> None:
    call, definitions = case.build_large_call(cast(LaunchBackend, script.backend)), []
    slots = list_inexact_slots(call) if case.is_backward else ()
    for slot, operand in call.operands.items():
        if operand.numel <= _MAX_LITERAL_ELEMENTS and operand.dtype not in INEXACT_DTYPES:
            script.variables[slot] = script.define_tensor(
                slot, operand, requires_grad=slot in slots
            )
            continue
        script.variables[slot] = variable = script.arguments.allocate_name(slot)
        options = f"dtype=torch.{operand.dtype}{', requires_grad=True' if slot in slots else ''}"
        definitions.append(f"    {variable} = torch.zeros({list(operand.sizes)}, {options})")
    copies = {
        slot: f"{script.variables[slot]}.clone()"
        for slot in slots
        if script.operator.may_write(slot[0])
    }
    start = len(script.lines) + 1
    _add_checked(script, script.format_call(call, copies), case.is_backward, "large=True")
    script.lines[start:start] = definitions


def _write_long_dim(case: LargeCase, script: PlainScript) -> None:
    call = case.call
    count = get_repeat_count(call, case.groups[0])
    large_call = multiply_sizes(call, case.groups, count)
    copies = _define_inputs(script, call, False)
    repeated = {}
    for slot, operand in call.operands.items():
        sizes = zip(large_call.operands[slot].sizes, operand.sizes, strict=True)
        if counts := [new // old for new, old in sizes]:
            repeated[slot] = f"{script.variables[slot]}.repeat({counts})"
    large_outputs = _format_outputs(script, large_call, repeated, False)
    script.add_lines("with poison_allocations(0x7F):", f"    actual = {large_outputs}")
    if "small call" in script.failure.expected:
        script.add_lines(
            f"expected = repeat_like({_format_outputs(script, call, copies, False)}, actual)"
        )
    else:
        script.add_lines("with poison_allocations(0):", f"    expected = {large_outputs}")
    result = script.backend.execute_with_backward(call, build_inputs(call), (), False)
    script.add_comparison(call, result, "actual", "expected")
