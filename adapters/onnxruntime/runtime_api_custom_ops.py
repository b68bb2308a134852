"""Custom operators through ONNX Runtime's C API, with no compiler. Reproducers copy this."""

import ctypes
import functools
from pathlib import Path
from typing import Any

import onnx
import onnxruntime as ort

from opconform.adapters.onnx.runtime_api import make_single_node_model
from opconform.adapters.onnxruntime.runtime_api import REJECTION_ERRORS as REJECTION_ERRORS
from opconform.adapters.onnxruntime.runtime_api import get_element_type

WORD = ctypes.c_void_p
API_VERSION = 17  # the first API version whose custom operators have version ranges
API_FUNCTION_INDICES = {
    "GetErrorMessage": 2,
    "CreateEnv": 3,
    "CreateSessionFromArray": 8,
    "CreateSessionOptions": 10,
    "SetSessionGraphOptimizationLevel": 23,
    "SetIntraOpNumThreads": 24,
    "CreateCustomOpDomain": 26,
    "CustomOpDomain_Add": 27,
    "AddCustomOpDomain": 28,
    "ReleaseStatus": 93,
    "ReleaseSession": 95,
    "ReleaseSessionOptions": 100,
    "ReleaseCustomOpDomain": 101,
}
CUSTOM_OP_FIELD_COUNT = 32
kernels_by_address: dict[int, Any] = {}
instantiated_addresses: list[int] = []


@functools.cache
def get_api_base() -> Any:
    """Return the OrtApiBase, as a pointer to the addresses of its two functions."""
    (path,) = Path(ort.__file__).parent.glob("capi/libonnxruntime.*")
    function = ctypes.CDLL(str(path)).OrtGetApiBase
    function.restype = ctypes.POINTER(WORD)
    return function()


@functools.cache
def get_api_function(name: str, argument_count: int) -> Any:
    """Return the OrtApi function `name`, declared with `argument_count` pointer-sized arguments."""
    get_api = ctypes.CFUNCTYPE(ctypes.POINTER(WORD), ctypes.c_uint32)(get_api_base()[0])
    address = get_api(API_VERSION)[API_FUNCTION_INDICES[name]]
    return ctypes.CFUNCTYPE(WORD, *[WORD] * argument_count)(address)


def call_api(name: str, *arguments: Any) -> None:
    """Call the OrtApi function `name`, and raise `RuntimeError` if it returns an error status."""
    status = get_api_function(name, len(arguments))(*arguments)
    if status and not name.startswith("Release"):  # these return void
        message = ctypes.string_at(get_api_function("GetErrorMessage", 1)(status))
        call_api("ReleaseStatus", status)
        raise RuntimeError(message.decode(errors="replace"))


def create_object(name: str, *arguments: Any) -> Any:
    """Call the OrtApi function `name`, and return the handle in its output parameter."""
    handle = WORD()
    call_api(name, *arguments, ctypes.byref(handle))
    return handle


def create_kernel(address: int) -> int:
    """Record that the operator at `address` was chosen, and return a dummy kernel pointer."""
    instantiated_addresses.append(address)
    return 1


def get_operand_type(address: int) -> Any:
    return get_element_type(kernels_by_address[address][2] or "undefined")


@functools.cache
def create_shared_state() -> Any:
    """Return the OrtEnv, the fields of an OrtCustomOp after `version`, and their callbacks.

    The callbacks are returned only so that the cache keeps them alive.
    """
    name = ctypes.create_string_buffer(b"Foo")
    functions_by_index = {
        1: create_kernel,  # CreateKernel
        2: lambda address: ctypes.addressof(name),  # GetName
        4: get_operand_type,  # GetInputType
        5: lambda address: 1,  # GetInputTypeCount
        6: get_operand_type,  # GetOutputType
        7: lambda address: 1,  # GetOutputTypeCount
        20: lambda address: kernels_by_address[address][0],  # GetStartVersion
        21: lambda address: kernels_by_address[address][1] or 2**31 - 1,  # GetEndVersion
    }
    # The provider, the characteristics and the memory type are the defaults, which are all 0.
    functions_by_index |= dict.fromkeys((3, 8, 9, 10, 11, 12), lambda address: 0)
    callback_type = ctypes.CFUNCTYPE(WORD, WORD)
    callbacks = {index: callback_type(function) for index, function in functions_by_index.items()}
    fields = [
        ctypes.cast(callbacks.get(index, WORD()), WORD) for index in range(1, CUSTOM_OP_FIELD_COUNT)
    ]
    return create_object("CreateEnv", 4, b"test"), fields, callbacks


def choose_kernel(kernels: Any, opset: int, dtype: str) -> int | None:
    """Return the index of the kernel that a node of `opset` and `dtype` gets, or None.

    Each of `kernels` is (first version, last version or None, type or None).
    """
    environment, fields, _ = create_shared_state()
    custom_ops = [(WORD * CUSTOM_OP_FIELD_COUNT)(API_VERSION, *fields) for _ in kernels]
    addresses = [ctypes.addressof(custom_op) for custom_op in custom_ops]
    kernels_by_address.clear()
    kernels_by_address.update(zip(addresses, kernels, strict=True))
    instantiated_addresses.clear()
    node = onnx.NodeProto(op_type="Foo", domain="test", input=["x"], output=["y"])
    input_type = onnx.helper.make_tensor_type_proto(get_element_type(dtype), [1])
    model = make_single_node_model([("test", opset)], node, [input_type]).SerializeToString()
    options = create_object("CreateSessionOptions")
    domain = create_object("CreateCustomOpDomain", b"test")
    try:
        call_api("SetSessionGraphOptimizationLevel", options, 0)
        call_api("SetIntraOpNumThreads", options, 1)
        for custom_op in custom_ops:
            call_api("CustomOpDomain_Add", domain, custom_op)
        call_api("AddCustomOpDomain", options, domain)
        session = create_object("CreateSessionFromArray", environment, model, len(model), options)
        call_api("ReleaseSession", session)
    except RuntimeError as error:
        if "Failed to add kernel" in str(error):
            raise
    finally:
        call_api("ReleaseSessionOptions", options)
        call_api("ReleaseCustomOpDomain", domain)
    return addresses.index(instantiated_addresses[0]) if instantiated_addresses else None
