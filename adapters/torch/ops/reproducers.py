"""The candidate reproducers of a failure, in plain PyTorch and shortest first.

Each exits with status 0 once the fault is fixed. Only a run shows whether it fails until then.
"""

import keyword
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from opconform.adapters.reproducer_source import build_python_reproducer
from opconform.adapters.torch.ops import (
    backward_reproducers,
    devices,
    launch_reproducers,
    reference_reproducers,
    runtime_api,
    specification_reproducers,
    value_reproducers,
)
from opconform.adapters.torch.ops import plain_autograd_reproducers as autograd
from opconform.adapters.torch.ops import plain_memory_reproducers as memory_access
from opconform.adapters.torch.ops import plain_reproducers as eager
from opconform.adapters.torch.ops.helper_reproducers import write_with_helpers
from opconform.adapters.torch.ops.plain_fake_reproducers import write_fake, write_shape_check
from opconform.adapters.torch.ops.plain_script import NotExpressibleError, PlainScript, PlainWriter
from opconform.adapters.torch.ops.reproducer_arguments import ArgumentWriter
from opconform.adapters.torch.ops.reproducer_context import ReproducerContext
from opconform.conformance.ops.contract import OperatorBackend
from opconform.conformance.ops.deferrals import DEFERRALS, VARIES
from opconform.conformance.ops.kernel_errors import is_kernel_error
from opconform.conformance.ops.rules import memory, schema, signature
from opconform.conformance.ops.rules.autograd import AutogradCase
from opconform.conformance.ops.rules.dim import DimCase
from opconform.conformance.ops.rules.fake import SHAPE, FakeCase
from opconform.conformance.ops.rules.gradient import BACKWARD_ERROR, GradientCase
from opconform.conformance.ops.rules.layout import ACCIDENTAL_ERROR, LayoutCase
from opconform.conformance.ops.rules.repeatable import RepeatCase
from opconform.conformance.ops.rules.survives import SurvivalCase
from opconform.conformance.ops.rules.trace import TraceCase
from opconform.conformance.ops.rules.validation import ValidationCase
from opconform.fuzz.operators.cases import OperatorCase
from opconform.fuzz.outcomes import Failed
from opconform.fuzz.rule import MismatchError, UnexercisedError
from opconform.fuzz.workers.scripts import Script

_WATCHDOG = "faulthandler.dump_traceback_later(10, exit=True)  # exits if the call hangs"
_INTERPRETER_LINES = ("import opconform", "opconform.interpret_triton()  # omit this on a GPU")
_DEVICE_COMPARISON = re.compile(r"torch\.testing\.assert_close\((?!.*\.cpu\(\))")
_OPERATOR_VARIABLE = re.compile(r"\bop\b")


class ReproducerWriter(NamedTuple):
    backend: OperatorBackend
    device: str
    import_lines: Sequence[str]
    """The lines that register the operator."""
    expressions: Mapping[str, str]
    """For each plain callable, the source text of the function that executes it."""

    def list_scripts(self, cases: Sequence[OperatorCase], failure: Failed) -> Iterator[Script]:
        """Yield programs that run `cases`, and check the last for `failure`."""
        *earlier_cases, case = cases
        if isinstance(case, ValidationCase):  # it makes the checks of these two rules
            case = (memory.MemoryCase if failure.kind == "wrong" else SurvivalCase)(case.call)
        for write in _list_plain_writers(case, failure):
            context, lines = self._start_script(earlier_cases, case, failure)
            script = PlainScript(context, failure)
            try:
                write(script)
            except (NotExpressibleError, UnexercisedError, MismatchError):
                continue  # the last two mean that an intermittent failure has changed
            source = self._assemble_source(context, [*lines, *script.lines], script.imports)
            yield Script(
                source, self._skipped_lines, script.detects_memory_error, script.error_pattern
            )
        # Whether an overflow of the kernel's own tensor crashes depends on the heap's layout.
        if failure.is_abort or failure.is_memory_error:
            overflow = replace(failure, kind="wrong", what=memory.ALLOCATION_OVERFLOW)
            for general in self._write_general(
                earlier_cases, memory.MemoryCase(case.call), overflow
            ):
                yield replace(general, detects_memory_error=True)
        yield from self._write_general(earlier_cases, case, failure)

    def _write_general(
        self, earlier_cases: Sequence[OperatorCase], case: OperatorCase, failure: Failed
    ) -> Iterator[Script]:
        """Yield the script that repeats the check of `case` with helpers, if there is one."""
        context, lines = self._start_script(earlier_cases, case, failure)
        if check := write_with_helpers(context, case):
            check += devices.list_synchronization_lines(self.device)
            yield Script(self._assemble_source(context, [*lines, *check], []), self._skipped_lines)

    @property
    def _skipped_lines(self) -> tuple[str, ...]:
        """The import lines that would register the operators again in a worker."""
        if self.expressions:  # these refer to what the lines define
            return ()
        return tuple(line for line in self.import_lines if "runpy.run_path(" in line)

    def _start_script(
        self, earlier_cases: Sequence[OperatorCase], case: OperatorCase, failure: Failed
    ) -> tuple[ReproducerContext, list[str]]:
        """Return a new context, and the lines that precede the check of `case`."""
        module_names = re.findall(r"import (\w+)", " ".join(self.import_lines))
        operator = self.backend.get_schema(case.call.operator)
        arguments = ArgumentWriter(operator, self.device, module_names)
        context = ReproducerContext(self.backend, arguments, failure.what)
        calls = [call for earlier in earlier_cases for call in earlier.calls]
        lines = [*map(context.format_suppressed_call, calls)]
        return context, [*lines, _WATCHDOG] if failure.kind == "hang" else lines

    def _assemble_source(
        self, context: ReproducerContext, lines: Sequence[str], imports: Sequence[str]
    ) -> str:
        operator = context.arguments.operator
        overload = self.expressions.get(operator.name) or _format_overload(operator.name)
        code = "\n".join([*context.arguments.definitions, *lines])
        if self.device != "cpu":  # it may lack the operators that a comparison needs
            code = _DEVICE_COMPARISON.sub("assert_close_on_cpu(", code)
        if len(_OPERATOR_VARIABLE.findall(code)) == 1:
            code = _OPERATOR_VARIABLE.sub(lambda _: overload, code)
        else:
            code = f"op = {overload}\n{code}"
        if operator.is_interpreted:
            imports = [*imports, *_INTERPRETER_LINES]
        registration = "".join(
            f"{line}\n" for line in dict.fromkeys((*imports, *self.import_lines))
        )
        source = build_python_reproducer(f"{registration}\n{code}", runtime_api)
        # The imports that are not hoisted join the others, unless helpers lie between them.
        header, _, body = source.partition("\n\n")
        is_contiguous = body.startswith(("\n", *imports, *self.import_lines))
        return f"{header}\n{body}" if is_contiguous else source


