"""The reference implementation of schemas, dispatch, tensor checks, opsets and allowlists.

Imports in this package are relative, so that a modified copy can be loaded under another package
name and tested as a target.
"""

from . import allowlist
from .allowlist import Build
from .dispatch.dialect import DispatchDialect
from .dispatch.dispatcher import Dispatcher, RegisteredOperator
from .dispatch.function_registry import FunctionRegistry
from .dispatch.kernel_table import KernelTable
from .dispatch.kernels import FALLTHROUGH, Boxed
from .dispatch.registrar import Registrar
from .dispatch.table import DispatchChoice, DispatchTable
from .errors import (
    AbortError,
    BuildError,
    CallError,
    OpsetError,
    ParseError,
    RefusalError,
    RegistrationError,
    SchemaError,
    TensorError,
)
from .keys import KeySet
from .oplists.reduced_config import parse_reduced_config
from .oplists.selected_operators import parse_selected_operators
from .opset.dialect import OpsetDialect
from .opset.imports import bind_node
from .opset.kernels import KernelRegistry
from .opset.manager import Resolution, SchemaManager
from .opset.schemas import OpSchema, SchemaRegistry, SchemaTable
from .schema.inference import infer_schema
from .schema.matching import SignatureDifference, first_difference
from .schema.model import Alias, Argument, Schema, Type
from .schema.parser import parse_schema
from .tensor import indexing, types, views
from .tensor.checks import Checks
from .tensor.dialect import TensorDialect
from .tensor.dlpack import import_dlpack
from .tensor.dtypes import DTYPES
from .tensor.grouping import take_tensors, take_tensors_within
from .tensor.model import Tensor
from .tensor.scalars import extract_scalar
from .tensor.storage import MutableTensor, count_bytes
from .tensor.verdict import KernelContext, Verdict

__all__ = [
    "DTYPES",
    "FALLTHROUGH",
    "AbortError",
    "Alias",
    "Argument",
    "Boxed",
    "Build",
    "BuildError",
    "CallError",
    "Checks",
    "DispatchChoice",
    "DispatchDialect",
    "DispatchTable",
    "Dispatcher",
    "FunctionRegistry",
    "KernelContext",
    "KernelRegistry",
    "KernelTable",
    "KeySet",
    "MutableTensor",
    "OpSchema",
    "OpsetDialect",
    "OpsetError",
    "ParseError",
    "RefusalError",
    "RegisteredOperator",
    "Registrar",
    "RegistrationError",
    "Resolution",
    "Schema",
    "SchemaError",
    "SchemaManager",
    "SchemaRegistry",
    "SchemaTable",
    "SignatureDifference",
    "Tensor",
    "TensorDialect",
    "TensorError",
    "Type",
    "Verdict",
    "allowlist",
    "bind_node",
    "count_bytes",
    "extract_scalar",
    "first_difference",
    "import_dlpack",
    "indexing",
    "infer_schema",
    "parse_reduced_config",
    "parse_schema",
    "parse_selected_operators",
    "take_tensors",
    "take_tensors_within",
    "types",
    "views",
]
