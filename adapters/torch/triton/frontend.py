"""Translation of `@triton.jit` functions, and of the objects that they use, for the interpreter."""

import ast
import builtins
import functools
import inspect
import operator
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

import triton.language as tl
from triton.language.extra.cuda import libdevice as cuda_libdevice
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITFunction

from opconform.adapters.torch.triton.builder import (
    compute_elementwise,
    convert_tensor,
    multiply_blocks,
    semantic,
)
from opconform.adapters.torch.triton.execution import USER_KERNEL_MARKER, running_launches
from opconform.adapters.torch.triton.language import BUILTINS, PYTHON_BUILTINS, assert_on_device
from opconform.adapters.torch.triton.libdevice import FUNCTIONS
from opconform.adapters.torch.triton.rewriting import HELPER_PREFIX, KernelRewriter
from opconform.adapters.torch.triton.values import BOOL, Value, convert_value, to_value

_PLAIN_TYPES = frozenset({Value, int, float, bool, str, type(None), tl.dtype, tl.pointer_type})
_MAX_CACHED_SIGNATURES = 1024
_UNARY_NAMES = (
    *("exp", "exp2", "log", "log2", "sin", "cos", "tanh", "erf", "sqrt", "rsqrt", "abs"),
    *("floor", "ceil", "expm1", "log1p"),
)


class KernelFunction:
    """A `JITFunction`, which is rewritten at its first call."""

    def __init__(self, kernel: Any) -> None:
        self.fn = kernel.fn
        # A function that was defined under TRITON_INTERPRET has no parsed parameters or source.
        is_stock = isinstance(kernel, InterpretedFunction)
        self.kernel = JITFunction(kernel.fn, **kernel.kwargs) if is_stock else kernel

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.implementation(*args, **kwargs)

    @functools.cached_property
    def definition_line(self) -> int:
        lines, first_line = inspect.getsourcelines(self.fn)
        offsets = (index for index, line in enumerate(lines) if line.lstrip().startswith("def "))
        return first_line + next(offsets)

    @functools.cached_property
    def implementation(self) -> FunctionType:
        function = self.fn
        namespace = {"__builtins__": _KERNEL_BUILTINS, "__name__": function.__module__}
        if not str(function.__module__).startswith("triton.language"):
            namespace[USER_KERNEL_MARKER] = True
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        scope = function.__globals__ | {name: cell.cell_contents for name, cell in cells}
        tree = ast.increment_lineno(ast.parse(self.kernel.src), self.definition_line - 1)
        name = tree.body[0].name
        tree = ast.fix_missing_locations(KernelRewriter(scope, namespace, translate).visit(tree))
        definitions: dict[str, FunctionType] = {}
        exec(compile(tree, function.__code__.co_filename, "exec"), namespace, definitions)
        rewritten = definitions[name]
        rewritten.__defaults__ = translate(function.__defaults__)
        keyword_defaults = (function.__kwdefaults__ or {}).items()
        rewritten.__kwdefaults__ = {key: translate(value) for key, value in keyword_defaults}
        return rewritten


def map_tuple(function: Callable[[Any], Any], items: Any) -> tuple[Any, ...]:
    mapped = map(function, items)
    return type(items)(*mapped) if hasattr(items, "_fields") else tuple(mapped)


def translate(value: Any) -> Any:
    """Convert an object of Triton's language to what rewritten code uses in its stead."""
    if type(value) in _PLAIN_TYPES:
        return value
    if isinstance(value, tl.constexpr):
        return translate(value.value)
    if isinstance(value, tl.tensor):
        return None if value.handle is None else convert_tensor(value)
    if isinstance(value, tl.tuple):
        return tuple(map(translate, value.values))
    if isinstance(value, tuple | list):
        return map_tuple(translate, value)
    if isinstance(value, JITFunction | InterpretedFunction):
        if "_opconform_function" not in vars(value):
            value._opconform_function = KernelFunction(value)
        return value._opconform_function
    if isinstance(value, FunctionType | type):
        return _translate_function(value)
    if isinstance(value, MethodType) and tl.core.is_builtin(value):
        return _wrap_builtin(value)
    if type(value).__name__.endswith("ConstexprFunction"):
        return lambda *args, **kwargs: translate(value(*args, **kwargs))
    return value


def _untranslate(value: Any) -> Any:
    """Convert `value` to what the compiler would pass to a builtin."""
    if type(value) is Value:
        return tl.tensor(value, value.type)
    if isinstance(value, tuple):
        return tl.tuple([_untranslate(item) for item in value])
    if isinstance(value, KernelFunction):
        return value.kernel
    return value if isinstance(value, tl.core.base_value) else tl.constexpr(value)


@functools.cache
def _translate_function(function: Any) -> Any:
    module, name = str(function.__module__), function.__name__
    if module.startswith("triton.language"):
        if module.endswith("libdevice"):
            function = getattr(cuda_libdevice, name, function)
        elif name in BUILTINS:
            return BUILTINS[name]
        compute = _DIRECT_COMPUTATIONS.get(name.removeprefix("fast_").removesuffix("f"))
        if compute := _DIRECT_COMPUTATIONS.get(name, compute):
            return _cache_validation(_wrap_builtin(function), compute)
    return _wrap_builtin(function) if tl.core.is_builtin(function) else function


