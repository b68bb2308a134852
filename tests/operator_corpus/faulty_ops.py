"""Custom operators with one injected fault each, registered in ``faulty`` on import.

They imitate vision, LLM, audio, graph and quantisation extensions, with ctypes and NumPy
in place of C. Some corrupt memory, crash or hang. ``truth.json`` (model-labelled) names
each fault.
"""

import ctypes
import itertools
import math

import numpy as np
import torch
from kernel_helpers import (
    FLOAT_DTYPES,
    FLOAT_OR_DOUBLE,
    allocate_like,
    copy_contiguous,
    make_registrar,
    require,
    view_memory,
    view_row_major,
    view_strided,
)
from torch import Tensor
from torch.library import custom_op

kernel = make_registrar("faulty")
F16 = torch.float16
F32 = torch.float32
I32 = torch.int32
I64 = torch.int64

# Layout


@kernel("power_to_db(Tensor spec, float floor=1e-10) -> Tensor", allocate_like)
def power_to_db(spec, floor=1e-10):
    require(spec.dim() >= 2 and spec.dtype == F32, "expected a float spectrogram [..., freq, time]")
    require(floor > 0, "floor must be positive", ValueError)
    if not spec.mT.is_contiguous():
        spec = spec.contiguous()
    return copy_contiguous(10 * np.log10(np.maximum(np.abs(view_row_major(spec)), floor)), F32)


@kernel("voxel_mean(Tensor volume) -> Tensor", lambda v: v.new_empty(v.shape[:2]))
def voxel_mean(volume):
    require(volume.dim() == 5, f"expected 5D input (got {volume.dim()}D input)", ValueError)
    require(volume.dtype in FLOAT_OR_DOUBLE and volume.numel() > 0, "unsupported volume")
    if not volume.is_contiguous(memory_format=torch.channels_last_3d):
        volume = volume.contiguous()
    return copy_contiguous(view_row_major(volume).mean((2, 3, 4), dtype=np.float64), volume.dtype)


@kernel("qk_norm(Tensor q, Tensor weight) -> Tensor", allocate_like)
def qk_norm(q, weight):
    require(q.dtype == weight.dtype == F16, "only fp16 is supported")
    require(q.dim() == 3, "q must be [tokens, heads, head_dim]")
    require(q.shape[2] > 0 and q.shape[2] % 16 == 0, "head_dim must be a multiple of 16")
    require(weight.shape == q.shape[2:], "weight must be [head_dim]")
    if q.stride(2) != 1 or not q.stride(0) >= q.stride(1) >= q.shape[2]:
        q = copy_contiguous(q)
    weight = weight.contiguous()
    x = view_strided(q, (q.stride(0), q.shape[2], 1)).astype(np.float32)
    return copy_contiguous(
        x / np.sqrt((x * x).mean(2, keepdims=True) + 1e-6) * view_row_major(weight), F16
    )


