"""The adapter for the installed PyTorch: its schema parser, `torch.library` and dispatcher."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import msgspec
import torch
import torch.fx.operator_schemas  # or else torch.library imports it in every worker

from opconform.adapters import native
from opconform.adapters.dlpack import write_dlpack_reproducer
from opconform.adapters.releases import strip_build_tag
from opconform.adapters.torch import runtime_api, sample_tensors
from opconform.adapters.torch.allowlists import (
    ALLOWLIST_METHODS,
    TorchAllowlists,
    build_every_configuration,
    write_allowlist_reproducer,
)
from opconform.adapters.torch.concurrent_reproducers import write_concurrent_reproducer
from opconform.adapters.torch.dlpack import TorchDLPack
from opconform.adapters.torch.functions import (
    SCHEMA_SYNTAX_PATTERN,
    TorchFunctions,
    write_function_reproducer,
)
from opconform.adapters.torch.rejections import call_runtime
from opconform.adapters.torch.reproducers import write_reproducer, write_tensor_check_reproducer
from opconform.adapters.torch.tensor_checks import (
    GROUPING_METHODS,
    TorchTensorChecks,
    load_grouping_shim,
)
from opconform.conformance.call_checks import (
    MethodCallCheck,
    SupportsCallChecks,
    expand_to_call_checks,
)
from opconform.conformance.dispatch.concurrent_checks import ConcurrentCheck
from opconform.conformance.dispatch.contract import (
    Called,
    DispatchReason,
    Undo,
    convert_to_result_list,
)
from opconform.conformance.dispatch.function_checks import FunctionProgramCheck
from opconform.conformance.schema.contract import Fields, SchemaDialect
from opconform.fuzz.generators.dispatch.steps import Kernel, Value
from opconform.fuzz.generators.dispatch.values import decode_value, encode_value
from opconform.fuzz.generators.schema.signatures import PythonKernel
from opconform.fuzz.rule import Check
from opconform.reference_impl import DispatchDialect
from opconform.reference_impl.keys import AUTOGRAD_KEYS
from opconform.reference_impl.schema.matching import Aspect

_SHIM_METHODS = ("compare", "register_boxed", "register_typed", "register_legacy")
_PRIVATE_AUTOGRAD_KEY = "AutogradPrivateUse1"

# The threads of an OpenMP pool do not exist after a fork, so workers would block on them.
torch.set_num_threads(1)
sample_tensors.make_all_tensors()


@cache
def _load_shim() -> runtime_api.Shim:
    source = Path(__file__).with_name("shim.cpp")
    return runtime_api.Shim(native.build_shared_library(source, runtime_api.get_shim_flags()))


def _parse_fields(text: str) -> Fields:
    return msgspec.convert(
        runtime_api.get_schema_fields(call_runtime(torch._C.parse_schema, text)), Fields
    )


class TorchTarget(TorchTensorChecks, TorchDLPack, TorchAllowlists, TorchFunctions):
    name = "torch"
    version = strip_build_tag(str(torch.__version__))
    schema_dialect = SchemaDialect(python_int="SymInt")
    dispatch_dialect = DispatchDialect(
        meta_after_implicit=False,
        explicit_disables_implicit=True,
        reserved_fallbacks=AUTOGRAD_KEYS | {"Meta", "BackendSelect"},
        overridable_fallbacks=frozenset({_PRIVATE_AUTOGRAD_KEY}),
        calls_are_synchronized=False,
        int_serves_int_likes=False,
        legacy_warns=False,
        reserved_name_pattern=SCHEMA_SYNTAX_PATTERN,
        handles_keep_function=False,
    )
    is_thread_safe = True
    # Older releases have no built-in fallback for the key, so they reject most calls that have it.
    has_private_use_keys = torch._C._dispatch_has_backend_fallback(
        torch._C.DispatchKey.AutogradPrivateUse1
    )

    def __init__(self) -> None:
        TorchFunctions.__init__(self)
        self._pending_undos: list[Undo] = []
        self._program_count = 0

    def lacks(self, method: str) -> str | None:
        if method == "convolves" and not torch._nnpack_available():
            return "NNPACK is not in this build, or does not run on this processor"
        if method not in _SHIM_METHODS + GROUPING_METHODS + ALLOWLIST_METHODS:
            return None
        if not native.find_compiler():
            return native.NO_COMPILER_MESSAGE
        if method in ALLOWLIST_METHODS:
            build_every_configuration()
        elif method in GROUPING_METHODS:
            load_grouping_shim()
        else:
            _load_shim()
        return None

    def raised_by_runtime(self, error: Exception) -> bool:
        return isinstance(error, SystemError)  # the bindings violated CPython's C API contract

    def repro(self, checks: Sequence[Check], what: str) -> str:
        if isinstance(checks[-1], MethodCallCheck) and checks[-1].method in ALLOWLIST_METHODS:
            return write_allowlist_reproducer(checks[-1])
        if isinstance(checks[-1], FunctionProgramCheck):
            return write_function_reproducer(checks[-1], what, self) if len(checks) == 1 else ""
        if isinstance(checks[-1], ConcurrentCheck):
            return write_concurrent_reproducer(checks[-1], what) if len(checks) == 1 else ""
        if isinstance(checks[-1], SupportsCallChecks):
            return write_tensor_check_reproducer(expand_to_call_checks(checks, self))
        return write_dlpack_reproducer(checks, self) or write_reproducer(checks, what)

    def parse(self, text: str) -> Fields:
        return _parse_fields(text)

    def parse_definition(self, text: str) -> Fields:
        call_runtime(torch._C.parse_schema, text, allow_typevars=False)
        return _parse_fields(text)

    def reprint(self, text: str) -> str:
        return call_runtime(lambda: str(torch._C.parse_schema(text)))

    def locate_error(self, text: str) -> int | None:
        return runtime_api.find_error_column(text)

    def infer(self, kernel: PythonKernel) -> Fields:
        function = kernel.build(torch.Tensor)
        options = {"mutates_args": kernel.mutated, "op_name": "f"}
        return _parse_fields(call_runtime(torch.library.infer_schema, function, **options))

    def compare(self, declared: str, kernel: str) -> tuple[Aspect, int | None] | None:
        difference: tuple[Aspect, int | None] | None = call_runtime(
            _load_shim().find_difference, declared, kernel
        )
        return difference

    def define(self, schema: str) -> Undo:
        namespace, _, local_schema = self._prefix_namespace(schema).partition("::")
        return self._register_in_library(namespace, lambda library: library.define(local_schema))

    def register(self, operator: str, key: str, kernel: Kernel) -> Undo:
        operator = self._prefix_namespace(operator)
        namespace, _, name = operator.partition("::")
        function = _build_kernel(kernel, operator)
        # In older releases, allow_override defaults to False.
        options = {"with_keyset": kernel.action == "redispatch", "allow_override": True}
        return self._register_in_library(
            namespace, lambda library: library.impl(name, function, key, **options)
        )

    def register_boxed(self, operator: str, key: str, kernel: Kernel) -> Undo:
        arguments = (
            self._prefix_namespace(operator),
            key,
            kernel.name,
            kernel.signature,
            kernel.returns,
        )
        return self._track_undo(call_runtime(_load_shim().register_boxed, *arguments))

    register_typed = register_boxed

    def register_fallback(self, key: str, kernel: Kernel) -> Undo:
        function = _build_kernel(kernel, None)
        with_keyset = kernel.action == "redispatch"
        if key == _PRIVATE_AUTOGRAD_KEY:
            self._pending_undos.append(_restore_private_autograd_fallback)
        return self._register_in_library(
            "_", lambda library: library.fallback(function, key, with_keyset=with_keyset)
        )

    def register_legacy(self, links: Sequence[tuple[str, str]]) -> Undo:
        prefixed_links = [(self._prefix_namespace(schema), function) for schema, function in links]
        return self._track_undo(call_runtime(_load_shim().register_legacy, prefixed_links))

    def find(self, operator: str) -> bool:
        return runtime_api.is_accepted(
            lambda: runtime_api.get_handle(self._prefix_namespace(operator))
        )

    def call(
        self, operator: str, arguments: Sequence[Value], keywords: Sequence[tuple[str, Value]]
    ) -> Called:
        values = [decode_value(value, sample_tensors.make_tensor) for value in arguments]
        keyword_values = {
            name: decode_value(value, sample_tensors.make_tensor) for name, value in keywords
        }
        operator = self._prefix_namespace(operator)
        return _run_call(operator, lambda: _get_overload(operator)(*values, **keyword_values))

    def hold_operator(self, operator: str) -> Callable[[Sequence[Value]], Called]:
        operator = self._prefix_namespace(operator)
        overload = _get_overload(operator)
        return lambda values: _run_call(
            operator, lambda: overload(*decode_value([*values], sample_tensors.make_tensor))
        )

    def detach_owner(self, undo: Any) -> object:
        (destroy_library,) = undo.args
        self._pending_undos.remove(destroy_library)
        return destroy_library.__self__

    def call_boxed(self, operator: str, stack: Sequence[Value]) -> Called:
        values = [decode_value(value, sample_tensors.make_tensor) for value in stack]
        operator = self._prefix_namespace(operator)
        return _run_call(operator, lambda: runtime_api.call_boxed(operator, *values))

    def call_with_keys(self, operator: str, keys: Sequence[str]) -> Called:
        operator = self._prefix_namespace(operator)
        return _run_call(
            operator, lambda: runtime_api.call_with_keys(_get_overload(operator), keys)
        )

    def explain(self, operator: str, keys: Sequence[str]) -> list[DispatchReason]:
        return runtime_api.list_dispatch_reasons(self._prefix_namespace(operator), keys)

    def reset(self) -> None:
        while self._pending_undos:
            undo = self._pending_undos.pop()
            undo()
        self._program_count += 1

    def _prefix_namespace(self, name: str) -> str:
        """Give `name` a namespace unique to this program: the dispatcher cannot be reset."""
        return f"p{self._program_count}_{name}"

    def _register_in_library(self, namespace: str, register: Callable[[Any], object]) -> Undo:
        """Call `register` with a new library, so that the registration can be undone alone."""
        library = torch.library.Library(namespace, "IMPL" if namespace == "_" else "FRAGMENT")
        # The library outlives a rejected registration: destroying it would hide any leftover state.
        undo = self._track_undo(library._destroy)
        call_runtime(register, library)
        return undo

    def _track_undo(self, undo: Undo) -> Undo:
        """Schedule `undo` for `reset`, and return a function that runs it earlier."""
        self._pending_undos.append(undo)
        return partial(self._run_pending_undo, undo)

    def _run_pending_undo(self, undo: Undo) -> None:
        self._pending_undos.remove(undo)
        undo()


def _restore_private_autograd_fallback() -> None:
    """Replace the built-in fallback, which PyTorch loses when an override of it is released."""
    if not torch._C._dispatch_has_backend_fallback(torch._C.DispatchKey.AutogradPrivateUse1):
        _get_permanent_library().fallback(torch.library.fallthrough_kernel, _PRIVATE_AUTOGRAD_KEY)


@cache
def _get_permanent_library() -> Any:
    return torch.library.Library("_", "IMPL")


def _build_kernel(kernel: Kernel, operator: str | None) -> Any:
    """Return the Python callable for `kernel`. `operator` is None for a fallback."""
    if kernel.action == "fallthrough":
        return torch.library.fallthrough_kernel
    if kernel.action == "redispatch":
        function = runtime_api.make_redispatch_kernel(kernel.name, operator)
    elif kernel.returns and operator:
        function = runtime_api.make_echo_kernel(kernel.name, operator, kernel.returns)
    else:
        function = runtime_api.make_kernel(kernel.name)
    return runtime_api.Functor(function) if kernel.form == "functor" else function


def _get_overload(operator: str) -> Any:
    namespace, _, local_name = operator.partition("::")
    name, _, overload = local_name.partition(".")
    packet = getattr(getattr(torch.ops, namespace), name)
    return getattr(packet, overload or "default")


def _run_call(operator: str, call: Callable[[], Any]) -> Called:
    """Run `call`, and return the kernels that ran and the encoded results of `operator`."""
    kernels, return_value = runtime_api.record_call(call)
    if return_value is ...:
        return Called(kernels, None)
    try:
        result_count = len(runtime_api.get_handle(operator).schema().returns)
    except RuntimeError:  # the definition has been released, by another thread or before the call
        result_count = 0
    results = convert_to_result_list(return_value, result_count)
    return Called(kernels, encode_value(results, sample_tensors.describe_tensor))
