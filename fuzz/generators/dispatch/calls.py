"""Programs that test how arguments reach a kernel and how results return to the caller."""

from typing import Literal

from opconform.fuzz.generators.dispatch.programs import BACKENDS, OPERATOR, ProgramBuilder
from opconform.fuzz.generators.dispatch.steps import (
    CallStep,
    DefineStep,
    FindStep,
    Kernel,
    LegacyStep,
    Program,
    RegisterStep,
    ReleaseStep,
    Step,
    Value,
)
from opconform.fuzz.generators.dispatch.values import TENSORS, generate_value
from opconform.fuzz.generators.schema.signatures import generate_similar_signatures
from opconform.fuzz.generators.weights import expand_weights
from opconform.fuzz.source import Source
from opconform.reference_impl import Type, parse_schema
from opconform.reference_impl.keys import EXPLICIT

Form = Literal["function", "functor", "boxed"]
# The name of a typed kernel records whether its signature matches the schema.
MATCHING_KERNEL_NAME = "fit"
MISMATCHING_KERNEL_NAME = "misfit"


def _parse_types(*texts: str) -> tuple[tuple[str, Type], ...]:
    """Pair each type in `texts` with its parsed form."""
    return tuple((text, parse_schema(f"f({text} a) -> ()").arguments[0].type) for text in texts)


_TENSOR_ARGUMENT_TYPES = _parse_types(
    *expand_weights(("Tensor", 2)), "Tensor?", "Tensor[]", "Tensor?[]", "int", "Tensor[]?",
    "Tensor[][]", "(Tensor, int)", "Dict(str, Tensor)", "Tensor(a!)", "Tensor(a)[]", "Tensor[2]",
)  # fmt: skip
_ARGUMENT_TYPES = _parse_types(
    "int", "Tensor", "float", "bool", "str", "Scalar", "SymInt", "int[]", "Tensor[]", "float[]",
    "bool[]", "str[]", "int[2]", "int?", "Tensor?", "float?", "Tensor?[]", "int[]?", "int[][]",
    "(int, Tensor)", "Dict(str, int)", "Dict(int, Tensor[])", "Union(int, str)",
)  # fmt: skip
_DEFAULTS_BY_TYPE: dict[str, tuple[str, ...]] = {
    "int": ("1", "0"),
    "SymInt": ("-1",),
    "float": ("0.5", "0.0", "1"),
    "bool": ("True", "False"),
    "str": ('"a"', '""'),
    "Scalar": ("1", "0.0"),
    "int[]": ("[]", "[0, 1]"),
    "int[2]": ("1", "[0, 1]"),
}
_TYPES_WITH_DEFAULTS = tuple(
    (text, type_)
    for text, type_ in _ARGUMENT_TYPES
    if text in _DEFAULTS_BY_TYPE or text.endswith("?")
)
_NUMBER_TYPES = _parse_types("int", "float")
_COMMON_TENSORS = ({"tensor": "CPU"}, {"tensor": "Meta"}, {"tensor": "SparseCPU"})
INTEGER_CONVERSIONS: dict[str, Value] = {"float": 3.0, "float?": 3.0, "int[2]": [3, 3]}
"""The value to which the argument 3 is converted, for each type that converts an integer."""
_REQUIRED_PASSING_STYLES = expand_weights(("position", 3), ("keyword", 1))
# How many times an argument appears among the results.
_RETURN_COUNTS = expand_weights((1, 3), (0, 2), (2, 1))
_CALL_ERRORS = ("surplus", "unknown", "missing", "duplicate", *expand_weights(("type", 2)))
_PASSING_STYLES = _REQUIRED_PASSING_STYLES + expand_weights(("default", 2))
_ARGUMENT_NAMES = "abcdefgh"
_BACKEND_REGISTRATIONS = {
    key: RegisterStep(OPERATOR, key, Kernel(key))
    for key in (*BACKENDS, "SparseMeta", "SparseCsrMeta")
}
# A sparse CPU tensor together with a Meta tensor selects the sparse Meta key, so each Meta kernel
# is listed under the corresponding CPU key.
_REGISTRATIONS_BY_QUOTED_KEY = [
    (repr(key.replace("Meta", "CPU")), step) for key, step in _BACKEND_REGISTRATIONS.items()
]


def generate_tensor_argument_call(source: Source) -> Program:
    """Generate a call with tensors in any argument type, and a kernel for each possible backend."""
    types = [source.choice(_TENSOR_ARGUMENT_TYPES) for _ in source.repeat(4, 0.7)]
    declarations = [
        f"{text} {name}" for (text, _), name in zip(types, _ARGUMENT_NAMES, strict=False)
    ]
    values = [generate_value(source, type_) for _, type_ in types]
    positional_count = len(types)
    if types and source.chance(0.2):
        positional_count = source.integer(0, len(types) - 1)
        declarations.insert(positional_count, "*")
    keywords = tuple(
        zip(_ARGUMENT_NAMES[positional_count:], values[positional_count:], strict=False)
    )

    # Searching the text of the values finds the keys of tensors at any depth.
    values_text = str(values)
    registrations = [_BACKEND_REGISTRATIONS["CPU"]]
    registrations += [step for key, step in _REGISTRATIONS_BY_QUOTED_KEY if key in values_text]
    if "Meta" in values_text:
        registrations.append(_BACKEND_REGISTRATIONS["Meta"])
    definition = DefineStep(f"{OPERATOR}({', '.join(declarations)}) -> ()")
    call = CallStep(OPERATOR, tuple(values[:positional_count]), keywords)
    return Program((definition, *dict.fromkeys(registrations), call))


