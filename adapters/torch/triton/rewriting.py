"""Rewriting of a kernel's syntax, so that Python evaluates it as Triton's compiler does.

The rewritten code calls the helpers of `frontend`, by the names that `HELPER_PREFIX` begins.
"""

import ast
import copy
from collections.abc import Callable
from types import ModuleType
from typing import Any

HELPER_PREFIX = "_opconform_"


def _call_helper(name: str, location: ast.AST, *arguments: ast.expr) -> ast.expr:
    function = ast.Name(HELPER_PREFIX + name, ast.Load())
    return ast.copy_location(ast.Call(function, list(arguments), []), location)


def _defer_expression(expression: ast.expr) -> ast.expr:
    return ast.Lambda(ast.arguments([], [], None, [], [], None, []), expression)


def _list_assigned_names(node: ast.AST) -> set[str]:
    names = (item for item in ast.walk(node) if isinstance(item, ast.Name))
    return {name.id for name in names if isinstance(name.ctx, ast.Store)}


class KernelRewriter(ast.NodeTransformer):
    """Rewrites one function, and adds the globals that it uses to `namespace`."""

    def __init__(
        self, scope: dict[str, Any], namespace: dict[str, Any], translate: Callable[[Any], Any]
    ) -> None:
        self._scope, self._namespace, self._translate = scope, namespace, translate
        self._local_names: set[str] = set()
        self._declared_constants: set[str] = set()
        self._loop_count = 0

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        parameters = [item for item in ast.walk(node.args) if isinstance(item, ast.arg)]
        self._local_names = _list_assigned_names(node) | {item.arg for item in parameters}
        # The caller copies the defaults from the original function.
        for parameter in parameters:
            parameter.annotation = None
        node.decorator_list, node.returns, node.args.defaults = [], None, []
        node.args.kw_defaults = [None] * len(node.args.kwonlyargs)
        return self.generic_visit(node)

    def visit_Name(self, node: ast.Name) -> ast.AST:
        if node.id not in self._local_names and node.id in self._scope:
            self._namespace[node.id] = self._translate(self._scope[node.id])
        return node

    def _resolve_module(self, node: ast.expr) -> ModuleType | None:
        value = None
        if isinstance(node, ast.Name) and node.id not in self._local_names:
            value = self._scope.get(node.id)
        elif isinstance(node, ast.Attribute):
            value = getattr(self._resolve_module(node.value), node.attr, None)
        return value if isinstance(value, ModuleType) else None

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        module = self._resolve_module(node.value)
        if module is not None and hasattr(module, node.attr):
            name = ast.unparse(node)
            self._namespace[name] = self._translate(getattr(module, node.attr))
            return ast.copy_location(ast.Name(name, ast.Load()), node)
        return _call_helper("get_attribute", node, self.visit(node.value), ast.Constant(node.attr))

    def _assign(self, target: ast.expr, value: ast.expr, location: ast.stmt) -> ast.stmt:
        value = self.visit(value)
        if _list_assigned_names(target).isdisjoint(self._declared_constants):
            value = _call_helper("materialize", location, value)
        return ast.copy_location(ast.Assign([target], value), location)

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        if len(node.targets) > 1:
            raise SyntaxError("Triton does not support an assignment with several targets")
        return self._assign(node.targets[0], node.value, node)

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.AST:
        operand = copy.copy(node.target)
        operand.ctx = ast.Load()
        value = ast.copy_location(ast.BinOp(operand, node.op, node.value), node)
        return self._assign(node.target, value, node)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        is_constant = "constexpr" in ast.unparse(node.annotation)
        if node.value is None:
            if is_constant:
                self._declared_constants |= _list_assigned_names(node.target)
            return ast.copy_location(ast.Pass(), node)
        if is_constant:
            return ast.copy_location(ast.Assign([node.target], self.visit(node.value)), node)
        return self._assign(node.target, node.value, node)

    def visit_List(self, node: ast.List) -> ast.AST:
        return self.generic_visit(ast.copy_location(ast.Tuple(node.elts, node.ctx), node))

    def visit_ListComp(self, node: ast.ListComp) -> ast.AST:
        self.generic_visit(node)
        return _call_helper("tuple", node, node)

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        operands = [_defer_expression(self.visit(value)) for value in node.values]
        is_or = ast.Constant(isinstance(node.op, ast.Or))
        return _call_helper("combine_conditions", node, is_or, *operands)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        if isinstance(node.op, ast.Not):
            return _call_helper("negate", node, self.visit(node.operand))
        return self.generic_visit(node)

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        if len(node.ops) == 1:
            return self.generic_visit(node)
        operands = [node.left, *node.comparators]
        comparisons: list[ast.expr] = [
            ast.Compare(copy.deepcopy(operands[index]), [item], [operands[index + 1]])
            for index, item in enumerate(node.ops)
        ]
        return self.visit_BoolOp(ast.copy_location(ast.BoolOp(ast.And(), comparisons), node))

    def visit_IfExp(self, node: ast.IfExp) -> ast.AST:
        branches = [_defer_expression(self.visit(item)) for item in (node.body, node.orelse)]
        return _call_helper("choose_branch", node, self.visit(node.test), *branches)

    def visit_Assert(self, node: ast.Assert) -> ast.AST:
        message = ast.Constant(ast.unparse(node.test))
        call = _call_helper("assert_on_device", node, self.visit(node.test), message)
        return ast.copy_location(ast.Expr(call), node)

    def visit_While(self, node: ast.While) -> ast.AST:
        self.generic_visit(node)
        node.test = _call_helper("continue_loop", node.test, node.test)
        return node

    def visit_For(self, node: ast.For) -> Any:
        """Surround a dynamic loop with a check that its variables keep their types."""
        is_static = "static_range" in ast.unparse(node.iter)
        names = sorted(_list_assigned_names(node) - _list_assigned_names(node.target))
        self.generic_visit(node)
        if is_static or not names:
            return node
        self._loop_count += 1
        saved = f"{HELPER_PREFIX}carried_{self._loop_count}"
        before, after = ast.parse(
            f"{saved} = {HELPER_PREFIX}select_variables({HELPER_PREFIX}locals(), {tuple(names)})\n"
            f"{HELPER_PREFIX}check_carried_types({saved}, {HELPER_PREFIX}locals())"
        ).body
        for item in (*ast.walk(before), *ast.walk(after)):
            ast.copy_location(item, node.iter)
        return [before, node, after]
