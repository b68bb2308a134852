"""The reproducers of `ops.backward` and `ops.autocast`."""

from collections.abc import Iterator, Mapping
from functools import partial

from opconform.adapters.torch.ops.plain_autograd_reproducers import write_backward
from opconform.adapters.torch.ops.plain_script import NotExpressibleError, PlainScript, PlainWriter
from opconform.conformance.ops.backward_runs import BackwardExecution, format_gradient_aspect
from opconform.conformance.ops.buffers import execute_cached
from opconform.conformance.ops.comparison import get_absolute_tolerance
from opconform.conformance.ops.contract import BackwardConfig
from opconform.conformance.ops.rules import autocast, backward, memory
from opconform.conformance.ops.rules.autocast import AutocastCase
from opconform.conformance.ops.rules.backward import BackwardCase
from opconform.conformance.ops.rules.gradient import GradientCase
from opconform.fuzz.operators.calls import Slot
from opconform.fuzz.operators.cases import OperatorCase
from opconform.fuzz.outcomes import Failed


class _BackwardScript:
    """Defines the tensors of a case in `script`, and formats its two passes."""

    def __init__(self, case: BackwardCase | AutocastCase, script: PlainScript) -> None:
        self._script, self._call = script, case.call
        execution = BackwardExecution.create(script.backend, case.call, case.constants)
        execution, self.result = execution.run_with_accepted_slots(BackwardConfig())
        self.slots = [*self.result.gradients.by_slot] or [*execution.slots]
        self._eager = execute_cached(script.backend, case.call)
        script.define_tensors(case.call, gradient_slots=self.slots)
        self._copies = {
            slot: script.arguments.allocate_name((f"{script.variables[slot]}_copy", -1))
            for slot in self._eager.written
        }
        outputs = [script.format_result("result", output.slot) for output in self._eager.results]
        outputs += self._copies.values()
        self._outputs = [outputs[index] for index in self.result.upstream_images]
        self.upstream = [
            script.define_tensor((backward.GRAD_OUTPUT, -1), execution.weights[index])
            for index in self.result.upstream_images
        ]

    def list_forward_lines(self, overrides: Mapping[Slot, str] | None = None) -> list[str]:
        """List the statements that set `result`, with the expressions of `overrides` as inputs."""
        script = self._script
        inputs = {**script.variables, **(overrides or {})}
        return [
            *script.list_seeding(self._eager),
            *(f"{copy} = {inputs[slot]}.clone()" for slot, copy in self._copies.items()),
            f"result = {script.format_call(self._call, inputs | self._copies)}",
        ]

    def format_backward(self, slots: list[Slot] | None = None, is_repeated: bool = False) -> str:
        """Return an expression for the gradients of `slots`, by default of all."""
        leaves = [self._script.variables[slot] for slot in slots or self.slots]
        upstream = [f"{name}.clone()" for name in self.upstream] if is_repeated else self.upstream
        arguments = [_format_sequence(items) for items in (self._outputs, leaves, upstream)]
        if any(gradient is None for gradient in self.result.gradients.by_slot.values()):
            arguments.append("materialize_grads=True")
        if is_repeated:
            arguments.append("retain_graph=True")
        return f"torch.autograd.grad({', '.join(arguments)})"

    def add_gradient_comparison(self) -> None:
        """Assert that the gradients `actual` are close to `expected`."""
        gradients = backward.wrap_gradients(self.result.gradients)
        options = f"rtol=0, atol={get_absolute_tolerance(self._call, gradients):.2g}"
        self._script.add_lines(
            f"torch.testing.assert_close(actual, expected, {options}, equal_nan=True)"
        )

    def list_redzone_lines(self, poison: int) -> list[str]:
        """List the statements that surround each argument and upstream gradient with `poison`."""
        leaves = [self._script.variables[slot] for slot in self.slots]
        return [
            f"{name} = add_redzones({name}.detach(), {poison:#x})"
            + (".requires_grad_()" if name in leaves else "")
            for name in self.tensors
        ]

    @property
    def tensors(self) -> list[str]:
        return [*dict.fromkeys(self._script.variables.values()), *self.upstream]


def _format_sequence(items: list[str]) -> str:
    return items[0] if len(items) == 1 else f"[{', '.join(items)}]"


def _write_overwrite(case: BackwardCase, script: PlainScript) -> None:
    passes, what = _BackwardScript(case, script), script.failure.what
    if what == backward.OVERWRITTEN_GRAD_OUTPUT:
        tensors = passes.upstream
    elif what == backward.OVERWRITTEN_RESULT:
        outputs = backward.list_overwritten_results(passes.result)
        tensors = [script.format_result("result", output.slot) for output in outputs]
    else:
        variables = script.variables.items()
        tensors = [
            name for slot, name in variables if backward.format_overwrite_aspect(slot) == what
        ]
    if not tensors:
        raise NotExpressibleError
    copies = _format_sequence([f"{tensor}.detach().clone()" for tensor in tensors])
    options = "rtol=0, atol=0, equal_nan=True"
    script.add_lines(
        *passes.list_forward_lines(),
        f"expected = {copies}",
        passes.format_backward(),
        f"torch.testing.assert_close({_format_sequence(tensors)}, expected, {options})",
    )