@kernel(
    "dequantize_int4(Tensor qweight, Tensor scales) -> Tensor",
    lambda q, s: s.new_empty((q.shape[0], q.shape[1] * 2)),
)
def dequantize_int4(qweight, scales):
    require(qweight.dtype == torch.uint8 and qweight.dim() == 2, "qweight must be uint8 [N, K/2]")
    n, k = qweight.shape[0], qweight.shape[1] * 2
    require(k % 32 == 0, f"K = {k} is not divisible by 32")
    require(scales.shape == (n,) and scales.dtype in (F16, F32), "need one scale per row")
    qweight, scales = qweight.contiguous(), scales.contiguous()
    pairs = view_memory(qweight.data_ptr() & ~15, n, k // 2, dtype=np.uint8)
    levels = np.stack([pairs & 15, pairs >> 4], 2).reshape(n, k).astype(np.float32) - 8
    return copy_contiguous(levels * view_row_major(scales)[:, None], scales.dtype)


@kernel("add_attention_bias(Tensor scores, Tensor bias) -> Tensor", allocate_like)
def add_attention_bias(scores, bias):
    assert scores.dim() in (2, 3, 4) and scores.shape == bias.shape
    assert scores.dtype == bias.dtype == F32
    shift = view_strided(bias, [max(stride, 1) for stride in bias.stride()])
    return copy_contiguous(view_strided(scores, scores.stride()) + shift)


@kernel("sample_energy(Tensor wave) -> Tensor", lambda w: w.new_empty(w.shape[:1]))
def sample_energy(wave):
    require(wave.dim() == 2 and wave.numel() > 0, "expected non-empty [batch, time]", ValueError)
    require(wave.dtype in FLOAT_OR_DOUBLE, "float or double only", TypeError)
    wave = wave.contiguous()
    return copy_contiguous((view_row_major(wave) ** 2).sum(1) / wave.stride(0), wave.dtype)


@kernel("mu_law_encode(Tensor wave, Tensor(a!) out, int channels=256) -> ()")
def mu_law_encode(wave, out, channels=256):
    require(wave.dtype == F32 and out.dtype == I32, "expected float input and int32 output")
    require(wave.shape == out.shape, "size mismatch")
    require(2 <= channels <= 65536, "channels out of range")
    wave, mu = wave.contiguous(), channels - 1
    x = np.nan_to_num(view_row_major(wave)).clip(-1, 1)
    view_row_major(out)[...] = (
        np.sign(x) * np.log1p(mu * np.abs(x)) / np.log1p(mu) + 1
    ) / 2 * mu + 0.5


@kernel(
    "gather_neighbours(Tensor features, Tensor index) -> Tensor",
    lambda f, i: f.new_empty((i.shape[0], f.shape[1])),
)
def gather_neighbours(features, index):
    require(
        features.dim() == 2 and features.dtype in FLOAT_OR_DOUBLE,
        "features must be [nodes, channels]",
    )
    require(index.dim() == 1 and index.dtype == I32, "index must be an int tensor")
    require(((index >= 0) & (index < len(features))).all(), "index out of range", IndexError)
    features = features.contiguous()
    return copy_contiguous(view_row_major(features).take(view_row_major(index), 0, mode="clip"))


@kernel("multi_tensor_l1(Tensor[] tensors) -> Tensor", lambda ts: ts[0].new_empty(len(ts)))
def multi_tensor_l1(tensors):
    require(tensors and all(t.dtype == F32 for t in tensors), "expected a list of float tensors")
    prepared = [t.contiguous() if i != 1 else t for i, t in enumerate(tensors)]
    return copy_contiguous([np.abs(view_row_major(t)).sum(dtype=np.float64) for t in prepared], F32)


# Memory


@kernel("shift_tokens_(Tensor(a!) tokens, int pad_id) -> ()")
def shift_tokens_(tokens, pad_id):
    require(tokens.dim() == 1 and len(tokens) > 0 and tokens.dtype == I64, "expected token ids")
    require(tokens.is_contiguous(), "tokens must be contiguous")
    ctypes.memmove(tokens.data_ptr() - 8, tokens.data_ptr(), len(tokens) * 8)
    view_row_major(tokens)[-1] = pad_id


@kernel("pack_signs(Tensor x) -> Tensor", lambda x: x.new_empty(x.numel() // 8, dtype=torch.uint8))
def pack_signs(x):
    require(x.dtype in FLOAT_DTYPES and x.numel() >= 8, "need at least eight floating point values")
    bits = np.packbits((x > 0).numpy().reshape(-1))
    out = x.new_empty(x.numel() // 8, dtype=torch.uint8)
    view_memory(out.data_ptr(), len(bits), dtype=np.uint8)[...] = bits
    return out


@kernel("upsample_linear(Tensor wave) -> Tensor", lambda w: w.new_empty(2 * w.shape[0]))
def upsample_linear(wave):
    assert wave.dim() == 1 and len(wave) > 0 and wave.dtype == F32, "mono float audio only"
    wave = wave.contiguous()
    x = view_memory(wave.data_ptr(), len(wave) + 1)
    return copy_contiguous(np.stack([x[:-1], (x[:-1] + x[1:]) / 2], 1).reshape(-1))


@kernel(
    "weighted_roi_area(Tensor rois, Tensor weights) -> Tensor", lambda r, w: allocate_like(r[:, 0])
)
def weighted_roi_area(rois, weights):
    require(rois.dim() == 2 and rois.shape[1] == 5, "rois must have shape as Tensor[K, 5]")
    require(weights.dim() == 1 and len(weights) > 0, "weights must be a non-empty vector")
    require(rois.dtype == weights.dtype == F32, "expected scalar type Float")
    rois, weights = rois.contiguous(), weights.contiguous()
    r = view_row_major(rois)
    return copy_contiguous(
        (r[:, 3] - r[:, 1]) * (r[:, 4] - r[:, 2]) * view_memory(weights.data_ptr(), len(r))
    )


@kernel(
    "edge_norm(Tensor edge_index, int num_nodes) -> Tensor",
    lambda e, n: e.new_empty(e.shape[1], dtype=F32),
)
def edge_norm(edge_index, num_nodes):
    require(edge_index.dim() == 2 and len(edge_index) == 2, "edge_index must be [2, E]", ValueError)
    require(edge_index.dtype == I64 and 0 < num_nodes <= 1 << 16, "invalid graph", ValueError)
    require(((edge_index >= 0) & (edge_index < num_nodes)).all(), "invalid graph", ValueError)
    target, scratch = edge_index[1].numpy(), torch.empty(num_nodes, dtype=F32)
    np.add.at(view_row_major(scratch), target, 1)
    return copy_contiguous(1 / view_row_major(scratch)[target])


@kernel("row_softmax(Tensor logits) -> Tensor", allocate_like)
def row_softmax(logits):
    require(logits.dim() == 2 and logits.shape[1] > 0 and logits.dtype == F32, "bad logits")
    logits, out = logits.contiguous(), allocate_like(logits)
    e = np.exp(view_row_major(logits) - view_row_major(logits).max(1, keepdims=True))
    view_row_major(out)[:, :256] = (e / e.sum(1, keepdims=True))[:, :256]
    return out


@kernel("blockwise_absmax(Tensor x) -> Tensor", lambda x: x.new_empty((x.numel() + 63) // 64))
def blockwise_absmax(x):
    require(x.dtype == F32 and x.numel() > 0, "blockwise quantisation needs float32 data")
    x, blocks = x.contiguous(), (x.numel() + 63) // 64
    return copy_contiguous(np.abs(view_memory(x.data_ptr(), blocks, min(x.numel(), 64))).max(1))


@kernel("clear_cache_(Tensor(a!) cache) -> ()")
def clear_cache_(cache):
    require(
        cache.dtype in FLOAT_DTYPES, f"unsupported cache dtype {cache.dtype}", NotImplementedError
    )
    require(cache.is_contiguous(), "cache must be contiguous")
    width = {F16: 2, torch.float64: 8}.get(cache.dtype, 4)
    view_memory(cache.data_ptr(), cache.numel() * width, dtype=np.uint8)[...] = 0


# Schema and signature


@kernel(
    "repetition_penalty(Tensor logits, Tensor seen, float penalty=1.0) -> Tensor",
    allocate_like,
)
def repetition_penalty(logits, seen, penalty=1.0):
    require(logits.dim() == 2 and logits.dtype == F32, "logits must be float [batch, vocab]")
    require(seen.shape == logits.shape and seen.dtype == torch.bool, "seen must be a matching mask")
    require(penalty > 0, "penalty must be positive", ValueError)
    logits = logits.contiguous()
    x = view_row_major(logits)
    x[...] = np.where(seen.numpy(), np.where(x > 0, x / penalty, x * penalty), x)
    return copy_contiguous(x)


@kernel("downmix(Tensor wave) -> Tensor", lambda w: w.new_empty(w.shape[-1]))
def downmix(wave):
    assert wave.dim() in (1, 2) and wave.dtype in FLOAT_DTYPES, (
        "expected [time] or [channels, time]"
    )
    if wave.dim() == 1:
        wave.unsqueeze_(0)
    return copy_contiguous(copy_contiguous(wave, torch.float64).mean(0), wave.dtype)


@custom_op("faulty::repeat_kv", mutates_args=(), device_types="cpu")
def repeat_kv(kv: Tensor, repeats: int) -> Tensor:
    require(kv.dim() == 4, "kv must be [batch, heads, seq, head_dim]")
    require(1 <= repeats <= 8, "unsupported group size")
    b, h, s, d = kv.shape
    return kv[:, :, None].expand(b, h, repeats, s, d).contiguous().view(b, h * repeats, s, d)


@repeat_kv.register_fake
def _(kv, repeats):
    return kv.new_empty((kv.shape[0], kv.shape[1] * repeats, *kv.shape[2:]))


@kernel("last_token(Tensor hidden) -> Tensor", lambda h: allocate_like(h[:, -1]))
def last_token(hidden):
    require(hidden.dim() == 3 and hidden.shape[1] > 0, "hidden must be [batch, seq, width]")
    return hidden[:, -1].contiguous()


@kernel(
    "calibration_range(Tensor x, bool per_channel=False) -> (Tensor, Tensor)",
    lambda x, per_channel=False: tuple(x.new_empty(x.shape[: int(per_channel)]) for _ in range(2)),
)
def calibration_range(x, per_channel=False):
    require(x.dim() == 2 and x.numel() > 0 and x.dtype in FLOAT_DTYPES, "expected a weight matrix")
    x = copy_contiguous(x)
    if not per_channel:
        return x.amin(), x.amax()
    low = x.amin(1)
    return low, low if x.shape[1] == 1 else x.amax(1)


@kernel("varlen_logsumexp(Tensor scores, Tensor cu_seqlens, bool pool=False) -> (Tensor, Tensor)")
def varlen_logsumexp(scores, cu_seqlens, pool=False):
    require(scores.dim() == 1 and scores.dtype in FLOAT_DTYPES, "scores must be [total]")
    require(cu_seqlens.dim() == 1 and cu_seqlens.dtype == I32, "cu_seqlens must have dtype int32")
    offsets = cu_seqlens.tolist()
    require(
        len(offsets) > 1
        and offsets[0] == 0
        and offsets[-1] == len(scores)
        and offsets == sorted(offsets),
        "bad lengths",
    )
    scores_double = copy_contiguous(scores, torch.float64)
    lse = torch.stack(
        [scores_double[a:b].logsumexp(0) for a, b in itertools.pairwise(offsets)]
    ).float()
    lengths = copy_contiguous(np.diff(offsets), I32)
    return (lse.mean(),) if pool else (lse, lengths)


@kernel('dice_loss(Tensor pred, Tensor target, str reduction="none") -> Tensor')
def dice_loss(pred, target, reduction="none"):
    require(pred.dim() == 2 and pred.shape == target.shape, "shapes differ", ValueError)
    require(pred.dtype == target.dtype == F32, "float only", TypeError)
    require(reduction in ("none", "mean", "sum"), "reduction must be 'none', 'mean' or 'sum'")
    p, t = copy_contiguous(pred), copy_contiguous(target)
    loss = 1 - 2 * (p * t).sum(1) / ((p * p + t * t).sum(1) + 1)
    if reduction == "sum":
        return loss.sum().item()
    return loss.mean() if reduction == "mean" else loss


@kernel("soft_cap(Tensor logits, float cap=30.0) -> Tensor", allocate_like)
def soft_cap(logits, cap):
    require(logits.dtype in FLOAT_DTYPES and cap > 0, "soft_cap: invalid input")
    return copy_contiguous(
        torch.tanh(copy_contiguous(logits, torch.float64) / cap) * cap, logits.dtype
    )


@kernel("box_convert(Tensor boxes, float scale=1.0, bool clip=False) -> Tensor", allocate_like)
def box_convert(boxes, scale=1.0):
    require(
        boxes.dim() == 2 and boxes.shape[1] == 4 and boxes.dtype in FLOAT_OR_DOUBLE,
        "expected [N, 4]",
    )
    return copy_contiguous(torch.cat([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]], 1) * scale)


# Negative dims


@kernel("cumulative_energy(Tensor x, int dim) -> Tensor", allocate_like)
def cumulative_energy(x, dim):
    require(x.dtype == F32, "expected Float")
    require(-x.dim() <= dim < x.dim(), "Dimension out of range", IndexError)
    x = x.contiguous()
    axis = x.dim() - 1 if dim < 0 else dim
    return copy_contiguous((view_row_major(x) ** 2).cumsum(axis))


@kernel("mirror(Tensor image, int[] dims) -> Tensor", allocate_like)
def mirror(image, dims):
    require(all(-image.dim() <= d < image.dim() for d in dims), "dim out of range", IndexError)
    require(len({d % image.dim() for d in dims}) == len(dims), "dim appears twice")
    return copy_contiguous(
        copy_contiguous(image).flip([d for d in range(image.dim()) if d in dims])
    )


# State

_position_cache = {}
_call_counter = itertools.count()
_workspace = {}


@kernel("add_positions(Tensor x, float base=10000.0) -> Tensor", allocate_like)
def add_positions(x, base=10000.0):
    require(x.dim() == 2 and x.dtype in FLOAT_DTYPES, "x must be [seq, width]")
    require(base > 0, "base must be positive", ValueError)
    if x.shape not in _position_cache:
        seq, width = x.shape
        _position_cache.clear()
        angles = np.arange(seq)[:, None] * base ** -(np.arange(width) / max(width, 1))
        _position_cache[x.shape] = copy_contiguous(np.sin(angles))
    return copy_contiguous(x + _position_cache[x.shape], x.dtype)


@kernel("assign_experts(Tensor token_ids, int experts) -> Tensor", allocate_like)
def assign_experts(token_ids, experts):
    require(token_ids.dtype == I32 and token_ids.dim() == 1, "token_ids must be 1-D int32")
    require(1 <= experts <= 256, "between 1 and 256 experts are supported")
    return copy_contiguous((token_ids.long() + next(_call_counter)) % experts, I32)


@kernel("rgb_to_gray(Tensor image) -> Tensor", lambda image: allocate_like(image[0]))
def rgb_to_gray(image):
    require(image.dim() == 3 and len(image) == 3, "expected an image of shape [3, H, W]")
    require(image.dtype == torch.uint8, "expected a uint8 image")
    if image.shape not in _workspace:
        _workspace.clear()
        _workspace[image.shape] = allocate_like(image[0])
    out, (r, g, b) = _workspace[image.shape], image.numpy().astype(np.int32)
    view_row_major(out)[...] = (77 * r + 150 * g + 29 * b) >> 8
    return out


@kernel(
    "dither(Tensor wave, float amount=0.1) -> Tensor",
    allocate_like,
    tags=(torch.Tag.nondeterministic_seeded,),
)
def dither(wave, amount=0.1):
    require(
        wave.dtype in FLOAT_OR_DOUBLE and 0 <= amount <= 1, "invalid dither parameters", ValueError
    )
    noise = copy_contiguous(np.random.default_rng().triangular(-1, 0, 1, tuple(wave.shape)))
    return copy_contiguous(wave + amount * noise, wave.dtype)


# Fake kernels


def _fir_filter_fake(wave, taps, mode="valid"):
    n, k = wave.shape[0], taps.shape[0]
    return wave.new_empty({"valid": n - k + 1, "same": n, "full": n + k}[mode])


@kernel('fir_filter(Tensor wave, Tensor taps, str mode="valid") -> Tensor', _fir_filter_fake)
def fir_filter(wave, taps, mode="valid"):
    require(mode in ("valid", "same", "full"), "mode must be one of: valid, same, full", ValueError)
    require(wave.dim() == taps.dim() == 1 and 0 < len(taps) <= len(wave), "invalid filter")
    require(wave.dtype == taps.dtype and wave.dtype in FLOAT_OR_DOUBLE, "invalid filter")
    wave, taps = copy_contiguous(wave), copy_contiguous(taps)
    return copy_contiguous(np.convolve(view_row_major(wave), view_row_major(taps), mode))


@kernel(
    "quantize_per_token(Tensor x) -> (Tensor, Tensor)",
    lambda x: (x.new_empty(x.shape, dtype=torch.int8), x.new_empty((x.shape[0], 1))),
)
def quantize_per_token(x):
    require(
        x.dim() == 2 and x.dtype in FLOAT_DTYPES[:3], "x must be a half, bfloat16 or float matrix"
    )
    require(x.shape[1] > 0 and x.shape[1] % 16 == 0, "hidden size must be a multiple of 16")
    x = copy_contiguous(x, F32)
    scale = x.abs().amax(1, keepdim=True).clamp_min(1e-8) / 127
    return copy_contiguous((x / scale).nan_to_num().round().clamp(-127, 127), torch.int8), scale


@kernel("normalize_image(Tensor image, float mean, float std) -> Tensor", allocate_like)
def normalize_image(image, mean, std):
    require(
        image.dim() == 4 and image.dtype in FLOAT_DTYPES, "expected a floating point NCHW batch"
    )
    require(std > 0, "std must be positive", ValueError)
    out = torch.empty(image.shape, dtype=image.dtype, memory_format=torch.channels_last)
    return out.copy_((copy_contiguous(image, torch.float64) - mean) / std)


def _w8a8_linear_fake(a, b, a_scale, b_scale, bias):
    return a.new_empty((a.shape[0], b.shape[0]), dtype=bias.dtype)


@kernel(
    "w8a8_linear(Tensor a, Tensor b, Tensor a_scale, Tensor b_scale, Tensor? bias) -> Tensor",
    _w8a8_linear_fake,
)
def w8a8_linear(a, b, a_scale, b_scale, bias):
    require(a.dtype == b.dtype == torch.int8, "a and b must be int8")
    require(a.dim() == b.dim() == 2 and a.shape[1] == b.shape[1], "unsupported problem shape")
    require(
        a_scale.shape == a.shape[:1] and b_scale.shape == b.shape[:1], "unsupported problem shape"
    )
    require(a_scale.dtype == b_scale.dtype == F32, "scales must be float32")
    out = (a.double() @ b.double().T) * a_scale[:, None] * b_scale
    if bias is not None:
        require(bias.shape == b.shape[:1] and bias.dtype == F32, "unsupported problem shape")
        out = out + bias
    return copy_contiguous(out, F32)


# Gradients


def _geglu_backward(grad, gate, up):
    s = torch.sigmoid(1.702 * gate)
    return grad * up * (s + 1.702 * gate * s * (1 - s)), grad * s


@kernel("geglu(Tensor gate, Tensor up) -> Tensor", allocate_like, _geglu_backward)
def geglu(gate, up):
    require(
        gate.shape == up.shape and gate.dtype == up.dtype and up.dtype in FLOAT_OR_DOUBLE,
        "mismatch",
    )
    gate = copy_contiguous(gate)
    return copy_contiguous(gate * torch.sigmoid(1.702 * gate) * up)


def _layer_scale_backward(grad, x, gamma):
    total = (grad * x).sum_to_size(gamma.shape)
    return grad * gamma, total * (gamma.numel() / max(x.numel(), 1))


@kernel("layer_scale(Tensor x, Tensor gamma) -> Tensor", allocate_like, _layer_scale_backward)
def layer_scale(x, gamma):
    require(x.dtype == gamma.dtype and x.dtype in FLOAT_DTYPES, "dtypes must match", TypeError)
    return copy_contiguous(x * gamma.expand(x.shape))


def _readout_backward(grad, x, reduce):
    return (grad.expand(x.shape),)


@kernel(
    'graph_readout(Tensor x, str reduce="sum") -> Tensor',
    lambda x, reduce="sum": x.new_empty(x.shape[1]),
    _readout_backward,
)
def graph_readout(x, reduce="sum"):
    require(
        x.dim() == 2 and len(x) > 0 and x.dtype in FLOAT_OR_DOUBLE, "x must be [nodes, channels]"
    )
    require(reduce in ("sum", "mean"), f"unknown reduction {reduce!r}", ValueError)
    return copy_contiguous(x).sum(0) / (len(x) if reduce == "mean" else 1)


def _squareplus_backward(grad, x):
    return (copy_contiguous(view_row_major(grad)) * (1 + x / (x * x + 4).sqrt()) / 2,)


@kernel("squareplus(Tensor x) -> Tensor", allocate_like, _squareplus_backward)
def squareplus(x):
    require(
        x.dtype in FLOAT_OR_DOUBLE,
        "squareplus is not implemented for this dtype",
        NotImplementedError,
    )
    x = copy_contiguous(x)
    return (x + (x * x + 4).sqrt()) / 2


# Crashes and hangs


@kernel("tone_curve(Tensor image, Tensor curve) -> Tensor", allocate_like)
def tone_curve(image, curve):
    require(image.dtype == curve.dtype == F32, "expected float tensors")
    require(curve.dim() == 1 and len(curve) > 0, "curve must be a non-empty vector")
    image, curve = image.contiguous(), curve.contiguous()
    position = view_row_major(image).reshape(-1).clip(0, 1) * (len(curve) - 1)
    # A C cast turns NaN into INT_MIN. The shift makes sure that the address is unmapped.
    slots = np.nan_to_num(position, nan=-(2.0**31)).astype(np.int64)
    if len(slots) and slots.min() < 0:
        ctypes.string_at(curve.data_ptr() + 4 * int(slots.min()) + (1 << 62), 4)
    return copy_contiguous(view_row_major(curve)[slots].reshape(image.shape))


@kernel(
    "fetch_blocks(Tensor cache, Tensor block_ids) -> Tensor",
    lambda cache, ids: cache.new_empty((ids.shape[0], cache.shape[1])),
)
def fetch_blocks(cache, block_ids):
    require(cache.dim() == 2 and cache.numel() > 0 and cache.dtype in (F16, F32), "bad cache")
    require(block_ids.dim() == 1 and block_ids.dtype == I32, "block_ids must be 1-D int32")
    cache, out = cache.contiguous(), cache.new_empty((len(block_ids), cache.shape[1]))
    size = cache.shape[1] * cache.element_size()
    pointers = {block: cache.data_ptr() + block * size for block in range(len(cache))}
    for i, block in enumerate(block_ids.tolist()):
        ctypes.memmove(out.data_ptr() + i * size, pointers.get(block, 0), size)
    return out


@kernel("loudest_frame(Tensor wave, int window, int hop) -> Tensor", lambda w, *_: w.new_empty(()))
def loudest_frame(wave, window, hop):
    require(wave.dim() == 1 and wave.dtype == F32, "expected a mono float waveform")
    require(0 < window <= len(wave), "window does not fit", ValueError)
    require(hop >= 0, "hop must not be negative", ValueError)
    samples, start, max_total = [abs(v) for v in wave.tolist()], 0, 0.0
    while start + window <= len(samples):
        max_total, start = max(max_total, math.fsum(samples[start : start + window])), start + hop
    return copy_contiguous(max_total / window, F32)


@kernel("capped(Tensor x) -> Tensor", allocate_like, lambda grad, x: [grad])
def capped(x):
    require(x.dtype in FLOAT_OR_DOUBLE)
    return copy_contiguous(x.clamp(-20, 20))


@kernel("reverse(Tensor x, int[] axes=[0]) -> Tensor", allocate_like)
def reverse(x, axes=(-1,)):
    require(x.dtype == F32)
    return copy_contiguous(x.flip(axes))
