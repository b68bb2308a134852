"""Parsing of a constraint's text. It has Python's syntax, and is never executed."""

import ast
import keyword
import re
from itertools import pairwise

from opconform.fuzz.operators.calls import OperatorSchema, Slot
from opconform.fuzz.operators.constraints.bounds import Bound, Elements, Sorted
from opconform.fuzz.operators.constraints.opaque import (
    CONSISTENT_ARGUMENTS,
    FAKE_KERNEL_CHECK,
    PRECONDITION_CHECK,
    SufficientSize,
    ValuesInRange,
)
from opconform.fuzz.operators.constraints.relations import (
    Comparison,
    Constraint,
    DtypeChoice,
    Relation,
    SameShape,
    StringChoice,
)
from opconform.fuzz.operators.constraints.terms import (
    Expression,
    Operation,
    OperationSymbol,
    Term,
    TermKind,
)
from opconform.fuzz.operators.error_hints import USABLE_DTYPES

MAX_CONSTRAINT_LENGTH = 300
_WORD = re.compile(r"\w+")
_KEYWORD_SUFFIX = "__argument"
"""Makes a parameter such as `from` a name that Python can parse."""
_RELATIONS: dict[type, Relation] = {
    ast.Eq: "==", ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">="
}  # fmt: skip
_MIRRORED: dict[Relation, Relation] = {"==": "==", "<": ">", "<=": ">=", ">": "<", ">=": "<="}
_SYMBOLS: dict[type, OperationSymbol] = {
    ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.FloorDiv: "//"
}  # fmt: skip
_METHODS: dict[str, TermKind] = {"numel": "numel", "dim": "rank", "sum": "sum"}


class ConstraintError(ValueError):
    """The text is not a constraint. The message says why."""


class UnknownArgumentError(ConstraintError):
    """The text names an argument that the operator lacks."""


def parse_constraints(text: str, operator: OperatorSchema) -> list[Constraint]:
    """Return the constraints that `text` states: two for a chain such as `0 <= k < n`."""
    for constraint in (CONSISTENT_ARGUMENTS, FAKE_KERNEL_CHECK, PRECONDITION_CHECK):
        if text == str(constraint):
            return [constraint]
    if len(text) > MAX_CONSTRAINT_LENGTH:
        raise ConstraintError(f"it has over {MAX_CONSTRAINT_LENGTH} characters")
    keywords = {item.name for item in operator.parameters if keyword.iskeyword(item.name)}
    source = _WORD.sub(
        lambda word: word[0] + _KEYWORD_SUFFIX if word[0] in keywords else word[0], text.strip()
    )
    try:
        tree = ast.parse(source, mode="eval").body
    except (SyntaxError, ValueError):
        raise ConstraintError("it is not a Python expression") from None
    for node in ast.walk(tree):
        if isinstance(node, ast.Name):
            node.id = node.id.removesuffix(_KEYWORD_SUFFIX)
    return _Parser(operator).parse_condition(tree)


