"""Generates calls of ExecuTorch's portable operators that PyTorch accepts, over many dtypes."""

import random
from contextlib import suppress
from itertools import product

import torch

DTYPE_NUMBERS = {
    torch.uint8: 0,
    torch.int8: 1,
    torch.int16: 2,
    torch.int32: 3,
    torch.int64: 4,
    torch.float16: 5,
    torch.float32: 6,
    torch.float64: 7,
    torch.complex32: 8,
    torch.complex64: 9,
    torch.complex128: 10,
    torch.bool: 11,
    torch.bfloat16: 15,
}
RANDOM_CALL_COUNT = 400
IMAGE, VOLUME, MATRIX, VECTOR = (1, 4, 4, 4), (1, 4, 4, 4, 4), (4, 4), (4,)
# fmt: off
# A tuple is the shape of a tensor, and a list holds alternative values.
ARGUMENTS = {
    "dim": [0, 1], "dims": [[1, 0]], "size": [[4, 4]], "kernel_size": [[2, 2]], "dim0": [0],
    "dim1": [0], "dim2": [1], "output_size": [[2, 2]], "half_to_float": [False], "p": [0.5],
    "eps": [0.1], "momentum": [0.1], "training": [True], "train": [True, False], "k": [1],
    "running_mean": VECTOR, "running_var": VECTOR, "weight": VECTOR, "bias": VECTOR,
    "rounding_mode": [None, "floor", "trunc"], "align_corners": [False], "scale_factors": [None],
    "accumulate": [False, True], "keepdim": [False, True], "alpha": [1], "beta": [1],
}
_CONVOLUTION = {
    "input": IMAGE, "weight": (4, 4, 1, 1), "stride": [[1, 1]], "padding": [[0, 0]],
    "dilation": [[1, 1]], "transposed": [False], "output_padding": [[0, 0]], "groups": [1],
}
_INDICES = {"indices": [[VECTOR], [None, VECTOR], [VECTOR, VECTOR], [MATRIX]]}
OPERATOR_ARGUMENTS = {
    "_adaptive_avg_pool2d avg_pool2d max_pool2d_with_indices upsample_bilinear2d "
    "upsample_nearest2d _upsample_bicubic2d_aa _upsample_bilinear2d_aa": {
        "self": IMAGE, "input": IMAGE},
    "_cdist_forward": {"compute_mode": [None]},
    "_fft_r2c": {"dim": [[1]], "normalization": [0], "onesided": [True]},
    "amax amin any mean sum var var_mean squeeze_copy": {"dim": [0, 1, [0], [1], [0, 1], None]},
    "arange": {"start": [0, 0.0], "end": [4, 4.0], "step": [1, 1.0]},
    "as_strided_copy": {"stride": [[4, 1]]},
    "bmm": {"self": (1, 4, 4), "mat2": (1, 4, 4)},
    "bucketize": {"boundaries": VECTOR, "out_int32": [False, True]},
    "cat stack": {"tensors": [[MATRIX], [MATRIX, MATRIX], [MATRIX, MATRIX, MATRIX]]},
    "constant_pad_nd": {"pad": [[1, 1]]},
    "convolution": _CONVOLUTION,
    "convolution_backward": {
        **_CONVOLUTION, "grad_output": IMAGE, "bias_sizes": [[4]], "output_mask": [[True] * 3]},
    "embedding": {"weight": MATRIX},
    "fill": {"value": ()},
    "grid_sampler_2d": {
        "input": IMAGE, "grid": (1, 4, 4, 2), "interpolation_mode": [0, 1, 2], "padding_mode": [0]},
    "index index_put": _INDICES | {"values": VECTOR},
    "index_put_": _INDICES,
    "index_select": {"index": VECTOR},
    "max_pool2d_with_indices_backward": {
        "grad_output": IMAGE, "self": IMAGE, "indices": IMAGE, "kernel_size": [[1, 1]],
        "stride": [[1, 1]], "padding": [[0, 0]], "dilation": [[1, 1]], "ceil_mode": [False]},
    "narrow_copy": {"start": [0], "length": [2]},
    "native_group_norm": {"N": [4], "C": [4], "HxW": [1], "group": [2]},
    "native_layer_norm": {"normalized_shape": [[4]]},
    "pixel_shuffle pixel_unshuffle": {
        "self": IMAGE, "upscale_factor": [2], "downscale_factor": [2]},
    "reflection_pad1d replication_pad1d": {"padding": [[1] * 2]},
    "reflection_pad2d replication_pad2d": {"self": IMAGE, "padding": [[1] * 4]},
    "reflection_pad3d replication_pad3d": {"self": VOLUME, "padding": [[1] * 6]},
    "repeat": {"repeats": [[1, 2]]},
    "repeat_interleave": {"repeats": VECTOR},
    "roll": {"shifts": [[1, 1]]},
    "select_copy select_scatter": {"index": [0], "src": VECTOR},
    "split_copy split_with_sizes_copy": {"split_size": [2], "split_sizes": [[1, 3]]},
    "unfold_copy": {"dimension": [0], "size": [2], "step": [1]},
}
# fmt: on
SCALARS = [True, 2, 2.0]
_INDEX_NAMES = ("index", "indices", "mask", "condition")


