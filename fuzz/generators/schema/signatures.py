"""Kernel signatures, as Python annotations and as pairs of matching or mismatching schemas."""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Annotated, Any

from msgspec import UNSET, Meta, Struct, UnsetType

from opconform.fuzz.generators.schema.features import (
    extract_constant_features,
    extract_schema_features,
)
from opconform.fuzz.generators.schema.schemas import SchemaParts
from opconform.fuzz.source import Source
from opconform.reference_impl.schema.matching import Aspect

Identifier = Annotated[str, Meta(pattern=r"^[a-z][a-z0-9]?\Z")]
PythonDefault = bool | int | float | str | None
_Change = tuple[Aspect, int | None]

_PARAMETER_NAMES = "abcdefgh"
_TENSOR_TYPES = ("Tensor", "Tensor?", "Tensor[]", "Tensor?[]")
# Tensor has weight 2.
_PARAMETER_TYPES = (
    *_TENSOR_TYPES, "Tensor", "int", "float", "bool", "str", "Scalar", "int?", "float?", "bool?",
    "str?", "Scalar?", "int[]", "float[]", "bool[]", "Scalar[]", "int[]?", "float[]?", "bool[]?",
)  # fmt: skip
_RESULT_TYPES = ("Tensor", "Tensor[]", "int", "float", "bool", "Scalar")
_DEFAULTS_BY_TYPE: dict[str, tuple[PythonDefault, ...]] = {
    "int": (0, 1, -1, 2**63 - 1, -(2**63)),
    "float": (0.5, 1.0, -0.0, 1e-05, 1e22),
    "bool": (False, True),
    "str": ("", "mean", "a, b", "it's", 'say "hi"', "a\\b", "a\nb", "é"),
    "Scalar": (1, 0.5, True),
}
TypeText = Annotated[str, Meta(pattern=r"^(Tensor|Scalar|int|float|bool|str)(\?|\[\]){0,3}\Z")]


class Parameter(Struct, frozen=True, omit_defaults=True):
    """`type` is written as in a schema: `int[]?` stands for `list[int] | None`."""

    name: Identifier
    type: TypeText
    default: PythonDefault | UnsetType = UNSET
    keyword_only: bool = False
    mutated: bool = False


class PythonKernel(Struct, frozen=True, omit_defaults=True):
    parameters: tuple[Parameter, ...]
    results: tuple[TypeText, ...]
    sequences: bool = False
    """Whether list parameters are annotated as `Sequence` instead of `list`."""

    def source(self) -> str:
        """Return the function's source code, which is one `def` line."""
        declarations = []
        for parameter in self.parameters:
            annotation = _format_annotation(parameter.type, self.sequences)
            default = "" if parameter.default is UNSET else f" = {parameter.default!r}"
            declarations.append(f"{parameter.name}: {annotation}{default}")
        parameter_list = self._join_parameters(declarations)
        return f"def f({parameter_list}) -> {self._format_return_annotation()}: ..."

    def build(self, tensor_class: type) -> Callable[..., Any]:
        """Return the function that `source()` defines, with `tensor_class` as `Tensor`.

        The function is assembled from cached parts, because compiling each one is slow.
        """
        positional_defaults = []
        keyword_defaults = {}
        annotations = {}
        for parameter in self.parameters:
            annotation = _format_annotation(parameter.type, self.sequences)
            annotations[parameter.name] = _evaluate_annotation(annotation, tensor_class)
            if parameter.default is UNSET:
                continue
            if parameter.keyword_only:
                keyword_defaults[parameter.name] = parameter.default
            else:
                positional_defaults.append(parameter.default)
        annotations["return"] = _evaluate_annotation(self._format_return_annotation(), tensor_class)

        names = [parameter.name for parameter in self.parameters]
        function = FunctionType(_compile_parameters(self._join_parameters(names)), {})
        function.__defaults__ = tuple(positional_defaults)
        function.__kwdefaults__ = keyword_defaults
        function.__annotations__ = annotations
        return function

    def _join_parameters(self, declarations: list[str]) -> str:
        """Join `declarations`, inserting `*` before the first keyword-only parameter."""
        for index, parameter in enumerate(self.parameters):
            if parameter.keyword_only:
                declarations.insert(index, "*")
                break
        return ", ".join(declarations)

    def _format_return_annotation(self) -> str:
        annotations = [_format_annotation(result, False) for result in self.results]
        if len(annotations) > 1:
            return f"tuple[{', '.join(annotations)}]"
        return annotations[0] if annotations else "None"

    @property
    def mutated(self) -> list[str]:
        """The names of the parameters that the kernel mutates."""
        return [parameter.name for parameter in self.parameters if parameter.mutated]

    def __str__(self) -> str:
        comment = f"  # mutates {', '.join(self.mutated)}" if self.mutated else ""
        return self.source() + comment


