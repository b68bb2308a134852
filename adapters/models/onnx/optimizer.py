"""Runs ONNX Runtime's optimizer in a subprocess, because a malformed model can crash it."""

import os
import subprocess
import sys
from collections.abc import Iterable, Iterator
from math import prod
from pathlib import Path

import onnxruntime
from google.protobuf.message import Message
from onnx import ModelProto, TensorProto, ValueInfoProto

from opconform.adapters.models.model import OptimizationOptions, UnreadableModelError
from opconform.adapters.models.onnx.tables import RUNTIME_NAME

TIMEOUT_SECONDS = 600
# Up to this many elements, a tensor may be a shape, an axis or an exponent that fusions depend on.
MAX_CONSTANT_ELEMENTS = 16
MAX_ELEMENT_BYTES = 16
_LEVELS = {
    "disable": "ORT_DISABLE_ALL",
    "basic": "ORT_ENABLE_BASIC",
    "extended": "ORT_ENABLE_EXTENDED",
    "all": "ORT_ENABLE_ALL",
}


def run_optimizer(path: Path, optimization: OptimizationOptions, directory: Path) -> list[Path]:
    """Optimize the model at `path`, and save each graph that needs kernels in `directory`."""
    level = optimization.level
    # A build that optimizes at load time folds constants with the first graph's kernels, assigns
    # kernels to the second, and only then fuses.
    stages = ["disable"] if level == "disable" else ["disable", "basic", level]
    levels = [level] if optimization.as_ort else list(dict.fromkeys(stages))
    model_format = "ort" if optimization.as_ort else "onnx"
    command = [
        sys.executable,
        "-P",
        "-m",
        __name__,
        str(path),
        str(directory),
        model_format,
        *levels,
    ]
    try:
        process = subprocess.run(command, capture_output=True, timeout=TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        raise UnreadableModelError(
            f"timed out in the optimizer after {TIMEOUT_SECONDS} s"
        ) from None
    if process.returncode:
        cause = " ".join(process.stderr.decode(errors="replace").split()) or "it crashed"
        if len(cause) > 500:  # the kind of error comes first, and its reason last
            cause = f"{cause[:100]} ... {cause[-400:]}"
        raise UnreadableModelError(f"does not load in {RUNTIME_NAME}: {cause}")
    return [directory / f"{stage}.onnx" for stage in levels]


def find_data_files(model: ModelProto, path: Path) -> set[Path]:
    """Return every path from which the external weights of `model` at `path` may be loaded.

    If `path` is a symbolic link, some loaders use its directory and others use its target's.
    """
    names = [name for name in _get_data_locations(_iterate_tensors(model)) if "\0" not in name]
    directories = path.parent, path.resolve().parent
    return {directory / name for directory in directories for name in names}


def substitute_missing_weights(model: ModelProto, path: Path, directory: Path) -> Path:
    """Return `path` if the external weights of `model` exist, and otherwise a loadable copy.

    The copy is written to `directory`, and all of its external tensors are zero.
    """
    external_tensors = [
        tensor for tensor in _iterate_tensors(model) if tensor.data_location == TensorProto.EXTERNAL
    ]
    if all((path.parent / name).exists() for name in _get_data_locations(external_tensors)):
        return path
    for tensor in external_tensors:
        if prod(tensor.dims) <= MAX_CONSTANT_ELEMENTS:
            raise UnreadableModelError(
                f"is missing the data of {tensor.name}, whose values affect the optimizer"
            )
        lengths = [entry.value for entry in tensor.external_data if entry.key == "length"]
        del tensor.external_data[:]
        tensor.external_data.add(key="location", value="zeros")
        for length in lengths:
            tensor.external_data.add(key="length", value=length)
    max_element_count = max(prod(tensor.dims) for tensor in external_tensors)
    with (directory / "zeros").open("wb") as sparse_file:
        sparse_file.truncate(min(2**40, MAX_ELEMENT_BYTES * max_element_count))
    copy_path = directory / "model.onnx"
    copy_path.write_bytes(model.SerializeToString())
    return copy_path


def _get_data_locations(tensors: Iterable[TensorProto]) -> set[str]:
    return {
        os.fsdecode(entry.value)
        for tensor in tensors
        for entry in tensor.external_data
        if entry.key == "location"
    }


def _iterate_tensors(message: Message) -> Iterator[TensorProto]:
    if isinstance(message, TensorProto):
        yield message
        return
    for field, value in message.ListFields():
        if field.message_type and field.message_type.name != ValueInfoProto.__name__:
            for child in [value] if isinstance(value, Message) else value:
                yield from _iterate_tensors(child)


def _save_optimized_models(path: str, directory: str, model_format: str, *levels: str) -> None:
    onnxruntime.set_default_logger_severity(4)
    for level in levels:
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = getattr(
            onnxruntime.GraphOptimizationLevel, _LEVELS[level]
        )
        options.optimized_model_filepath = str(Path(directory, f"{level}.onnx"))
        add_config_entry = options.add_session_config_entry
        add_config_entry("session.optimized_model_external_initializers_file_name", "weights")
        add_config_entry("session.disable_prepacking", "1")
        disabled_optimizers = []
        if (
            model_format == "ort"
        ):  # as `convert_onnx_models_to_ort` does when it is given no platform
            add_config_entry("session.qdqisint8allowed", "0")
            disabled_optimizers = ["NchwcTransformer"]
        onnxruntime.InferenceSession(
            path,
            options,
            ["CPUExecutionProvider"],
            disabled_optimizers=disabled_optimizers,
            enable_fallback=0,
        )


if __name__ == "__main__":
    try:
        _save_optimized_models(*sys.argv[1:])
    except Exception as error:  # the runtime's errors have no more specific base class
        sys.exit(str(error))
