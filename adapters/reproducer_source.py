"""Copy into a reproducer only the definitions and imports of an adapter that it uses."""

import ast
import inspect
import re
import symtable
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from types import ModuleType
from typing import NamedTuple

# Environment variables that must be set before a package is imported.
_IMPORT_ENVIRONMENT = {"onnxruntime": {"ORT_DISABLE_TELEMETRY": "1"}}
# A line that starts with an identifier, and the next lines that start with a space, "}" or "#".
_CPP_DEFINITION = re.compile(r"^\w.*\n(?:[ }#].*\n)*", re.MULTILINE)
# Captures `name` in "int name(", "int name;", "char name[" and "struct name {".
_CPP_DECLARED_NAME = re.compile(r"(\w+)(?:\(|;|\[| \{)")


class _Import(NamedTuple):
    """An import statement that binds a single name."""

    bound_name: str
    package: str
    statement: str


def select_used_definitions(
    code: str, definitions: Sequence[tuple[str, str]], find_names: Callable[[str], set[str]]
) -> list[str]:
    """Return the source of the `definitions` that `code` uses, directly or transitively.

    `definitions` holds (name, source) pairs, whose order is preserved. `find_names` returns the
    names that a piece of source refers to.
    """
    used_names: set[str] = set()
    pending_sources = [code]
    while pending_sources:
        new_names = find_names(pending_sources.pop()) - used_names
        used_names |= new_names
        pending_sources += [source for name, source in definitions if name in new_names]
    return [source for name, source in definitions if name in used_names]


def parse_cpp_definitions(source: str) -> list[tuple[str, str]]:
    """Split C++ `source` into (name, source) pairs.

    A line must start with an identifier if and only if it begins a definition.
    """
    definitions = []
    for definition in _CPP_DEFINITION.findall(source):
        name = _CPP_DECLARED_NAME.findall(definition)[0]
        definitions.append((name, definition.rstrip()))
    return definitions


def get_unannotated_source(function: Callable[..., object]) -> str:
    """Return the source of the module-level `function`, without type annotations."""
    return dict(_read_definitions(sys.modules[function.__module__]))[function.__name__]


def build_python_reproducer(body: str, *modules: ModuleType) -> str:
    """Return a standalone program: imports, the definitions used from `modules`, then `body`.

    A free name is resolved against the import statements of `modules`, then against the names of
    the standard library's modules. For any other name, `body` must have its own import statement.
    """
    definitions: dict[str, str] = {}
    for module in modules:
        for name, source in _read_definitions(module):
            # A redefinition moves to the end, after the definitions that it depends on.
            definitions.pop(name, None)
            definitions[name] = source
    module_imports = [imported for module in modules for imported in _read_imports(module)]
    imports, body = _hoist_imports(body, {imported.package for imported in module_imports})
    used_definitions = select_used_definitions(body, list(definitions.items()), _find_global_names)
    code = "\n\n\n".join([*used_definitions, body])
    for name in list_free_names(code) - {imported.bound_name for imported in imports}:
        imports += _resolve_free_name(name, module_imports)
    return f"{_format_imports(imports)}\n\n{code}\n"


def _hoist_imports(body: str, module_packages: set[str]) -> tuple[list[_Import], str]:
    """Return the top-level imports of `body` that can be moved, and `body` without them.

    Imports of `module_packages` and of the standard library are moved. An import of the user's
    module is not: it may depend on an earlier statement, such as one that extends `sys.path`.
    """
    lines = body.split("\n")
    may_shadow_standard_library = False
    hoisted: list[_Import] = []
    removed_indices: set[int] = set()
    for node in ast.parse(body).body:
        start, end = node.lineno - 1, node.end_lineno or node.lineno
        source = "\n".join(lines[start:end])
        if source.startswith("sys.path."):
            # From here on, the user's module may shadow one of the standard library.
            may_shadow_standard_library = True
        imports = list(_split_import(node))
        if not imports or ast.get_source_segment(body, node) != source:
            continue  # not an import, or it shares a line with other text
        other_packages = {imported.package for imported in imports} - module_packages
        is_standard = other_packages <= sys.stdlib_module_names
        if not other_packages or (is_standard and not may_shadow_standard_library):
            hoisted += imports
            removed_indices.update(range(start, end))
    remaining_lines = [line for index, line in enumerate(lines) if index not in removed_indices]
    return hoisted, "\n".join(remaining_lines)


