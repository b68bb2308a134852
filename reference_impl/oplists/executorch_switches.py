"""The dtype checks that ExecuTorch 1.6's portable kernels make in a dtype-selective build.

Each `ET_SWITCH` in a kernel passes a name and a dtype to `should_include_kernel_dtype`, and aborts
unless `et_kernel_metadata` has that dtype under that name. The dtype may be one that no tensor
has, and the name may be another operator's.

A kernel makes these checks only if it includes `selective_build.h` before `ET_SWITCH` is defined,
which a compiler option can force. The other kernels are still checked against their own entry.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from .executorch_dtypes import (
    COMPLEX,
    FLOATS,
    Dtype,
    get_compute_dtype,
    promote_dtypes,
    promote_with_scalar,
)
from .model import Argument, CallRequirement, NumberArgument, TensorArgument


class DtypeSwitch(NamedTuple):
    name: str
    dtype: int


class _Operands(NamedTuple):
    arguments: tuple[Argument, ...]
    tensors: list[int]
    """The dtype of every tensor, in order. It is never empty."""
    scalars: list[int]
    """The dtype of every number and bool, in order."""


_Rule = Callable[[_Operands], Iterable[int]]
# The build compiles no other kernel library with dtype selection.
_PORTABLE_NAMESPACES = ("aten::", "dim_order_ops::")
# Without a rounding mode, these call the kernel of another overload.
_WITHOUT_ROUNDING_MODE = {"div.out_mode": "div.out", "div.Scalar_mode_out": "div.Scalar_out"}
_SWITCH_NAMES = {"rand.out": "randn.out"}


def get_dtype_switches(call: CallRequirement) -> set[DtypeSwitch]:
    operands = _collect_operands(call.arguments)
    if call.always_built or not operands.tensors or not call.name.startswith(_PORTABLE_NAMESPACES):
        return set()
    operator = get_switch_name(call.name)
    if not any(isinstance(argument, str) for argument in call.arguments):
        operator = _WITHOUT_ROUNDING_MODE.get(operator, operator)
    dtypes = _RULES.get(operator, _select_any_possible)(operands)
    return {DtypeSwitch(_SWITCH_NAMES.get(operator, operator), dtype) for dtype in dtypes}


def get_switch_name(metadata_name: str) -> str:
    """Return the generated header's name for the `et_kernel_metadata` entry `metadata_name`."""
    return metadata_name.replace("aten::", "")


def get_metadata_name(switch_name: str) -> str:
    return switch_name if "::" in switch_name else f"aten::{switch_name}"


def _collect_operands(arguments: tuple[Argument, ...]) -> _Operands:
    tensors: list[int] = []
    scalars: list[int] = []
    for argument in arguments:
        match argument:
            case TensorArgument():
                tensors.append(argument.dtype)
            case tuple():
                tensors += [tensor.dtype for tensor in argument]
            case NumberArgument():
                scalars.append(Dtype.Double if argument.is_float else Dtype.Long)
            case bool():
                scalars.append(Dtype.Bool)
    return _Operands(arguments, tensors, scalars)


def _get_inputs(operands: _Operands) -> list[int]:
    """Return the input dtypes of a one-output operator, whose stack ends in `out` and result."""
    return operands.tensors[:-2] or operands.tensors


def _select_none(_operands: _Operands) -> Iterable[int]:
    return ()


def _select_first(operands: _Operands) -> Iterable[int]:
    return operands.tensors[:1]


def _select_last(operands: _Operands) -> Iterable[int]:
    return operands.tensors[-1:]


def _select_all(operands: _Operands) -> Iterable[int]:
    return operands.tensors


def _select_index(operands: _Operands) -> Iterable[int]:
    return operands.tensors[1:2]


def _select_first_and_scalar(operands: _Operands) -> Iterable[int]:
    return *operands.tensors[:1], *operands.scalars[:1]


def _select_any_possible(operands: _Operands) -> Iterable[int]:
    """Return the tensor and likely compute dtypes, for an operator missing from `_RULES`."""
    common_dtype = promote_dtypes(_get_inputs(operands))
    return *operands.tensors, *map(get_compute_dtype, [*operands.tensors, common_dtype])


