"""Write checks as programs that need only PyTorch, and exit non-zero while a check fails."""

import textwrap
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter
from pathlib import Path
from pprint import pformat

import msgspec

from opconform.adapters.reproducer_source import build_python_reproducer
from opconform.adapters.runtime_calls import write_assertion_lines
from opconform.adapters.torch import runtime_api, runtime_api_checks
from opconform.adapters.torch.program_reproducers import write_program_lines
from opconform.adapters.torch.tensor_checks import GROUPING_METHODS
from opconform.conformance.call_checks import MethodCallCheck
from opconform.conformance.dispatch.checks import DeprecationWarningCheck, ProgramCheck
from opconform.conformance.schema import checks as schema_checks
from opconform.conformance.schema.contract import Field, Fields
from opconform.conformance.schema.unknown_type_rules import UnknownTypeCheck
from opconform.fuzz.outcomes import DIED, HUNG
from opconform.fuzz.rule import Check

# For each `what` of a mismatch: the expression that reads that aspect from `argument` in a
# reproducer, and the function that reads its expected value from a `Field`.
_ASPECTS: dict[str, tuple[str, Callable[[Field], object]]] = {
    "type": ("format_type(argument.real_type)", attrgetter("type")),
    "size": ("argument.N", attrgetter("size")),
    "default": ("format_default(argument)", attrgetter("default")),
    "keyword only": ("argument.kwarg_only", attrgetter("keyword_only")),
    "alias": ("get_alias_info(argument)", attrgetter("alias_before", "alias_after", "written")),
}
_PARSE = "torch._C.parse_schema"


def _write_loader(file_name: str, variable: str, wrapper: str) -> str:
    """Return code that compiles `file_name`, and assigns `wrapper(library)` to `variable`."""
    source = Path(__file__).with_name(file_name).read_text()
    return (
        f"SOURCE = r'''\n{source}'''\n"
        "with tempfile.TemporaryDirectory() as directory:\n"
        "    Path(directory, 'shim.cpp').write_text(SOURCE)\n"
        "    command = [*os.environ.get('CXX', 'c++').split(), '-shared', '-fPIC', 'shim.cpp']\n"
        "    command += ['-o', 'shim.so', *get_shim_flags()]\n"
        "    subprocess.run(command, cwd=directory, check=True)\n"
        f"    {variable} = {wrapper}(f'{{directory}}/shim.so')"
    )


SHIM_LOADER = _write_loader("shim.cpp", "shim", "Shim")
GROUPING_LOADER = _write_loader("grouping.cpp", "grouping_shim", "ctypes.PyDLL")


def write_reproducer(checks: Sequence[Check], what: str) -> str:
    """Return a reproducer for schema or dispatch `checks`.

    The last check fails as `what` describes. The others only set up the state for it.
    """
    *earlier_checks, failing_check = checks
    blocks = [
        f"try:  # an earlier case\n{textwrap.indent(_write_check(check, ''), '    ')}\n"
        "except Exception:\n    pass"
        for check in earlier_checks
    ]
    body = "\n\n".join([*blocks, _write_check(failing_check, what)])
    if what == DIED and isinstance(failing_check, ProgramCheck):
        body = f"poison_freed_memory()\n{body}"
    if "shim." in body:
        body = f"{SHIM_LOADER}\n\n{body}"
    return build_python_reproducer(body, runtime_api)


def write_tensor_check_reproducer(checks: Sequence[MethodCallCheck]) -> str:
    lines: list[str] = []
    if any(check.method in GROUPING_METHODS for check in checks):
        lines.append(f"{GROUPING_LOADER}\n")
    for check in checks:
        leading_arguments = ["grouping_shim"] if check.method in GROUPING_METHODS else []
        lines += write_assertion_lines(check, *leading_arguments)
    return build_python_reproducer("\n".join(lines), runtime_api, runtime_api_checks)


def _write_check(check: Check, what: str) -> str:
    """Return the code for `check`. `what` is empty for an earlier case, which only has to run."""
    if isinstance(check, ProgramCheck):
        # A crash or a hang may occur only when the program's registrations are undone.
        undoes_at_end = what in ("", DIED, HUNG)
        lines = write_program_lines(check.program, check.expected, bool(what), undoes_at_end)
        return "\n".join(lines)
    if isinstance(check, DeprecationWarningCheck):
        lines = write_program_lines(check.program, {}, asserts_results=False, undoes_at_end=True)
        block = textwrap.indent("\n".join(lines), "    ")
        return (
            "with warnings.catch_warnings(record=True, action='always') as caught_warnings:\n"
            f"{block}\n"
            "categories = [warning.category for warning in caught_warnings]\n"
            f"assert (DeprecationWarning in categories) is {check.expected}"
        )
    return "\n".join(_write_schema_lines(check, what))


