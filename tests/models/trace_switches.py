"""Runs ExecuTorch's portable kernels, and compares their dtype checks with what `cover` requires.

    python tests/models/trace_switches.py SOURCE BUILD_DIRECTORY

SOURCE is a checkout of ExecuTorch, named `executorch`, at the version that is installed. The
kernels are compiled twice with dtype selection, which takes about 30 minutes of one core: as CMake
does, and with `selective_build.h` included first, which makes every kernel check its dtypes.
Rewrites `switches.json`, the sample that the tests use. Exits 1 if there is a difference.
"""

import json
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import executorch
import torch
import torchgen
import yaml
from models.kernel_calls import DTYPE_NUMBERS, find_overloads, generate_calls
from models.pte_builder import OptionalTensors, PteBuilder, PteTensor

from opconform.adapters.models.pte import read_pte
from opconform.reference_impl.oplists.executorch_switches import get_dtype_switches

DIRECTORY = Path(__file__).parent
# At compile time, `false` disables the fast paths that a kernel has only for selected dtypes.
TRACING_HEADER = """#pragma once
void record_switch(const char* name, int dtype);
inline constexpr bool should_include_kernel_dtype(
    const char* name, executorch::aten::ScalarType dtype) {
  if (__builtin_is_constant_evaluated()) return false;
  record_switch(name, static_cast<int>(dtype));
  return true;
}
"""
# The arguments of these, after `self`, differ from those of the ATen operator that computes them.
DIM_ORDER_OPERATORS = {
    "dim_order_ops::_to_dim_order_copy.out": "aten::_to_copy.out",
    "dim_order_ops::_clone_dim_order.out": "aten::clone.out",
}
# These check a dtype only when forced to, and only for some shapes, so `cover` requires none.
SHAPE_DEPENDENT = ("aten::copy.out", "aten::copy_", "dim_order_ops::_clone_dim_order.out")


def build_tracer(source, build_directory, *compiler_options):
    build_directory.mkdir(parents=True, exist_ok=True)
    (build_directory / "selected_op_variants.h").write_text(TRACING_HEADER)
    native = Path(torchgen.__path__[0], "packaged/ATen/native")
    generator_options = [
        f"--source-path={source}/codegen",
        f"--install-dir={build_directory}",
        f"--tags-path={native}/tags.yaml",
        f"--aten-yaml-path={native}/native_functions.yaml",
        f"--functions-yaml-path={source}/kernels/portable/functions.yaml",
    ]
    subprocess.run([sys.executable, "-m", "executorch.codegen.gen", *generator_options], check=True)
    kernels = source / "kernels/portable/cpu"
    files = [path for path in kernels.rglob("*.cpp") if path.parent.name != "test"]
    files += [DIRECTORY / "switch_tracer.cpp"]
    files += [build_directory / "RegisterCodegenUnboxedKernelsEverything.cpp"]
    compiler = [shutil.which("g++"), "-std=c++17", "-w", "-DNDEBUG", f"-I{build_directory}"]
    compiler += ["-DC10_USING_CUSTOM_GENERATED_MACROS", "-DEXECUTORCH_SELECTIVE_BUILD_DTYPE=1"]
    compiler += [f"-I{source.parent}", f"-I{source}/runtime/core/portable_type/c10"]
    compiler += compiler_options
    objects = {path: build_directory / f"{path.stem}.o" for path in files}
    for path, object_file in objects.items():
        if not object_file.exists():
            subprocess.run([*compiler, "-c", path, "-o", object_file], check=True)
    libraries = Path(executorch.__path__[0], "lib")
    linker_options = [f"-L{libraries}", "-lexecutorch", f"-Wl,-rpath,{libraries}"]
    tracer = build_directory / "tracer"
    subprocess.run([*compiler, *objects.values(), *linker_options, "-o", tracer], check=True)
    return tracer


def describe_argument(value, tensors):
    """Convert `value` for `PteBuilder`, and append its tensors to `tensors`."""
    if isinstance(value, torch.Tensor):
        tensors.append(value)
        return PteTensor(DTYPE_NUMBERS[value.dtype], tuple(value.shape))
    if isinstance(value, list | tuple):
        return [describe_argument(item, tensors) for item in value]
    return DTYPE_NUMBERS[value] if isinstance(value, torch.dtype) else value


