"""Exported programs, run in the wheel's runtime."""

import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext

import numpy as np
import pytest
import torch

from opconform.adapters.executorch.export import exporter, programs
from opconform.adapters.executorch.export.running import POISON_BYTE, run_program
from opconform.adapters.executorch.sources.loading import resolve_kernels

pytestmark = pytest.mark.xdist_group("executorch-export")


def make_range(*sizes):
    return torch.arange(float(torch.Size(sizes).numel())).reshape(sizes)


def make_channels_last(*sizes):
    return make_range(*sizes).contiguous(memory_format=torch.channels_last)


MATRIX = make_range(2, 3)
CALLS = {
    "add": ("aten.add.Tensor", (MATRIX, MATRIX), {"alpha": 2}),
    "broadcast": (
        "aten.add.Tensor",
        (make_channels_last(1, 2, 2, 2), make_channels_last(1, 2, 1, 2)),
        {},
    ),
    "channels_last": ("aten.neg.default", (make_channels_last(1, 2, 3, 4).bfloat16(),), {}),
    "amax": ("aten.amax.default", (make_range(3, 0), [0]), {}),
    "log_softmax": ("aten._log_softmax.default", (make_range(0), 0, False), {}),
    "mm": ("aten.mm.default", (make_range(2, 0), make_range(0, 2)), {}),
    "rank_17": ("aten.neg.default", (make_range(*[1] * 17),), {}),
    "index": ("aten.index.Tensor", (MATRIX, [None, torch.tensor([2])]), {}),
    "stack": ("aten.stack.default", ([MATRIX, MATRIX],), {}),
    "replaced": ("aten.t.default", (MATRIX,), {}),
    "quantize": (
        "quantized_decomposed.quantize_per_tensor.default",
        (MATRIX, 0.5, 0, -128, 127, torch.int8),
        {},
    ),
    "invalid": ("aten.mm.default", (MATRIX, MATRIX), {}),
}


def export_named_call(name):
    path, args, kwargs = CALLS[name]
    namespace, operator, overload = path.split(".")
    function = getattr(getattr(getattr(torch.ops, namespace), operator), overload)
    try:
        return programs.export_call(function, args, kwargs)
    except programs.ExportError as error:
        return error


def export_all_calls():
    programs.warm_up()
    exports = {name: export_named_call(name) for name in CALLS}
    exporter.skip_repeated_work = lambda function: nullcontext()
    exports["unoptimized_stack"] = export_named_call("stack")
    return exports


def export_without_dependency():
    sys.modules["ruamel.yaml"] = sys.modules["executorch.exir"] = None
    programs.warm_up()
    return export_named_call("add")


def call_in_fork(function):
    """The exporter defines operators in torch, which other tests must not see."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as executor:
        return executor.submit(function).result()


@pytest.fixture(scope="module")
def exports():
    return call_in_fork(export_all_calls)


@pytest.fixture(scope="module")
def run_export(exports):
    sources = resolve_kernels(None, [], lambda name: True)

    def run_named_program(name, tensors=None, libraries=sources.libraries, **options):
        tensors = tensors or programs.collect_tensors(*CALLS[name][1:])
        return run_program(sources.package, exports[name], tensors, libraries, **options)

    return run_named_program


def test_correct_kernel_returns_the_result_of_aten(exports, run_export):
    outcome = run_export("add")
    assert (outcome.status, outcome.kernel_names) == ("ok", ("aten::add.out",))
    assert outcome.outputs[0].tolist() == (3 * MATRIX).tolist()
    assert exports["add"].required_setting == ""
    assert run_export("quantize").outputs[0].tolist() == (2 * MATRIX).tolist()


def test_outputs_are_in_logical_order(run_export):
    (output,) = run_export("channels_last").outputs
    assert (output.dtype.name, output.flags.c_contiguous) == ("bfloat16", False)
    assert output.tolist() == (-make_range(1, 2, 3, 4)).tolist()


def test_broadcast_of_channels_last_input_is_silently_wrong(run_export):
    outcome = run_export("broadcast")
    assert outcome.status == "ok"
    assert outcome.outputs[0].tolist() != torch.add(*CALLS["broadcast"][1]).tolist()


def test_abort_and_signal_are_outcomes(run_export):
    aborted, signalled = run_export("amax"), run_export("log_softmax")
    assert (aborted.status, aborted.stage) == ("abort", "execute")
    assert "assert failed" in aborted.last_log_line
    assert (signalled.status, signalled.signal_name) == ("signal", "SIGFPE")


def test_unwritten_output_keeps_the_poison_byte(run_export):
    assert run_export("mm").outputs[0].tobytes() == bytes([POISON_BYTE]) * 16
    assert run_export("mm", poison_byte=1).outputs[0].tobytes() == bytes([1]) * 16


def test_errors_have_a_stage_and_a_log(run_export):
    too_many_dims, no_kernel = run_export("rank_17"), run_export("add", libraries=[])
    assert (too_many_dims.status, too_many_dims.stage) == ("error", "load")
    assert "17" in too_many_dims.log
    assert (no_kernel.stage, no_kernel.error_code) == ("load", 0x14)
    missing_library = run_export("add", libraries=["/no/such/library.so"])
    assert missing_library.status == "unavailable"
    assert "library.so" in missing_library.log


def test_program_takes_other_values_than_those_of_the_export(run_export):
    assert run_export("index", [MATRIX, np.array([1])]).outputs[0].tolist() == [[1], [4]]
    outcome = run_export("index", [MATRIX, np.array([7])])
    assert (outcome.status, outcome.stage, outcome.error_code) == ("error", "execute", 0x12)
    with pytest.raises(ValueError, match=r"int64\[1\].*int64\[2\]"):
        run_export("index", [MATRIX, np.array([1, 1])])


def test_result_shows_a_required_setting_or_a_replaced_operator(exports, run_export):
    assert "preserve_ops=[torch.ops.aten.stack.default]" in exports["stack"].required_setting
    assert run_export("stack").kernel_names == ("aten::stack.out",)
    assert run_export("replaced").kernel_names == ("aten::permute_copy.out",)


def test_skipping_repeated_work_does_not_change_the_program(exports):
    assert exports["stack"] == exports["unoptimized_stack"]


def test_export_error_gives_the_cause(exports):
    assert "[2, 3] X [2, 3]" in str(exports["invalid"])
    assert exporter.INSTALL_COMMAND in str(call_in_fork(export_without_dependency))
