"""Probing of a callable: the kinds of its parameters, a first call, and what that call mutates."""

import signal
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from functools import partial
from operator import itemgetter
from time import process_time

from msgspec.structs import replace

from opconform.adapters.torch.ops.backend import TorchBackend
from opconform.conformance.ops.backward_runs import make_upstream_gradients
from opconform.conformance.ops.buffers import (
    build_inputs,
    execute_call,
    get_buffer,
    has_changed_elements,
)
from opconform.conformance.ops.contract import ExecutionResult, Gradients
from opconform.conformance.ops.kernel_errors import INTERPRETER_LIMIT
from opconform.fuzz.operators.calls import INEXACT_DTYPES, Call, OperatorParameter, OperatorSchema
from opconform.fuzz.operators.corpus import CallFeedback, Corpus, compute_structure_key
from opconform.fuzz.operators.dictionary import SUPPORTED_KINDS
from opconform.fuzz.operators.examples import list_small_versions, make_contiguous
from opconform.fuzz.operators.features import classify_atom
from opconform.fuzz.operators.integers import estimate_cost
from opconform.fuzz.rule import UnexercisedError
from opconform.fuzz.source import RandomSource
from opconform.fuzz.workers.forked import try_in_fork

BackendGetter = Callable[[OperatorSchema], TorchBackend]
_CALL_TIMEOUT_SECONDS = 60
_GENERATION_SIZE = 24
_GENERATION_COUNTS = (100, 12)
"""For the first guess of the kinds, and for each alternative."""
_GENERATIONS_AFTER_ACCEPTANCE = 3
_MAX_SEARCH_SECONDS = 15
_MAX_ALTERNATIVES = 6
_ATTEMPT_COUNT = 4
_MAX_BACKWARD_RUNS = 12
_NO_FLOAT_PENALTY = 3
_UNSUPPORTED_RANK = 1000
_MAX_ELEMENTS = 4096
_OBSERVED_EXAMPLE_COUNT = 4


def find_first_call(
    schema: OperatorSchema, guessed_names: Sequence[str], get_backend: BackendGetter
) -> tuple[OperatorSchema, list[Call]]:
    """Return `schema` with the kinds under which a call is accepted, and that call if any is."""
    for attempt in range(_ATTEMPT_COUNT):  # a call may crash the process
        if reply := try_in_fork(lambda: _search_kinds(schema, guessed_names, get_backend, attempt)):  # noqa: B023
            return reply
    return schema, []


def _search_kinds(
    schema: OperatorSchema, guessed_names: Sequence[str], get_backend: BackendGetter, seed: int
) -> tuple[OperatorSchema, list[Call]]:
    alternatives = [*_list_alternatives(schema, guessed_names)][:_MAX_ALTERNATIVES]
    deadline = process_time() + _MAX_SEARCH_SECONDS
    for candidate in (schema, *alternatives):
        generation_count = _GENERATION_COUNTS[candidate is not schema]
        if call := _search_call(candidate, get_backend, generation_count, seed, deadline):
            return candidate, [call]
        deadline = max(deadline, process_time() + 1)
    return schema, []


def _list_alternatives(schema: OperatorSchema, names: Sequence[str]) -> Iterator[OperatorSchema]:
    """Yield `schema` with another kind for one of the required parameters in `names`."""
    for kind in ("int", "Tensor", "float"):
        for index, parameter in reversed([*enumerate(schema.parameters)]):
            if parameter.name in names and parameter.kind != kind and not parameter.has_default:
                parameters = [*schema.parameters]
                parameters[index] = replace(parameter, kind=kind)
                yield replace(schema, parameters=tuple(parameters))


def _search_call(
    schema: OperatorSchema,
    get_backend: BackendGetter,
    generation_count: int,
    seed: int,
    deadline: float,
) -> Call | None:
    """Return the most ordinary call that a short search finds. It passes no optional argument."""
    required = tuple(parameter for parameter in schema.parameters if not parameter.has_default)
    if any(item.kind not in SUPPORTED_KINDS and not item.is_optional for item in required):
        return None
    corpus, source = Corpus(replace(schema, parameters=required)), RandomSource(bytes([seed]))
    backend = get_backend(schema)
    accepted: list[tuple[tuple[int, ...], Call]] = []
    seen_keys: set[bytes] = set()
    while generation_count and process_time() < deadline:
        feedback = []
        for candidate in [corpus.generate_candidate(source) for _ in range(_GENERATION_SIZE)]:
            call = schema.order_arguments(candidate.call)
            key = compute_structure_key(call)
            if key in seen_keys or not _is_ordinary(call):
                continue
            seen_keys.add(key)
            signal.alarm(_CALL_TIMEOUT_SECONDS)
            result, message = backend.probe_call(call)
            message, trace = result.rejection.message if result.rejection else message, result.trace
            feedback.append(
                (candidate, CallFeedback(message or None, trace.path, trace.depth, trace.constants))
            )
            if not message:
                accepted.append((_rank_call(call, bool(result.kernel_error)), call))
            elif message.startswith(INTERPRETER_LIMIT):  # the run then reports that limit
                accepted.append(((_UNSUPPORTED_RANK,), call))
        corpus.add_feedback(feedback)
        generation_count -= 1
        if any(rank[0] in (0, _UNSUPPORTED_RANK) for rank, _ in accepted):
            generation_count = min(generation_count, _GENERATIONS_AFTER_ACCEPTANCE)
    best_calls = [call for _, call in sorted(accepted, key=itemgetter(0))[:_MAX_BACKWARD_RUNS]]
    # A forward may accept sizes that only its backward shows to be inconsistent.
    for call in best_calls:
        signal.alarm(_CALL_TIMEOUT_SECONDS)
        if not _differentiate(backend, call).rejection:
            return call
    return next(iter(best_calls), None)


