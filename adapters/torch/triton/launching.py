"""The replacements for `JITFunction.run` and `Autotuner.run`."""

import contextlib
import copy
import functools
import itertools
import math
import operator
import sys
import traceback
import warnings
from collections.abc import Callable, Iterable
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import triton
from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime.autotuner import Autotuner
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITFunction

from opconform.adapters.torch.triton.arguments import convert_argument, has_device_tensor
from opconform.adapters.torch.triton.compilation import find_compilation_error, list_option_names
from opconform.adapters.torch.triton.execution import Coordinates, Launch, running_launches
from opconform.adapters.torch.triton.frontend import KernelFunction, translate
from opconform.adapters.torch.triton.language import DeviceAssertionError
from opconform.adapters.torch.triton.monitor import (
    LaunchMonitor,
    UnsupportedKernelError,
    active_monitors,
)
from opconform.adapters.torch.triton.tiles import MisalignedDescriptorError
from opconform.conformance.ops.kernel_errors import INTERPRETER_LIMIT

_MAX_GRID = (2**31 - 1, 65_535, 65_535)
_MAX_PROGRAMS = 1 << 18
_MAX_REPLAYS = 4

# The compiler's decision, by the kernel and by what the interpreter observed.
_compilation_errors: dict[Any, Exception | None] = {}


class _LaunchedKernel:
    """What a launch returns in place of a `CompiledKernel`."""

    n_regs, n_spills = 32, 0

    def __init__(self, kernel: Any, arguments: dict[str, Any], options: dict[str, Any]) -> None:
        self._kernel, self._arguments = kernel, arguments
        self.name = kernel.__name__
        self.metadata = SimpleNamespace(**{"shared": 1024, "num_warps": 4, **options})

    def _init_handles(self) -> None:
        return None

    def __getitem__(self, grid: Any) -> Callable[..., Any]:
        def launch_again(*args: Any, stream: Any = None) -> Any:
            arguments = self._arguments | dict(zip(self._arguments, args, strict=False))
            return self._kernel.run(grid=grid, warmup=False, **arguments)

        return launch_again