def _split_import(node: ast.stmt) -> Iterator[_Import]:
    """Yield one import for each name that `node` binds, or nothing if it is not an import."""
    if isinstance(node, ast.Import):
        for alias in node.names:
            package = alias.name.partition(".")[0]
            yield _Import(alias.asname or package, package, f"import {ast.unparse(alias)}")
    elif isinstance(node, ast.ImportFrom) and node.module:
        package = node.module.partition(".")[0]
        for alias in node.names:
            statement = f"from {node.module} import {ast.unparse(alias)}"
            yield _Import(alias.asname or alias.name, package, statement)


def _resolve_free_name(name: str, module_imports: Iterable[_Import]) -> list[_Import]:
    """Return the imports that bind `name`. The list is empty for a builtin."""
    imports = [imported for imported in module_imports if imported.bound_name == name]
    if not imports and name in sys.stdlib_module_names:
        return [_Import(name, name, f"import {name}")]
    return imports


def _format_imports(imports: Iterable[_Import]) -> str:
    """Deduplicate and sort `imports`: the standard library, environment setup, then runtimes."""
    standard_imports: set[str] = set()
    assignments: set[str] = set()
    runtime_imports: set[str] = set()
    for imported in imports:
        if imported.package in sys.stdlib_module_names:
            standard_imports.add(imported.statement)
        else:
            runtime_imports.add(imported.statement)
        for variable, value in _IMPORT_ENVIRONMENT.get(imported.package, {}).items():
            standard_imports.add("import os")
            assignments.add(f"os.environ[{variable!r}] = {value!r}")
    lines = []
    for group in (standard_imports, assignments, runtime_imports):
        lines += sorted(group, key=lambda statement: (statement.startswith("from "), statement))
    return "\n".join(lines)


def _find_global_names(code: str) -> set[str]:
    """Return the module-level names that `code` binds or refers to, from any scope."""
    module_scope = symtable.symtable(code, "<reproducer>", "exec")
    names = set(module_scope.get_identifiers())
    pending_scopes = module_scope.get_children()
    while pending_scopes:
        scope = pending_scopes.pop()
        names.update(symbol.get_name() for symbol in scope.get_symbols() if symbol.is_global())
        pending_scopes += scope.get_children()
    return names


def list_free_names(code: str) -> set[str]:
    """Return the module-level names that `code` refers to but does not bind."""
    symbols = symtable.symtable(code, "<reproducer>", "exec").get_symbols()
    bound_names = {
        symbol.get_name() for symbol in symbols if symbol.is_assigned() or symbol.is_imported()
    }
    return _find_global_names(code) - bound_names


@cache
def _read_imports(module: ModuleType) -> list[_Import]:
    """Return the top-level imports of `module`, except opconform's: a reproducer is standalone."""
    statements = ast.parse(inspect.getsource(module)).body
    imports = [imported for node in statements for imported in _split_import(node)]
    return [imported for imported in imports if imported.package != "opconform"]


@cache
def _read_definitions(module: ModuleType) -> list[tuple[str, str]]:
    """Return a (name, source) pair for each definition of `module`, without type annotations."""
    definitions = []
    for node in _AnnotationRemover().visit(ast.parse(inspect.getsource(module))).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            definitions.append((node.name, ast.unparse(node)))
        elif isinstance(node, ast.Assign):
            definitions.append((ast.unparse(node.targets[0]), ast.unparse(node)))
    return definitions


class _AnnotationRemover(ast.NodeTransformer):
    def visit_arg(self, node: ast.arg) -> ast.arg:
        return ast.arg(node.arg)

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        node.returns = None
        return self.generic_visit(node)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.Assign:
        assert node.value
        return ast.copy_location(ast.Assign([node.target], node.value), node)
