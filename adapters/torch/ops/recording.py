"""Recording of the operator calls that the user's code makes, for use as examples."""

import runpy
import sys
import traceback
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from os import PathLike
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch
from msgspec import Struct
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from opconform.adapters.operator_selection import is_registered_name
from opconform.adapters.torch.ops import tensors
from opconform.adapters.torch.triton.session import emulate_cuda
from opconform.fuzz.operators.calls import (
    Atom,
    Call,
    Constant,
    Layout,
    Operand,
    Value,
    encode_float,
)
from opconform.fuzz.operators.contents import make_literal_fill, summarize_values
from opconform.fuzz.operators.error_hints import USABLE_DTYPES
from opconform.fuzz.operators.layouts import compute_strides_and_offset, list_alternative_layouts
from opconform.reports.errors import UsageError
from opconform.reports.files import check_writable, read_versioned_json, write_atomically

FORMAT = 1
_MAX_CALLS_PER_OPERATOR = 20
_MAX_LITERAL_VALUES = 4096
_MAX_SAMPLED_VALUES = 2**20


class Recording(Struct, kw_only=True):
    format: int = FORMAT
    calls: list[Call]


class Examples(Struct):
    calls: list[Call]
    differentiated_arguments: set[tuple[str, str]]
    omissions: dict[str, str]


class UnsupportedValueError(Exception):
    """A call has an argument that a case cannot represent."""


