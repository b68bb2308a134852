"""The checks of a default run, built once and indexed by the statements that they execute."""

import ast
import mmap
import pickle
import tempfile
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
from statements import compile_instrumented
from targets import load_package, make_targets

from opconform.fuzz.cases import FixedCases, IndexedCases, encode_json
from opconform.fuzz.rule import UnexercisedError
from opconform.runner.rule_registry import get_target_rules

_SUITES_WITH_DIALECTS = ("dispatch.", "tensor.", "opset.")
_MAX_BATCH_SIZE = 50
_tracer = None


class CheckCorpus:
    """Batches of pickled checks, kept in a memory-mapped file because objects slow each fork.

    All checks in a batch share one path: the same rule, dialect and set of executed statements.
    """

    def __init__(self, sources, statements, rules):
        global _tracer  # global, so that the forked process inherits it without pickling
        _tracer = _Tracer(sources, statements)
        self._statements = statements
        self._import_time_statements = _tracer.import_time_statements
        self._origins = []
        self._paths_by_statement = defaultdict(list)
        tables = []
        with tempfile.TemporaryFile() as file, ProcessPoolExecutor(1, get_context("fork")) as pool:
            for rule in rules:
                traces = pool.submit(_trace_rule, rule.id).result()
                for dialect, paths_by_statement, paths in traces:
                    first_path = len(self._origins)
                    self._origins += [(rule.id, dialect)] * len(paths)
                    for statement, path_indices in paths_by_statement.items():
                        self._paths_by_statement[statement].append(path_indices + first_path)
                    tables.append(_write_batches(file, paths, first_path))
            file.flush()
            self._pickles = mmap.mmap(file.fileno(), 0)
        batch_indices, path_indices, paths, starts, lengths = np.concatenate(tables).T
        # Sort by batch index, then by path index: the first checks of every path run first,
        # and the rules are interleaved.
        order = np.lexsort((path_indices, batch_indices))
        self._paths, self._starts, self._lengths = paths[order], starts[order], lengths[order]
        self._readers_by_name = defaultdict(set)
        self._statements_by_scope = defaultdict(set)
        for statement in statements:
            for definition in statement.scope:
                self._statements_by_scope[definition].add(statement.index)
            for name in statement.iter_read_names():
                self._readers_by_name[name].add(statement.index)

    def is_reached(self, statement_index):
        return (
            statement_index in self._paths_by_statement
            or statement_index in self._import_time_statements
        )

    def find_batches(self, statement_index):
        """Return the batches that a mutation of the statement `statement_index` can affect."""
        is_selected = np.zeros(len(self._origins), bool)
        for affected_index in self._find_affected_statements(statement_index):
            for paths in self._paths_by_statement.get(affected_index, ()):
                is_selected[paths] = True
        return np.flatnonzero(is_selected[self._paths])

    def get_origin(self, batch):
        """Return the rule id and the dialect of `batch`."""
        return self._origins[self._paths[batch]]

    def load_checks(self, batch):
        start = self._starts[batch]
        return pickle.loads(self._pickles[start : start + self._lengths[batch]])

    def _find_affected_statements(self, statement_index):
        """Return the statements that a mutation of `statement_index` can affect.

        A statement that runs at import time, such as a constant, affects those that read its names.
        """
        scope = self._statements[statement_index].scope
        affected = self._get_nested_statements(statement_index)
        if scope and isinstance(scope[-1], ast.ClassDef):
            affected |= self._statements_by_scope[scope[-1]]
        pending = [statement_index] if statement_index in self._import_time_statements else []
        while pending:
            for name in self._statements[pending.pop()].get_defined_names():
                for reader in self._readers_by_name[name] - affected:
                    nested = self._get_nested_statements(reader)
                    affected |= nested
                    if len(nested) == 1 and reader in self._import_time_statements:
                        pending.append(reader)
        return affected

    def _get_nested_statements(self, statement_index):
        """Return `statement_index`, and the indices of its body if it is a definition."""
        return {
            statement_index,
            *self._statements_by_scope.get(self._statements[statement_index].node, ()),
        }


class _Tracer:
    def __init__(self, sources, statements):
        self._executed = set()
        code = {
            file: compile_instrumented(file, source, statements) for file, source in sources.items()
        }
        self._targets = make_targets(load_package(code, _record_statement=self._executed.add))
        self.import_time_statements = set(self._executed)

    def trace_rule(self, rule):
        """Yield (dialect, path indices by statement, batches of each path) for `rule`."""
        cases = _list_distinct_cases(rule, self._targets["default"])
        previous_executions = {}
        for dialect, target in self._targets.items():
            if dialect == "default" or rule.id.startswith(_SUITES_WITH_DIALECTS):
                paths = self._group_checks_by_path(rule, cases, target, previous_executions)
                paths_by_statement = defaultdict(list)
                for path_index, executed in enumerate(paths):
                    for statement in executed:
                        paths_by_statement[statement].append(path_index)
                arrays = {
                    statement: np.array(path_indices, np.int32)
                    for statement, path_indices in paths_by_statement.items()
                }
                yield dialect, arrays, [list(_iter_batches(checks)) for checks in paths.values()]

    def _group_checks_by_path(self, rule, cases, target, previous_executions):
        """Run `cases` on `target`, omitting those that repeat their `previous_executions` entry."""
        paths = defaultdict(list)
        for case_index, case in enumerate(cases):
            try:
                check = rule.build_check(case, target)
                self._executed.clear()
                check.verify(target)  # a mismatch here ends the run: it would kill every mutant
            except UnexercisedError:
                continue
            path = frozenset(self._executed)
            if previous_executions.get(case_index) != (check, path):
                previous_executions[case_index] = check, path
                paths[path].append(check)
        return paths


def _trace_rule(rule_id):
    return list(_tracer.trace_rule(get_target_rules()[rule_id]))


def _write_batches(file, paths, first_path):
    """Append the batches of `paths` to `file`, and return an array with one row for each.

    A row is (batch index in its path, index in `paths`, global path index, offset, length).
    """
    rows = []
    for path_index, batches in enumerate(paths):
        for batch_index, batch in enumerate(batches):
            offset = file.tell()
            length = file.write(batch)
            rows.append((batch_index, path_index, first_path + path_index, offset, length))
    return np.array(rows, np.int64).reshape(-1, 5)


def _iter_batches(checks):
    """Yield `checks` as pickled batches that double in size up to `_MAX_BATCH_SIZE`."""
    start = 0
    while start < len(checks):
        stop = start + min(start + 1, _MAX_BATCH_SIZE)
        yield pickle.dumps(checks[start:stop])
        start = stop


def _list_distinct_cases(rule, target):
    if not isinstance(rule.cases, FixedCases):
        cases = map(IndexedCases(rule.cases, 0, rule.id).get_case, range(rule.default_case_count))
        return list({encode_json(case): case for case in cases}.values())
    if reason := rule.cases.get_missing_reason():
        raise SystemExit(f"{rule.id} cannot run, as {reason}")
    if rule.cases.load_target_cases:
        return rule.cases.load_target_cases(target)
    return rule.cases.cases
