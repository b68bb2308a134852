"""Standalone scripts that build the one-node model of a failing call, and show its fault."""

import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from opconform.adapters.onnxruntime.ops import model_source
from opconform.adapters.onnxruntime.ops.models import add_default_attributes
from opconform.adapters.onnxruntime.ops.nodes import list_constant_names
from opconform.adapters.onnxruntime.ops.sessions import CPU_PROVIDER
from opconform.conformance.ops.buffers import build_inputs
from opconform.conformance.ops.rules import memory
from opconform.conformance.ops.rules.fake import FakeCase
from opconform.conformance.ops.rules.finite import FiniteCase
from opconform.conformance.ops.rules.optimization import OptimizationCase
from opconform.conformance.ops.rules.reference import ReferenceCase
from opconform.conformance.ops.rules.repeatable import RepeatCase
from opconform.conformance.ops.rules.schema import MUTATION
from opconform.fuzz.operators.cases import OperatorCase
from opconform.fuzz.outcomes import Failed
from opconform.fuzz.workers.scripts import Script

if TYPE_CHECKING:
    from opconform.adapters.onnxruntime.ops.backend import OnnxRuntimeBackend

_RUN = "session.run(None, inputs)"
_IMPORTS = {
    "ctypes": "import ctypes",
    "mmap": "import mmap",
    "np": "import numpy as np",
    "onnx": "import onnx",
    "ort": "import onnxruntime as ort",
    "helper": "from onnx import helper",
}
_MAX_SCRIPT_LENGTH = 40_000
_GUARD_FUNCTION = """\
def guard(array):  # a copy that {verb} at unreadable pages
    margin = 2**22
    memory = mmap.mmap(-1, 3 * margin)
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    for offset in (0, 2 * margin):
        ctypes.CDLL(None).mprotect(ctypes.c_void_p(address + offset), margin, 0)
    copy = np.ndarray(array.shape, array.dtype, memory, {start})
    copy[...] = array
    return copy
"""
_GUARD_SIDES = {"ends": "2 * margin - array.nbytes", "starts": "margin"}
_BINDING_FUNCTION = """\
def run_into_buffers(byte):  # each output starts a longer buffer that is filled with `byte`
    binding, buffers = session.io_binding(), []
    for name, array in inputs.items():
        binding.bind_ortvalue_input(name, ort.OrtValue.ortvalue_from_numpy(array))
    for output, result in zip(session.get_outputs(), results):
        buffers.append(np.full(result.nbytes + 4096, byte, 'uint8'))
        address = buffers[-1].ctypes.data
        binding.bind_output(output.name, 'cpu', 0, result.dtype, result.shape, address)
    session.run_with_iobinding(binding)
    return [np.split(buffer, [len(buffer) - 4096]) for buffer in buffers]
"""
_POISON_FUNCTION = """\
def run_with_heap_of(byte):  # glibc fills new memory with the complement of M_PERTURB
    libc = ctypes.CDLL(None)
    libc.dlvsym.restype = ctypes.c_void_p
    versions = b'GLIBC_2.2.5', b'GLIBC_2.17'
    address = max(libc.dlvsym(None, b'mallopt', version) or 0 for version in versions)
    ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.c_int)(address)(-6, 0x1FF ^ byte)
    return session.run(None, inputs)
"""
_LOAD_STATIC_MODEL = [
    "load = ort.capi._pybind_state.InferenceSession  # it infers shapes, and inlines no function",
    "session = load(options, static_model.SerializeToString(), False, False)",
    "outputs = session.outputs_meta",
]
_COMPARISON = [
    "for expected_output, actual_output in zip(expected, actual):",
    "    np.testing.assert_allclose(actual_output, expected_output, 1e-3, 1e-6, strict=True)",
]