def _wrap_builtin(builtin: Any) -> Callable[..., Any]:
    """Return a function that runs `builtin` in Triton's interpreter."""
    takes_semantic = "_semantic" in inspect.signature(builtin).parameters
    options = {"_semantic": semantic} if takes_semantic else {}

    def call_builtin(*args: Any, **kwargs: Any) -> Any:
        keywords = {name: _untranslate(value) for name, value in kwargs.items()}
        return translate(builtin(*map(_untranslate, args), **keywords, **options))

    return call_builtin


def _get_signature(argument: Any) -> Any:
    if type(argument) is Value:
        return (argument.element_type, argument.data.shape)
    return argument if type(argument) is int else (type(argument), str(argument))


def _cache_validation(builtin: Callable[..., Any], compute: Callable[..., Value]) -> Any:
    """Let `builtin` validate each signature once. `compute` receives that result as a template."""
    templates: dict[Any, Value] = {}

    def call_builtin(*args: Any, **kwargs: Any) -> Value:
        key = (*map(_get_signature, args), *kwargs, *map(_get_signature, kwargs.values()))
        template = templates.get(key)
        if template is None:
            if len(templates) == _MAX_CACHED_SIGNATURES:
                templates.clear()
            template = templates[key] = builtin(*args, **kwargs)
        return compute(template, *args, **kwargs)

    return call_builtin


def _compute_unary(function: Any, template: Value, *args: Any, **kwargs: Any) -> Value:
    (operand,) = (*args, *kwargs.values())
    return compute_elementwise(function, template.element_type, to_value(operand))


def _compute_dot(
    template: Value, input: Value, other: Value, acc: Any = None, *args: Any, **kwargs: Any
) -> Value:
    return multiply_blocks(input, other, acc, template.element_type)


def _compute_permutation(template: Value, input: Value, *dims: Any) -> Value:
    axes = dims[0] if dims and isinstance(dims[0], tuple) else dims
    return input.rearrange(lambda array: array.transpose(axes) if axes else array.swapaxes(-1, -2))


def _compute_reshape(template: Value, input: Value, *args: Any, **kwargs: Any) -> Value:
    return input.rearrange(lambda array: array.reshape(template.shape))


_DIRECT_COMPUTATIONS: dict[str, Callable[..., Value]] = {
    **{name: functools.partial(_compute_unary, FUNCTIONS[name]) for name in _UNARY_NAMES},
    "arange": lambda template, start, end: template,
    "dot": _compute_dot,
    "trans": _compute_permutation,
    "permute": _compute_permutation,
    "reshape": _compute_reshape,
    "broadcast_to": lambda template, input, *shape: to_value(input).broadcast(template.shape),
}


@functools.cache
def _get_tensor_method(name: str) -> Any:
    member = getattr(tl.tensor, name)
    return BUILTINS.get(name) or translate(getattr(tl, name, member))


def get_attribute(owner: Any, name: str) -> Any:
    if type(owner) is Value:
        if name in ("dtype", "shape", "type"):
            return getattr(owner, name)
        if name == "numel":
            return owner.data.size
        if name == "T":
            return _get_tensor_method("permute")(owner, (1, 0))
        return MethodType(_get_tensor_method(name), owner)
    if owner is tl and name == "advance":  # Triton 3.9 no longer exports it
        return BUILTINS[name]
    if name == "value" and not hasattr(owner, name):
        return owner
    attribute = translate(getattr(owner, name))
    is_method = isinstance(attribute, KernelFunction) and isinstance(owner, tl.core.base_value)
    return MethodType(attribute, owner) if is_method else attribute


def materialize(value: Any) -> Any:
    """Convert the numbers in an assigned `value` to scalars, as the compiler does."""
    if type(value) is Value:
        return value
    if isinstance(value, int | float):
        return to_value(value)
    return map_tuple(materialize, value) if isinstance(value, tuple) else value


def combine_conditions(is_or: bool, *operands: Callable[[], Any]) -> Any:
    """Evaluate `and` or `or`, which short-circuits only on a constant."""
    result = None
    for evaluate in operands:
        operand = evaluate()
        if type(operand) is Value:
            combine = operator.or_ if is_or else operator.and_
            result = operand if result is None else combine(result, operand)
        elif bool(operand) == is_or:
            return operand
    return operand if result is None else result


def negate(operand: Any) -> Any:
    return ~convert_value(operand, BOOL) if type(operand) is Value else not operand


def choose_branch(condition: Any, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
    result = if_true() if condition else if_false()
    return materialize(result) if type(condition) is Value else result


def continue_loop(condition: Any) -> bool:
    launch = running_launches[-1]
    if launch.is_partial or launch.is_replay:
        launch.count_step()
    return bool(condition)


def select_variables(variables: dict[str, Any], names: tuple[str, ...]) -> dict[str, Value]:
    return {name: variables[name] for name in names if type(variables.get(name)) is Value}


def check_carried_types(initial: dict[str, Value], variables: dict[str, Any]) -> None:
    """Note a variable whose type a loop has changed, which the compiler may reject."""
    for name, before in initial.items():
        after = variables[name]
        if type(after) is Value and _get_signature(after) != _get_signature(before):
            running_launches[-1].has_changed_type = True


def _has_attribute(owner: Any, name: str) -> bool:
    try:
        get_attribute(owner, name)
    except AttributeError:
        return False
    return True


_HELPERS = (
    *(get_attribute, materialize, combine_conditions, negate, choose_branch, continue_loop),
    *(select_variables, check_carried_types, assert_on_device, tuple, locals),
)
_KERNEL_BUILTINS = {
    **vars(builtins),
    **PYTHON_BUILTINS,
    **{HELPER_PREFIX + helper.__name__: helper for helper in _HELPERS},
    "hasattr": _has_attribute,
}
