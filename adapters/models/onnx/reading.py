"""A reader of the kernels that an `.onnx` file requires, with or without graph optimization."""

from collections.abc import Collection, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from google.protobuf.message import DecodeError
from onnx import ModelProto

from opconform.adapters.models.model import (
    ModelRequirements,
    OptimizationOptions,
    UnreadableModelError,
)
from opconform.adapters.models.onnx.optimizer import (
    find_data_files,
    run_optimizer,
    substitute_missing_weights,
)
from opconform.adapters.models.onnx.tables import get_operator_names
from opconform.adapters.models.onnx.traversal import KernelCollector
from opconform.reference_impl.oplists.model import KernelRequirement, Runtime
from opconform.reports.formatting import format_names

MAX_BYTES = 2**31
_NOT_ONNX_MESSAGE = "is not an ONNX model, or is truncated, corrupt or nested too deeply"
_UNOPTIMIZED_NOTE = (
    "ONNX Runtime's optimizer may insert other operators: add --optimize, or --as-ort."
)
_UPPER_BOUND_NOTE = (
    "{path} does not load in the installed ONNX Runtime, so it is not known which of its float16 "
    "nodes run as float or which branches of a function are kept. All count as needed."
)


def read_onnx(path: Path, optimization: OptimizationOptions | None) -> ModelRequirements:
    try:
        return _read_requirements(path, optimization)
    except UnicodeDecodeError:  # protobuf reads such a name, and rejects it when it is copied
        raise UnreadableModelError("has a name that is not UTF-8") from None


def _read_requirements(path: Path, optimization: OptimizationOptions | None) -> ModelRequirements:
    model = _load_model(path)
    files = find_data_files(model, path)
    if optimization is None:
        collectors, notes = _traverse_unoptimized(model, path)
        return build_requirements(_merge_kernels(collectors), [_UNOPTIMIZED_NOTE, *notes], files)
    collectors, has_zero_weights = _traverse_optimized(model, path, optimization)
    notes = []
    if has_zero_weights:
        notes.append(f"The weights of {path} are missing, so the optimizer used zeros.")
    if optimization.level == "all" and not optimization.as_ort:
        notes.append("At level `all` the optimizer chooses layouts for this machine's processor.")
    return build_requirements(_merge_kernels(collectors), notes, files)


def _traverse_unoptimized(model: ModelProto, path: Path) -> tuple[list[KernelCollector], list[str]]:
    """Return collectors and notes for `model`, loading it only if static analysis is inexact."""
    collector = KernelCollector(model)
    if not collector.is_upper_bound:
        return [collector], []
    try:
        collectors, _ = _traverse_optimized(model, path, OptimizationOptions("disable"))
    except UnreadableModelError:  # for example, it needs a custom library
        return [collector], [_UPPER_BOUND_NOTE.format(path=path)]
    return collectors, []


def _traverse_optimized(
    model: ModelProto, path: Path, optimization: OptimizationOptions
) -> tuple[list[KernelCollector], bool]:
    """Return a collector for each optimized graph, and whether zeros replaced missing weights."""
    with TemporaryDirectory(prefix="opconform-") as directory:
        loadable_path = substitute_missing_weights(model, path, Path(directory))
        saved_paths = run_optimizer(loadable_path, optimization, Path(directory))
        collectors = [
            KernelCollector(_load_model(saved_path), has_loaded=True) for saved_path in saved_paths
        ]
    return collectors, loadable_path != path


def _load_model(path: Path) -> ModelProto:
    """Parse the model at `path`, without opening its external data."""
    if path.stat().st_size > MAX_BYTES:
        raise UnreadableModelError(
            "is too large: an ONNX file is at most 2 GB, besides external data"
        )
    try:
        model = ModelProto.FromString(path.read_bytes())
    except DecodeError:
        raise UnreadableModelError(_NOT_ONNX_MESSAGE) from None
    if not (model.opset_import and (model.graph.node or model.graph.output)):
        raise UnreadableModelError(_NOT_ONNX_MESSAGE)
    return model


def _merge_kernels(collectors: Sequence[KernelCollector]) -> set[KernelRequirement]:
    return {kernel for collector in collectors for kernel in collector.kernels}


def build_requirements(
    kernels: Collection[KernelRequirement], notes: list[str], files: Collection[Path]
) -> ModelRequirements:
    if custom_names := {str(kernel) for kernel in kernels if kernel.always_built}:
        names = format_names(sorted(custom_names), max_count=10)
        notes.append(f"No list selects these, which need a custom library: {names}.")
    return ModelRequirements(Runtime.ONNXRUNTIME, kernels, notes, get_operator_names(), files)
