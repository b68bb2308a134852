"""The exchanges that the DLPack rules check. Each returns a label for what it reached.

`runtime` has the methods of `DLPackTarget`. Reproducers copy these definitions.
"""

import gc
import struct
import traceback
from collections.abc import Callable, Sequence
from typing import Any

from opconform.conformance.tensor.dlpack.producer import Producer
from opconform.reference_impl.tensor.dlpack_abi import (
    CPU_DEVICE,
    IS_COPIED,
    READ_ONLY,
    USED_NAMES,
    ManagedTensor,
    get_capsule_name,
    list_element_addresses,
    read_elements,
)

ACCEPTED = "accepted"
REJECTED = "rejected"
SHARED = "shared"
COPIED = "copied"
# The `struct` formats of the dtypes whose values are compared, by (code, bits, lanes).
VALUE_FORMATS: dict[tuple[int, ...], str] = {
    **{(0, 8 * struct.calcsize(code), 1): code for code in ("b", "h", "i", "q")},
    **{(1, 8 * struct.calcsize(code), 1): code for code in ("B", "H", "I", "Q")},
    **{(2, 8 * struct.calcsize(code), 1): code for code in ("e", "f", "d")},
    (6, 8, 1): "?",
}


class RejectionError(Exception):
    """The runtime raised an exception."""


class ViolationError(AssertionError):
    """Its arguments are the aspect, the expected value and the actual value."""

    def __str__(self) -> str:
        return "expected {1}, got {2}".format(*self.args)


def assert_equal(aspect: str, expected: object, actual: object) -> None:
    if expected != actual:
        raise ViolationError(aspect, f"{aspect}: {expected}", f"{aspect}: {actual}")


