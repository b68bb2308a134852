"""The constraints that could explain why a call misuses memory, given calls that do not."""

from collections.abc import Iterator, Sequence
from itertools import combinations

import numpy as np

from opconform.fuzz.operators.calls import Call, Operand, Slot
from opconform.fuzz.operators.constraints.bounds import Bound, Elements, Sorted
from opconform.fuzz.operators.constraints.relations import (
    Comparison,
    Constraint,
    DtypeChoice,
    SameShape,
    StringChoice,
)
from opconform.fuzz.operators.constraints.terms import (
    INDEX_DTYPES,
    MAX_RANK,
    Expression,
    Operation,
    Term,
    evaluate_expression,
    get_atom,
    is_integer_tensor,
    list_call_terms,
    list_measured_atoms,
    list_terms,
)
from opconform.fuzz.operators.contents import Array
from opconform.fuzz.operators.integers import replace_integers
from opconform.reference_impl.tensor.dtypes import DTYPES

_MAX_COLUMNS = 8
_PROBED_INDICES = (19, -3)
_MAX_FIXED_LIMIT = 16
_MAX_FIXED_SIZE = 8
_MAX_HYPOTHESES_PER_SUBJECT = 64
_MAX_PRODUCT_TERMS = 16
# A call that violates a constraint may still access nothing, as when a loop is empty.
_MAX_CONTRADICTED_SHARE = 0.4
_COMPLEXITY_PENALTY = 0.25
_CONTRADICTION_PENALTY = 3

ScoredConstraint = tuple[float, Constraint]


class Measurements:
    """The values of expressions for one failing call, at index 0, and for the valid calls."""

    def __init__(self, call: Call, valid_calls: Sequence[Call]) -> None:
        self.calls = [call, *valid_calls]
        self._vectors: dict[Expression, Array] = {}

    def measure(self, expression: Expression) -> Array:
        """Return the value of `expression` for each call, with NaN where it has none."""
        if expression not in self._vectors:
            vector: Array
            if isinstance(expression, Operation) and expression.symbol in ("+", "*"):
                left, right = self.measure(expression.left), self.measure(expression.right)
                vector = left + right if expression.symbol == "+" else left * right
            else:
                vector = np.array(
                    [evaluate_expression(expression, call) for call in self.calls], float
                )
            self._vectors[expression] = vector
        return self._vectors[expression]

    def measure_extremes(self, elements: Elements) -> tuple[Array, Array]:
        """Return the minimum and the maximum of `elements` for each call, as indices."""
        vectors = [elements.read_values(call) for call in self.calls]
        extremes = [
            (np.nan,) * 2 if values is None else (values.min(), values.max()) for values in vectors
        ]
        minima, maxima = np.trunc(np.array(extremes)).T
        return minima, maxima


def _score_rows(margins: Array, complexities: Array) -> Iterator[tuple[int, float]]:
    """Yield the index and the score of the best constraints, each of which is a row of `margins`.

    A constraint holds for a call where its margin is at least 0, and must not for the first. Valid
    calls at the boundary support it, and those beyond the boundary contradict it.
    """
    valid = margins[:, 1:]
    counts = np.maximum((~np.isnan(valid)).sum(1), 1)
    contradicted_shares = (valid < 0).sum(1) / counts
    penalties = _CONTRADICTION_PENALTY * contradicted_shares + _COMPLEXITY_PENALTY * complexities
    scores = (valid == 0).sum(1) / counts - penalties
    (indices,) = ((margins[:, 0] < 0) & (contradicted_shares <= _MAX_CONTRADICTED_SHARE)).nonzero()
    for index in indices[np.argsort(-scores[indices], kind="stable")][:_MAX_HYPOTHESES_PER_SUBJECT]:
        yield int(index), float(scores[index])


def _score_margins(margins: Array, complexity: int) -> float | None:
    """Return the score of one constraint, or None if it is no hypothesis."""
    return next((score for _, score in _score_rows(margins[None], np.array([complexity]))), None)


class _Options:
    """Expressions with their complexity, and with their values as the rows of a matrix."""

    def __init__(
        self, measurements: Measurements, options: Sequence[tuple[Expression, int]]
    ) -> None:
        self.expressions = [expression for expression, _ in options]
        self.complexities = np.array([complexity for _, complexity in options])
        vectors = [*map(measurements.measure, self.expressions)]
        self._values = np.reshape(vectors, (len(options), len(measurements.calls)))
        self._slots = [{term.slot for term in list_terms(item)} for item in self.expressions]

    def find_dependent(self, slot: Slot | None) -> Array:
        """Return whether each expression has a term of `slot`."""
        return np.array([slot in slots for slots in self._slots], bool)

    def get_values(self, excluded_slot: Slot) -> Array:
        """Return the matrix, with NaN for the expressions that depend on `excluded_slot`."""
        return np.where(self.find_dependent(excluded_slot)[:, None], np.nan, self._values)


