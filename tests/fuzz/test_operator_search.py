"""The search for accepted calls, on operators whose checks resemble those of C++ libraries."""

import enum
from types import SimpleNamespace
from typing import Literal

import pytest
from msgspec.structs import replace

from opconform.fuzz.operators.calls import Operand, OperatorParameter, OperatorSchema
from opconform.fuzz.operators.contents import get_values
from opconform.fuzz.operators.corpus import CallFeedback, Corpus
from opconform.fuzz.source import RandomSource

GENERATION_SIZE = 48
pytestmark = pytest.mark.filterwarnings("ignore:overflow encountered in cast")


def check(condition, message="invalid argument"):
    if not condition:
        raise RuntimeError(message)


def check_accessor(tensor, dtype, rank):
    """Check `tensor` as `Tensor::accessor` does, whose messages name no argument."""
    check(tensor.ndim == rank, f"TensorAccessor expected {rank} dims but tensor has {tensor.ndim}")
    check(tensor.dtype == dtype, f"expected scalar type {dtype} but found {tensor.dtype}")


def search_calls(kernel, tensor_names, integer_names="", generation_count=30):
    """Return the corpus of `kernel` once it has a seed, or else after `generation_count`."""
    parameters = [OperatorParameter(name, "Tensor") for name in tensor_names.split()]
    parameters += [OperatorParameter(name, "int") for name in integer_names.split()]
    corpus = Corpus(OperatorSchema("sample::kernel", tuple(parameters), ()))
    source = RandomSource(b"")

    def run_candidate(candidate):
        arguments = {
            name: get_values(replace(value, layout=None)) if isinstance(value, Operand) else value
            for name, value in candidate.call.arguments.items()
        }
        try:
            kernel(SimpleNamespace(**arguments))
        except RuntimeError as error:
            return candidate, CallFeedback(f"RuntimeError: {error}")
        return candidate, CallFeedback()

    for _ in range(generation_count):
        candidates = [corpus.generate_candidate(source) for _ in range(GENERATION_SIZE)]
        corpus.add_feedback(
            [run_candidate(item) for item in candidates if corpus.is_within_budget(item.call)]
        )
        if corpus.seeds or corpus.is_stalled:
            break
    return corpus


def test_offsets_lengths_and_totals_agree_without_any_hint():
    def pool_segments(call):
        check(call.offsets.ndim == call.lengths.ndim == call.permute.ndim == 1)
        check(call.values.ndim == 2 and call.lengths.size > 1 and call.lengths.dtype.kind == "i")
        check(call.offsets.tolist() == [0, *call.lengths.cumsum().tolist()])
        check(call.total_length == call.lengths.sum() == len(call.values))
        check(call.max_length == call.lengths.max() > 1)
        check(sorted(call.permute.tolist()) == list(range(call.lengths.size)))

    names = "values offsets lengths permute"
    assert search_calls(pool_segments, names, "total_length max_length", 6).seeds


def test_anonymous_messages_are_attributed_to_their_arguments():
    requirements = [("int32", 1), ("int64", 1), ("float64", 2), ("int32", 2), ("int64", 1)]
    requirements += [("float32", 3), ("int32", 1), ("float64", 1)]
    names = [f"arg{index}" for index in range(len(requirements))]

    def read_tensors(call):
        for name, (dtype, rank) in zip(names, requirements, strict=True):
            check_accessor(getattr(call, name), dtype, rank)

    assert search_calls(read_tensors, " ".join(names), generation_count=60).seeds


def test_the_search_stalls_only_if_every_call_gets_one_error():
    def reject_device(call):
        check(False, "not supported on the CPU")

    def reject_size(call):
        check(False, f"cannot use {call.x.size} elements")

    assert search_calls(reject_device, "x", generation_count=60).is_stalled
    assert not search_calls(reject_size, "x", generation_count=60).is_stalled


class Rounding(enum.Enum):
    HALF_EVEN = "banker"


class Tables:
    SCALES = {"narrow": 1}  # noqa: RUF012


def select_mode(mode: Literal["tiled", "packed"] | None):
    return mode in Rounding.__members__ or mode in Tables.SCALES


def test_strings_are_collected_from_enums_attributes_and_literal_types(monkeypatch):
    pytest.importorskip("torch")
    from opconform.adapters.torch.ops import introspection

    monkeypatch.setattr(introspection, "user_files", {__file__})
    with introspection.CoverageTracer() as tracer:
        select_mode("")
    assert {"HALF_EVEN", "banker", "narrow", "tiled", "packed"} <= set(tracer.get_trace().constants)