def _bind_arguments(
    kernel: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the arguments by parameter, in order, and the remaining keywords."""
    options = dict(kwargs)
    if len(args) > len(kernel.params):
        raise TypeError(f"{kernel.__name__} takes {len(kernel.params)} arguments, not {len(args)}")
    arguments = dict(zip(kernel.arg_names, args, strict=False))
    for parameter in kernel.params[len(args) :]:
        if parameter.name not in options and not parameter.has_default:
            raise TypeError(f"{kernel.__name__} is missing the argument {parameter.name}")
        arguments[parameter.name] = options.pop(parameter.name, parameter.default)
    for name in options.keys() - list_option_names():
        raise KeyError(f"{kernel.__name__} has an unknown or repeated keyword argument {name}")
    options["debug"] = options.get("debug", kernel.debug) or triton.knobs.runtime.debug
    return arguments, options


def _list_programs(launch: Launch) -> Iterable[Coordinates]:
    if launch.is_partial:
        axes: list[Any] = [sorted({0, size - 1}) for size in launch.grid]
        launch.definedness.has_skipped_code |= max(launch.grid) > 2
    elif math.prod(launch.grid) > _MAX_PROGRAMS:
        raise UnsupportedKernelError(f"its grid {launch.grid} has too many programs")
    else:
        axes = [range(size) for size in launch.grid]
    return ((x, y, z) for z, y, x in itertools.product(*reversed(axes)))


def _run_programs(launch: Launch, run_program: Callable[[], Any]) -> None:
    unordered_programs = set()
    for program, coordinates in enumerate(_list_programs(launch), 1):
        launch.monitor.send_heartbeat()
        launch.start_program(program, coordinates)
        run_program()
        if not launch.is_ordered:
            unordered_programs.add(program)
    # A load that precedes another program's store is a race only if the loaded value is used.
    histories = list(launch.histories.values())
    readers = {reader for history in histories for reader in history.list_overwritten_readers()}
    launch.is_replay = True
    for reader in sorted(readers & unordered_programs)[:_MAX_REPLAYS]:
        for history in histories:
            history.prepare_replay(reader)
        launch.start_program(reader, launch.get_coordinates(reader))
        with contextlib.suppress(UnsupportedKernelError, DeviceAssertionError):
            run_program()


def _check_grid(launch: Launch, function: KernelFunction) -> bool:
    """Report a grid that no device launches, and return whether there are programs to run."""
    if min(launch.grid) <= 0:
        return False
    for axis, (size, limit) in enumerate(zip(launch.grid, _MAX_GRID, strict=True)):
        if size > limit:
            description = f"a grid of {size:,} programs on axis {axis}; CUDA's limit is {limit:,}"
            location = (function.fn.__code__.co_filename, function.definition_line)
            error = launch.create_error("grid", description, location)
            launch.monitor.error = launch.monitor.error or error
            return False
    return True


def _compile_once(kernel: Any, arguments: dict[str, Any], observation: Any) -> Exception | None:
    """Return the compiler's error. It runs once for each `observation` and argument types."""
    types = tuple(str(getattr(value, "dtype", type(value))) for value in arguments.values())
    key = (kernel.fn, observation, types)
    if key not in _compilation_errors:
        _compilation_errors[key] = find_compilation_error(kernel, arguments)
    error = _compilation_errors[key]
    if error is None:
        return None
    # Raising the cached error would attach a traceback, which would keep the tensors alive.
    duplicate = copy.copy(error)
    vars(duplicate).update(vars(error))
    return duplicate


def _interpret_launch(
    launch: Launch, kernel: Any, arguments: dict[str, Any], grid: Coordinates
) -> None:
    """Run the programs. An exception is the kernel's own only if the compiler rejects it too."""
    function, previous_error = translate(kernel), launch.monitor.error
    try:
        values = {
            parameter.name: convert_argument(launch, parameter, arguments[parameter.name])
            for parameter in kernel.params
        }
        launch.set_grid(grid)
        if _check_grid(launch, function):
            _run_programs(launch, functools.partial(function.implementation, **values))
    except (UnsupportedKernelError, DeviceAssertionError, MisalignedDescriptorError, MemoryError):
        raise
    except Exception as error:
        lines = tuple(line for _, line in traceback.walk_tb(error.__traceback__))
        rejection = _compile_once(kernel, arguments, (lines, str(error)))
        if rejection is None:
            raise UnsupportedKernelError(f"{type(error).__name__}: {error}") from error
    else:
        if not launch.has_changed_type:
            return
        constants = [str(arguments[item.name]) for item in kernel.params if item.is_constexpr]
        rejection = _compile_once(kernel, arguments, tuple(constants))
        if rejection is None:
            return
    # A kernel that does not compile makes no access on a device.
    launch.monitor.error = previous_error
    raise rejection


def _run_kernel(kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
    for hook in kernel.pre_run_hooks:
        hook(*args, **kwargs)
    arguments, options = _bind_arguments(kernel, args, kwargs)
    if warmup:
        return _LaunchedKernel(kernel, arguments, options)
    sizes = [operator.index(size) for size in (grid(arguments) if callable(grid) else grid)]
    x, y, z = (*sizes, 1, 1)[:3]
    monitor = active_monitors[-1] if active_monitors else LaunchMonitor()
    monitor.launch_count += 1
    monitor.config_count = max(monitor.config_count, 1)
    launch = Launch(monitor, kernel.__name__, options)
    # A tracer of the calling code would slow the interpreter by a large factor.
    tracer = sys.gettrace()
    sys.settrace(None)
    running_launches.append(launch)
    try:
        with np.errstate(all="ignore"), torch._C.DisableTorchFunction():
            if type(kernel).__name__.startswith("Gluon"):
                raise UnsupportedKernelError("it is written in Gluon")
            _interpret_launch(launch, kernel, arguments, (x, y, z))
    except UnsupportedKernelError as error:
        reason = f"{INTERPRETER_LIMIT} {kernel.__name__}: {error}"
        monitor.unsupported_reason = monitor.unsupported_reason or reason
        error.args = (reason,)
        raise
    finally:
        running_launches.pop()
        sys.settrace(tracer)
    if not active_monitors and (finding := monitor.error):
        warnings.warn_explicit(finding.description, RuntimeWarning, finding.file, finding.line)
    return _LaunchedKernel(kernel, arguments, options)


def _list_distinct_configs(tuner: Any, kwargs: dict[str, Any]) -> list[Any]:
    """Return the pruned configs, without those that differ only in options of the compiler."""
    distinct: dict[Any, Any] = {}
    for config in tuner.prune_configs(kwargs) if len(tuner.configs) > 1 else tuner.configs:
        visible = [item for item in config.all_kwargs().items() if item[0] in tuner.arg_names]
        distinct.setdefault((repr(visible), config.pre_hook), config)
    return list(distinct.values())


def _run_tuner(tuner: Any, *args: Any, **kwargs: Any) -> Any:
    """Launch one config, as a device does once it has cached the result of tuning."""
    tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
    try:
        configs = _list_distinct_configs(tuner, kwargs)
        first_index = 0
        if active_monitors:
            monitor = active_monitors[-1]
            monitor.config_count = max(monitor.config_count, len(configs))
            first_index = monitor.config_index
        for attempt in range(len(configs)):
            config = tuner.best_config = configs[(first_index + attempt) % len(configs)]
            if config.pre_hook is not None:
                config.pre_hook({**tuner.nargs, **kwargs, **config.all_kwargs()})
            try:
                return tuner.fn.run(*args, **kwargs, **config.all_kwargs())
            except CompileTimeAssertionFailure:
                # The autotuner skips a config that fails a static assertion.
                if attempt == len(configs) - 1:
                    raise
        raise ValueError(f"pruning left no config for {tuner.base_fn.__name__}")
    finally:
        tuner.nargs = None


def _replace_run(owner: Any, interpret: Callable[..., Any]) -> None:
    run_on_device = owner.run

    def run(self: Any, *args: Any, **kwargs: Any) -> Any:
        is_on_device = has_device_tensor((*args, *kwargs.values()))
        return (run_on_device if is_on_device else interpret)(self, *args, **kwargs)

    owner.run = run if torch.cuda.is_available() else interpret


def install_launcher() -> None:
    # This overrides TRITON_INTERPRET, with which `triton.jit` selects the unchecked interpreter.
    vars(triton.knobs.runtime)["interpret"] = False
    InterpretedFunction.run = lambda self, *args, **kwargs: _run_kernel(
        translate(self).kernel, *args, **kwargs
    )
    _replace_run(JITFunction, _run_kernel)
    _replace_run(Autotuner, _run_tuner)