class Recorder:
    def __init__(self, is_selected: Callable[[str], bool]) -> None:
        self._is_selected = is_selected
        self._calls: dict[str, dict[str, Call]] = {}
        """By operator name, and then by the arguments without their tensors' values."""
        self.differentiated_arguments: set[tuple[str, str]] = set()
        """The operator and the name of each recorded argument that requires a gradient."""
        self.omissions: dict[str, str] = {}
        """By operator name, why one of its calls was not recorded."""

    def record_call(self, function: Any, args: Any, kwargs: Mapping[str, Any]) -> None:
        if isinstance(function, torch._ops.OpOverloadPacket):
            function = _resolve_overload(function, args, kwargs)
        if not isinstance(function, torch._ops.OpOverload):
            return
        operator_name = function.name()
        if not self._is_selected(operator_name):
            return
        names = [parameter.name for parameter in function._schema.arguments]
        self.add_call(operator_name, dict(zip(names, args, strict=False)) | dict(kwargs))

    def add_call(self, operator_name: str, arguments: dict[str, Any]) -> None:
        calls = self._calls.setdefault(operator_name, {})
        self.differentiated_arguments.update(
            (operator_name, name)
            for name, value in arguments.items()
            if getattr(value, "requires_grad", False)
        )
        metadata = torch.utils._pytree.tree_map_only(
            torch.Tensor, lambda tensor: (tensor.dtype, tensor.shape), arguments
        )
        key = repr(metadata)
        if len(calls) >= _MAX_CALLS_PER_OPERATOR or key in calls:
            return
        try:
            with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
                values = {name: convert_argument(value) for name, value in arguments.items()}
        except UnsupportedValueError as error:
            self.omissions[operator_name] = f"no case can hold the {error} that its example passes"
        else:
            calls[key] = Call(operator_name, values)

    @contextmanager
    def intercept_calls(self) -> Iterator[None]:
        """Record the calls that the block makes."""

        def forward_call(
            mode: Any, function: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            self.record_call(function, args, kwargs or {})
            return function(*args, **kwargs or {})

        class FunctionMode(TorchFunctionMode):  # type: ignore[misc]
            """Sees composite operators before they decompose."""

            __torch_function__ = forward_call

        class DispatchMode(TorchDispatchMode):  # type: ignore[misc]
            """Sees the calls from C++ and from backward passes."""

            __torch_dispatch__ = forward_call

        with FunctionMode(), DispatchMode():
            yield

    def list_calls(self) -> list[Call]:
        return [call for calls in self._calls.values() for call in calls.values()]


def _resolve_overload(packet: Any, args: Any, kwargs: Mapping[str, Any]) -> Any:
    try:
        name = torch._C._jit_resolve_packet(packet._qualified_op_name, *args, **kwargs)
    except RuntimeError:
        name = packet.overloads()[0]  # the call itself is about to raise a better error
    return getattr(packet, name)


def convert_argument(value: Any) -> Value:
    if isinstance(value, list | tuple):
        return tuple(map(_convert_atom, value))
    return _convert_atom(value)


def _convert_atom(value: Any) -> Atom:
    if isinstance(value, torch.Tensor):
        return _convert_tensor(value)
    if value is None or isinstance(value, bool | int | str):
        return value
    if isinstance(value, float):
        return encode_float(value)
    if isinstance(value, torch.Generator):
        return None
    if isinstance(value, torch.device):
        return Constant("device", "default")
    if isinstance(value, complex | torch.dtype | torch.layout | torch.memory_format):
        return Constant(type(value).__name__, str(value).removeprefix("torch."))  # type: ignore[arg-type]
    raise UnsupportedValueError(type(value).__name__)


def _convert_tensor(tensor: Any) -> Operand:
    dtype = str(tensor.dtype).removeprefix("torch.")
    if (
        dtype not in USABLE_DTYPES
        or type(tensor) not in (torch.Tensor, torch.nn.Parameter)
        or tensor.layout is not torch.strided
        or tensor.is_meta
    ):
        raise UnsupportedValueError(f"{tensor.layout} {type(tensor).__name__} of {dtype}")
    sampling_step = tensor.numel() // _MAX_SAMPLED_VALUES + 1
    values = tensors.copy_to_numpy(tensor.detach().flatten()[::sampling_step])
    assert values is not None
    is_inexact = tensor.is_floating_point() or tensor.is_complex()
    values = values.real.astype(float if is_inexact else np.int64)
    is_literal = 0 < values.size <= _MAX_LITERAL_VALUES
    fill = make_literal_fill(values) if is_literal else summarize_values(values)
    return Operand(dtype, tuple(tensor.shape), fill, _find_dense_layout(tensor))


def _find_dense_layout(tensor: Any) -> Layout | None:
    """Return the layout of `tensor` if it is permuted or channels-last."""
    if tensor.is_contiguous():
        return None
    sizes = tuple(tensor.shape)
    for layout in list_alternative_layouts(sizes, is_written=True):
        strides, _ = compute_strides_and_offset(sizes, layout)
        if layout.kind in ("permuted", "channels-last") and strides == tensor.stride():
            return layout
    return None


@contextmanager
def recording(path: str | PathLike[str]) -> Iterator[None]:
    """Write the block's calls of custom operators to `path`, for use with `--examples`."""
    check_writable(Path(path))
    recorder = Recorder(lambda name: not name.startswith(("aten::", "prim", "profiler::")))
    try:
        with recorder.intercept_calls():
            yield
    finally:
        calls = recorder.list_calls()
        if calls:
            write_atomically(Path(path), msgspec.json.encode(Recording(calls=calls)))
    if not calls:
        raise UsageError(f"no custom operator was called, so {path} is not written")


def load_examples(
    files: Sequence[str],
    operators: Collection[str],
    intercept_callables: Callable[[Recorder], AbstractContextManager[None]] | None = None,
) -> Examples:
    """Return the calls of `operators` in `files`: recordings, or scripts or tests to run."""
    examples = Examples([], set(), {})
    for file in files:
        path, recorder = Path(file), Recorder(lambda name: name in operators)
        if path.suffix == ".json":
            recorded = read_versioned_json(path, Recording, "recording", FORMAT).calls
        else:
            is_test = path.is_dir() or path.name.startswith("test_") or path.stem.endswith("_test")
            with ExitStack() as stack:
                stack.enter_context(emulate_cuda())
                if any(map(is_registered_name, operators)):
                    stack.enter_context(recorder.intercept_calls())
                if intercept_callables:
                    stack.enter_context(intercept_callables(recorder))
                (_run_tests if is_test else _run_script)(path)
            recorded = recorder.list_calls()
        if not (recorded := [call for call in recorded if call.operator in operators]):
            causes = [f"{name}: {reason}" for name, reason in recorder.omissions.items()]
            raise UsageError(
                next(iter(causes), f"{file} calls none of the operators that are being checked")
            )
        examples.omissions.update(recorder.omissions)
        examples.calls.extend(recorded)
        examples.differentiated_arguments.update(recorder.differentiated_arguments)
    return examples


def _run_tests(path: Path) -> None:
    import pytest

    errors = []

    class CollectionObserver:
        def pytest_collectreport(self, report: pytest.CollectReport) -> None:
            if report.failed:
                errors.append(f"{report.nodeid}: {report.longreprtext.splitlines()[-1]}")

    options = ["-q", "-p", "no:cacheprovider", "-o", "addopts=", "-m", "not opconform_operators"]
    # Tests that fail have still made their calls.
    pytest.main([str(path), *options], plugins=[CollectionObserver()])
    if errors:
        raise UsageError(f"pytest cannot collect {errors[0]}")


def _run_script(path: Path) -> None:
    sys.argv = [str(path)]
    sys.path.insert(0, str(path.resolve().parent))
    try:
        runpy.run_path(str(path), run_name="__main__")
    except SystemExit as error:
        if error.code:
            raise UsageError(f"{path} exits with {error.code!r}") from None
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        line = next((item.lineno for item in frames if item.filename == str(path)), None)
        location = f"{path}, line {line}" if line else path
        raise UsageError(f"{type(error).__name__}: {error} ({location})") from None