class ReproducerWriter:
    def __init__(
        self, backend: "OnnxRuntimeBackend", cases: Sequence[OperatorCase], failure: Failed
    ) -> None:
        self._backend, self._case, self._failure = backend, cases[-1], failure
        self._call = cases[-1].call
        self._node = backend.build_node(self._call, build_inputs(self._call))
        self._session = model_source.format_session(backend.provider)

    def list_scripts(self) -> list[Script]:
        """Return the candidates, with the most direct first."""
        scripts = (
            self._list_rule_scripts() if self._failure.kind == "wrong" else self._list_crashes()
        )
        return [script for script in scripts if len(script.source) <= _MAX_SCRIPT_LENGTH]

    def _list_crashes(self) -> Iterator[Script]:
        case = self._case
        if isinstance(case, OptimizationCase):
            yield self._write_optimization(case)
        yield self._write([], [*self._session, _RUN])
        static_session = model_source.format_session(self._backend.provider, "static_model")
        yield self._write(self._format_static_model(), static_session)
        yield from self._list_guard_scripts()

    def _list_rule_scripts(self) -> Iterator[Script]:
        case, what = self._case, self._failure.what
        if what in memory.OUT_OF_BOUNDS_ACCESSES:
            yield from self._list_guard_scripts()
        elif what == memory.ALLOCATION_OVERFLOW:
            check = "assert (redzone == 0xA5).all(), 'a write past the end of an output'"
            yield self._write_binding(["for _, redzone in run_into_buffers(0xA5):", f"    {check}"])
        elif what == memory.UNINITIALISED_READ:
            pairs = "zip(run_into_buffers(0), run_into_buffers(0x7F))"
            check = "assert (first == second).all(), 'an output depends on what its memory held'"
            yield self._write_binding([f"for (first, _), (second, _) in {pairs}:", f"    {check}"])
            runs = "expected, actual = run_with_heap_of(0), run_with_heap_of(0x7F)"
            yield self._write([_POISON_FUNCTION], [*self._session, runs], _COMPARISON)
        elif what.startswith(MUTATION):
            setup = ["originals = {name: array.copy() for name, array in inputs.items()}"]
            check = "np.testing.assert_equal(inputs, originals)"
            yield self._write(setup, [*self._session, _RUN], [check])
        elif isinstance(case, FakeCase):
            static_session = model_source.format_session(self._backend.provider, "static_model")
            yield self._write_inference([*static_session, "outputs = session.get_outputs()"])
            yield self._write_inference(_LOAD_STATIC_MODEL)
        elif isinstance(case, OptimizationCase):
            yield self._write_optimization(case)
        elif isinstance(case, ReferenceCase):
            yield self._write_reference()
        elif isinstance(case, FiniteCase):
            check = "assert all(np.isfinite(result).all() for result in results), results"
            yield self._write([], [*self._session, f"results = {_RUN}"], [check])
        elif isinstance(case, RepeatCase):
            yield self._write_repetition(case)

    def _write(
        self,
        setup: Sequence[str],
        statements: Sequence[str],
        checks: Sequence[str] = (),
        detects_memory_error: bool = False,
    ) -> Script:
        """Write a script that exits with 0 if the runtime rejects one of `statements`."""
        node = self._node
        lines = [
            *model_source.format_inputs(node, self._call),
            *model_source.format_node(node),
            *model_source.format_model(node),
            *model_source.format_options(self._backend.libraries),
            *setup,
            "try:",
            *[f"    {statement}" for statement in statements],
            "except Exception as error:  # a rejection is correct",
            "    print(error)",
        ]
        if checks:
            lines += ["else:", *[f"    {line}" for line in checks]]
        body = "\n".join(lines)
        imports = [line for name, line in _IMPORTS.items() if re.search(rf"\b{name}\.", body)]
        source = "\n".join([*imports, "", body, ""])
        return Script(source, detects_memory_error=detects_memory_error)

    def _list_guard_scripts(self) -> Iterator[Script]:
        names = [item.name for item in self._node.inputs if item.slot]
        sides = [*_GUARD_SIDES.items()] if names else []
        for verb, start in sides[::-1] if "before" in self._failure.actual else sides:
            setup = [
                _GUARD_FUNCTION.format(verb=verb, start=start),
                f"inputs |= {{name: guard(inputs[name]) for name in {names}}}",
            ]
            yield self._write(setup, [*self._session, _RUN], detects_memory_error=True)

    def _write_binding(self, checks: Sequence[str]) -> Script:
        statements = [*self._session, f"results = {_RUN}"]
        return self._write([_BINDING_FUNCTION], statements, checks, detects_memory_error=True)

    def _format_static_model(self) -> list[str]:
        constants = self._backend.list_size_inputs(self._call, self._node)
        return model_source.format_model(self._node, "static_model", True, constants)

    def _write_inference(self, inference: Sequence[str]) -> Script:
        setup = self._format_static_model()
        statements = [*self._session, f"results = {_RUN}", *inference]
        checks = [
            "for result, output in zip(results, outputs):",
            "    sizes = zip(output.shape, result.shape)",
            "    is_equal = all(size == actual for size, actual in sizes if isinstance(size, int))",
            "    message = f'inferred {output.shape}, but got {result.shape}'",
            "    assert is_equal and len(output.shape) == result.ndim, message",
        ]
        return self._write(setup, statements, checks)

    def _write_optimization(self, case: OptimizationCase) -> Script:
        constants = list_constant_names(self._node, case.constants)
        setup = model_source.format_model(self._node, "static_model", True, constants)
        statements = [
            *self._session,
            f"expected = {_RUN}",
            "options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_ALL",
            *model_source.format_session(self._backend.provider, "static_model"),
            "actual = session.run(None, {item.name: inputs[item.name] for item in graph.input})",
        ]
        return self._write(setup, statements, _COMPARISON)

    def _write_reference(self) -> Script:
        setup, model = [], "model"
        if self._backend.provider == CPU_PROVIDER:
            add_default_attributes(self._node)
            setup, model = model_source.format_function_model(self._node), "body_model"
        reference = [*model_source.format_session(CPU_PROVIDER, model), f"expected = {_RUN}"]
        return self._write(setup, [*reference, *self._session, f"actual = {_RUN}"], _COMPARISON)

    def _write_repetition(self, case: RepeatCase) -> Script:
        """Compare the last call in a new session and after the others, if they have its model."""
        setup, runs = [], []
        for index, call in enumerate(case.earlier_calls or (case.call,)):
            node = self._backend.build_node(call, build_inputs(call))
            setup += model_source.format_inputs(node, call, f"earlier_inputs{index}")
            runs.append(f"session.run(None, earlier_inputs{index})")
        statements = [*self._session, f"expected = {_RUN}", *self._session, *runs]
        return self._write(setup, [*statements, f"actual = {_RUN}"], _COMPARISON)