def list_hypotheses(call: Call, valid_calls: Sequence[Call], slot: Slot | None) -> list[Constraint]:
    """Return the constraints that `call` violates and few `valid_calls` do, most likely first.

    `slot` is the tensor that `call` has accessed out of bounds, if that is known.
    """
    measurements = Measurements(call, valid_calls)
    # Of the terms that cannot be told apart, such as `size(1)` and `size(-1)`, one is enough.
    distinct_terms: dict[object, Term] = {}
    for term in list_call_terms(call):
        is_size = term.kind in ("size", "numel")
        is_alias = is_size and (term.kind == "numel" or term.index < 0)
        key = term.slot, measurements.measure(term).tobytes()
        if not (is_alias and key in distinct_terms):
            distinct_terms[term if key in distinct_terms or not is_size else key] = term
    terms = list(distinct_terms.values())
    with np.errstate(invalid="ignore"):
        scored = [
            *_list_tensor_hypotheses(call, valid_calls, slot),
            *_list_bound_hypotheses(measurements, terms, slot),
            *_list_size_hypotheses(measurements, terms, slot),
        ]
    return [constraint for _, constraint in sorted(scored, key=lambda entry: -entry[0])]


def _list_expressions(terms: Sequence[Term], is_focused: bool) -> Iterator[tuple[Expression, int]]:
    """Yield expressions of `terms` with their complexity. Products need `is_focused`."""
    terms = [term for term in terms if term.kind != "rank"]
    for term in terms:
        yield term, 0
        yield Operation("+", term, 1), 1
        yield Operation("-", term, 1), 2
    if is_focused:
        for term in terms:
            yield from ((Operation("*", factor, term), 2) for factor in (2, 4))
            yield Operation("//", term, 2), 2
        factors = [term for term in terms if term.kind in ("size", "value") and term.index >= 0]
        for first, second in combinations(factors[:_MAX_PRODUCT_TERMS], 2):
            yield Operation("*", first, second), 3


def _list_size_hypotheses(
    measurements: Measurements, terms: Sequence[Term], slot: Slot | None
) -> Iterator[ScoredConstraint]:
    """Yield equations whose left side is too small in the failing call."""
    expressions = list(_list_expressions(terms, is_focused=bool(slot)))
    ranks: list[tuple[Expression, int]] = [(term, 0) for term in terms if term.kind == "rank"]
    size_options = _Options(measurements, expressions)
    options_by_kind = {
        "rank": _Options(measurements, ranks),
        "length": _Options(measurements, [*expressions, *ranks]),
    }
    for left in terms:
        is_size = left.kind in ("size", "numel", "rank")
        if left.kind == "value" or (slot and (left.slot != slot or not is_size)):
            continue
        options = options_by_kind.get(left.kind, size_options)
        margins = measurements.measure(left) - options.get_values(left.slot)
        for index, score in _score_rows(margins, options.complexities):
            yield score, Comparison(left, "==", options.expressions[index])
        yield from _list_constant_hypotheses(measurements, left)


def _list_constant_hypotheses(measurements: Measurements, term: Term) -> Iterator[ScoredConstraint]:
    """Yield a fixed rank, or a fixed width of rows such as boxes. Sheer size is no constraint."""
    values, atom = measurements.measure(term), get_atom(measurements.calls[0], term.slot)
    if term.kind == "size":
        is_first = term.slot == next(iter(measurements.calls[0].operands))
        rank = len(atom.sizes) if isinstance(atom, Operand) else 0
        if term.index not in (-1, rank - 1) or (is_first and rank < 2):
            return
    elif term.kind not in ("rank", "length"):
        return
    for constant in range(1, _MAX_FIXED_SIZE + 1):
        if (score := _score_margins(values - constant, 2)) is not None and (
            constant > 1 or term.kind == "length"
        ):
            yield score, Comparison(term, ">=", constant)
        if (
            term.kind == "rank"
            and constant < MAX_RANK
            and values[0] != constant
            and (values[1:] == constant).all()
        ):
            yield 0.0, Comparison(term, "==", constant)


def list_bounded_elements(call: Call) -> Iterator[Elements]:
    """Yield the numbers of `call` that may be indices: integers, and columns of narrow tables."""
    for slot, atom in list_measured_atoms(call):
        if type(atom) is int or (isinstance(atom, Operand) and is_integer_tensor(atom)):
            yield Elements(slot)
        is_table = isinstance(atom, Operand) and len(atom.sizes) == 2
        if isinstance(atom, Operand) and is_table and 1 < atom.sizes[1] <= _MAX_COLUMNS:
            # Of the columns of a floating-point table, only the first is commonly an index.
            column_count = atom.sizes[1] if is_integer_tensor(atom) else 1
            yield from (Elements(slot, column) for column in range(column_count))