@lru_cache(maxsize=256)
def _format_annotation(type_: str, use_sequence: bool) -> str:
    """Convert the schema type `type_` to a Python annotation."""
    if type_.endswith("?"):
        return f"{_format_annotation(type_[:-1], use_sequence)} | None"
    if type_.endswith("[]"):
        container = "Sequence" if use_sequence else "list"
        return f"{container}[{_format_annotation(type_[:-2], use_sequence)}]"
    return "int | float | bool" if type_ == "Scalar" else type_


# Decoding validates each `Identifier` and `TypeText` against its pattern, so a stored case cannot
# inject code into the two `eval` calls below.
@lru_cache(maxsize=256)
def _compile_parameters(parameters: str) -> CodeType:
    code: CodeType = eval(f"lambda {parameters}: None").__code__
    return code.replace(co_name="f", co_qualname="f")


@lru_cache(maxsize=2048)
def _evaluate_annotation(annotation: str, tensor_class: type) -> Any:
    return eval(annotation, {"Tensor": tensor_class, "Sequence": Sequence})


def generate_python_kernel(source: Source) -> PythonKernel:
    """Generate an annotated function, using the types that `torch.library.custom_op` documents."""
    parameters: list[Parameter] = []
    is_keyword_only = False
    follows_default = False
    for index in source.repeat(8, 0.7):
        if source.chance(0.15):
            is_keyword_only = True
        has_default = source.chance(0.3) or (follows_default and not is_keyword_only)
        type_ = source.choice(_PARAMETER_TYPES)
        default: PythonDefault | UnsetType = UNSET
        if has_default:
            follows_default = True
            if type_.endswith("?"):
                default = source.choice((None, *_DEFAULTS_BY_TYPE.get(type_[:-1], ())))
            else:
                type_ = type_ if type_ in _DEFAULTS_BY_TYPE else "int"
                default = source.choice(_DEFAULTS_BY_TYPE[type_])
        is_mutated = type_ in _TENSOR_TYPES and source.chance(0.3)
        name = _PARAMETER_NAMES[index]
        parameters.append(Parameter(name, type_, default, is_keyword_only, is_mutated))
    results = tuple([source.choice(_RESULT_TYPES) for _ in source.repeat(4, 0.55)])
    return PythonKernel(tuple(parameters), results, sequences=source.chance(0.3))


_SUFFIX_FEATURES = {"[]": "list", "?": "optional"}


def extract_python_kernel_features(kernel: PythonKernel) -> Iterator[str]:
    for parameter in kernel.parameters:
        yield "parameter"
        if parameter.keyword_only:
            yield "keyword-only"
        if parameter.mutated:
            yield "mutated"
        if parameter.default is not UNSET:
            yield "default"
            yield from extract_constant_features(parameter.default)
        if isinstance(parameter.default, str) and re.search(r'["\\\n]', parameter.default):
            yield "needs-escaping"
    if kernel.results:
        yield "result"
    if kernel.sequences:
        yield "sequence"
    for type_ in (*(parameter.type for parameter in kernel.parameters), *kernel.results):
        for token in dict.fromkeys(re.findall(r"\[\]|\?|\w+", type_)):
            if token != "Tensor":
                yield _SUFFIX_FEATURES.get(token, token)


