"""Direct implementations of the builtins that are frequent, or that Triton's interpreter lacks.

Parameters have Triton's names, because kernels pass them by keyword.
"""

import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import triton.language as tl

from opconform.adapters.torch.triton import reductions, tiles
from opconform.adapters.torch.triton.assembly import execute_assembly
from opconform.adapters.torch.triton.builder import cast_value, select_origins
from opconform.adapters.torch.triton.execution import running_launches
from opconform.adapters.torch.triton.memory import load_elements, store_elements
from opconform.adapters.torch.triton.values import (
    BOOL,
    INT32,
    ElementType,
    Value,
    convert_operand,
    convert_value,
    define_operation,
    get_element_type,
    get_type_key,
    infer_common_type,
    to_value,
)

# A loop that corner mode shortens keeps this many iterations at each end.
_CORNER_ITERATIONS = 2


class StaticAssertionError(AssertionError):
    """A `tl.static_assert` failed."""


def _load(
    pointer: Any,
    mask: Any = None,
    other: Any = None,
    boundary_check: Any = (),
    padding_option: str = "",
    cache_modifier: str = "",
    eviction_policy: str = "",
    volatile: bool = False,
) -> Value:
    if type(pointer) is tiles.BlockPointer:
        return pointer.load(boundary_check, padding_option)
    return load_elements(pointer, mask, other, volatile)


def _store(
    pointer: Any,
    value: Any,
    mask: Any = None,
    boundary_check: Any = (),
    cache_modifier: str = "",
    eviction_policy: str = "",
) -> None:
    if type(pointer) is tiles.BlockPointer:
        pointer.store(value, boundary_check)
    else:
        store_elements(pointer, value, mask)


def _cast(input: Any, dtype: Any, fp_downcast_rounding: Any = None, bitcast: bool = False) -> Value:
    return cast_value(to_value(input), dtype, fp_downcast_rounding, bitcast)


def _fill_block(shape: Any, value: Any, dtype: Any) -> Value:
    element_type = get_element_type(dtype)
    if type(value) is not Value:
        value = Value(element_type.create_scalar(value), element_type)
    _validate_shape(shape)
    return convert_value(value, element_type).broadcast(shape)


@functools.lru_cache(maxsize=1024)
def _validate_shape(shape: tuple[int, ...]) -> None:
    tl.core.validate_block_shape(list(shape))


_selection_types: dict[Any, ElementType] = {}


def _select(condition: Any, x: Any, y: Any) -> Value:
    condition = convert_value(to_value(condition), BOOL)
    key = (get_type_key(x), get_type_key(y))
    common = _selection_types.get(key)
    if common is None:
        is_pointer = type(x) is Value and x.element_type.pointee
        common = _selection_types[key] = x.element_type if is_pointer else infer_common_type(x, y)
    data = np.where(condition.data, convert_operand(x, common), convert_operand(y, common))
    result = Value(data, common, select_origins(condition, x, y, data.shape))
    if common.pointee:
        if condition.data.size == 1:
            result.region = (x if condition.data.item() else y).region
        elif x.region is y.region:
            result.region = x.region
    return result


def _define_extremum(ignoring_nan: np.ufunc, propagating_nan: np.ufunc) -> Callable[..., Value]:
    ignore, propagate = define_operation(ignoring_nan), define_operation(propagating_nan)

    def compute_extremum(x: Any, y: Any, propagate_nan: Any = None) -> Value:
        is_propagated = propagate_nan is not None and propagate_nan == tl.PropagateNan.ALL
        return (propagate if is_propagated else ignore)(x, y)

    return compute_extremum


_maximum, _minimum = _define_extremum(np.fmax, np.maximum), _define_extremum(np.fmin, np.minimum)


def _define_variadic(on_constants: Any, on_values: Callable[..., Value]) -> Callable[..., Any]:
    def compute_extremum(*operands: Any, **options: Any) -> Any:
        if Value in map(type, operands):
            return functools.reduce(functools.partial(on_values, **options), operands)
        return on_constants(*operands)

    return compute_extremum


def _iterate_statically(arg1: int, arg2: int | None = None, step: int | None = None) -> range:
    return range(arg1) if arg2 is None else range(arg1, arg2, 1 if step is None else step)


def _iterate(
    arg1: Any, arg2: Any = None, step: Any = None, *hints: Any, **named_hints: Any
) -> Iterator[Value]:
    """Yield the values of a loop variable, in the type to which the bounds are promoted."""
    start, stop = (0, arg1) if arg2 is None else (arg1, arg2)
    bounds = [to_value(bound) for bound in (start, stop, 1 if step is None else step)]
    element_type = INT32
    for bound in bounds:
        if bound.element_type is not element_type:
            element_type = infer_common_type(Value(0, element_type), bound)
    first, last, stride = (bound.get_item("a loop bound") for bound in bounds)
    # The compiler reverses a loop only for a constant step, and otherwise tests `index < stop`.
    if stride <= 0 and type(step) is Value and first >= last:
        return
    indices: Any = range(first, last, stride)
    launch = running_launches[-1]
    skipped_index = None
    if launch.is_partial and indices[2 * _CORNER_ITERATIONS :]:
        indices = (*indices[:_CORNER_ITERATIONS], *indices[-_CORNER_ITERATIONS:])
        skipped_index = indices[_CORNER_ITERATIONS]
    for index in indices:
        if index == skipped_index:
            launch.is_speculative = launch.definedness.has_skipped_code = True
        if launch.is_partial or launch.is_replay:
            launch.count_step()
        yield Value(element_type.create_scalar(index), element_type)


