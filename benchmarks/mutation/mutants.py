"""The mutants that mutmut's operators produce, with names independent of line numbers."""

import re
from collections import Counter
from itertools import accumulate
from textwrap import indent
from typing import NamedTuple

import libcst as cst
from libcst.metadata import MetadataWrapper, WhitespaceInclusivePositionProvider
from mutmut.mutation.mutators import mutation_operators

_TOKEN = re.compile(r"\s+|\w+|[-+*/%&|<>=!]+|.")


class Mutant(NamedTuple):
    name: str
    """For example `tensor/views.py slice_dim: if step < «1→2»:`."""
    file: str
    statement_index: int
    start: int
    end: int
    text: str

    def apply_to(self, source):
        return source[: self.start] + self.text + source[self.end :]


def iter_mutants(file, source, statements):
    """Yield every mutant of `source`, the text of `file`.

    Unlike mutmut's own runner, this includes decorated functions and constants.
    """
    file_statements = [statement for statement in statements if statement.file == file]
    line_offsets = [0, *accumulate(len(line) + 1 for line in source.split("\n"))]
    name_counts = Counter()
    for span, text in _iter_replacements(source):
        start = line_offsets[span.start.line - 1] + span.start.column
        end = line_offsets[span.end.line - 1] + span.end.column
        start, end, text = _narrow_replacement(start, source[start:end], text)
        line = source.count("\n", 0, start + len(_get_leading_whitespace(source[start:end]))) + 1
        enclosing_statements = [
            statement
            for statement in file_statements
            if statement.first_line <= line <= statement.node.end_lineno
        ]
        statement = enclosing_statements[-1]
        excerpt = source[source.rfind("\n", 0, start) + 1 : start]
        excerpt += f"«{source[start:end]}→{text}»" + source[end:].partition("\n")[0]
        if statement.first_line < line:
            first_line = source[line_offsets[statement.first_line - 1] :].partition("\n")[0]
            excerpt = f"{first_line} … {excerpt}"
        scope = ".".join(definition.name for definition in statement.scope)
        name = " ".join(f"{file} {scope or '-'}: {excerpt}".split())
        name_counts[name] += 1
        if name_counts[name] > 1:
            name += f" #{name_counts[name]}"
        yield Mutant(name, file, statement.index, start, end, text)


def _iter_replacements(source):
    wrapper = MetadataWrapper(cst.parse_module(source))
    module, spans = wrapper.module, wrapper.resolve(WhitespaceInclusivePositionProvider)
    lines = source.split("\n")
    pending = [module]
    while pending:
        node = pending.pop()
        if isinstance(node, cst.Annotation):
            continue
        pending += reversed(node.children)
        for node_type, operator in mutation_operators:
            for mutated_node in operator(node) if isinstance(node, node_type) else ():
                text = module.code_for_node(mutated_node)
                if isinstance(node, cst.BaseCompoundStatement):
                    text = indent(text, _get_leading_whitespace(lines[spans[node].start.line - 1]))
                yield spans[node], text


def _get_leading_whitespace(text):
    return text[: len(text) - len(text.lstrip())]


def _narrow_replacement(start, old, new):
    """Return (start, end, text) for replacing `old` by `new`, less their common end tokens."""

    def split_common_prefix(old, new):
        length = 0
        while length < min(len(old), len(new)) and (
            old[length] == new[length] or (old[length] + new[length]).isspace()
        ):
            length += 1
        return old[:length], old[length:], new[length:]

    prefix, old, new = split_common_prefix(_TOKEN.findall(old), _TOKEN.findall(new))
    _, old, new = split_common_prefix(old[::-1], new[::-1])
    start += len("".join(prefix))
    return start, start + len("".join(old)), "".join(new[::-1])
