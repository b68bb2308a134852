"""The likely type of a parameter that has no annotation, from its uses and from its name."""

import ast
import inspect
import re
import textwrap
from collections.abc import Iterator
from functools import cache
from typing import Any

import torch

_MAX_CALL_DEPTH = 3
_STRING_METHODS = frozenset(dir(str)) - frozenset(dir(torch.Tensor))
_KINDS_BY_NAME = {
    "bool": r"^(is|use|has|return|output|apply|keep)_|^(in_?place|causal|training|reverse)$",
    "ScalarType": r"(^|_)dtype$",
    "str": r"(^|_)(mode|reduction|activation|method|layout)$",
    "int": r"^(n|num|max)_|(^|_)(size|dim|axis|len|count|heads|groups|features|channels|steps"
    r"|stride|padding|dilation|seed)$|^(ignore_index|top_?k)$",
    "float": r"(^|_)(eps|epsilon|scale|alpha|temperature|smoothing|p|rate|threshold|multiplier"
    r"|margin|momentum|lr|cap|softcap|slope|factor|low|high|min|max)$",
}


def guess_kind_from_name(name: str) -> str:
    matches = (kind for kind, pattern in _KINDS_BY_NAME.items() if re.search(pattern, name.lower()))
    return next(matches, "Tensor")


def infer_kind_from_uses(function: Any, name: str, depth: int = 0) -> str | None:
    """Return the kind that the code of `function` implies for its parameter `name`, if any."""
    function = inspect.unwrap(function)
    if not (tree := _parse_function(function)):
        return None
    kinds = {kind for node in ast.walk(tree) if (kind := _classify_use(node, name))}
    if depth < _MAX_CALL_DEPTH and not kinds & {"Tensor", "str"}:
        for callee, parameter in _list_forwardings(function, tree, name):
            kinds.add(infer_kind_from_uses(callee, parameter, depth + 1) or "")
    return next((kind for kind in ("str", "Tensor", "int", "bool") if kind in kinds), None)


@cache
def _parse_function(function: Any) -> ast.AST | None:
    try:
        return ast.parse(textwrap.dedent(inspect.getsource(function)))
    except (OSError, TypeError, SyntaxError):
        return None


def _is_name(node: ast.AST, name: str) -> bool:
    return isinstance(node, ast.Name) and node.id == name


def _classify_use(node: ast.AST, name: str) -> str | None:
    """Return the kind that `node` implies for the variable `name`, as its direct operand."""
    match node:
        case ast.Attribute(value, attribute) if _is_name(value, name):
            return "str" if attribute in _STRING_METHODS else "Tensor"
        case ast.Subscript(value) if _is_name(value, name):
            return "Tensor"
        case ast.Compare(left, _, [right]) if _is_name(left, name):
            constants = (item.value for item in ast.walk(right) if isinstance(item, ast.Constant))
            return "str" if any(isinstance(constant, str) for constant in constants) else None
        case ast.If(test) | ast.IfExp(test) | ast.UnaryOp(ast.Not(), test) if _is_name(test, name):
            return "bool"
        case ast.Call(ast.Name("range"), arguments):
            return "int" if any(_is_name(argument, name) for argument in arguments) else None
    return None


def _list_forwardings(function: Any, tree: ast.AST, name: str) -> Iterator[tuple[Any, str]]:
    """Yield each global function to which `function` passes `name`, with its parameter."""
    for node in ast.walk(tree):
        match node:
            case ast.Call(ast.Name(callee_name)):
                callee, skipped_count = function.__globals__.get(callee_name), 0
            case ast.Call(ast.Attribute(ast.Name(class_name), "apply")):
                callee = getattr(function.__globals__.get(class_name), "forward", None)
                skipped_count = 1
            case _:
                continue
        if inspect.isfunction(callee):
            parameters = [*inspect.signature(callee).parameters][skipped_count:]
            bindings = [*zip(parameters, node.args, strict=False)]
            bindings += [(keyword.arg, keyword.value) for keyword in node.keywords if keyword.arg]
            yield from (
                (callee, parameter) for parameter, value in bindings if _is_name(value, name)
            )