def generate_programs(operator):
    """Yield the arguments, the program and the planned memory of each distinct call."""
    aten_operator = DIM_ORDER_OPERATORS.get(operator, operator)
    parameters = find_overloads(aten_operator)[0]._schema.arguments
    return_indices = [index for index, parameter in enumerate(parameters) if parameter.is_out] or [
        0
    ]
    seen = set()
    for call in generate_calls(aten_operator):
        tensors = []
        arguments = describe_argument(call, tensors)
        for index, parameter in enumerate(parameters):
            if str(parameter.type) == "List[Optional[Tensor]]":
                arguments[index] = OptionalTensors(arguments[index])
        if operator in DIM_ORDER_OPERATORS:
            arguments, return_indices = [arguments[0], False, None, arguments[-1]], [-1]
        if repr(arguments) in seen:
            continue
        seen.add(repr(arguments))
        builder = PteBuilder()
        program = builder.build_program(operator, arguments, return_indices)
        memory = bytearray(builder.memory_size)
        for offset, tensor in zip(builder.tensor_offsets, tensors, strict=True):
            data = bytes(tensor.contiguous().flatten().view(torch.uint8).tolist())
            memory[offset : offset + len(data)] = data
        yield arguments, program, memory


def run_tracer(tracer, programs):
    """Yield the switches of each program, or None if it fails."""
    buffers = [buffer for _, program, memory in programs for buffer in (program, memory)]
    stream = b"".join(struct.pack("I", len(buffer)) + buffer for buffer in buffers)
    output = subprocess.run([tracer], input=stream, capture_output=True, check=True).stdout
    for line in output.decode().splitlines():
        *words, status = line.split()
        pairs = (word.split("=") for word in words)
        yield {(name, int(dtype)) for name, dtype in pairs} if status == "ok" else None


def trace_operator(tracers, operator):
    """Yield the arguments, the program and the expected switches of each call that succeeds."""
    programs = list(generate_programs(operator))
    traces = [run_tracer(tracer, programs) for tracer in tracers]
    for (arguments, program, _), default, forced in zip(programs, *traces, strict=True):
        if default is not None and forced is not None:
            switch_name = operator.removeprefix("aten::")
            dtypes = [] if operator in SHAPE_DEPENDENT else [dtype for _, dtype in forced]
            yield arguments, program, default or {(switch_name, dtype) for dtype in dtypes}


def encode_argument(value):
    if isinstance(value, PteTensor):
        return {"dtype": value.dtype, "sizes": value.sizes}
    return [encode_argument(item) for item in value] if isinstance(value, list) else value


def select_samples(calls):
    """Return, for each set of switch names in `calls`, the call that checks the most dtypes."""
    by_size = sorted(calls, key=lambda call: len(call[1]))
    return {frozenset(name for name, _ in call[1]): call for call in by_size}.values()


def main(source, build_directory):
    header = source / "kernels/portable/cpu/selective_build.h"
    tracers = [
        build_tracer(source, build_directory / "default"),
        build_tracer(source, build_directory / "forced", "-include", header),
    ]
    entries = yaml.safe_load((source / "kernels/portable/functions.yaml").read_text())
    names = [entry.get("op") or entry["func"].partition("(")[0] for entry in entries]
    operators = [f"aten::{name}" for name in names if "::" not in name] + [*DIM_ORDER_OPERATORS]
    samples, call_count, difference_count = [], 0, 0
    for operator in operators:
        calls = []
        for arguments, program, expected in trace_operator(tracers, operator):
            path = build_directory / "call.pte"
            path.write_bytes(program)
            (call,) = read_pte(path).required_operators
            if (actual := get_dtype_switches(call)) != expected:
                difference_count += 1
                print(f"{operator}{arguments}: expected {expected}, got {actual}")
            calls.append((arguments, expected))
        call_count += len(calls)
        if not calls:
            print(f"{operator}: the kernel rejected every call")
        for arguments, switches in select_samples(calls):
            samples.append(json.dumps([operator, encode_argument(arguments), sorted(switches)]))
    (DIRECTORY / "switches.json").write_text("[\n" + ",\n".join(samples) + "\n]\n")
    print(f"{len(operators)} operators, {call_count:,} calls, {difference_count:,} differences")
    return difference_count


if __name__ == "__main__":
    sys.exit(1 if main(*(Path(name).resolve() for name in sys.argv[1:])) else 0)
