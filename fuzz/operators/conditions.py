"""The conditions that error messages quote, such as `x.size(0) == y.numel() + 1`.

A condition is parsed into a syntax tree and interpreted here. It is never executed.
"""

import ast
import operator
import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from opconform.fuzz.operators.argument_properties import (
    Attribute,
    Property,
    get_property,
    set_property,
)
from opconform.fuzz.operators.calls import Call
from opconform.fuzz.operators.error_hints import parse_dtype
from opconform.fuzz.source import Source

_CPP_TO_PYTHON = (
    (r"->", "."),
    (r"\.value\(\)|\b(?:\w+::)+|\btorch\.", ""),
    (r"&&", " and "),
    (r"\|\|", " or "),
    (r"!(?!=)", " not "),
    (r"/+", "//"),
    (r"\btrue\b", "True"),
    (r"\bfalse\b", "False"),
)
_EXPRESSION = re.compile(r"[\w .,()\[\]<>=!%*/+-]{1,200}")
_ATTRIBUTES: dict[str, Attribute] = {
    "dim": "rank", "ndim": "rank", "ndimension": "rank", "numel": "numel", "dtype": "dtype",
    "scalar_type": "dtype", "sizes": "shape", "shape": "shape", "size": "length",
    "has_value": "presence", "defined": "presence",
}  # fmt: skip
_OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod, ast.Eq: operator.eq,
    ast.NotEq: operator.ne, ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}  # fmt: skip
_INVERSES: dict[type, type] = {
    ast.Add: ast.Sub, ast.Sub: ast.Add, ast.Mult: ast.FloorDiv, ast.FloorDiv: ast.Mult
}  # fmt: skip
_MARGINS: dict[type, int] = {ast.Gt: 1, ast.Lt: -1, ast.NotEq: 1}
"""The smallest difference between the left and the right side that satisfies a comparison."""


@lru_cache(maxsize=1024)
def parse_condition(text: str) -> ast.expr | None:
    """Parse the C++ or Python expression `text`. Return None if it is not one."""
    for pattern, replacement in _CPP_TO_PYTHON:
        text = re.sub(pattern, replacement, text)
    if not _EXPRESSION.fullmatch(text) or re.search(r"\b\d+[A-Za-z]", text):
        return None
    try:
        return ast.parse(text.strip(), mode="eval").body
    except SyntaxError:
        return None


@lru_cache(maxsize=4096)
def _parse_property(node: ast.expr) -> Property | None:
    match node:
        case ast.Name(id=name):
            return Property(name, "value")
        case (
            ast.Call(func=ast.Attribute(value=owner, attr="size"), args=[index])
            | ast.Subscript(
                value=ast.Attribute(value=owner, attr="shape")
                | ast.Call(func=ast.Attribute(value=owner, attr="sizes")),
                slice=index,
            )
        ):
            target, axis = _parse_property(owner), _evaluate(Call("", {}), index)
            return Property(target.name, "size", axis) if target and type(axis) is int else None
        case ast.Call(func=ast.Name(id="len"), args=[owner]):
            target = _parse_property(owner)
            return target and Property(target.name, "length")
        case ast.Call(func=ast.Attribute() as inner, args=[]) | ast.Subscript(value=inner):
            return _parse_property(inner)
        case ast.Attribute(value=owner, attr=attribute) if attribute in _ATTRIBUTES:
            target = _parse_property(owner)
            return target and Property(target.name, _ATTRIBUTES[attribute])
    return None


def _evaluate(call: Call, node: ast.expr) -> Any:
    """Return the value of `node` for `call`, or None if it is unknown."""
    match node:
        case ast.Constant(value=int() | float() as number):
            return number
        case ast.UnaryOp(op=ast.USub() | ast.Not() as sign, operand=operand):
            value = _evaluate(call, operand)
            if not isinstance(value, int | float):
                return None
            return -value if isinstance(sign, ast.USub) else not value
        case ast.BinOp(left=left, op=kind, right=right):
            return _apply_operator(type(kind), _evaluate(call, left), _evaluate(call, right))
        case ast.Compare(left=left, ops=[comparison], comparators=[right]):
            return _apply_operator(type(comparison), _evaluate(call, left), _evaluate(call, right))
        case ast.Name(id=name) if name not in call.arguments:
            return parse_dtype(name.removeprefix("k"))
    target = _parse_property(node)
    return get_property(call, target) if target else None


def _apply_operator(kind: type, left: Any, right: Any) -> Any:
    if left is None or right is None or kind not in _OPERATORS:
        return None
    are_numbers = isinstance(left, int | float) and isinstance(right, int | float)
    try:
        return _OPERATORS[kind](left, right) if are_numbers or kind in (ast.Eq, ast.NotEq) else None
    except ArithmeticError:
        return None


def satisfy_condition(source: Source, call: Call, node: ast.expr) -> Call:
    """Change `call` so that `node` holds. Parts that name unknown variables are ignored."""
    match node:
        case ast.BoolOp(op=ast.And(), values=parts):
            for part in parts:
                call = satisfy_condition(source, call, part)
            return call
        case ast.BoolOp(values=parts):
            if any(_evaluate(call, part) for part in parts):
                return call
            return satisfy_condition(source, call, source.choice(parts))
        case ast.UnaryOp(op=ast.Not(), operand=operand):
            return _assign(source, call, operand, False)
        case ast.Compare(left=left, ops=[comparison], comparators=[right]):
            if _evaluate(call, node) is not False:
                return call
            margin = _MARGINS.get(type(comparison), 0)
            for side, other, sign in source.shuffled(((left, right, 1), (right, left, -1))):
                value = _evaluate(call, other)
                if margin:
                    value = _apply_operator(ast.Add, value, sign * margin)
                if (changed := _assign(source, call, side, value)) != call:
                    return changed
            return call
    return call if _evaluate(call, node) else _assign(source, call, node, True)


def _assign(source: Source, call: Call, node: ast.expr, value: Any) -> Call:
    """Change one property in `node`, so that `node` evaluates to `value`."""
    if value is None:
        return call
    if not isinstance(node, ast.BinOp):
        target = _parse_property(node)
        return set_property(source, call, target, value) if target else call
    kind, right = type(node.op), _evaluate(call, node.right)
    if kind is ast.Mod:
        left = _evaluate(call, node.left)
        shortfall = _apply_operator(ast.Mod, _apply_operator(ast.Sub, value, left), right)
        return _assign(source, call, node.left, _apply_operator(ast.Add, left, shortfall))
    if kind not in _INVERSES:
        return call
    left = _apply_operator(_INVERSES[kind], value, right)
    is_exact = _apply_operator(kind, left, right) == value
    return _assign(source, call, node.left, left) if is_exact else call