class _EchoOperator:
    """A random operator that returns some of its arguments, with the values for one call."""

    def __init__(self, source: Source) -> None:
        self.types: list[tuple[str, Type]] = []
        self.declarations: list[str] = []
        self.values: list[Value] = []
        self.required_indices: list[int] = []
        self.returned_indices: list[int] = []
        self.positional_count = 0
        self._passing_styles: list[str] = []
        follows_default = False
        # The choices of one argument are consecutive, so that the shrinker can delete it.
        for index in source.repeat(6, 0.72):
            if source.chance(0.15) and self.positional_count == index:
                self.declarations.append("*")
            elif self.positional_count == index:
                self.positional_count += 1
            is_positional = index < self.positional_count
            if source.chance(0.3) or (follows_default and is_positional):
                follows_default = True
                text, type_ = source.choice(_TYPES_WITH_DEFAULTS)
                default = "=" + source.choice(_DEFAULTS_BY_TYPE.get(text, ("None",)))
                passing_styles = _PASSING_STYLES
            else:
                self.required_indices.append(index)
                text, type_ = source.choice(_ARGUMENT_TYPES)
                default = ""
                passing_styles = _REQUIRED_PASSING_STYLES
            self.types.append((text, type_))
            self.declarations.append(f"{text} {_ARGUMENT_NAMES[index]}{default}")
            self.values.append(generate_value(source, type_, _COMMON_TENSORS))
            self._passing_styles.append(source.choice(passing_styles))
            self.returned_indices += [index] * source.choice(_RETURN_COUNTS)
        if source.chance(0.3):
            self.returned_indices.reverse()

    def build_registrations(self, form: Form = "function") -> tuple[Step, Step]:
        """Return the steps that define the operator and register its kernel in `form`."""
        results = ", ".join([self.types[index][0] for index in self.returned_indices])
        definition = DefineStep(f"{OPERATOR}({', '.join(self.declarations)}) -> ({results})")
        kernel = Kernel("echo", returns=tuple(self.returned_indices), form=form)
        return definition, RegisterStep(OPERATOR, EXPLICIT, kernel)

    def build_unboxed_call(self) -> CallStep:
        """Pass a prefix of the values by position and the rest by keyword or by default."""
        arguments: list[Value] = []
        keywords: list[tuple[str, Value]] = []
        for index, (value, style) in enumerate(zip(self.values, self._passing_styles, strict=True)):
            if style == "position" and index == len(arguments) and index < self.positional_count:
                arguments.append(value)
            elif style != "default":
                keywords.insert(0, (_ARGUMENT_NAMES[index], value))
        return CallStep(OPERATOR, tuple(arguments), tuple(keywords))


def generate_unboxed_call(source: Source) -> Program:
    echo = _EchoOperator(source)
    form: Form = "functor" if source.chance(0.3) else "function"
    if source.chance(0.25):
        # An integer is accepted for a float, and for all the elements of a sized list.
        for index, (text, _) in enumerate(echo.types):
            if text in INTEGER_CONVERSIONS:
                echo.values[index] = 3
    return Program((*echo.build_registrations(form), echo.build_unboxed_call()))


def generate_boxed_call(source: Source) -> Program:
    echo = _EchoOperator(source)
    call = CallStep(OPERATOR, tuple(echo.values), boxed=True)
    return Program((*echo.build_registrations(), call))


def generate_boxed_kernel_call(source: Source) -> Program:
    """Generate a boxed or unboxed call of a boxed kernel."""
    echo = _EchoOperator(source)
    if source.chance(0.5):
        call = CallStep(OPERATOR, tuple(echo.values), boxed=True)
    else:
        call = echo.build_unboxed_call()
    return Program((*echo.build_registrations("boxed"), call))


def generate_invalid_call(source: Source) -> Program:
    """Generate a call with one surplus, unknown, missing, duplicate or mistyped argument."""
    echo = _EchoOperator(source)
    positional_count = echo.positional_count
    arguments = echo.values[:positional_count]
    keywords = list(
        zip(_ARGUMENT_NAMES[positional_count:], echo.values[positional_count:], strict=False)
    )
    error_kind = source.choice(_CALL_ERRORS)
    if error_kind == "missing" and echo.required_indices:
        missing_index = source.choice(echo.required_indices)
        arguments = arguments[:missing_index]
        keywords = [
            (_ARGUMENT_NAMES[index], value)
            for index, value in enumerate(echo.values)
            if index >= len(arguments) and index != missing_index
        ]
    elif error_kind == "duplicate" and arguments:
        index = source.integer(0, positional_count - 1)
        keywords.append((_ARGUMENT_NAMES[index], arguments[index]))
    elif error_kind == "type" and echo.values:
        index = source.integer(0, len(echo.values) - 1)
        mistyped_value = _generate_mistyped_value(source, echo.types[index][1])
        if index < positional_count:
            arguments[index] = mistyped_value
        else:
            keywords[index - positional_count] = (_ARGUMENT_NAMES[index], mistyped_value)
    elif error_kind == "surplus":
        arguments.append(keywords.pop(0)[1] if keywords else 0)
    else:
        keywords.append(("unknown", 0))
    call = CallStep(OPERATOR, tuple(arguments), tuple(keywords))
    return Program((*echo.build_registrations(), call))


