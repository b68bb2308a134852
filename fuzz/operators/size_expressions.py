"""Arithmetic on named sizes, as in the documented shape `(num_directions, 4 * hidden_size)`."""

import ast
import math
import operator
import warnings
from collections.abc import Callable
from functools import lru_cache
from typing import Any

ANY_SIZE = "?"
"""In place of an expression, a size that the documentation does not name."""
_OPERATIONS: dict[type, Callable[[float, float], float]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
}
_FUNCTIONS = {"ceil": math.ceil, "floor": math.floor}
_MAX_EXPRESSION_LENGTH = 120


@lru_cache(maxsize=4096)
def _parse_expression(text: str) -> ast.expr | None:
    if len(text) > _MAX_EXPRESSION_LENGTH:
        return None
    try:
        with warnings.catch_warnings(action="error"):
            tree = ast.parse(text.strip(), mode="eval").body
        _evaluate_node(tree, lambda _: 1)
    except (SyntaxError, ValueError):
        return None
    return tree


def is_size_expression(text: str) -> bool:
    return _parse_expression(text) is not None


def evaluate_size(text: str, get_size: Callable[[str], int]) -> int:
    """Return the value of `text`, rounded up. Text that is no expression is one name."""
    tree = _parse_expression(text)
    return max(math.ceil(_evaluate_node(tree, get_size)), 0) if tree else get_size(text)


@lru_cache(maxsize=4096)
def list_size_names(text: str) -> tuple[str, ...]:
    names: list[str] = []
    evaluate_size(text, lambda name: names.append(name) or 1)  # type: ignore[func-returns-value]
    return tuple(names)


def _evaluate_node(node: Any, get_size: Callable[[str], int]) -> float:
    match node:
        case ast.Name(id=name):
            return get_size(name)
        case ast.Constant(value=int(value)):
            return value
        case ast.BinOp(left=left, op=operation, right=right) if type(operation) in _OPERATIONS:
            operands = _evaluate_node(left, get_size), _evaluate_node(right, get_size)
            try:
                return _OPERATIONS[type(operation)](*operands)
            except ZeroDivisionError:
                return 0
        case ast.Call(func=ast.Name(id=name), args=[argument]) if name in _FUNCTIONS:
            return _FUNCTIONS[name](_evaluate_node(argument, get_size))
    raise ValueError("the expression is not arithmetic on sizes")
