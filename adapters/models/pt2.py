"""A reader of `torch.export` archives. It opens the JSON graphs, and never the pickles."""

import json
import re
import zipfile
import zlib
from pathlib import Path
from typing import Any

from opconform.adapters.models.model import ModelRequirements, UnreadableModelError
from opconform.reference_impl.oplists.model import CallRequirement, Runtime
from opconform.reports.bounded_json import JsonError, check_bounds

MAX_GRAPH_BYTES = 128 * 2**20
MAX_COMPRESSION_RATIO = 200
_GRAPH = re.compile(r"([^/]*/)*(models/[^/]+|serialized_exported_program)\.json")
_OPERATOR = re.compile(r"torch\.ops\.(\w+)\.(\w+)\.(\w+)")
# These call a dispatcher operator directly.
_WRAPPED_OPERATORS = {
    "torch._functorch.predispatch._make_dual": "aten::_make_dual",
    "torch._functorch.predispatch._unpack_dual": "aten::_unpack_dual",
}
_NO_KERNEL = re.compile(
    r"""torch\.ops\.higher_order\.(?!flat_apply|call_torchbind)\w+  # control flow and wrappers
    | (_operator|math|builtins)\.\w+ | torch\._?sym_\w+           # arithmetic on sizes
    | torch\.fx\.experimental\.symbolic_shapes\.\w+
    | torch\._functorch\.predispatch\.\w+                          # vmap and jvp
    | torch\.(amp\.autocast_mode|autograd\.grad_mode)\.\w+ | torch\._C\._set_grad_enabled
    """,
    re.VERBOSE,
)
# Any other function of PyTorch, or `#namespace:name` from a serialization extension.
_OPAQUE = re.compile(r"torch\.(ops\.higher_order\.\w+|(?!ops\.)[\w.]+)|#[^:]*:[^:]*")
_MAX_NAMED_TARGETS = 10
_CAVEAT = "A .pt2 names the operators that it calls, and not those that their kernels call in turn."


def read_pt2(path: Path) -> ModelRequirements:
    targets: set[str] = set()
    try:
        with zipfile.ZipFile(path) as archive:
            for member in _find_graph_members(archive):
                targets |= _read_targets(archive.read(member))
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError):
        raise UnreadableModelError(
            "is not a valid .pt2 archive: it is truncated or corrupt"
        ) from None
    calls = set()
    opaque_targets = []
    for target in sorted(targets):
        if operator := _find_operator(target):
            calls.add(CallRequirement(operator))
        elif _NO_KERNEL.fullmatch(target):
            continue
        elif _OPAQUE.fullmatch(target):
            opaque_targets.append(target[:100])
        else:
            raise UnreadableModelError(f"calls {target[:100]}, which is not a PyTorch operator")
    notes = [_CAVEAT]
    if opaque_targets:
        names = ", ".join(opaque_targets[:_MAX_NAMED_TARGETS])
        notes.append(f"{path} calls code outside its graphs, which is not checked: {names}.")
    return ModelRequirements(Runtime.PYTORCH, calls, notes)


def _find_graph_members(archive: zipfile.ZipFile) -> list[zipfile.ZipInfo]:
    members = [member for member in archive.infolist() if _GRAPH.fullmatch(member.filename)]
    if not members:
        raise UnreadableModelError(
            "contains no exported graph: save it with torch.export.save, "
            "not torch.save, torch.jit.save or AOTInductor"
        )
    # Only with these methods does zipfile stop decompressing at the declared size.
    if any(
        member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for member in members
    ):
        raise UnreadableModelError("is compressed by a method that PyTorch does not read")
    max_bytes = min(
        MAX_GRAPH_BYTES, MAX_COMPRESSION_RATIO * sum(member.compress_size for member in members)
    )
    if sum(member.file_size for member in members) > max_bytes:
        raise UnreadableModelError(
            f"is too large: its graphs may decompress to at most {MAX_GRAPH_BYTES >> 20} MB, "
            f"and to {MAX_COMPRESSION_RATIO} times their compressed size"
        )
    return members


def _read_targets(document: bytes) -> set[str]:
    """Return the node targets and the operator arguments in `document`, including subgraphs."""
    try:
        check_bounds(document)
    except JsonError as error:
        raise UnreadableModelError(f"has a graph that cannot be read: {error}") from None
    targets = set()

    def visit_object(fields: dict[str, Any]) -> bool:
        """Collect the target in `fields`, and return whether the object contains a graph."""
        target = fields.get("target") if "inputs" in fields else fields.get("as_operator")
        if isinstance(target, str):
            targets.add(target)
        return "nodes" in fields or True in (fields.get("graph"), fields.get("graph_module"))

    if json.loads(document, object_hook=visit_object) is not True:
        raise UnreadableModelError("contains JSON that is not an exported program")
    return targets


def _find_operator(target: str) -> str | None:
    """Return the `ns::name[.overload]` of the dispatcher operator that `target` calls, if any."""
    if parts := _OPERATOR.fullmatch(target):
        return f"{parts[1]}::{parts[2]}.{parts[3]}".removesuffix(".default")
    return _WRAPPED_OPERATORS.get(target)