def _format_overload(operator_name: str) -> str:
    """Return an expression for the overload with `operator_name`."""
    namespace, _, name = operator_name.partition("::")
    packet, _, overload = name.partition(".")
    path = "torch.ops"
    for part in (namespace, packet, overload or "default"):
        path = f"getattr({path}, {part!r})" if keyword.iskeyword(part) else f"{path}.{part}"
    return path


def _list_plain_writers(case: OperatorCase, failure: Failed) -> Iterator[PlainWriter]:
    call, what = case.call, failure.what
    for module in (
        launch_reproducers,
        backward_reproducers,
        specification_reproducers,
        reference_reproducers,
        value_reproducers,
    ):
        yield from module.list_writers(case, failure)
    if failure.kind != "wrong":
        yield from _list_fatal_writers(case, failure)
    elif what == VARIES or isinstance(case, RepeatCase):
        yield partial(eager.write_repetition, call)
    elif what in DEFERRALS or is_kernel_error(what):
        return
    elif isinstance(case, SurvivalCase) or what == ACCIDENTAL_ERROR:
        yield partial(eager.write_call, call)
    elif isinstance(case, memory.MemoryCase) or what == memory.OUT_OF_BOUNDS_WRITE:
        yield from _list_memory_writers(case, failure)
    elif isinstance(case, LayoutCase):
        yield partial(eager.write_layout, case)
    elif isinstance(case, DimCase):
        yield partial(eager.write_dim, case)
    elif isinstance(case, schema.SchemaCase):
        is_mutation = what.startswith(schema.MUTATION)
        yield partial(eager.write_mutation if is_mutation else eager.write_result_check, call)
    elif isinstance(case, signature.SignatureCase) and what != signature.DEFAULT:
        yield partial(eager.write_call, call)
    elif isinstance(case, FakeCase):
        if what == SHAPE:
            yield partial(write_shape_check, call)
        yield partial(write_fake, call)
    elif isinstance(case, GradientCase):
        if what == BACKWARD_ERROR:
            yield from _list_backward_writers(case)
        else:
            yield partial(autograd.write_gradcheck, case)
        yield partial(autograd.write_upstream_layout, case)
    elif isinstance(case, AutogradCase):
        yield partial(autograd.write_registration_check, call)
    elif isinstance(case, TraceCase):
        for compares_gradients in (False, True):
            yield partial(autograd.write_trace, case, compares_gradients)


def _list_fatal_writers(case: OperatorCase, failure: Failed) -> Iterator[PlainWriter]:
    """Yield the writers for a crash or a hang, none of which executes the call."""
    if isinstance(case, GradientCase):
        yield from _list_backward_writers(case)
    elif isinstance(case, TraceCase) and case.has_backward:
        yield from _list_backward_writers(GradientCase(case.call))
    else:
        yield partial(eager.write_call, case.call)
        if failure.is_memory_error or failure.is_abort:
            yield from memory_access.list_guard_page_writers(case.call, failure)


def _list_backward_writers(case: GradientCase) -> list[PlainWriter]:
    return [partial(autograd.write_backward, case, count) for count in (None, 1)]


def _list_memory_writers(case: OperatorCase, failure: Failed) -> Iterator[PlainWriter]:
    call, what = case.call, failure.what
    if what == memory.UNINITIALISED_READ:
        yield partial(memory_access.write_uninitialized_read, call)
    elif what == memory.ALLOCATION_OVERFLOW:
        yield partial(memory_access.write_heap_overflow, call)
    else:
        if what == memory.OUT_OF_BOUNDS_WRITE:
            for slot in memory_access.list_suspected_slots(call, failure):
                yield partial(memory_access.write_redzone_check, call, slot)
        yield from memory_access.list_guard_page_writers(call, failure)
