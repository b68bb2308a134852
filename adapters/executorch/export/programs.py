"""Export one operator call as an ExecuTorch program, as a user would export a model."""

import atexit
import gc
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch.utils import _pytree as pytree

from opconform.adapters.executorch.export import exporter
from opconform.adapters.executorch.export.exporter import find_exporter_problem

__all__ = [
    "ExportError",
    "Program",
    "collect_tensors",
    "export_call",
    "find_exporter_problem",
    "warm_up",
]


class ExportError(Exception):
    """The exporter rejected the call. The message is the first line of the cause."""


class Program(bytes):
    """The content of a .pte file."""

    required_setting = ""
    """The `EdgeCompileConfig(...)` that the export needed, or "" if the defaults sufficed."""


def warm_up() -> None:
    """Import the exporter and fill its caches, so that forked workers share that work.

    It does nothing if `find_exporter_problem` reports a problem.
    """
    if find_exporter_problem() is None:
        with suppress(ExportError):  # each later export reports the cause
            export_call(torch.ops.aten.add.Tensor, (torch.ones(2), torch.ones(2)), {})
        gc.freeze()
        atexit.register(gc.unfreeze)  # or Triton reports its frozen objects as leaks


def collect_tensors(args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[torch.Tensor]:
    """Return the tensors of a call, in the order of the inputs of its program."""
    leaves = pytree.tree_leaves((list(args), dict(kwargs)))
    return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]


def export_call(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Program:
    """Export a module that calls the functional overload `function`, and return its program.

    The tensors become inputs, and the other arguments constants. The settings are the defaults,
    unless only others give a program with the kernel of `function`: see `required_setting`. If
    none do, the result is the first program that was exported, with the kernels that replace it.
    """
    if problem := find_exporter_problem():
        raise ExportError(problem)
    with exporter.suppress_diagnostics(), exporter.skip_repeated_work(function):
        try:
            return _lower_graph(_trace_call(function, args, kwargs), function)
        except Exception as error:  # the exporter has no common exception type
            raise ExportError(_describe_cause(error)) from error


def _trace_call(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    leaves, structure = pytree.tree_flatten((list(args), dict(kwargs)))

    class SingleCall(torch.nn.Module):  # type: ignore[misc]
        def forward(self, *inputs: torch.Tensor) -> Any:
            remaining_inputs = iter(inputs)
            values = [
                next(remaining_inputs) if isinstance(leaf, torch.Tensor) else leaf
                for leaf in leaves
            ]
            positional, keywords = pytree.tree_unflatten(values, structure)
            return function(*positional, **keywords)

    # `detach` gives a tensor that is passed twice two identities, and so two inputs.
    inputs = tuple(tensor.detach() for tensor in collect_tensors(args, kwargs))
    return torch.export.export(SingleCall(), inputs)


def _lower_graph(graph: Any, function: Any) -> Program:
    """Lower `graph` with the first settings that keep the kernel of `function`."""
    from executorch.exir import EdgeCompileConfig, to_edge

    kernel_name = _find_kernel_name(function)
    programs: list[Program] = []
    errors: list[Exception] = []
    for settings in _list_settings(function):
        if not errors and "_check_ir_validity" in settings:
            continue  # the verifier has rejected nothing
        try:
            edge = to_edge(graph, compile_config=EdgeCompileConfig(**settings))
            lowered = edge.to_executorch()
        except Exception as error:
            errors.append(error)
            continue
        program = Program(lowered.buffer)
        program.required_setting = _format_settings(settings, function)
        operators = lowered.executorch_program.execution_plan[0].operators
        names = [f"{item.name}.{item.overload}".removesuffix(".") for item in operators]
        if kernel_name is None or kernel_name in names:
            return program
        programs.append(program)
    if programs:
        return programs[0]
    raise errors[0]


def _list_settings(function: Any) -> Iterator[dict[str, Any]]:
    """Yield the arguments of `EdgeCompileConfig` to try, starting with the defaults."""
    from executorch.exir.passes.dim_order_ops_registry import DimOrderOpsMap

    variants: list[dict[str, Any]] = [{}]
    if any(getattr(operator, "_op", None) is function for operator in DimOrderOpsMap):
        variants.append({"_skip_dim_order": True})
    elif function.namespace == "aten":
        variants.append({"preserve_ops": [function]})
    yield from variants
    for variant in variants:
        yield {**variant, "_check_ir_validity": False}


def _format_settings(settings: Mapping[str, Any], function: Any) -> str:
    arguments = [
        f"{name}=[torch.ops.{function}]" if isinstance(value, list) else f"{name}={value}"
        for name, value in settings.items()
    ]
    return f"EdgeCompileConfig({', '.join(arguments)})" if arguments else ""


def _find_kernel_name(function: Any) -> str | None:
    """Return the name of the out variant that the exporter selects for `function`, if any."""
    from executorch.exir.operator.convert import to_out_variant

    try:
        return str(to_out_variant(function)[0].name())
    except (AssertionError, RuntimeError):
        return None


def _describe_cause(error: BaseException) -> str:
    # The pass manager wraps an error in a bare Exception that names only the pass.
    while type(error) is Exception and error.__cause__:
        error = error.__cause__
    return exporter.get_first_line(error)