class _Parser:
    def __init__(self, operator: OperatorSchema) -> None:
        self._parameters = {parameter.name: parameter for parameter in operator.parameters}

    def parse_condition(self, node: ast.expr) -> list[Constraint]:
        match node:
            case ast.Call(ast.Name("is_sorted"), [argument]):
                return [Sorted(Elements(self._parse_slot(argument, "Tensor")))]
            case ast.Call(ast.Name("is_large_enough"), [argument]):
                return [SufficientSize(self._parse_slot(argument, "Tensor"))]
            case ast.Call(ast.Name("is_in_range"), [argument]):
                return [ValuesInRange(self._parse_slot(argument, "Tensor"))]
            case ast.Compare(
                ast.Attribute(left, "shape"), [ast.Eq()], [ast.Attribute(right, "shape")]
            ):
                return [
                    SameShape(self._parse_slot(left, "Tensor"), self._parse_slot(right, "Tensor"))
                ]
            case ast.Compare(ast.Attribute(left, "dtype"), [ast.Eq() | ast.In()], [right]):
                return [self._parse_dtype_choice(self._parse_slot(left, "Tensor"), right)]
            case ast.Compare(
                left, [ast.In()], [ast.List(items) | ast.Tuple(items) | ast.Set(items)]
            ):
                return [self._parse_string_choice(left, items)]
            case ast.Compare(left, [ast.Eq()], [ast.Constant(str()) as item]):
                return [self._parse_string_choice(left, [item])]
            case ast.Compare(left, relations, others) if {
                *map(type, relations)
            } <= _RELATIONS.keys():
                pairs = zip(relations, pairwise([left, *others]), strict=True)
                return [
                    self._parse_comparison(first, _RELATIONS[type(relation)], second)
                    for relation, (first, second) in pairs
                ]
        raise ConstraintError("it is not a comparison with ==, <, <=, >, >= or in")

    def _parse_dtype_choice(self, slot: Slot, node: ast.expr) -> Constraint:
        if isinstance(node, ast.Attribute) and node.attr == "dtype":
            return DtypeChoice(slot, other=self._parse_slot(node.value, "Tensor"))
        items = node.elts if isinstance(node, ast.List | ast.Tuple | ast.Set) else [node]
        dtypes = tuple(ast.unparse(item).removeprefix("torch.") for item in items)
        if not dtypes or not USABLE_DTYPES.issuperset(dtypes):
            raise ConstraintError(f"{ast.unparse(node)} does not name dtypes, such as float16")
        return DtypeChoice(slot, dtypes)

    def _parse_string_choice(self, node: ast.expr, items: list[ast.expr]) -> Constraint:
        values = [item.value if isinstance(item, ast.Constant) else None for item in items]
        choices = tuple(value for value in values if isinstance(value, str))
        if not choices or len(choices) < len(items):
            raise ConstraintError("`in` takes a list of strings or of dtypes")
        return StringChoice(self._parse_slot(node, "str"), choices)

    def _parse_comparison(self, left: ast.expr, relation: Relation, right: ast.expr) -> Constraint:
        """Return a constraint on `left`, or else on `right`. Elements take precedence."""
        sides = (left, relation, right), (right, _MIRRORED[relation], left)
        for subject, subject_relation, other in sides:
            if (elements := self._parse_elements(subject)) and subject_relation != "==":
                return Bound(elements, subject_relation, self._parse_expression(other))
        for subject, subject_relation, other in sides:
            if isinstance(term := self._parse_expression(subject), Term):
                limit = self._parse_expression(other)
                if term.kind == "value" and subject_relation != "==":
                    return Bound(Elements(term.slot), subject_relation, limit)
                return Comparison(term, subject_relation, limit)
        raise ConstraintError(
            "one side must be an argument or a property of one, with no arithmetic"
        )

    def _parse_elements(self, node: ast.expr) -> Elements | None:
        match node:
            case ast.Subscript(tensor, ast.Tuple([ast.Slice(None, None, None), column])):
                if (index := _parse_integer(column)) < 0:
                    raise ConstraintError("a column must not be negative")
                return Elements(self._parse_slot(tensor, "Tensor"), index)
        slot = self._find_slot(node)
        return Elements(slot) if slot and self._parameters[slot[0]].kind == "Tensor" else None

    def _parse_expression(self, node: ast.expr) -> Expression:
        if self._find_slot(node):
            return Term("value", self._parse_slot(node, "int"))
        match node:
            case ast.BinOp(left, symbol, right) if type(symbol) in _SYMBOLS:
                operands = map(self._parse_expression, (left, right))
                return Operation(_SYMBOLS[type(symbol)], *operands)
            case ast.UnaryOp(ast.USub(), operand):
                value = self._parse_expression(operand)
                return -value if isinstance(value, int) else Operation("-", 0, value)
            case ast.Call(ast.Attribute(tensor, "size"), [dim]) | ast.Subscript(
                ast.Attribute(tensor, "shape"), dim
            ):
                return Term("size", self._parse_slot(tensor, "Tensor"), _parse_integer(dim))
            case ast.Call(ast.Attribute(tensor, method), []) if method in _METHODS:
                return Term(_METHODS[method], self._parse_slot(tensor, "Tensor"))
            case ast.Call(ast.Name("len"), [ast.Name(name)]) if self._is_list(name):
                return Term("length", (name, -1))
            case ast.Subscript(tensor, index):
                return Term("element", self._parse_slot(tensor, "Tensor"), _parse_integer(index))
        return _parse_integer(node)

    def _is_list(self, name: str) -> bool:
        if name not in self._parameters:
            names = ", ".join(self._parameters)
            raise UnknownArgumentError(f"there is no argument {name!r}; there are {names}")
        return self._parameters[name].is_list

    def _find_slot(self, node: ast.expr) -> Slot | None:
        match node:
            case ast.Name(name) if not self._is_list(name):
                return name, -1
            case ast.Subscript(ast.Name(name), ast.Constant(int(index))) if self._is_list(name):
                return name, index
        return None

    def _parse_slot(self, node: ast.expr, kind: str) -> Slot:
        slot = self._find_slot(node)
        kinds = (kind, "Scalar") if kind == "int" else (kind,)
        if not slot or self._parameters[slot[0]].kind not in kinds:
            raise ConstraintError(f"{ast.unparse(node)} is not an argument of type {kind}")
        return slot


def _parse_integer(node: ast.expr) -> int:
    match node:
        case ast.Constant(int(value)):
            return int(value)
        case ast.UnaryOp(ast.USub(), ast.Constant(int(value))):
            return -value
    raise ConstraintError(f"{ast.unparse(node)} is not an integer, or a property such as x.size(0)")