def call_runtime(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    try:
        return function(*arguments, **keywords)
    except (MemoryError, RecursionError):
        raise
    except (NameError, AttributeError, ImportError, SystemError) as error:
        frames = traceback.extract_tb(error.__traceback__)[1:]
        files = {frame.filename for frame in frames if frame.name != "__getattr__"}
        if len(files) == 1 and not isinstance(error, SystemError):
            raise  # from the adapter's own file
        raise ViolationError("internal error", "a result or a rejection", repr(error)) from error
    except Exception as error:
        description = f"{type(error).__name__}: {error}"
    # Outside the handler, so that no traceback keeps the runtime's objects alive.
    raise RejectionError(description)


def request_export(runtime: Any, tensor: Any, **keywords: Any) -> ManagedTensor:
    capsule = call_runtime(runtime.export_dlpack, tensor, **keywords)
    assert_equal("type of the export", "PyCapsule", type(capsule).__name__)
    name = get_capsule_name(capsule)
    if name not in USED_NAMES:
        raise ViolationError("capsule name", "a capsule named dltensor or dltensor_versioned", name)
    return ManagedTensor(capsule, name)


def export_tensor(runtime: Any, tensor: Any) -> ManagedTensor:
    """Request a versioned capsule, and else a legacy one."""
    try:
        return request_export(runtime, tensor, max_version=(1, 0))
    except RejectionError:
        return request_export(runtime, tensor)


def is_shared(producer: Producer, export: ManagedTensor) -> bool:
    return producer.contains_address(export.data + export.byte_offset)


def assert_same_tensor(producer: Producer, export: ManagedTensor) -> None:
    """Compare device, dtype, sizes and elements. A copy may have any layout."""
    assert_equal("device", producer.device, export.device)
    dtype, sizes = producer.dtype, producer.sizes
    if dtype[2] > 1 and export.sizes == (*sizes, dtype[2]):
        dtype, sizes = (*dtype[:2], 1), export.sizes  # the lanes have become a dim
    assert_equal("dtype (code, bits, lanes)", dtype, export.dtype)
    assert_equal("sizes", sizes, export.sizes)
    if producer.storage != producer.contents:
        raise ViolationError(
            "the producer's memory", "no write to the producer's memory", "a write"
        )
    first_address = producer.data + producer.byte_offset
    if 0 in sizes or (first_address, producer.strides) == (
        export.data + export.byte_offset,
        export.strides,
    ):
        return
    if not export.data:
        raise ViolationError("data pointer", "a data pointer", "NULL")
    if is_shared(producer, export) and sizes == producer.sizes:
        expected, actual = (
            [address - producer.data for address in list_element_addresses(tensor)]
            for tensor in (producer, export)
        )
        assert_equal("byte offsets of the elements", expected, actual)
    elif dtype[1] * dtype[2] % 8 == 0:
        assert_equal("elements", read_elements(producer).hex(), read_elements(export).hex())


def check_round_trip(runtime: Any, producer: Producer) -> str:
    tensor = call_runtime(runtime.import_dlpack, producer)
    assert_same_tensor(producer, export_tensor(runtime, tensor))
    return ACCEPTED


def check_values(runtime: Any, producer: Producer) -> str:
    value_format = VALUE_FORMATS[producer.dtype]
    expected: Any = [
        value for (value,) in struct.iter_unpack(value_format, read_elements(producer))
    ]
    for size in reversed(producer.sizes):
        expected = [expected[start : start + size] for start in range(0, len(expected), size)]
    actual = call_runtime(runtime.read_values, call_runtime(runtime.import_dlpack, producer))
    assert_equal("values", expected[0], actual.tolist() if hasattr(actual, "tolist") else actual)
    return ACCEPTED


def check_major_version(runtime: Any, producer: Producer) -> str:
    call_runtime(runtime.import_dlpack, producer)
    raise ViolationError("unknown major version", "a rejection", "a tensor")


def check_device(runtime: Any, producer: Producer) -> str:
    tensor = call_runtime(runtime.import_dlpack, producer)
    assert_equal("device", producer.device, export_tensor(runtime, tensor).device)
    return ACCEPTED


def check_flags(runtime: Any, producer: Producer) -> str:
    tensor = call_runtime(runtime.import_dlpack, producer)
    export = export_tensor(runtime, tensor)
    assert_same_tensor(producer, export)
    if export.flags & IS_COPIED and is_shared(producer, export):
        raise ViolationError("IS_COPIED flag of shared memory", "no IS_COPIED flag", "the flag")
    return ACCEPTED


def check_read_only_export(runtime: Any, producer: Producer, keywords: dict[str, Any]) -> str:
    export = request_export(runtime, call_runtime(runtime.import_dlpack, producer), **keywords)
    if is_shared(producer, export) and not export.flags & READ_ONLY:
        capsule_kind = "versioned" if export.version else "legacy"
        aspect = f"{capsule_kind} export of read-only memory"
        raise ViolationError(aspect, "the READ_ONLY flag, a copy or a rejection", "a writable view")
    return ACCEPTED


def check_shared_memory(runtime: Any, producer: Producer, must_share: bool) -> str:
    tensor = call_runtime(runtime.import_dlpack, producer)
    if is_shared(producer, export := export_tensor(runtime, tensor)):
        return SHARED
    if must_share:
        raise ViolationError("memory", "a view of the producer's memory", "a copy")
    assert_same_tensor(producer, export)
    return COPIED


def check_export_copy(runtime: Any, producer: Producer, keywords: dict[str, Any]) -> str:
    tensor = call_runtime(runtime.import_dlpack, producer)
    first, second = [request_export(runtime, tensor, **keywords) for _ in range(2)]
    assert_same_tensor(producer, first)
    is_copy = first.data + first.byte_offset != second.data + second.byte_offset
    if keywords.get("copy") is not None:
        assert_equal("whether the export is a copy", keywords["copy"], is_copy)
    if first.version:
        assert_equal("IS_COPIED flag", is_copy, bool(first.flags & IS_COPIED))
    return ACCEPTED


def check_export_capsule(runtime: Any, producer: Producer, keywords: dict[str, Any]) -> str:
    tensor = call_runtime(runtime.import_dlpack, producer)
    export = request_export(runtime, tensor, **keywords)
    if export.version:
        if not keywords.get("max_version"):
            raise ViolationError(
                "capsule without max_version", "a legacy capsule", "a versioned one"
            )
        assert_equal("major version", 1, export.version[0])
        if export.version >= (1, 2) and export.sizes and export.strides is None:
            raise ViolationError("strides from version 1.2", "a strides array", "NULL")
    assert_equal("device", keywords.get("dl_device", CPU_DEVICE), export.device)
    if hasattr(tensor, "__dlpack_device__") and "dl_device" not in keywords:
        device = tuple(call_runtime(tensor.__dlpack_device__))
        assert_equal("__dlpack_device__", export.device, device)
    return ACCEPTED


def assert_not_deleted(producer: Producer, holder: str) -> None:
    if all(allocation.count_deletions() for allocation in producer.allocations):
        aspect = f"deleter while {holder} uses the memory"
        raise ViolationError(aspect, f"no call of the {aspect}", "a call")


def assert_deleted_once(runtime: Any, producer: Producer) -> None:
    for allocation in producer.allocations:
        if not allocation.count_deletions():
            gc.collect()
        if not (count := allocation.count_deletions()):
            raise ViolationError("leak", "1 call of the deleter", "none")
        assert_equal("calls of the deleter", 1, count)


def check_deleter(runtime: Any, producer: Producer) -> str:
    tensor = call_runtime(runtime.import_dlpack, producer)
    was_deleted = all(allocation.count_deletions() for allocation in producer.allocations)
    # A runtime that has copied the elements may call the deleter at once.
    can_export = getattr(runtime, "export_dlpack", None)
    if was_deleted and can_export and is_shared(producer, export_tensor(runtime, tensor)):
        assert_not_deleted(producer, "the tensor")
    del tensor
    if producer.has_deleter:
        assert_deleted_once(runtime, producer)
    return ACCEPTED


def check_deleter_after_rejection(runtime: Any, producer: Producer) -> str:
    label = ACCEPTED
    try:
        call_runtime(runtime.import_dlpack, producer)
    except RejectionError:
        label = REJECTED
    assert_deleted_once(runtime, producer)
    return label


def check_export_lifetime(runtime: Any, producer: Producer, consumed: Sequence[bool]) -> str:
    """Export once for each of `consumed`, which says whether that capsule is then consumed."""
    tensor = call_runtime(runtime.import_dlpack, producer)
    exports = [export_tensor(runtime, tensor) for _ in consumed]
    del tensor
    for export, is_consumed in zip(exports, consumed, strict=True):
        if is_consumed:
            export.consume_capsule()
        if is_shared(producer, export):
            assert_not_deleted(producer, "an export")
        assert_same_tensor(producer, export)
        if is_consumed:
            export.call_deleter()
        export.capsule = None
    assert_deleted_once(runtime, producer)
    return ACCEPTED


class ReplayedProducer:
    """Returns the capsule of `allocation` again."""

    def __init__(self, allocation: Any) -> None:
        self.allocation = allocation

    def __dlpack_device__(self) -> tuple[int, int]:
        return CPU_DEVICE

    def __dlpack__(self, **keywords: Any) -> Any:
        return self.allocation.capsule


def check_consumed_capsule(runtime: Any, producer: Producer) -> str:
    tensors = [call_runtime(runtime.import_dlpack, producer)]
    allocation = producer.allocations[-1]
    name = get_capsule_name(allocation.capsule)
    if name == allocation.name and not is_shared(producer, export_tensor(runtime, tensors[0])):
        return COPIED  # the capsule has kept ownership
    assert_equal("name of the consumed capsule", USED_NAMES[allocation.name], name)
    try:
        tensors.append(call_runtime(runtime.import_dlpack, ReplayedProducer(allocation)))
    except RejectionError:
        return ACCEPTED
    raise ViolationError(
        "second import of a capsule", "a rejection of the used capsule", "a tensor"
    )