def list_probing_calls(call: Call) -> Iterator[Call]:
    """Yield the valid `call` with one size or one set of indices changed, which may be invalid."""
    for slot, atom in list_measured_atoms(call):
        if isinstance(atom, Operand):
            for dim, size in enumerate(atom.sizes):
                if size > 1:
                    yield replace_integers(call, {(slot, dim): size - 1})
    for elements in list_bounded_elements(call):
        values = elements.read_values(call)
        if values is not None and isinstance(get_atom(call, elements.slot), Operand):
            edits = (
                elements.write_values(call, np.full_like(values, index))
                for index in _PROBED_INDICES
            )
            yield from filter(None, edits)


def _list_bound_hypotheses(
    measurements: Measurements, terms: Sequence[Term], slot: Slot | None
) -> Iterator[ScoredConstraint]:
    call = measurements.calls[0]
    limit_terms = [term for term in terms if term.kind not in ("element", "sum")]
    limit_options: list[tuple[Expression, int]] = [(term, 0) for term in limit_terms]
    limit_options += [
        (expression, complexity)
        for expression, complexity in _list_expressions(limit_terms, is_focused=True)
        if isinstance(expression, Operation) and isinstance(expression.right, Term)
        if isinstance(expression.left, Term)
        if expression.left.slot == expression.right.slot or expression.left.kind == "value"
    ]
    options = _Options(measurements, limit_options)
    # The bound is probably a size of the tensor that was accessed.
    complexities = options.complexities + np.where(options.find_dependent(slot), 0, 2)
    for elements in list_bounded_elements(call):
        minima, maxima = measurements.measure_extremes(elements)
        is_scalar = type(get_atom(call, elements.slot)) is int
        base = int(elements.column is not None)
        for minimum in (0, 1) if is_scalar else (0,):
            if (score := _score_margins(minima - minimum, base)) is not None:
                yield score + 1, Bound(elements, ">=", minimum)
            elif minima[0] < minimum == 0:  # many calls may pass only because they use no index
                yield 0.5, Bound(elements, ">=", 0)
        if is_scalar:  # such as a number of bits. A larger limit would be sheer size.
            for maximum in sorted({maxima[0] - 1, np.nanmax([0, *maxima[1:]])}):
                if (
                    1 < maximum <= _MAX_FIXED_LIMIT
                    and (score := _score_margins(maximum - maxima, 0)) is not None
                ):
                    yield score + 0.5, Bound(elements, "<=", int(maximum))
        limits = options.get_values(elements.slot)
        forms = [limits - 1 - maxima, limits - maxima, limits - 2 - maxima, minima + limits]
        margins = np.stack(forms, 1).reshape(-1, len(minima))
        form_complexities = (complexities[:, None] + base + np.array([0, 0, 2, 2])).ravel()
        for index, row_score in _score_rows(margins, form_complexities):
            limit = options.expressions[index // len(forms)]
            bounds = [
                Bound(elements, "<", limit),
                Bound(elements, "<=", limit),
                Bound(elements, "<", Operation("-", limit, 1)),
                Bound(elements, ">=", Operation("-", 0, limit)),
            ]
            yield row_score + 0.5, bounds[index % len(forms)]


def _list_tensor_hypotheses(
    call: Call, valid_calls: Sequence[Call], slot: Slot | None
) -> Iterator[ScoredConstraint]:
    """Yield hypotheses on whole shapes, dtypes, order and strings."""
    atoms = dict(list_measured_atoms(call))
    operands = {key: atom for key, atom in atoms.items() if isinstance(atom, Operand)}
    for key, operand in operands.items():
        if operand.dtype in INDEX_DTYPES and not (order := Sorted(Elements(key))).holds(call):
            yield -0.5, order
        if slot and key != slot:
            continue
        for other_key, other in operands.items():
            if other.numel > operand.numel and len(other.sizes) > 1:
                yield 2.0, SameShape(key, other_key)
            if DTYPES[other.dtype].itemsize > DTYPES[operand.dtype].itemsize:
                yield 0.0, DtypeChoice(key, other=other_key)
        for dtype in ("float32", "int64", "int32", "float64", "float16"):
            if DTYPES[dtype].itemsize > DTYPES[operand.dtype].itemsize:
                yield 0.1, DtypeChoice(key, (dtype,))
    for key, atom in atoms.items():
        choices = list_strings(valid_calls, key)
        if isinstance(atom, str) and choices and atom not in choices:
            yield 0.0, StringChoice(key, choices)


def list_strings(calls: Sequence[Call], slot: Slot) -> tuple[str, ...]:
    atoms = (get_atom(call, slot) for call in calls)
    return tuple(sorted({atom for atom in atoms if isinstance(atom, str)}))
