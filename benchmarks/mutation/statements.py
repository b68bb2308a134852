"""An index of the reference's statements, and instrumentation that records which ones run."""

import ast
from typing import NamedTuple

_SCOPES = (ast.FunctionDef, ast.ClassDef)
_BLOCKS = ("body", "orelse", "finalbody")


class Statement(NamedTuple):
    index: int
    file: str
    scope: tuple
    """The enclosing classes and functions, including the statement if it is a definition."""
    node: ast.stmt

    @property
    def first_line(self):
        return min(node.lineno for node in [self.node, *getattr(self.node, "decorator_list", ())])

    def iter_read_names(self):
        """Yield the names that the statement reads, excluding its nested statements."""
        pending = list(ast.iter_child_nodes(self.node))
        while pending:
            node = pending.pop()
            if isinstance(getattr(node, "ctx", None), ast.Load):
                yield getattr(node, "id", None) or getattr(node, "attr", "")
            if not isinstance(node, ast.stmt):
                pending += ast.iter_child_nodes(node)

    def get_defined_names(self):
        """Return the names through which the statement can affect other statements."""
        names = {node.name for node in self.scope}
        is_local = any(isinstance(node, ast.FunctionDef) for node in self.scope)
        for target in getattr(self.node, "targets", [getattr(self.node, "target", ast.Pass())]):
            names |= {node.attr for node in ast.walk(target) if isinstance(node, ast.Attribute)}
            if not is_local:
                names |= {node.id for node in ast.walk(target) if isinstance(node, ast.Name)}
        return names


def list_statements(sources):
    """Return every statement in `sources`, in pre-order."""
    statements = []

    def visit(file, scope, parent):
        for node in ast.iter_child_nodes(parent):
            inner_scope = (*scope, node) if isinstance(node, _SCOPES) else scope
            if isinstance(node, ast.stmt):
                statements.append(Statement(len(statements), file, inner_scope, node))
            visit(file, inner_scope, node)

    for file, source in sources.items():
        visit(file, (), ast.parse(source))
    return statements


def compile_instrumented(file, source, statements):
    """Compile `source` with a call of `_record_statement(index)` before each statement."""
    index_by_position = {
        (statement.node.lineno, statement.node.col_offset): statement.index
        for statement in statements
        if statement.file == file
    }

    def instrument(node):
        is_docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
        if is_docstring or isinstance(node, ast.ImportFrom):
            return [node]  # a docstring or a `__future__` import must come first
        return [
            ast.parse(f"_record_statement({index_by_position[node.lineno, node.col_offset]})").body[
                0
            ],
            node,
        ]

    tree = ast.parse(source)
    for parent in list(ast.walk(tree)):
        if isinstance(parent, ast.FunctionDef):
            # Disable caches: a cache hit still depends on the code that computed the value.
            parent.decorator_list = [
                node for node in parent.decorator_list if "cache" not in ast.unparse(node)
            ]
        for block in _BLOCKS:
            if isinstance(body := getattr(parent, block, None), list):
                body[:] = [statement for node in body for statement in instrument(node)]
    return compile(tree, file, "exec")