def _write_schema_lines(check: Check, what: str) -> Iterator[str]:
    match check:
        case schema_checks.ParseCheck(text, fields, allows_rejection):
            if allows_rejection:
                yield f"try:\n    schema = {_PARSE}({text!r})"
                yield "except REJECTION_ERRORS:\n    raise SystemExit(0)  # rejection is allowed"
            else:
                yield f"schema = {_PARSE}({text!r})"
            yield _write_fields_assertion(_format_aspect("schema", what), fields, what)
        case schema_checks.EquivalentParseCheck(text, other_text):
            yield f"schema = {_PARSE}({text!r})"
            if other_text:
                yield f"other_text = {other_text!r}"
            else:
                yield "other_text = str(schema)\nprint(other_text)"
            yield f"other_schema = {_PARSE}(other_text)"
            if what not in ("refused", "not printed"):
                yield f"expected = {_format_aspect('schema', what)}"
                yield f"actual = {_format_aspect('other_schema', what)}"
                yield "assert actual == expected, (expected, actual)"
        case schema_checks.PrintedAnnotationsCheck(text):
            yield f"printed = str({_PARSE}({text!r}))"
            yield f"annotations = re.findall({schema_checks.ANNOTATION_PATTERN!r}, printed)"
            yield "actual = collections.Counter(''.join(sorted(text)) for text in annotations)"
            yield f"expected = collections.Counter({schema_checks.find_annotations(text)!r})"
            yield "assert actual >= expected, printed"
        case schema_checks.ParseRejectionCheck(text):
            yield f"assert not is_accepted(lambda: {_PARSE}({text!r})), 'the schema was accepted'"
        case UnknownTypeCheck(text):
            call = f"{_PARSE}({text!r}, allow_typevars=False)"
            yield f"assert not is_accepted(lambda: {call}), 'the schema was accepted'"
        case schema_checks.NoCrashCheck(random_text):
            yield f"text = {random_text}"
            yield "resource.setrlimit(resource.RLIMIT_DATA, (2**33, 2**33))  # at most 8 GiB"
            yield f"is_accepted(lambda: str({_PARSE}(text)))  # only a crash or a hang is a failure"
        case schema_checks.ErrorColumnCheck(text, column):
            yield f"column = find_error_column({text!r})\nassert column == {column}, column"
        case schema_checks.InferenceCheck(kernel, fields):
            yield f"Tensor = torch.Tensor\n{kernel.source()}"
            options = f"mutates_args={kernel.mutated}, op_name='f'"
            yield f"text = torch.library.infer_schema(f, {options})"
            yield f"print(text)\nschema = {_PARSE}(text)"
            if what in _ASPECTS and what != "alias":
                yield _write_fields_assertion(_format_aspect("schema", what), fields, what)
            elif what != "refused":
                yield "inferred = get_schema_fields(schema)"
                yield "for argument in inferred.get('arguments', ()):"
                yield "    argument.pop('alias_before', None)"
                yield "    argument.pop('alias_after', None)"
                yield _write_fields_assertion("inferred", fields, "")
        case schema_checks.SignatureMatchCheck(declared, kernel, difference):
            yield f"actual = shim.find_difference({declared!r}, {kernel!r})"
            yield f"assert actual == {difference!r}, actual"
        case _:
            raise TypeError(f"cannot write a reproducer for {type(check).__name__}")


def _format_aspect(variable: str, what: str) -> str:
    """Return an expression for the aspect `what` of the schema in `variable`, or for all fields.

    Reading only the aspect that differed keeps the reproducer short.
    """
    if what not in _ASPECTS:
        return f"get_schema_fields({variable})"
    expression, _ = _ASPECTS[what]
    return f"[{expression} for argument in {variable}.arguments + {variable}.returns]"


def _write_fields_assertion(expression: str, fields: Fields, what: str) -> str:
    """Return code that compares `expression` with the aspect `what` of `fields`, or all of them."""
    expected: object
    if what in _ASPECTS:
        _, get_aspect = _ASPECTS[what]
        expected = [get_aspect(field) for field in fields.arguments + fields.results]
    else:
        expected = msgspec.to_builtins(fields)
    return f"actual = {expression}\nassert actual == {pformat(expected, sort_dicts=False)}, actual"