def find_overloads(operator):
    """Return the overload named `operator`, and the functional overload with the same inputs."""
    name, _, overload = operator.removeprefix("aten::").partition(".")
    packet = getattr(torch.ops.aten, name)
    target = getattr(packet, overload or "default")
    expected = _describe_inputs(target)
    overloads = [getattr(packet, overload_name) for overload_name in packet.overloads()]
    for candidate in overloads:
        has_out = any(argument.is_out for argument in candidate._schema.arguments)
        if not has_out and _describe_inputs(candidate) == expected:
            return target, candidate
    raise LookupError(operator)


def generate_calls(operator):
    """Yield the arguments of each valid call of `operator`, including its output tensors."""
    target, functional = find_overloads(operator)
    choices = dict(ARGUMENTS)
    for names, overrides in OPERATOR_ARGUMENTS.items():
        if target._schema.name.removeprefix("aten::") in names.split():
            choices |= overrides
    generator = random.Random(operator)
    plans = [*product(DTYPE_NUMBERS, [False], range(12)), *[(None, True, 0)] * RANDOM_CALL_COUNT]
    for main_dtype, is_mixed, _ in plans:
        inputs = {
            argument.name: _draw_argument(argument, choices, main_dtype, is_mixed, generator)
            for argument in functional._schema.arguments
        }
        with suppress(RuntimeError, IndexError, TypeError, ValueError):
            result = functional(**inputs)
            is_list = str(functional._schema.returns[0].type) == "List[Tensor]"
            outputs = iter(result if isinstance(result, tuple) and not is_list else [result])
            yield [
                next(outputs) if argument.is_out else inputs[argument.name]
                for argument in target._schema.arguments
            ]


def _describe_inputs(overload):
    tensor_options = ("dtype", "layout", "device", "pin_memory")
    return [
        (argument.name, str(argument.type))
        for argument in overload._schema.arguments
        if not argument.is_out and argument.name not in tensor_options
    ]


def _draw_argument(argument, choices, main_dtype, is_mixed, generator):
    def draw_tensor(shape):
        dtype = generator.choice(list(DTYPE_NUMBERS)) if is_mixed else main_dtype
        if argument.name in _INDEX_NAMES:
            dtype = generator.choice([torch.int64, torch.int32, torch.bool])
        return torch.ones(shape, dtype=dtype)

    type_name, choice = str(argument.type), choices.get(argument.name)
    if type_name.startswith("Optional") and generator.random() < 0.25:
        return None
    if type_name in ("Tensor", "Optional[Tensor]"):
        if isinstance(choice, tuple):
            return draw_tensor(choice)
        # A tensor of rank 0 has less weight in PyTorch's type promotion.
        return draw_tensor(generator.choices([MATRIX, ()], [5, 1])[0])
    if "Tensor" in type_name:
        return [draw_tensor(shape) if shape else None for shape in generator.choice(choice)]
    if argument.name == "dtype":
        return generator.choice(list(DTYPE_NUMBERS)) if is_mixed else main_dtype
    if isinstance(choice, list):
        return generator.choice(
            [value for value in choice if _has_type(value, type_name)] or [None]
        )
    return generator.choice(SCALARS) if "number" in type_name else argument.default_value


def _has_type(value, type_name):
    return value is None or isinstance(value, list) == ("List" in type_name)