def _generate_mistyped_value(source: Source, type_: Type) -> Value:
    """Generate a value that has no implicit conversion to `type_`."""
    type_ = type_.required
    if type_.name == "Union":
        return {"dict": []}
    if type_.parts and source.chance(0.3):
        return 0.5
    if type_.name == "List":
        return [_generate_mistyped_value(source, type_.parts[0])] * (type_.size or 1)
    if type_.name == "Tuple":
        length = source.choice((len(type_.parts) + 1, len(type_.parts) - 1))
        return {"tuple": [0] * length}
    if type_.name == "Dict":
        key = generate_value(source, type_.parts[0])
        return {"dict": [[key, _generate_mistyped_value(source, type_.parts[1])]]}
    if type_.name in ("int", "SymInt"):
        return source.choice(("a", 2**64, [1]))
    if type_.name == "str":
        return source.choice((1, [1]))
    return source.choice(("a", {"dict": []}))


def generate_invalid_results(source: Source) -> Program:
    """Generate a kernel that returns too few results, too many, or one of the wrong type."""
    result_count = source.integer(0, 3)
    # Argument 0 has the declared result type. Argument 1 is a string.
    returned_indices = [0] * result_count
    error_kind = source.choice(("type", "too few", "too many")) if result_count else "too many"
    if error_kind == "type":
        returned_indices[source.integer(0, result_count - 1)] = 1
    elif error_kind == "too few":
        returned_indices = returned_indices[: source.integer(0, result_count - 1)]
    else:
        returned_indices += [0] * source.integer(1, 2)
    text, type_ = source.choice(_NUMBER_TYPES)
    return Program(
        (
            DefineStep(f"{OPERATOR}({text} a, str b) -> ({', '.join([text] * result_count)})"),
            RegisterStep(OPERATOR, EXPLICIT, Kernel("wrong", returns=tuple(returned_indices))),
            CallStep(OPERATOR, (generate_value(source, type_, _COMMON_TENSORS), "b")),
        )
    )


def generate_typed_registration(source: Source) -> Program:
    """Generate a kernel with at most one signature mismatch, before or after its definition."""
    signatures = generate_similar_signatures(source)
    name = MISMATCHING_KERNEL_NAME if signatures.changes else MATCHING_KERNEL_NAME
    kernel = Kernel(name, signature=signatures.kernel)
    key = source.choice(("CPU", EXPLICIT))
    steps: list[Step] = [DefineStep(signatures.declared), RegisterStep(OPERATOR, key, kernel)]
    if source.chance(0.4):
        steps.reverse()
    steps += [FindStep(OPERATOR), ReleaseStep(1), ReleaseStep(2), DefineStep(f"{OPERATOR}() -> ()")]
    return Program(tuple(steps))


LEGACY_ARITHMETIC = {
    "increment": "(Tensor a, int b) -> int",
    "decrement": "(Tensor a, int b) -> int",
    "add": "(Tensor a, int b, int c) -> int",
}
_LEGACY_NAMES = ("legacy::f", "legacy::g", "legacy::f.out", "elsewhere::f")


_MISMATCHED_LEGACY_SIGNATURES = ("(Tensor a) -> int", "(Tensor a, float b) -> int")


def generate_legacy_chains(source: Source) -> Program:
    """Generate legacy registrars, with calls before and after one of them is released.

    A schema in a registrar's chain may mismatch its function.
    """
    builder = ProgramBuilder(source)
    unused_names = list(_LEGACY_NAMES)
    calls: list[Step] = []
    for _ in source.repeat(2, 0.4, min_count=1):
        links = []
        for _ in source.repeat(2, 0.5, min_count=1):
            name = source.take(unused_names)
            function = source.choice(tuple(LEGACY_ARITHMETIC))
            signature = source.choice((LEGACY_ARITHMETIC[function], ""))
            if source.chance(0.12):
                signature = source.choice(_MISMATCHED_LEGACY_SIGNATURES)
            links.append((name + signature, function))
            operand_count = 2 if function == "add" else 1
            operands = [source.integer(0, 9) for _ in range(operand_count)]
            calls.append(CallStep(name, (source.choice(TENSORS), *operands), boxed=True))
        builder.add_steps(LegacyStep(tuple(links)))
    builder.add_steps(*calls)
    builder.release_random_registration()
    builder.add_steps(*calls)
    return builder.build_program()
