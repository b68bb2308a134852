"""Changes to the decisions of a call, which vary it or answer the error that rejected it."""

import re
from itertools import cycle, islice
from typing import Any

from opconform.fuzz.operators.calls import OperatorParameter, OperatorSchema
from opconform.fuzz.operators.declared_calls import IS_PRESENT, STYLE, Decisions
from opconform.fuzz.operators.error_hints import ErrorHints
from opconform.fuzz.operators.size_expressions import list_size_names
from opconform.fuzz.source import Source

_BRACED_SHAPE = re.compile(r"\{(\d{1,4}(?:, ?\d{1,4})*)\}")
_MAX_RANK = 5
_MAX_HINTED_SIZE = 64
_LISTED_WORD_COUNT = 6


def vary_decisions(source: Source, decisions: Decisions) -> Decisions:
    """Remove or invert a few of `decisions`."""
    edited = dict(decisions)
    keys = [key for key in decisions if key[0] != STYLE]
    for _ in source.repeat(4, 0.3, min_count=1) if keys else ():
        key = source.choice(keys)
        if key[0] == IS_PRESENT:
            edited[key] = not decisions[key]
        else:
            edited.pop(key, None)
    return edited


def repair_decisions(
    source: Source, operator: OperatorSchema, decisions: Decisions, hints: ErrorHints
) -> Decisions:
    """Change the decisions on the parameters and the sizes that an error mentions."""
    edited = dict(decisions)
    words = {word.lower().rstrip("_") for word in hints.words}
    parameters = [
        parameter
        for parameter in operator.parameters
        if parameter.name.lower().removeprefix("with_") in words
    ]
    sizes = [key for key in decisions if key[0] == "size" and key[1].lower() in words]
    if not (parameters or sizes) or source.chance(0.15):
        if source.chance(0.3):
            _select_options(source, operator, edited)
        return vary_decisions(source, edited)
    if sizes and (not parameters or source.chance(0.5)):
        _repair_size(source, edited, source.choice(sizes), hints)
    elif source.chance(0.3):  # such an error often demands, or forbids, them together
        is_present = source.chance(0.5)
        edited |= {(IS_PRESENT, parameter.name): is_present for parameter in parameters}
    else:
        _repair_parameter(source, edited, source.choice(parameters), hints)
    return edited


def _select_options(source: Source, operator: OperatorSchema, decisions: dict[Any, Any]) -> None:
    """Omit most optional attributes, and give or omit most optional tensors."""
    has_tensors = source.chance(0.5)
    for parameter in operator.parameters:
        if ("size", parameter.name) not in decisions and source.chance(0.9):
            is_input = parameter.kind == "Tensor" and not parameter.is_keyword_only
            decisions[IS_PRESENT, parameter.name] = is_input and has_tensors


def _repair_size(
    source: Source, decisions: dict[Any, Any], key: tuple[str, str], hints: ErrorHints
) -> None:
    options = [value for value in hints.integers if 0 < value <= _MAX_HINTED_SIZE]
    if options and source.chance(0.6):
        decisions[key] = source.choice(options) * source.choice((1, 1, 2))
    else:
        decisions.pop(key, None)


def _repair_parameter(
    source: Source, decisions: dict[Any, Any], parameter: OperatorParameter, hints: ErrorHints
) -> None:
    name = parameter.name
    is_present = decisions.get((IS_PRESENT, name))
    if is_present is not None and (not is_present or source.chance(0.4)):
        decisions[IS_PRESENT, name] = not is_present
    elif ("shape", name) in decisions:
        _repair_tensor(source, decisions, parameter, hints)
    elif parameter.is_list and "element" in hints.message and source.chance(0.7):
        _resize_lists(decisions, source.choice(hints.integers or (1,)))
    elif ("size", name) in decisions:
        _repair_size(source, decisions, ("size", name), hints)
    else:
        # A message often ends with the valid strings.
        options = {"str": hints.words[-_LISTED_WORD_COUNT:], "int": hints.integers}
        values = options.get(parameter.kind)
        decisions.pop(("value", name), None)
        if values and not parameter.is_list and source.chance(0.5):
            decisions["value", name] = source.choice(values)


def _resize_lists(decisions: dict[Any, Any], length: int) -> None:
    """Give each list of scalars `length` items, as parallel lists must have."""
    for key, items in decisions.items():
        is_list = key[0] == "value" and isinstance(items, tuple) and items
        if is_list and not isinstance(items[0], tuple) and 0 < length <= _MAX_HINTED_SIZE:
            decisions[key] = tuple(islice(cycle(items), length))


def _repair_tensor(
    source: Source, decisions: dict[Any, Any], parameter: OperatorParameter, hints: ErrorHints
) -> None:
    name = parameter.name
    shape, dtype_key = decisions["shape", name], ("dtype", parameter.type_variable or name)
    sizes = [size for text in shape for size in list_size_names(text)]
    stated_shapes = _BRACED_SHAPE.findall(hints.message)
    ranks = [rank for rank in hints.integers if 0 <= rank <= _MAX_RANK and rank != len(shape)]
    dtypes = [dtype for dtype in hints.dtypes if dtype in parameter.dtypes]
    if stated_shapes and source.chance(0.6):
        decisions["shape", name] = tuple(source.choice(stated_shapes).split(","))
    elif "type" in hints.message and source.chance(0.7):
        used = [value for key, value in decisions.items() if key[0] == "dtype"]
        dtypes = dtypes or [dtype for dtype in used if dtype in parameter.dtypes]
        decisions[dtype_key] = source.choice(dtypes or parameter.dtypes or ["float32"])
    elif ranks and source.chance(0.3):
        rank = source.choice(ranks)
        decisions["shape", name] = ("1",) * (rank - len(shape)) + shape[max(len(shape) - rank, 0) :]
    elif sizes and source.chance(0.3):
        _repair_size(source, decisions, ("size", source.choice(sizes)), hints)
    else:
        decisions.pop((source.choice(("shape", "shape", "values")), name), None)
