"""The protocols that an adapter may implement, and the types of their arguments and results."""

from opconform.conformance.allowlist.contract import Allowlists, ListFiles
from opconform.conformance.dispatch.concurrent_checks import ThreadSafeTarget
from opconform.conformance.dispatch.contract import DispatchTarget
from opconform.conformance.dispatch.function_contract import (
    FunctionArguments,
    FunctionRegistryTarget,
)
from opconform.conformance.dispatch.kernel_keys import KernelKeyTarget
from opconform.conformance.ops.contract import (
    REDZONE_BYTES,
    BackwardConfig,
    BackwardResult,
    CallInputs,
    CoverageTrace,
    Differentiation,
    ExecutionConfig,
    ExecutionResult,
    Gradients,
    GuardedBuffer,
    OperatorBackend,
    OutputValue,
    Rejection,
)
from opconform.conformance.opset.contract import BuiltInSchemas, Kernels, Registering
from opconform.conformance.schema.contract import SchemaTarget
from opconform.conformance.tensor.contract import (
    TensorArithmetic,
    TensorAssertions,
    TensorChecks,
    TensorStorage,
    TensorTypes,
)
from opconform.conformance.tensor.dlpack.contract import DLPackTarget
from opconform.fuzz.generators.allowlist.list_files import KernelName
from opconform.fuzz.generators.dispatch.function_steps import RegistryFunction
from opconform.fuzz.generators.dispatch.kernel_keys import KeyedKernel, Lookup
from opconform.fuzz.generators.dispatch.steps import Kernel
from opconform.fuzz.generators.opset.kernel_ranges import RangedKernel
from opconform.fuzz.generators.opset.opsets import Opset, Request, Version
from opconform.fuzz.generators.schema.signatures import PythonKernel
from opconform.fuzz.operators.calls import (
    Call,
    Constant,
    Fill,
    Layout,
    LayoutKind,
    Operand,
    OperatorParameter,
    OperatorSchema,
    Slot,
)
from opconform.reference_impl import Build, Tensor

__all__ = [
    "REDZONE_BYTES",
    "Allowlists",
    "BackwardConfig",
    "BackwardResult",
    "Build",
    "BuiltInSchemas",
    "Call",
    "CallInputs",
    "Constant",
    "CoverageTrace",
    "DLPackTarget",
    "Differentiation",
    "DispatchTarget",
    "ExecutionConfig",
    "ExecutionResult",
    "Fill",
    "FunctionArguments",
    "FunctionRegistryTarget",
    "Gradients",
    "GuardedBuffer",
    "Kernel",
    "KernelKeyTarget",
    "KernelName",
    "Kernels",
    "KeyedKernel",
    "Layout",
    "LayoutKind",
    "ListFiles",
    "Lookup",
    "Operand",
    "OperatorBackend",
    "OperatorParameter",
    "OperatorSchema",
    "Opset",
    "OutputValue",
    "PythonKernel",
    "RangedKernel",
    "Registering",
    "RegistryFunction",
    "Rejection",
    "Request",
    "SchemaTarget",
    "Slot",
    "Tensor",
    "TensorArithmetic",
    "TensorAssertions",
    "TensorChecks",
    "TensorStorage",
    "TensorTypes",
    "ThreadSafeTarget",
    "Version",
]
