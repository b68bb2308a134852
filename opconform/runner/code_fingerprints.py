"""For each operator, a digest of the code that it may run.

A Python file that names an operator is split into its top-level statements, so that an edit to one
operator leaves the fingerprints of the others as they are. Every other file counts as a whole.
"""

import ast
import re
import tokenize
from collections.abc import Collection, Iterable
from contextlib import suppress
from os.path import realpath
from pathlib import Path
from typing import NamedTuple

from opconform.adapters.operator_selection import ImportSummary
from opconform.conformance.ops.saved_corpus import compute_digest
from opconform.conformance.ops.saved_run import describe_file

_INSTALLED = "-packages/"
_WORD = re.compile(r"\w+")
_BARE_NAME = re.compile(r"(?:::(\w+)(?:\.\w+)?|(\w+))$")


class _Statement(NamedTuple):
    text: str
    words: frozenset[str]
    names: frozenset[str]
    """The operators that it defines, and its function's name. Empty if all operators share it."""


def compute_fingerprints(
    operators: Iterable[str], imports: ImportSummary, loaded_files: Iterable[str], start_time: float
) -> dict[str, str]:
    """Return the fingerprint of each of `operators`, whose process has `loaded_files`.

    Return none if a file was written after `start_time`, since its import may have come first.
    """
    bare_names = {name: _get_bare_name(name) for name in operators}
    all_names = {_get_bare_name(name) for module in imports.modules for name in module.operators}
    statements: list[_Statement] = []
    other_files = []
    real_paths = [name if _INSTALLED in name else realpath(name) for name in loaded_files]
    for name in sorted({*real_paths, *imports.files}):
        with suppress(OSError, ValueError):
            if Path(name).stat().st_mtime > start_time:
                return {}
        is_source = name in imports.files and name.endswith(".py") and _INSTALLED not in name
        if is_source and (parsed := _split_file(name, all_names)):
            statements += parsed
        else:
            other_files.append(describe_file(name))
    environment = compute_digest([*filter(None, other_files)])
    return {
        name: compute_digest([environment, _select_statements(statements, bare_name)])
        for name, bare_name in bare_names.items()
    }


def _get_bare_name(operator: str) -> str:
    """Return the name of `operator` without its namespace, module and overload."""
    match = _BARE_NAME.search(operator)
    return match[1] or match[2] if match else operator


def _split_file(name: str, operators: Collection[str]) -> list[_Statement]:
    """Return the statements of the Python file `name`, or none if it defines no operator."""
    try:
        with tokenize.open(name) as file:
            source = file.read()
        has_operator = any(word in operators for word in _WORD.findall(source))
        nodes = ast.parse(source).body if has_operator else []
    except (OSError, SyntaxError, ValueError):
        return []
    return [_describe_statement(node, operators) for node in nodes]


def _describe_statement(node: ast.stmt, operators: Collection[str]) -> _Statement:
    """A function belongs to the operators in its name or decorators, and a call to those in it."""
    text, names = ast.unparse(node), set()
    if isinstance(node, ast.FunctionDef):
        header = " ".join([node.name, *map(ast.unparse, node.decorator_list)])
        if names := {word for word in _WORD.findall(header) if word in operators}:
            names |= {node.name} - {"_"}
    elif isinstance(node, ast.Expr):
        names = {word for word in _WORD.findall(text) if word in operators}
    return _Statement(text, frozenset(_WORD.findall(text)), frozenset(names))


def _select_statements(statements: list[_Statement], operator: str) -> list[str]:
    """Return the shared `statements`, those of `operator`, and all that any of those name."""
    words, word_count = {operator}, 0
    selected: list[_Statement] = []
    while word_count < len(words):
        word_count = len(words)
        selected = [item for item in statements if not item.names or item.names & words]
        words.update(*(item.words for item in selected))
    return [item.text for item in selected]