def _make_elementwise_rule(get_common_dtype: Callable[[_Operands], int]) -> _Rule:
    """Make the rule for a kernel that switches on its compute dtype, then on each tensor's."""

    def select_dtypes(operands: _Operands) -> Iterable[int]:
        if COMPLEX.intersection(operands.tensors):
            is_double = {Dtype.Double, Dtype.ComplexDouble}.intersection(operands.tensors)
            return [Dtype.ComplexDouble] if is_double else operands.tensors[-1:]
        return get_compute_dtype(get_common_dtype(operands)), *operands.tensors

    return select_dtypes


def _promote_tensors(operands: _Operands) -> int:
    return promote_dtypes(_get_inputs(operands))


def _promote_first_scalar(operands: _Operands) -> int:
    return promote_with_scalar(_promote_tensors(operands), promote_dtypes(operands.scalars[:1]))


def _promote_all_scalars(operands: _Operands) -> int:
    return promote_with_scalar(_promote_tensors(operands), promote_dtypes(operands.scalars))


def _promote_to_float(operands: _Operands) -> int:
    floats = [dtype for dtype in _get_inputs(operands) if dtype in FLOATS]
    return promote_dtypes(floats) if floats else Dtype.Float


def _promote_for_comparison(operands: _Operands) -> int:
    common_dtype = _promote_tensors(operands)
    is_mixed = len(set(_get_inputs(operands))) > 1
    return Dtype.Float if is_mixed and common_dtype in FLOATS else common_dtype


def _promote_for_power(operands: _Operands) -> int:
    is_float = get_compute_dtype(_promote_first_scalar(operands)) == Dtype.Float
    return Dtype.Float if is_float else Dtype.Double


def _select_for_index(operands: _Operands) -> Iterable[int]:
    """Return the dtypes for `index`. With one index vector, only its dtype is switched on."""
    match operands.arguments:
        case [_, (TensorArgument(Dtype.Int | Dtype.Long as index_dtype, (_,)),), *_]:
            return [index_dtype]
    return operands.tensors[:1]


def _select_for_index_put_in_place(operands: _Operands) -> Iterable[int]:
    accumulates = True in operands.arguments
    return operands.tensors[:2] if accumulates else operands.tensors[1:2]


def _select_unless_bool(operands: _Operands) -> Iterable[int]:
    return set(operands.tensors) - {Dtype.Bool}


def _select_for_bucketize(operands: _Operands) -> Iterable[int]:
    # The first scalar is `self`, or else a bool flag, which promotes nothing.
    return get_compute_dtype(_promote_first_scalar(operands)), *_get_inputs(operands)


def _select_for_dropout(operands: _Operands) -> Iterable[int]:
    is_inference = False in operands.arguments
    return () if is_inference else operands.tensors


def _select_for_conversion(operands: _Operands) -> Iterable[int]:
    return operands.tensors[:1] if COMPLEX.issuperset(operands.tensors) else operands.tensors


def _list_overloads(names: str, *overloads: str) -> list[str]:
    return [f"{name}.{overload}" for name in names.split() for overload in overloads]


