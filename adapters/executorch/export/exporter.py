"""Import ExecuTorch's exporter, and remove repeated work from each of its runs."""

import importlib
import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any
from unittest.mock import patch

import torch

from opconform.adapters.executorch.package import Package
from opconform.adapters.executorch.sources.declarations import read_package_declarations
from opconform.fuzz.workers.collection import disable_collection

INSTALL_COMMAND = (
    "pip install --no-deps executorch flatbuffers ruamel.yaml ruamel.yaml.clib tabulate"
)


@cache
def find_exporter_problem() -> str | None:
    """Import the exporter. Return None, or the reason that it cannot be imported."""
    try:
        with suppress_diagnostics(), disable_collection():
            importlib.import_module("executorch.exir")
    except Exception as error:  # beside another release of torch, it can raise anything
        cause = f"{type(error).__name__}: {get_first_line(error)}"
        return f"ExecuTorch's exporter cannot be imported ({cause}); it needs `{INSTALL_COMMAND}`"
    _define_out_variants()
    return None


def get_first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0].strip() or type(error).__name__


@contextmanager
def suppress_diagnostics() -> Iterator[None]:
    """Discard the exporter's warnings and log records, which include tracebacks."""
    disabled_level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(disabled_level)


@contextmanager
def skip_repeated_work(function: Any) -> Iterator[None]:
    """Speed up an export of `function`, without changing the program that it produces.

    For any graph, `run_decompositions` lists the composite operators once for each namespace, and
    then re-registers about 1,000 of them. That is two thirds of the time for one operator.
    """
    replacements: dict[str, Callable[[Any], Any]] = {
        "torch._export.utils._materialize_cpp_cia_ops": _make_memoized,
        "torch._export.utils._check_valid_to_preserve": _make_memoized,
        "torch.export.exported_program._override_composite_implicit_decomp": (
            lambda override: lambda table: override(_drop_default_entries(table, function))
        ),
    }
    with ExitStack() as stack:
        for name, wrap in replacements.items():
            module_name, _, attribute = name.rpartition(".")
            module = importlib.import_module(module_name)
            if original := getattr(module, attribute, None):  # private, so a release may lack it
                stack.enter_context(patch.object(module, attribute, wrap(original)))
        yield


@cache
def _make_memoized(function: Callable[..., Any]) -> Callable[..., Any]:
    return cache(function)


def _drop_default_entries(table: dict[Any, Any], function: Any) -> dict[Any, Any]:
    """Keep `function`, and the operators that `table` does not map to their own composite."""
    composite_key = torch._C.DispatchKey.CompositeImplicitAutograd
    return {
        operator: decomposition
        for operator, decomposition in table.items()
        if operator is function
        or not (
            decomposition is operator.py_kernels.get(composite_key)
            or getattr(decomposition, "keywords", {}).get("kernel") is operator
        )
    }


def _define_out_variants() -> None:
    """Define the schemas of the wheel's quantized kernels, which the exporter looks up in torch.

    Users get them from `import executorch.kernels.quantized`, which would also register kernels.
    """
    for name, schema in read_package_declarations(Package.locate(None).root).items():
        namespace, _, local_name = name.partition("::")
        base_name, _, overload = local_name.partition(".")
        packet = getattr(getattr(torch.ops, namespace), base_name, None)
        if namespace != "aten" and packet is not None and not hasattr(packet, overload):
            _get_library(namespace).define(schema.removeprefix(f"{namespace}::"))


@cache
def _get_library(namespace: str) -> Any:
    """Return a library that lives as long as the process, as its definitions must."""
    return torch.library.Library(namespace, "FRAGMENT")
