"""What PyTorch's internal operators assume and do not check, as settings.toml names it.

Their public callers guarantee each condition. What a kernel does check is left out.
"""

from typing import Any

_EMBEDDING_BAG_MODES = range(3)
_MAX_MODE = 2
_FFT_NORMALIZATIONS = range(3)
_MAX_CONVOLUTION_RANK = 5


def is_pool_backward_valid(grad_output: Any, self: Any) -> bool:
    has_planes = self.size(-2) > 0 and self.size(-1) > 0
    return bool(has_planes and grad_output.shape[:-2] == self.shape[:-2])


def is_max_pool_backward_valid(grad_output: Any, self: Any, indices: Any) -> bool:
    is_in_plane = (indices >= 0) & (indices < self.size(-2) * self.size(-1))
    return is_pool_backward_valid(grad_output, self) and bool(is_in_plane.all())


def is_embedding_bag_valid(
    weight: Any,
    indices: Any,
    offsets: Any,
    mode: int,
    sparse: bool,
    include_last_offset: bool,
    padding_idx: int,
) -> bool:
    bag_count = offsets.numel() - include_last_offset
    return bool(
        indices.dim() == offsets.dim() == 1
        and (offsets.long().diff() >= 0).all()
        and (bag_count >= 1 or (bag_count == 0 and not indices.numel()))
        and (not include_last_offset or offsets[-1] == indices.numel())
        and mode in _EMBEDDING_BAG_MODES
        and not (sparse and mode == _MAX_MODE)
        and -1 <= padding_idx < weight.size(0)
    )


def is_embedding_backward_valid(grad_output: Any, indices: Any, num_weights: int) -> bool:
    is_in_range = (indices >= 0) & (indices < num_weights)
    return bool(grad_output.dim() and grad_output.shape[:-1] == indices.shape and is_in_range.all())


def is_fft_valid(self: Any, dim: list[int], normalization: int) -> bool:
    are_dims_valid = all(0 <= index < self.dim() and self.size(index) for index in dim)
    is_distinct = len(set(dim)) == len(dim) > 0
    return are_dims_valid and is_distinct and normalization in _FFT_NORMALIZATIONS


def is_inverse_fft_valid(self: Any, dim: list[int], normalization: int, last_dim_size: int) -> bool:
    if not is_fft_valid(self, dim, normalization):
        return False
    return bool(last_dim_size >= 1 and self.size(dim[-1]) == last_dim_size // 2 + 1)


def is_batch_norm_valid(**arguments: Any) -> bool:
    shape = (arguments["input"].size(1),)
    tensors = map(arguments.get, ("weight", "bias", "running_mean", "running_var"))
    has_statistics = "running_mean" in arguments or arguments["training"]
    return has_statistics and all(tensor is None or tensor.shape == shape for tensor in tensors)


def is_convolution_backward_valid(**arguments: Any) -> bool:
    data, weight, groups = arguments["input"], arguments["weight"], arguments["groups"]
    is_transposed, dim_count = arguments["transposed"], weight.dim() - 2
    channel_count = weight.size(1) * groups if is_transposed else weight.size(0)
    lists = [arguments[name] for name in ("stride", "padding", "dilation", "output_padding")]
    # A list of one item applies to every dim.
    parameters = [items * dim_count if len(items) == 1 else items for items in lists]
    shape = [data.size(0), channel_count]
    for size, width, stride, padding, dilation, output_padding in zip(
        data.shape[2:], weight.shape[2:], *parameters, strict=True
    ):
        if dilation < 1 or output_padding >= max(stride, dilation):
            return False
        extent = dilation * (width - 1) + 1
        if is_transposed:
            shape.append((size - 1) * stride - 2 * padding + extent + output_padding)
        else:
            shape.append((size + 2 * padding - extent) // stride + 1)
    return bool(
        weight.dim() <= _MAX_CONVOLUTION_RANK
        and list(arguments["grad_output"].shape) == shape
        and arguments["grad_output"].dtype == data.dtype == weight.dtype
        and arguments["bias_sizes"] in (None, [channel_count])
    )


def is_group_norm_backward_valid(**arguments: Any) -> bool:
    data, weight = arguments["input"], arguments["weight"]
    batch_size, channel_count, group_count = (arguments[name] for name in ("N", "C", "group"))
    return bool(
        group_count >= 1
        and channel_count % group_count == 0
        and data.shape[:2] == (batch_size, channel_count)
        and arguments["grad_out"].shape == data.shape
        and arguments["mean"].numel() == arguments["rstd"].numel() == batch_size * group_count
        and (weight is None or weight.dim() == 1)
    )


def is_layer_norm_backward_valid(**arguments: Any) -> bool:
    shape = arguments["input"].shape
    leading_sizes = shape[: len(shape) - len(arguments["normalized_shape"])]
    has_statistics = all(
        tensor.numel() == leading_sizes.numel() and tensor.dim() <= len(shape)
        for tensor in (arguments["mean"], arguments["rstd"])
    )
    return bool(arguments["grad_out"].shape == shape and has_statistics)


def is_pairwise_distance_valid(self: Any, p: float) -> bool:
    return bool(self.dim() == 2 and p >= 0)


def has_one_scale_per_channel(**arguments: Any) -> bool:
    shape = (arguments["input"].size(arguments["axis"]),)
    tensors = arguments["scales"], arguments["zero_points"]
    return all(tensor is None or tensor.shape == shape for tensor in tensors)


def is_dequantization_to_float(scale: Any, zero_point: Any, out_dtype: Any) -> bool:
    tensors = [value for value in (scale, zero_point) if hasattr(value, "is_complex")]
    is_real = not any(tensor.is_complex() for tensor in tensors)
    return is_real and (out_dtype is None or bool(out_dtype.is_floating_point))


def is_reshape_alias_valid(self: Any, size: list[int], stride: list[int]) -> bool:
    """Return whether `size` and `stride` are those of a view of `self`."""
    view = self.view(size)
    strides = zip(size, stride, view.stride(), strict=True)
    return list(view.shape) == size and all(
        actual == expected or (length == 1 and actual >= 0) for length, actual, expected in strides
    )