# Each row has a kernel type, followed by the other schema types that match it.
_KERNEL_TYPES = (
    ("Tensor", "Tensor(a)", "Tensor(a!)"),
    ("int", "SymInt", "ScalarType", "Layout", "MemoryFormat"),
    ("float",),
    ("bool",),
    ("str",),
    ("Scalar",),
    ("complex",),
    ("Tensor?", "Tensor(a!)?"),
    ("int?", "SymInt?", "ScalarType?"),
    ("float?",),
    ("Tensor[]", "Tensor(a!)[]", "Tensor[](a)"),
    ("int[]", "SymInt[]", "int[2]", "SymInt[3]"),
    ("float[]",),
    ("Tensor?[]",),
    ("Tensor[]?",),
    ("int[]?", "SymInt[2]?"),
    ("int[][]",),
    ("Dict(str, Tensor)",),
    ("Dict(str, int)",),
    ("Dict(int, Tensor)",),
    ("(int, Tensor)[]",),
    ("(Tensor, int)[]",),
    ("Any",),
)
# For each kernel type, all the other kernel types.
_OTHER_TYPES = {
    row[0]: [other_row[0] for other_row in _KERNEL_TYPES if other_row != row]
    for row in _KERNEL_TYPES
}
_ASPECTS: tuple[Aspect, ...] = ("argument type", "return type", "argument count", "return count")


class SignaturePair(Struct, frozen=True, omit_defaults=True):
    """A declared schema, and a kernel signature derived from it by applying `changes`."""

    declared: str
    kernel: str
    changes: tuple[_Change, ...] = ()
    """The aspect of each change, with its 1-based position if a type was replaced."""

    def __str__(self) -> str:
        return f"{self.declared} with a kernel {self.kernel}"


def generate_similar_signatures(source: Source) -> SignaturePair:
    """Generate a kernel signature that matches its schema, or has exactly one difference."""
    return _generate_signature_pair(source, change_count=1 if source.chance(0.7) else 0)


def generate_dissimilar_signatures(source: Source) -> SignaturePair:
    """Generate a kernel signature that has up to three differences from its schema."""
    return _generate_signature_pair(source, change_count=source.integer(1, 3))


def _change_kernel_types(
    source: Source, argument_types: list[str], return_types: list[str]
) -> _Change:
    """Replace, delete or insert one type in `argument_types` or `return_types`, in place."""
    aspect = source.choice(_ASPECTS)
    is_argument = aspect in ("argument type", "argument count")
    types = argument_types if is_argument else return_types
    if types and aspect in ("argument type", "return type"):
        index = source.integer(0, len(types) - 1)
        types[index] = source.choice(_OTHER_TYPES[types[index]])
        return aspect, index + 1
    if types and source.chance(0.5):
        source.take(types)
    else:
        types.insert(source.integer(0, len(types)), source.choice(_KERNEL_TYPES)[0])
    return ("argument count" if is_argument else "return count"), None


def _generate_signature_pair(source: Source, change_count: int) -> SignaturePair:
    argument_rows = [source.choice(_KERNEL_TYPES) for _ in source.repeat(8, 0.7)]
    return_rows = [source.choice(_KERNEL_TYPES) for _ in source.repeat(4, 0.55)]

    argument_types = [row[0] for row in argument_rows]
    return_types = [row[0] for row in return_rows]
    changes = [
        _change_kernel_types(source, argument_types, return_types) for _ in range(change_count)
    ]
    kernel_arguments = [f"{type_} _{index}" for index, type_ in enumerate(argument_types)]
    kernel = SchemaParts("f", kernel_arguments, return_types)

    arguments = [
        f"{source.choice(row)} {_PARAMETER_NAMES[index]}" for index, row in enumerate(argument_rows)
    ]
    if arguments and source.chance(0.3):
        if argument_rows[-1][0].endswith("?"):
            arguments[-1] += "=None"
        arguments.insert(source.integer(0, len(arguments) - 1), "*")
    declared = SchemaParts("ns::f", arguments, [source.choice(row) for row in return_rows])
    return SignaturePair(str(declared), str(kernel), tuple(changes))


def extract_signature_pair_features(pair: SignaturePair) -> Iterator[str]:
    yield from (aspect.replace(" ", "-") for aspect, _ in pair.changes)
    yield from set(extract_schema_features(pair.declared)) - {"namespace"}
    yield from set(extract_schema_features(pair.kernel)) - {"odd-name"}
