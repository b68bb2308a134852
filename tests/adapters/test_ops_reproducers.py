"""The reproducers of operator failures: their layouts, their selection, and the messages."""

from typing import get_args

import pytest
from forked_reproducers import run_in_forks

import opconform
from opconform.conformance.ops.rules.memory import PAGE_ACCESS
from opconform.conformance.ops.rules.validation import ValidationCase
from opconform.fuzz.operators.calls import (
    Call,
    Fill,
    Layout,
    LayoutKind,
    Operand,
    OperatorParameter,
    OperatorSchema,
)
from opconform.fuzz.operators.layouts import compute_strides_and_offset
from opconform.fuzz.outcomes import HUNG, Failed, make_crash
from opconform.fuzz.triage.reproducer_selection import NEEDS_OPCONFORM, _shows_failure
from opconform.fuzz.workers.scripts import Script, run_script

WRONG_RESULT = Failed("wrong", "result", "1", "2")
ATTRIBUTE_ERROR = Failed("wrong", "AttributeError", "a result", "AttributeError: no size 3")
SEGMENTATION_FAULT = make_crash("killed by signal 11 (Segmentation fault)", is_memory_error=True)
OPERATORS = """
import ctypes, os, torch

library = torch.library.Library("sample", "FRAGMENT")


def register(function):
    library.define(f"{function.__name__}(Tensor x) -> ()")
    library.impl(function.__name__, function, "CPU")


@register
def read_outside(x):
    torch._check("REJECTS" not in os.environ)
    storage_length = 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride()))
    offset = -1 if x.flatten()[0] < 0 else storage_length
    ctypes.string_at(x.data_ptr() + offset * x.itemsize, x.itemsize)


@register
def fail_in_worker(x):
    if x.numel() and not x.untyped_storage().resizable():  # as only a backend's tensors are
        x.missing
"""


@pytest.mark.parametrize("sizes", [(), (0, 2), (3,), (2, 3), (2, 1), (2, 3, 1, 2), (2, 3, 2, 2, 2)])
def test_layout_expression_has_the_strides_and_values_of_its_operand(sizes):
    import torch

    from opconform.adapters.torch.ops.reproducer_layouts import format_strided_copy

    for kind in get_args(LayoutKind):
        for dim in range(max(len(sizes), 1)):
            operand = Operand("float32", sizes, layout=Layout(kind, dim))
            values = torch.rand(sizes)
            if kind == "broadcast" and values.numel() > 1:
                values = values.narrow(dim, 0, 1).expand(sizes).contiguous()
            copy = eval(format_strided_copy("x", operand), {"torch": torch, "x": values})
            assert torch.equal(copy, values) and not torch._C._is_alias_of(copy, values)
            strides, offset = compute_strides_and_offset(sizes, operand.layout)
            assert copy.storage_offset() == offset
            if kind != "broadcast" or sizes[dim : dim + 1] != (1,):
                assert copy.stride() == strides, operand


@pytest.mark.parametrize(
    ("source", "failure", "is_shown"),
    [
        ("assert 1 == 2", WRONG_RESULT, True),
        ("assert 1 == 2", SEGMENTATION_FAULT, False),
        ("raise SystemExit", WRONG_RESULT, False),
        ("undefined_name", WRONG_RESULT, False),
        ("exec('assert False')", WRONG_RESULT, False),
        ("raise AttributeError('no size 45')", ATTRIBUTE_ERROR, True),
        ("raise AttributeError('another cause')", ATTRIBUTE_ERROR, False),
        ("raise RecursionError('too deep')", make_crash("RecursionError"), True),
    ],
)
def test_script_must_fail_for_the_reported_reason(source, failure, is_shown, monkeypatch):
    monkeypatch.setattr("sys.orig_argv", [])
    script = Script(source)
    assert _shows_failure(script, run_script(script), failure) == is_shown


def test_crash_must_be_of_the_reported_kind():
    script, hang = Script(""), Failed("hang", HUNG, "an answer", "none in 1 s")
    assert _shows_failure(script, SEGMENTATION_FAULT, SEGMENTATION_FAULT)
    assert _shows_failure(script, hang, hang)
    assert _shows_failure(Script("", detects_memory_error=True), SEGMENTATION_FAULT, WRONG_RESULT)
    for failure in (WRONG_RESULT, hang, make_crash("killed by signal 8")):
        assert not _shows_failure(script, SEGMENTATION_FAULT, failure)
    clean_exit = make_crash("exited with status 0")
    assert not _shows_failure(script, clean_exit, clean_exit)


def test_guard_page_reproducer_crashes_until_the_call_is_rejected(tmp_path):
    from opconform.adapters.torch.ops.reproducers import ReproducerWriter

    class SchemaBackend:
        def get_schema(self, name):
            return OperatorSchema(name, (OperatorParameter("x", "Tensor"),), ())

    (tmp_path / "sample_ops.py").write_text(OPERATORS)
    writer, sources = ReproducerWriter(SchemaBackend(), "cpu", ["import sample_ops"], {}), []
    for value, location in ((1, "past the end"), (-1, "before the start")):
        for layout in (None, Layout("gaps", 1), Layout("broadcast", 1)):
            operand = Operand("int16", (2, 3), Fill(low=value, high=value), layout)
            case = ValidationCase(Call("sample::read_outside", {"x": operand}))
            failure = Failed("wrong", PAGE_ACCESS, "", f"an access {location} of x")
            (script,) = writer.list_scripts([case], failure)
            assert len(script.source.splitlines()) <= 15
            sources.append(script.source)
    rejecting = [f"import os; os.environ['REJECTS'] = '1'\n{source}" for source in sources]
    statuses, stderr = run_in_forks([*sources, *rejecting], tmp_path, "torch")
    assert [status & 0x7F or status for status in statuses] == [11] * 6 + [0] * 6, stderr


def test_failure_that_no_script_shows_gets_the_generic_reproducer(tmp_path):
    (tmp_path / "sample_ops.py").write_text(OPERATORS)
    report = opconform.check_operators(
        tmp_path / "sample_ops.py", op="fail_in_worker", rule="ops.survives", cases=2
    )
    failure = report.results[0].failures[0]
    assert failure.note == NEEDS_OPCONFORM and "opconform.check_cases" in failure.repro


@pytest.mark.parametrize(
    ("operand", "description"),
    [
        (Operand("int8", (2,), Fill("given", values=(1, 2, 3, 4, 5, 6))), "int8[2] of 1, 2"),
        (Operand("int8", (2,), Fill("given", values=(1,) * 6)), "int8[2] of 1"),
        (Operand("int64", (3,), Fill("even", 0, 8)), "int64[3] of 0, 4, 8"),
        (Operand("float32", (1, 2)), "float32[1, 2] of 0.1952, 0.8608"),
        (Operand("float32", (2,), layout=Layout("gaps")), "float32[2] with gaps in dim 0"),
        (Operand("int64", (100,), Fill("whole", 0, 5)), "int64[100] of 0 to 4"),
    ],
)
def test_operand_description_has_the_elements_of_a_small_tensor(operand, description):
    assert str(operand) == description