def _is_ordinary(call: Call) -> bool:
    unusual = {"empty", "non-finite", "huge", "zeros"}
    return estimate_cost(call)[0] <= _MAX_ELEMENTS and not any(
        unusual.intersection(classify_atom(atom)) for _, atom in call.iterate_atoms()
    )


def _rank_call(call: Call, has_race: bool) -> tuple[int, ...]:
    """Return a key that is lower for a call that is more like a user's."""
    operands = call.operands.values()
    sizes = [size for operand in operands for size in operand.sizes]
    max_rank = max((len(operand.sizes) for operand in operands), default=2)
    return (
        sum(operand.dtype not in ("float32", "int64", "int32", "bool") for operand in operands)
        + sizes.count(1)
        + (
            0
            if not operands or any(operand.dtype in INEXACT_DTYPES for operand in operands)
            else _NO_FLOAT_PENALTY
        ),
        -sum(operand.dtype in INEXACT_DTYPES for operand in operands),
        abs(max_rank - 2),
        has_race,
        -len(set(sizes)),
        sum(len(classify_atom(atom)) for _, atom in call.iterate_atoms()),
    )


def observe_effects(
    schema: OperatorSchema,
    calls: Sequence[Call],
    optional_gradients: Collection[str],
    get_backend: BackendGetter,
) -> OperatorSchema:
    """Return `schema` with the mutations, aliases and results that `calls` show.

    An argument in `optional_gradients` is a constant if the backward gives it no gradient.
    """
    observe = partial(_observe_effects, schema, calls, get_backend)
    # If the backward crashes, a rule reports that.
    return (
        try_in_fork(lambda: observe(optional_gradients))
        or try_in_fork(lambda: observe(()))
        or schema
    )


def _observe_effects(
    schema: OperatorSchema,
    calls: Sequence[Call],
    get_backend: BackendGetter,
    optional_gradients: Collection[str],
) -> OperatorSchema:
    backend = get_backend(schema)
    written_names: set[str] = set()
    aliased_names: set[str] = set()
    constant_names: set[str] = set()
    results = schema.results
    for example in calls[:_OBSERVED_EXAMPLE_COUNT]:
        for call in list_small_versions(example):
            signal.alarm(_CALL_TIMEOUT_SECONDS)
            result, _ = backend.probe_call(call := make_contiguous(call))
            if result.rejection:
                continue
            inputs = build_inputs(call)
            written_names.update(
                slot[0]
                for slot, image in result.images.items()
                if slot in result.resized or has_changed_elements(inputs[slot], image)
            )
            aliased_names.update(
                name for output in result.results for name, _ in output.aliased_arguments
            )
            results = _describe_results(result)
            if optional_gradients:
                gradients = _differentiate(backend, call).by_slot
                constant_names.update(slot[0] for slot in gradients if gradients[slot] is None)
            break
    parameters = [
        replace(
            parameter,
            is_written=parameter.name in written_names,
            is_constant=parameter.name in constant_names.intersection(optional_gradients),
            aliases=frozenset([parameter.name]) if parameter.name in aliased_names else None,
        )
        for parameter in schema.parameters
    ]
    return replace(schema, parameters=tuple(parameters), results=results)


def _differentiate(backend: TorchBackend, call: Call) -> Gradients:
    """Return the gradients of all floating-point arguments, or none if there is no backward."""
    slots = [slot for slot, operand in call.operands.items() if operand.dtype in INEXACT_DTYPES]
    upstream = make_upstream_gradients(backend, execute_call(backend, call), INEXACT_DTYPES)
    weights = {index: get_buffer(operand) for index, operand in upstream.items()}
    with suppress(UnexercisedError):
        return backend.differentiate(call, build_inputs(call), slots, weights)
    return Gradients()


def _describe_results(result: ExecutionResult) -> tuple[OperatorParameter, ...]:
    """Describe what a callable returned as one result, since the length of a tuple may vary."""
    kinds = [output.kind for output in result.results if output.kind != "None"]
    aliases = frozenset(name for output in result.results for name, _ in output.aliased_arguments)
    is_list = any(output.slot[1] >= 0 for output in result.results)
    kind = next(iter(kinds), "None")
    return (OperatorParameter("", kind, is_list=is_list, aliases=aliases or None),)