def _write_second_backward(case: BackwardCase, script: PlainScript) -> None:
    passes = _BackwardScript(case, script)
    gradients = passes.format_backward(is_repeated=True)
    script.add_lines(
        *passes.list_forward_lines(), f"expected = tuple(map(torch.clone, {gradients}))"
    )
    script.add_rejectable(f"actual = {gradients}")
    passes.add_gradient_comparison()


def _write_memory_dependence(case: BackwardCase, script: PlainScript) -> None:
    """Compare the gradients for two contents of new memory, or of the redzones."""
    passes = _BackwardScript(case, script)
    setups: tuple[list[str], list[str]] = (
        [],
        ["torch.use_deterministic_algorithms(True, warn_only=True)  # poisons torch.empty"],
    )
    if script.failure.what == memory.OUT_OF_BOUNDS_READ:
        setups = passes.list_redzone_lines(0), passes.list_redzone_lines(case.poison)
    for name, setup in zip(("expected", "actual"), setups, strict=True):
        script.add_lines(*setup, *passes.list_forward_lines())
        script.add_lines(f"{name} = {passes.format_backward()}")
    passes.add_gradient_comparison()


def _write_redzone_check(case: BackwardCase, script: PlainScript) -> None:
    passes = _BackwardScript(case, script)
    script.add_lines(
        *passes.list_redzone_lines(case.poison),
        *passes.list_forward_lines(),
        passes.format_backward(),
        "with torch.no_grad():",
        f"    assert_redzones_intact({', '.join(passes.tensors)}, poison={case.poison:#x})",
    )


def _write_heap_overflow(case: BackwardCase, script: PlainScript) -> None:
    """Run the backward alone, which glibc's heap check aborts when it frees the block."""
    _write_fatal_backward(case, script)
    script.detects_memory_error = True


def _write_allocation_check(case: BackwardCase, script: PlainScript) -> None:
    """Put redzones around the backward's allocations. It does not run here, as it may abort."""
    _write_fatal_backward(case, script)
    script.lines[-1:] = [
        f"    with mode:\n    {script.lines[-1]}",
        "assert not mode.find_overflow(), f'a write outside a new {mode.find_overflow()}'",
    ]
    script.lines.insert(0, f"mode = RedzoneMode({case.poison:#x})")


def _write_fatal_backward(case: BackwardCase | AutocastCase, script: PlainScript) -> None:
    write_backward(GradientCase(case.call, case.constants), None, script, is_fatal=True)


def _write_autocast(case: AutocastCase, enables_cuda_state: bool, script: PlainScript) -> None:
    passes, what = _BackwardScript(case, script), script.failure.what
    slots = [slot for slot in passes.slots if format_gradient_aspect(slot) == what]
    if slots:
        script.add_lines(*passes.list_forward_lines())
        script.add_lines(f"expected = {passes.format_backward(slots)}")
    conversions = {
        slot: f"{script.variables[slot]}.to(torch.{case.dtype})"
        for slot, operand in case.mixed_call.operands.items()
        if operand != case.call.operands[slot]
    }
    lines = passes.list_forward_lines(conversions)
    if enables_cuda_state:
        lines = [
            "torch.set_autocast_enabled('cuda', True)  # as on a GPU",
            f"torch.set_autocast_dtype('cuda', torch.{case.dtype})",
            *lines,
            "torch.set_autocast_enabled('cuda', False)",
        ]
    device_type = script.arguments.device.partition(":")[0]
    script.add_rejectable(
        f"with torch.autocast({device_type!r}, torch.{case.dtype}):",
        *(f"    {line}" for line in lines),
    )
    script.add_lines(f"actual = {passes.format_backward(slots)}")
    if slots:
        tolerance = min(
            autocast.get_tolerance(passes.result.gradients.by_slot[slot]) for slot in slots
        )
        script.add_lines(
            f"torch.testing.assert_close(actual, expected, rtol=0, atol={tolerance:.2g})"
        )


def list_writers(case: OperatorCase, failure: Failed) -> Iterator[PlainWriter]:
    """Yield the writers for `failure`, or none if `case` is of another rule."""
    what = failure.what
    if not isinstance(case, AutocastCase | BackwardCase):
        return
    if failure.kind != "wrong":  # the other writers run the case
        yield partial(_write_fatal_backward, case)
    elif isinstance(case, AutocastCase):
        for enables_cuda_state in (False, True):
            yield partial(_write_autocast, case, enables_cuda_state)
    elif what == backward.OVERWRITTEN_STATE:
        yield partial(_write_second_backward, case)
    elif what.startswith(backward.OVERWRITES):
        yield partial(_write_overwrite, case)
    elif what.startswith(backward.UNINITIALIZED) or what == memory.OUT_OF_BOUNDS_READ:
        yield partial(_write_memory_dependence, case)
    elif what == memory.OUT_OF_BOUNDS_WRITE:
        yield partial(_write_redzone_check, case)
    elif what == memory.ALLOCATION_OVERFLOW:
        yield partial(_write_heap_overflow, case)
        yield partial(_write_allocation_check, case)
