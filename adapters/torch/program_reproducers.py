"""Write a dispatch program as plain PyTorch code. Case data is inserted only through `repr`.

The code calls functions of `runtime_api`, such as `record_call`, and the variable `shim`.
`reproducers.write_reproducer` prepends those functions, and `SHIM_LOADER`, which assigns `shim`.
"""

from collections.abc import Iterator, Mapping
from keyword import iskeyword

from opconform.adapters.torch.sample_tensors import get_tensor_expression
from opconform.conformance.dispatch.checks import REFUSED, ExpectedOutcome, SameAsStep
from opconform.conformance.dispatch.contract import Called
from opconform.fuzz.generators.dispatch import steps
from opconform.fuzz.generators.dispatch.steps import (
    CallStep,
    Kernel,
    Program,
    RegistrationStep,
    Value,
)

# The namespace of a `torch.library.Library` that registers fallbacks for all operators.
_FALLBACK_NAMESPACE = "_"


def write_program_lines(
    program: Program,
    expected: Mapping[int, ExpectedOutcome],
    asserts_results: bool,
    undoes_at_end: bool,
) -> list[str]:
    """Return the lines that run `program`.

    `expected` maps a 1-based step number to its expected outcome. Results of calls and queries
    are compared with it only if `asserts_results` is set. With `undoes_at_end`, the last lines
    release the remaining registrations.
    """
    writer = _ProgramWriter()
    lines: list[str] = []
    for number, step in enumerate(program.steps, 1):
        outcome = expected.get(number)
        variable = f"step{number}"
        if isinstance(step, RegistrationStep):
            lines += writer.write_registration(number, step, outcome)
        elif isinstance(step, steps.ReleaseStep):
            if step.registration_number in writer.undo_statements:
                lines.append(writer.undo_statements.pop(step.registration_number))
        elif isinstance(step, CallStep):
            lines.append(f"{variable} = record_call(lambda: {writer.format_call(step)})")
            if asserts_results:
                lines += writer.write_call_assertion(variable, outcome)
        else:
            lines.append(f"{variable} = {_format_query(step)}")
            if asserts_results and outcome is not None:
                lines.append(f"assert {variable} == {_format_query_result(outcome)}, {variable}")
    if undoes_at_end:
        lines += reversed(writer.undo_statements.values())
    # The tensors are created first, because a registered fallback would intercept their creation.
    assignments = [f"{name} = {source}" for name, source in writer.tensor_expressions.items()]
    return assignments + lines


class _ProgramWriter:
    """Formats steps, and collects the tensors and undo statements that they need."""

    def __init__(self) -> None:
        self.tensor_expressions: dict[str, str] = {}  # by variable name
        self.undo_statements: dict[int, str] = {}  # by step number

    def write_registration(
        self, number: int, step: RegistrationStep, expected: ExpectedOutcome
    ) -> Iterator[str]:
        library = f"library{number}"
        namespace, call = _format_registration(step, library)
        if namespace:
            kind = "IMPL" if namespace == _FALLBACK_NAMESPACE else "FRAGMENT"
            yield f"{library} = torch.library.Library({namespace!r}, {kind!r})"
        if expected == REFUSED:
            yield f"assert not is_accepted(lambda: {call}), 'step {number} was accepted'"
        elif namespace:
            yield call
            self.undo_statements[number] = f"{library}._destroy()"
        else:
            yield f"undo{number} = {call}"
            self.undo_statements[number] = f"undo{number}()"

    def format_call(self, call: CallStep) -> str:
        arguments = [self._format_value(value) for value in call.arguments]
        if call.boxed:
            return f"call_boxed({', '.join([repr(call.operator), *arguments])})"
        overload = _format_overload(call.operator)
        if call.keys:
            return f"call_with_keys({overload}, {list(call.keys)!r})"
        for keyword, value in call.keywords:
            expression = self._format_value(value)
            if _is_identifier(keyword):
                arguments.append(f"{keyword}={expression}")
            else:
                arguments.append(f"**{{{keyword!r}: {expression}}}")
        return f"{overload}({', '.join(arguments)})"

    def write_call_assertion(self, variable: str, expected: ExpectedOutcome) -> Iterator[str]:
        """Yield an assertion that the call recorded in `variable` matches `expected`, if any."""
        if isinstance(expected, SameAsStep):
            other_variable = f"step{expected.step_number}"
            yield f"assert {variable} == {other_variable}, ({other_variable}, {variable})"
            return
        outcomes = expected if isinstance(expected, tuple) else (expected,)
        allowed = [
            self._format_outcome(outcome) for outcome in outcomes if isinstance(outcome, Called)
        ]
        if len(allowed) > 1:
            yield f"assert {variable} in ({', '.join(allowed)}), {variable}"
        elif allowed and isinstance(expected, Called) and expected.results:
            yield f"assert make_comparable({variable}) == make_comparable({allowed[0]}), {variable}"
        elif allowed:
            yield f"assert {variable} == {allowed[0]}, {variable}"

    def _format_outcome(self, outcome: Called) -> str:
        """Return an expression equal to what `record_call` returns for `outcome`."""
        if outcome.results is None:  # the call was rejected
            result = "..."
        elif not outcome.results:  # the call returned nothing
            result = "None"
        elif len(outcome.results) == 1:
            result = self._format_value(outcome.results[0])
        else:
            result = self._format_value({"tuple": list(outcome.results)})
        return f"({list(outcome.kernels)!r}, {result})"

    def _format_value(self, value: Value) -> str:
        if isinstance(value, list):
            return f"[{', '.join(map(self._format_value, value))}]"
        if not isinstance(value, dict):
            return repr(value)
        if "tensor" in value:
            key, autograd = value["tensor"], value.get("autograd", True)
            expression = get_tensor_expression(key, autograd)  # rejects an unknown key
            variable: str = key.lower() if autograd else f"{key.lower()}_inference"
            self.tensor_expressions[variable] = expression
            return variable
        if "tuple" in value:
            items = " ".join(f"{self._format_value(item)}," for item in value["tuple"])
            return f"({items})"
        if "dict" in value:
            entries = [
                f"{self._format_value(key)}: {self._format_value(item)}"
                for key, item in value["dict"]
            ]
            return f"{{{', '.join(entries)}}}"
        return f"float({value['float']!r})"


