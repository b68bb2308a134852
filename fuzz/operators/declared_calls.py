"""Calls that follow the shapes, dtypes and choices that a schema declares.

A call is built from named decisions, such as the value of `batch_size` or the dtype of `T`. To
make one decision again changes every argument that depends on it, so the call stays consistent.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from opconform.fuzz.operators.calls import (
    INEXACT_DTYPES,
    Atom,
    Call,
    Fill,
    Operand,
    OperatorParameter,
    OperatorSchema,
    Value,
)
from opconform.fuzz.operators.dictionary import (
    BOUNDARY_SIZES,
    SUPPORTED_KINDS,
    Dictionary,
    generate_biased_index,
    generate_fill,
    infer_dtype_from_name,
    list_fills,
    list_scalars,
)
from opconform.fuzz.operators.integer_lists import generate_integers
from opconform.fuzz.operators.integers import is_dim_name
from opconform.fuzz.operators.mutator import change_dtype
from opconform.fuzz.operators.size_expressions import ANY_SIZE, evaluate_size
from opconform.fuzz.source import Source
from opconform.reference_impl.tensor.layout import Ints

T = TypeVar("T")
Decisions = Mapping[tuple[str, str], Any]
"""By aspect, and by the name of a parameter, a size or a type variable."""
Shape = tuple[str, ...]
IS_PRESENT = "is present"
STYLE = "style"
"""The aspect of a decision that biases other decisions, and is part of no argument."""

_SIZE_POOLS = (
    (2, 3, 4, 5), (2, 3, 4), (1,), (2,), (4,), (8,), (16,), (1, 2, 3), (2, 4, 8), (1, 16), (2, 32),
)  # fmt: skip
_OTHER_SIZES = (0, 0, *BOUNDARY_SIZES[:26])
_RANKS = (2, 3, 4, 1, 2, 3, 4, 5)
_PRESENCE_RATES = (0, 0, 0.2, 0.5, 1)
_OPTIONAL_TENSOR_COUNTS = (0, 0, 1, 2, 2, 3, 4, 5, 99, -1, -1)
"""How many leading optional tensors a call has. -1 stands for a random subset."""
_COUNT_NAME = re.compile(r"heads|group|direction|batch|fusion|beam|^k$")
_INDEX_FILL_COUNT = 3
_MAX_LIST_LENGTH = 64
_MAX_DEFINITION_DEPTH = 4


class DeclaredCallBuilder:
    """Builds one call, and makes each decision that `decisions` lacks."""

    def __init__(
        self, source: Source, operator: OperatorSchema, dictionary: Dictionary, decisions: Decisions
    ) -> None:
        self.decisions = dict(decisions)
        self._source, self._operator, self._dictionary = source, operator, dictionary
        self._is_mutation = bool(decisions)
        self._parameters = {parameter.name: parameter for parameter in operator.parameters}
        self._arguments: dict[str, Value] = {}
        self._shapes: list[Shape] = []
        self._sizes: dict[str, int] = {}
        self._depth = self._optional_tensor_count = 0

    def build_call(self) -> Call:
        arguments = self._arguments
        for parameter in self._operator.parameters:
            if self._is_present(parameter):
                arguments[parameter.name] = self._build_argument(parameter)
            elif not parameter.has_default:
                arguments[parameter.name] = None
        return Call(self._operator.name, arguments)

    def _decide(self, aspect: str, name: str, generate: Callable[[], T]) -> T:
        if (aspect, name) not in self.decisions:
            self.decisions[aspect, name] = generate()
        decision: T = self.decisions[aspect, name]
        return decision

    def _choose(self, aspect: str, name: str, options: Sequence[T]) -> T:
        return self._decide(aspect, name, lambda: self._source.choice(options))

    def _is_present(self, parameter: OperatorParameter) -> bool:
        if not (parameter.has_default or parameter.is_optional):
            return True
        if parameter.kind not in SUPPORTED_KINDS:
            return False
        return self._decide(IS_PRESENT, parameter.name, lambda: self._generate_presence(parameter))

    def _generate_presence(self, parameter: OperatorParameter) -> bool:
        source, name = self._source, parameter.name
        is_count = name in self._sizes or "heads" in name
        if parameter.kind == "int" and is_count and not parameter.default:
            return source.chance(0.9)
        if self._operator.parameters[0].is_optional and not parameter.is_keyword_only:
            return source.chance(0.95)  # a schema with no required input says little about them
        if parameter.kind == "Tensor" and not parameter.is_keyword_only:
            # Later inputs are later additions, which are less often needed.
            count = self._choose(STYLE, "optional tensors", _OPTIONAL_TENSOR_COUNTS)
            self._optional_tensor_count += 1
            return self._optional_tensor_count <= count if count >= 0 else source.chance(0.4)
        if self._choose(STYLE, "uses defaults", (True, False, False)):
            return False
        # Parameters of one type are often needed together, or exclude those of another type.
        group = f"{parameter.kind} {parameter.is_list}"
        return source.chance(self._choose(STYLE, group, _PRESENCE_RATES))

    @property
    def _first_shape(self) -> Ints:
        return self._evaluate_shape(self._shapes[0]) if self._shapes else (2, 3)

    def _evaluate_shape(self, shape: Shape) -> Ints:
        return tuple([evaluate_size(text, self._get_size) for text in shape])

    def _get_size(self, name: str) -> int:
        if name not in self._sizes:
            parameter = self._parameters.get(name)
            default = parameter.default if parameter else None
            if (
                parameter
                and type(default) is int
                and default > 0
                and not self._is_present(parameter)
            ):
                size: int | str = default
            else:
                size = self._decide("size", name, lambda: self._generate_size(name))
            if isinstance(size, str):
                self._depth += 1
                is_cyclic = self._depth > _MAX_DEFINITION_DEPTH
                size = 1 if is_cyclic else evaluate_size(size, self._get_size)
                self._depth -= 1
            self._sizes[name] = size
        return self._sizes[name]

    def _generate_size(self, name: str) -> int | str:
        """Generate the value of the size `name`, or an expression for it."""
        source, parameter = self._source, self._parameters.get(name)
        definitions = [text for key, text in self._operator.size_definitions if key == name]
        prefix = name.removesuffix("hidden_size")
        if f"{prefix}num_heads" in self._parameters:  # the convention of attention operators
            definitions.append(f"{prefix}num_heads * head_size")
        if definitions and source.chance(0.7):
            return source.choice(definitions)
        choices = [item for item in parameter.choices if item] if parameter else []
        if choices and source.chance(0.7):
            return int(source.choice(choices))
        if _COUNT_NAME.search(name) and source.chance(0.5 if self._is_mutation else 0.75):
            return 1
        if self._is_mutation and source.chance(0.4):
            return source.choice(_OTHER_SIZES)
        if self._sizes and source.chance(0.3 if self._is_mutation else 0.1):
            first, second = (source.choice([*self._sizes]) for _ in range(2))
            relations = (first, first, f"{first} * {second}", f"{first} + {second}", f"2 * {first}")
            return source.choice(relations)
        return source.choice(self._choose(STYLE, "sizes", _SIZE_POOLS))

    def _build_argument(self, parameter: OperatorParameter) -> Value:
        name = parameter.name
        if parameter.kind == "Tensor" and parameter.is_list:
            return self._build_operands(parameter)
        if parameter.kind == "Tensor":
            return self._build_operand(parameter, name)
        if parameter.is_list:
            return self._decide("value", name, lambda: self._generate_list(parameter))
        if parameter.kind == "int" and (name in self._sizes or "heads" in name):
            return self._get_size(name)
        return self._decide("value", name, lambda: self._generate_scalar(parameter))

    def _build_operands(self, parameter: OperatorParameter) -> tuple[Operand, ...]:
        name, count = parameter.name, self._choose("count", parameter.name, (2, 1, 3))
        items = [self._build_operand(parameter, f"{name}_{index}") for index in range(count)]
        earlier = [value for value in self._arguments.values() if isinstance(value, Operand)]
        if earlier and not parameter.type_variable and self._choose("groups", name, (True, False)):
            # A list of mixed dtypes may give each tensor its own scale and zero point.
            items = [change_dtype(item, earlier[-1].dtype) for item in items]
            return tuple([operand for item in items for operand in (item, *earlier)])
        return tuple(items)

    def _generate_scalar(self, parameter: OperatorParameter) -> Atom:
        source = self._source
        if parameter.kind == "bool":
            return source.chance(0.5) if parameter.default is None else not parameter.default
        if parameter.choices and not is_dim_name(parameter.name) and source.chance(0.8):
            return source.choice(parameter.choices)
        options = list_scalars(parameter, self._first_shape, self._dictionary)
        return options[generate_biased_index(source, len(options))]

    def _get_list_length(self) -> int:
        """Return the length that most lists of the call have."""
        shape = self._first_shape
        rank, last_size = len(shape), shape[-1] if shape else 1
        lengths = (max(rank - 2, 1), rank, 1, last_size, 2)
        index = self._choose("list length", "", (0, 0, 0, 1, 1, 2, 2, 3, 4))
        return min(lengths[index], _MAX_LIST_LENGTH)

    def _generate_list(self, parameter: OperatorParameter) -> tuple[Atom, ...]:
        source, length = self._source, self._get_list_length()
        if parameter.kind == "int":
            return generate_integers(source, parameter.name, self._first_shape, length)
        if source.chance(0.3):
            length = source.choice((1, 2, 3, *self._first_shape[-1:])) * source.choice((1, length))
        length = min(length, _MAX_LIST_LENGTH)
        if source.chance(0.5):
            return (self._generate_scalar(parameter),) * length
        return tuple([self._generate_scalar(parameter) for _ in range(length)])

    def _build_operand(self, parameter: OperatorParameter, name: str) -> Operand:
        source = self._source
        dtype = self._decide(
            "dtype", parameter.type_variable or name, lambda: self._generate_dtype(parameter)
        )
        if parameter.holds_sizes:
            return self._build_size_tensor(parameter, dtype)
        shape = self._decide("shape", name, lambda: self._generate_shape(parameter, name))
        self._shapes.append(shape)
        sizes = self._evaluate_shape(shape)
        if dtype in INEXACT_DTYPES or dtype == "bool":
            fill = self._decide(
                f"{dtype} values", name, lambda: generate_fill(source, name, dtype, ())
            )
            return Operand(dtype, sizes, fill)
        if name in self._sizes and source.chance(0.9):  # a size that is passed in a tensor
            return Operand(dtype, sizes, Fill("uniform", self._sizes[name], self._sizes[name]))
        index, bound, seed = self._decide(
            "values", name, lambda: self._generate_values(name, dtype)
        )
        fills = list_fills(dtype, evaluate_size(bound, self._get_size), seed)
        return Operand(dtype, sizes, fills[index])

    def _generate_dtype(self, parameter: OperatorParameter) -> str:
        source, dtypes = self._source, parameter.dtypes or ("float32",)
        preferred = self._decide(
            "dtype", "", lambda: dtypes[0] if source.chance(0.5) else source.choice(dtypes)
        )
        is_input = not parameter.is_keyword_only
        named = infer_dtype_from_name(parameter.name) if is_input and source.chance(0.8) else None
        for dtype in (named, preferred, dtypes[0]):
            if dtype and dtype in dtypes and source.chance(0.8):
                return dtype
        return source.choice(dtypes)

    def _generate_values(self, name: str, dtype: str) -> tuple[int, str, int]:
        """Generate the index among `list_fills`, the bound and the seed for an integer tensor."""
        source = self._source
        is_index = dtype in ("int32", "int64") and len(self._shapes) > 1
        index = source.integer(0, len(list_fills(dtype, 1, 0)) - 1)
        if is_index and source.chance(0.5):
            index = source.integer(0, _INDEX_FILL_COUNT - 1)
        elif not is_index and source.chance(0.7):
            index = source.choice((3, 4))
        bounds = [text for shape in self._shapes for text in shape]
        return index, source.choice((*bounds, "1")), source.integer(0, 99)

    def _build_size_tensor(self, parameter: OperatorParameter, dtype: str) -> Operand:
        source, name = self._source, parameter.name

        def generate_operand() -> tuple[Ints, Ints]:
            values = generate_integers(source, name, self._first_shape, self._get_list_length())
            if source.chance(0.8 if () in parameter.shapes else 0.15):
                return source.choice(((), (), (1,))), values[:1]
            return (len(values),), values

        sizes, values = self._decide("value", name, generate_operand)
        return Operand(dtype, sizes, Fill("given", values=values))

    def _generate_shape(self, parameter: OperatorParameter, name: str) -> Shape:
        source, documented = self._source, parameter.shapes
        if documented and source.chance(0.7 if self._is_mutation else 0.93):
            shape = documented[0] if source.chance(0.4) else source.choice(documented)
        elif not self._shapes:
            shape = (ANY_SIZE,) * (0 if source.chance(0.04) else source.choice(_RANKS))
        else:
            shape = self._generate_related_shape()
        known = [text for earlier in self._shapes for text in earlier]
        return tuple(
            [
                self._name_size(f"{name}_dim{dim}", known) if text == ANY_SIZE else text
                for dim, text in enumerate(shape)
            ]
        )

    def _name_size(self, new_name: str, known: Sequence[str]) -> str:
        return self._source.choice(known) if known and self._source.chance(0.6) else new_name

    def _generate_related_shape(self) -> Shape:
        source = self._source
        shape = source.choice((self._shapes[0], self._shapes[-1], source.choice(self._shapes)))
        if source.chance(0.4):
            return shape
        split = source.integer(0, len(shape))
        return source.choice(
            (
                (),
                ("1",),
                shape[-1:],
                shape[1:2],
                shape[:1],
                shape[split:],
                (*shape[:-1], ANY_SIZE),
                (*shape[:-2], *shape[-1:], ANY_SIZE),
                (*shape[-1:], ANY_SIZE),
                tuple(["1" if source.chance(0.5) else text for text in shape]),
                (ANY_SIZE,) * source.integer(1, 4),
            )
        )