def _assert_statically(cond: Any, msg: str = "") -> None:
    if type(cond) is Value:
        raise TypeError("the condition of static_assert must be a constant expression")
    if not cond:
        raise StaticAssertionError(msg)


def assert_on_device(cond: Any, msg: str = "", mask: Any = None) -> None:
    """Check `cond`. The compiler omits the check unless the kernel has the `debug` option."""
    launch = running_launches[-1]
    if launch.options.get("debug") and not launch.is_partial:
        is_checked = True if mask is None else to_value(mask).data
        if np.any((to_value(cond).data == 0) & is_checked):
            raise DeviceAssertionError(f"device assertion failed: {msg}")


class DeviceAssertionError(AssertionError):
    """A `tl.device_assert` failed."""


def _map_elementwise(scalar_fn: Any, *args: Any, pack: int = 1) -> Any:
    if pack != 1:
        raise NotImplementedError(f"map_elementwise with pack={pack}")
    shape = np.broadcast_shapes(*(value.shape for value in args))
    results = reductions.apply_elementwise(scalar_fn, tuple(item.broadcast(shape) for item in args))
    return results[0] if len(results) == 1 else results


def _is_instance(value: Any, classes: Any) -> bool:
    if isinstance(classes, tuple):
        return any(_is_instance(value, item) for item in classes)
    if classes is _get_constant:
        return not isinstance(value, Value | tuple | tiles.Descriptor | tiles.BlockPointer)
    if classes in (tl.core.tensor_descriptor, tl.core.tensor_descriptor_base):
        return isinstance(value, tiles.Descriptor)
    return isinstance(value, Value if classes is tl.tensor else classes)


def _get_constant(value: Any) -> Any:
    return value


def _ignore_call(*args: Any, **kwargs: Any) -> None:
    return None


def _ignore_hint(input: Any, values: Any) -> Any:
    return input


def _define_arithmetic(function: Callable[[Any, Any], Any]) -> Callable[..., Value]:
    operation = define_operation(function)
    return lambda x, y, sanitize_overflow=True: operation(x, y)


BUILTINS: dict[str, Callable[..., Any]] = {
    "load": _load,
    "store": _store,
    "cast": _cast,
    "to": _cast,
    "full": _fill_block,
    "where": _select,
    "maximum": _maximum,
    "minimum": _minimum,
    "add": _define_arithmetic(operator.add),
    "sub": _define_arithmetic(operator.sub),
    "mul": _define_arithmetic(operator.mul),
    "program_id": lambda axis: Value(np.int32(running_launches[-1].coordinates[axis]), INT32),
    "num_programs": lambda axis: Value(np.int32(running_launches[-1].grid[axis]), INT32),
    "num_warps": lambda: running_launches[-1].options.get("num_warps", 4),
    "num_threads": lambda: 32 * running_launches[-1].options.get("num_warps", 4),
    "range": _iterate,
    "static_range": _iterate_statically,
    "condition": lambda arg1, disable_licm=False: arg1,
    "constexpr": _get_constant,
    "tuple": tuple,
    "reduce": reductions.reduce_blocks,
    "_reduce_with_indices": reductions.reduce_with_indices,
    "associative_scan": reductions.scan_blocks,
    "map_elementwise": _map_elementwise,
    "inline_asm_elementwise": execute_assembly,
    "make_block_ptr": tiles.make_block_pointer,
    "advance": lambda base, offsets: base.advance(offsets),
    "make_tensor_descriptor": tiles.make_descriptor,
    "load_tensor_descriptor": lambda desc, offsets: desc.load(offsets),
    "store_tensor_descriptor": lambda desc, offsets, value: desc.store(offsets, value),
    "static_assert": _assert_statically,
    "device_assert": assert_on_device,
    **dict.fromkeys(("multiple_of", "max_contiguous", "max_constancy"), _ignore_hint),
    **dict.fromkeys(("static_print", "device_print", "assume", "debug_barrier"), _ignore_call),
    **dict.fromkeys(("gdc_wait", "gdc_launch_dependents"), _ignore_call),
}
"""By their names in `triton.language`."""

PYTHON_BUILTINS: dict[str, Any] = {
    "range": _iterate,
    "max": _define_variadic(max, _maximum),
    "min": _define_variadic(min, _minimum),
    "print": _ignore_call,
    "isinstance": _is_instance,
    "list": tuple,
}