def _format_registration(step: RegistrationStep, library: str) -> tuple[str | None, str]:
    """Return the namespace for the variable `library`, and the call that performs `step`.

    The namespace is None if the call goes through the shim, and needs no library.
    """
    if isinstance(step, steps.LegacyStep):
        return None, f"shim.register_legacy({list(step.links)!r})"
    if isinstance(step, steps.DefineStep):
        namespace, _, schema = step.schema.partition("::")
        return namespace, f"{library}.define({schema!r})"
    kernel = step.kernel
    options = ", with_keyset=True" if kernel.action == "redispatch" else ""
    if isinstance(step, steps.FallbackStep):
        function = _format_kernel(kernel, None)
        return _FALLBACK_NAMESPACE, f"{library}.fallback({function}, {step.key!r}{options})"
    if kernel.form == "boxed" or kernel.signature:
        arguments = step.operator, step.key, kernel.name, kernel.signature, kernel.returns
        return None, f"shim.register_boxed{arguments!r}"
    namespace, _, name = step.operator.partition("::")
    function = _format_kernel(kernel, step.operator)
    options += ", allow_override=True"
    return namespace, f"{library}.impl({name!r}, {function}, {step.key!r}{options})"


def _format_kernel(kernel: Kernel, operator: str | None) -> str:
    """Return an expression for `kernel`. `operator` is None for a fallback."""
    if kernel.action == "fallthrough":
        return "torch.library.fallthrough_kernel"
    if kernel.action == "redispatch":
        function = f"make_redispatch_kernel({kernel.name!r}, {operator!r})"
    elif kernel.returns and operator:
        function = f"make_echo_kernel({kernel.name!r}, {operator!r}, {list(kernel.returns)!r})"
    else:
        function = f"make_kernel({kernel.name!r})"
    return f"Functor({function})" if kernel.form == "functor" else function


def _format_query(step: steps.FindStep | steps.ExplainStep) -> str:
    if isinstance(step, steps.FindStep):
        return f"is_accepted(lambda: get_handle({step.operator!r}))"
    return f"list_dispatch_reasons({step.operator!r}, {list(step.keys)!r})"


def _format_query_result(expected: ExpectedOutcome) -> str:
    return f"step{expected.step_number}" if isinstance(expected, SameAsStep) else repr(expected)


def _format_overload(operator: str) -> str:
    """Return an expression for `operator` in `torch.ops`."""
    namespace, _, local_name = operator.partition("::")
    name, _, overload = local_name.partition(".")
    expression = "torch.ops"
    for attribute in (namespace, name, overload or "default"):
        if _is_identifier(attribute):
            expression = f"{expression}.{attribute}"
        else:
            expression = f"getattr({expression}, {attribute!r})"
    return expression


def _is_identifier(text: str) -> bool:
    return text.isidentifier() and not iskeyword(text)
