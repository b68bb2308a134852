"""Run a program in the ExecuTorch runtime, in a process of its own."""

import filecmp
import signal
import subprocess
import tempfile
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any, Literal

import msgspec
import numpy as np
import torch
from msgspec import Struct
from msgspec.structs import replace
from numpy.typing import NDArray

from opconform.adapters import native
from opconform.adapters.executorch.package import Package
from opconform.adapters.models.pte import read_input_layouts, read_pte
from opconform.reference_impl import DTYPES
from opconform.reference_impl.tensor.arrays import get_numpy_dtype

POISON_BYTE = 0xA5
TIMEOUT_SECONDS = 20.0
_SETUP_FAILURE = 125  # as in runner.cpp
_DTYPE_NAMES = list(DTYPES)
_INTERFACE_HEADERS = ("runtime/core/*.h", "runtime/core/portable_type/*.h", "runtime/kernel/*.h")
_NO_EXECUTOR = "programs run in the installed wheel, whose runtime headers differ from the tree's"

Stage = Literal["load", "execute"]


class ProgramOutcome(Struct, frozen=True):
    status: Literal["ok", "error", "abort", "signal", "timeout", "unavailable"]
    """`unavailable` means that the program was not run, for the reason in `log`."""
    kernel_names: tuple[str, ...] = ()
    """The kernels that the program calls, sorted."""
    stage: Stage = "load"
    outputs: tuple[NDArray[Any], ...] = ()
    """The tensor outputs, indexed in logical order whatever their dim order."""
    error_code: int = 0
    """The `executorch::runtime::Error`, if `status` is `error`."""
    signal_name: str = ""
    """Such as SIGFPE, if `status` is `signal` or `abort`."""
    log: str = ""

    @property
    def last_log_line(self) -> str:
        return self.log.strip().rpartition("\n")[2]


class _Output(Struct):
    path: str
    dtype_code: int
    sizes: list[int]
    dim_order: list[int]


class _Event(Struct):
    stage: Stage | None = None
    output: _Output | None = None
    error_code: int | None = None


@cache
def build_runner(package: Package) -> Path | None:
    """Return the executable that runs programs. Call it before forking, to look it up only once.

    The executor of a source tree cannot be built without its submodules, so the installed wheel's
    replaces it. The result is None if they may not agree on the layout of a tensor or a value.
    """
    if package.source_tree:
        wheel = Package.locate(None)
        if wheel.bindings or not _has_same_interface(wheel, package.source_tree):
            return None
        package = replace(wheel, is_sanitized=package.is_sanitized)
    flags = [*package.get_compiler_flags(), "-ldl"]
    return native.build_executable(Path(__file__).with_name("runner.cpp"), flags)


def _has_same_interface(wheel: Package, tree: Path) -> bool:
    """Compare the headers that define the types which a runtime passes to a kernel."""
    directory = wheel.root / "include/executorch"
    names = [
        path.relative_to(directory)
        for pattern in _INTERFACE_HEADERS
        for path in directory.glob(pattern)
    ]
    _, different, missing = filecmp.cmpfiles(directory, tree, names, shallow=False)
    return not different and not missing


def run_program(
    package: Package,
    program: bytes,
    tensors: Sequence[torch.Tensor | NDArray[Any]],
    libraries: Sequence[Path | str],
    poison_byte: int = POISON_BYTE,
    timeout: float = TIMEOUT_SECONDS,
) -> ProgramOutcome:
    """Run `program` on `tensors`, with the runtime of `package` and the kernels in `libraries`.

    `tensors` have the dtypes and sizes of the export, and any values. Each is copied into the dim
    order that the program declares. The planned memory is filled with `poison_byte` beforehand.
    """
    with tempfile.TemporaryDirectory(prefix="opconform-") as directory_name:
        directory = Path(directory_name)
        program_path = directory / "program.pte"
        program_path.write_bytes(program)
        _write_inputs(program_path, tensors)
        calls = read_pte(program_path).required_operators
        kernel_names = tuple(sorted({call.name for call in calls}))
        if not (runner := build_runner(package)):
            return ProgramOutcome("unavailable", kernel_names, log=_NO_EXECUTOR)
        command = [runner, directory, str(poison_byte), *libraries]
        try:
            process = subprocess.run(
                list(map(str, command)),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                errors="replace",
                timeout=timeout,
            )
        except subprocess.TimeoutExpired:
            return _read_outcome(directory, kernel_names, None, "")
        return _read_outcome(directory, kernel_names, process.returncode, process.stdout)


def _write_inputs(program_path: Path, tensors: Sequence[torch.Tensor | NDArray[Any]]) -> None:
    arrays = list(map(_convert_to_array, tensors))
    layouts = read_input_layouts(program_path)
    expected = [f"{_get_dtype(layout.dtype_code)}{list(layout.sizes)}" for layout in layouts]
    actual = [f"{array.dtype}{list(array.shape)}" for array in arrays]
    if actual != expected:
        raise ValueError(f"the program takes {expected}, but tensors are {actual}")
    for index, (array, layout) in enumerate(zip(arrays, layouts, strict=True)):
        memory = array.transpose(layout.dim_order).tobytes()
        program_path.with_name(f"input-{index}").write_bytes(memory)


def _get_dtype(code: int) -> np.dtype[Any]:
    return get_numpy_dtype(_DTYPE_NAMES[code])


def _convert_to_array(tensor: torch.Tensor | NDArray[Any]) -> NDArray[Any]:
    if isinstance(tensor, np.ndarray):
        return tensor
    # `numpy` rejects bfloat16 and the 8-bit floats, so the elements are passed as bytes.
    elements = torch.empty(tensor.numel(), dtype=tensor.dtype)
    elements.view(tensor.shape).copy_(tensor.detach())
    memory = elements.view(torch.uint8).numpy().tobytes()
    dtype = get_numpy_dtype(str(tensor.dtype).removeprefix("torch."))
    return np.frombuffer(memory, dtype).reshape(tuple(tensor.shape))


def _read_outcome(
    directory: Path, kernel_names: tuple[str, ...], exit_status: int | None, log: str
) -> ProgramOutcome:
    """Interpret the files of a runner that ended with `exit_status`, or None if it timed out."""
    events_path = directory / "events"
    if exit_status == _SETUP_FAILURE or not events_path.exists():
        return ProgramOutcome("unavailable", kernel_names, log=log)
    events = msgspec.json.Decoder(_Event).decode_lines(events_path.read_bytes())
    stage: Stage = "execute" if any(event.stage == "execute" for event in events) else "load"
    if exit_status is None:
        return ProgramOutcome("timeout", kernel_names, stage)
    if exit_status < 0:
        name = signal.Signals(-exit_status).name
        status: Literal["abort", "signal"] = "abort" if name == "SIGABRT" else "signal"
        return ProgramOutcome(status, kernel_names, stage, signal_name=name, log=log)
    error_code = events[-1].error_code
    if error_code is None:  # a kernel or a sanitizer called `exit`
        return ProgramOutcome("abort", kernel_names, stage, log=log)
    if error_code:
        return ProgramOutcome("error", kernel_names, stage, error_code=error_code, log=log)
    outputs = tuple(_read_output(directory, event.output) for event in events if event.output)
    return ProgramOutcome("ok", kernel_names, stage, outputs, log=log)


def _read_output(directory: Path, output: _Output) -> NDArray[Any]:
    memory = bytearray((directory / output.path).read_bytes())
    elements = np.frombuffer(memory, _get_dtype(output.dtype_code))
    stored = elements.reshape([output.sizes[dim] for dim in output.dim_order])
    return stored.transpose(np.argsort(output.dim_order))
