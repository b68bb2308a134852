"""Detection of a model file's format, and dispatch to its reader."""

import stat
from importlib.util import find_spec
from pathlib import Path

from opconform.adapters.models.model import (
    ModelRequirements,
    OptimizationOptions,
    UnreadableModelError,
)
from opconform.adapters.models.pt2 import read_pt2
from opconform.adapters.models.pte import read_pte
from opconform.reports.errors import UsageError

_ZIP_MAGIC = b"PK"  # a .pt2 file is a ZIP archive
# A FlatBuffers file has a 4-byte identifier after its root offset.
_FLATBUFFER_IDENTIFIER = slice(4, 8)
_ORT_IDENTIFIER = b"ORTM"
_PTE_IDENTIFIER_PREFIX = b"ET"  # followed by a version number, as in ET12
_ONNX_IR_VERSION_TAG = b"\x08"  # protobuf field 1, as a varint


def read_model(path: Path, optimization: OptimizationOptions | None = None) -> ModelRequirements:
    """Return the requirements of the model at `path`. `optimization` applies only to ONNX."""
    try:
        return _detect_and_read(path, optimization)
    except OSError as error:
        raise UsageError(f"cannot read the model {path}: {error.strerror or error}") from None
    except UnreadableModelError as error:
        raise UsageError(f"{path} {error}") from None


def _detect_and_read(path: Path, optimization: OptimizationOptions | None) -> ModelRequirements:
    if not stat.S_ISREG(path.stat().st_mode):
        raise UnreadableModelError("is not a file")
    with path.open("rb") as file:
        header = file.read(32)
    if not header:
        raise UnreadableModelError("is empty")
    if header.startswith(b"version https://git-lfs"):
        raise UnreadableModelError("is a Git LFS pointer: run `git lfs pull`")
    identifier = header[_FLATBUFFER_IDENTIFIER]
    is_ort = identifier == _ORT_IDENTIFIER
    if header.startswith(_ZIP_MAGIC) and not is_ort:
        return read_pt2(path)
    if identifier.startswith(_PTE_IDENTIFIER_PREFIX) and identifier[2:].isdigit():
        return read_pte(path)
    # ONNX has no magic number, but a model usually starts with the tag of its `ir_version`.
    if not (is_ort or path.suffix.lower() == ".onnx" or header.startswith(_ONNX_IR_VERSION_TAG)):
        raise UnreadableModelError("is not an .onnx, .pt2 or .pte model, or one in .ort format")
    if missing_packages := [name for name in ("onnx", "onnxruntime") if not find_spec(name)]:
        raise UnreadableModelError(
            f"needs the ONNX packages: run `pip install {' '.join(missing_packages)}`"
        )
    from opconform.adapters.models.onnx.ort_format import read_ort
    from opconform.adapters.models.onnx.reading import read_onnx

    return (read_ort if is_ort else read_onnx)(path, optimization)