_COMPARISONS = "eq ge gt le lt ne"
_BITWISE = "bitwise_and bitwise_or bitwise_xor"
_SHIFTS = "bitwise_left_shift bitwise_right_shift"
_GROUPS: list[tuple[_Rule, list[str]]] = [
    (
        _select_none,
        [
            *_list_overloads(
                """alias_copy clone copy detach_copy empty expand_copy lift_fresh_copy
                masked_select narrow_copy pixel_shuffle pixel_unshuffle repeat unsqueeze_copy
                view_copy zeros dim_order_ops::_clone_dim_order dim_order_ops::_empty_dim_order""",
                "out",
            ),
            *_list_overloads("squeeze_copy", "dim_out", "dims_out"),
            "copy_",
            "select_copy.int_out",
            "slice_copy.Tensor_out",
        ],
    ),
    (
        _select_first,
        [
            *_list_overloads(
                """_adaptive_avg_pool2d _cdist_forward _conj_physical _fft_r2c _log_softmax
                _native_batch_norm_legit_no_training _pdist_forward _softmax _upsample_bicubic2d_aa
                _upsample_bilinear2d_aa addmm amax amin argmax argmin as_strided_copy avg_pool2d
                bmm ceil constant_pad_nd convolution_backward cummin diagonal_copy elu flip floor
                gather gelu grid_sampler_2d hardtanh index_put isinf isnan leaky_relu
                masked_scatter max_pool2d_with_indices mm native_group_norm native_layer_norm neg
                nonzero permute_copy reflection_pad1d reflection_pad2d reflection_pad3d relu
                replication_pad1d replication_pad2d replication_pad3d roll round scatter_add t_copy
                tril trunc""",
                "out",
            ),
            *_list_overloads("scatter", "src_out", "value_out"),
            *_list_overloads("upsample_bilinear2d upsample_nearest2d", "vec_out"),
            "_native_batch_norm_legit.no_stats_out",
            "fill.Scalar_out",
            "max.dim_max",
            "max_pool2d_with_indices_backward.grad_input",
            "min.dim_min",
            "repeat_interleave.Tensor_out",
            "topk.values",
            "transpose_copy.int_out",
        ],
    ),
    (
        _select_all,
        [
            *_list_overloads(
                """_to_copy abs acos acosh any arange asin asinh atan atanh cat convolution cos
                cosh cumsum erf exp expm1 full glu log log10 log1p log2 logical_and logical_not
                logical_or logical_xor logit mean ones prod rand randn reciprocal rsqrt
                scalar_tensor select_scatter sin sinh slice_scatter split_with_sizes_copy sqrt
                stack tan tanh unfold_copy var view_as_real_copy""",
                "out",
            ),
            *_list_overloads("any", "all_out", "dims_out"),
            *_list_overloads("max min", "unary_out"),
            *_list_overloads("prod unbind_copy", "int_out"),
            *_list_overloads("fill split_copy", "Tensor_out"),
            *_list_overloads("var var_mean", "correction_out"),
            "arange.start_out",
            "mean.dtype_out",
            "sum.IntList_out",
        ],
    ),
    (_select_last, ["full_like.out"]),
    (_select_unless_bool, ["bitwise_not.out", "sign.out"]),
    (_select_for_bucketize, _list_overloads("bucketize", "Tensor_out", "Scalar_out")),
    (_select_index, _list_overloads("embedding index_select", "out")),
    (_select_first_and_scalar, ["masked_fill.Scalar_out"]),
    (_select_for_conversion, ["dim_order_ops::_to_dim_order_copy.out"]),
    (_select_for_dropout, ["native_dropout.out"]),
    (_select_for_index, ["index.Tensor_out"]),
    (_select_for_index_put_in_place, ["index_put_"]),
    (
        _make_elementwise_rule(_promote_tensors),
        [
            *_list_overloads("add floor_divide maximum minimum mul sub", "out"),
            *_list_overloads(f"{_BITWISE} {_SHIFTS} clamp remainder", "Tensor_out"),
            "div.out_mode",
            "where.self_out",
        ],
    ),
    (
        _make_elementwise_rule(_promote_first_scalar),
        [
            *_list_overloads(f"{_BITWISE} {_COMPARISONS} add mul remainder rsub sub", "Scalar_out"),
            *_list_overloads(_SHIFTS, "Tensor_Scalar_out"),
            "div.Scalar_mode_out",
        ],
    ),
    (_make_elementwise_rule(_promote_all_scalars), ["clamp.out"]),
    (_make_elementwise_rule(_promote_for_comparison), _list_overloads(_COMPARISONS, "Tensor_out")),
    (
        _make_elementwise_rule(_promote_to_float),
        ["atan2.out", "div.out", "div.Scalar_out", "sigmoid.out"],
    ),
    (
        _make_elementwise_rule(_promote_for_power),
        [
            *_list_overloads("fmod", "Tensor_out", "Scalar_out"),
            *_list_overloads("pow", "Tensor_Tensor_out", "Tensor_Scalar_out", "Scalar_out"),
        ],
    ),
]
_RULES = {operator: rule for rule, operators in _GROUPS for operator in operators}
