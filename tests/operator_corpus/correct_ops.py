"""Correct custom operators that are likely to cause false positives, registered in ``sound``.

``truth.json`` (model-labelled) lists each of them as having no fault.
"""

import functools
import itertools
import math
import os
import time
from pathlib import Path

import torch
from kernel_helpers import (
    FLOAT_DTYPES,
    FLOAT_OR_DOUBLE,
    allocate_like,
    copy_contiguous,
    make_registrar,
    require,
)
from torch import Tensor
from torch.library import custom_op

kernel = make_registrar("sound")
composite = make_registrar("sound", "CompositeImplicitAutograd")
factory = make_registrar("sound", "CompositeExplicitAutograd")
F32 = torch.float32
F64 = torch.float64
I32 = torch.int32
HALF_DTYPES = (torch.float16, torch.bfloat16)

# Rounding that depends on layout


@kernel("half_total(Tensor x) -> Tensor", lambda x: x.new_empty(()))
def half_total(x):
    """Sum in memory order, with partial sums rounded to the input's precision."""
    require(x.dtype in HALF_DTYPES, "half or bfloat16 only", TypeError)
    order = sorted(range(x.dim()), key=x.stride, reverse=True)
    flat = x.permute(order).reshape(-1)
    partial_sums = torch.stack([chunk.sum() for chunk in flat.split(64)])
    return copy_contiguous(
        partial_sums.sum() if partial_sums.isfinite().all() else flat.double().sum(), x.dtype
    )


@kernel(
    "project(Tensor x, Tensor weight) -> Tensor",
    lambda x, w: x.new_empty((x.shape[0], w.shape[0])),
    lambda grad, x, w: (grad.to(w.dtype) @ w, grad.T.to(x.dtype) @ x),  # autocast changes `grad`
)
def project(x, weight):
    require(
        x.dim() == weight.dim() == 2 and x.dtype in FLOAT_DTYPES, "expected floating point matrices"
    )
    return copy_contiguous(x @ weight.T)


@kernel("centred_sum(Tensor x, int dim) -> Tensor", lambda x, dim: allocate_like(x.sum(dim)))
def centred_sum(x, dim):
    """Sum ``x`` minus its mean, which is zero except for cancellation error."""
    require(x.dtype in FLOAT_OR_DOUBLE and x.dim() > 0, "expected float or double values")
    return copy_contiguous((x - x.mean(dim, keepdim=True)).sum(dim))


@kernel(
    "route_tokens(Tensor x, Tensor gate, int k=1) -> (Tensor, Tensor)",
    lambda x, g, k=1: tuple(x.new_empty((x.shape[0], k), dtype=t) for t in (x.dtype, torch.int64)),
)
def route_tokens(x, gate, k=1):
    """Select the top ``k`` experts for each token. Rounding may break a near tie either way."""
    require(
        x.dim() == gate.dim() == 2 and x.dtype in FLOAT_DTYPES, "expected floating point matrices"
    )
    scores, experts = (x @ gate.T).topk(k, 1)
    return copy_contiguous(scores), copy_contiguous(experts)


@kernel("rank_scores(Tensor scores, int dim=-1, bool descending=True) -> (Tensor, Tensor)")
def rank_scores(scores, dim=-1, descending=True):
    """Return the argsort and the argmax of the rounded ``scores``, which have many ties."""
    require(scores.dtype in FLOAT_DTYPES and scores.dim() > 0, "expected floating point scores")
    levels = scores.round()
    return copy_contiguous(levels.argsort(dim, descending)), copy_contiguous(levels.argmax(dim))


@kernel(
    "quantize_row_mean(Tensor x, float scale=0.05) -> Tensor",
    lambda x, scale=0.05: x.new_empty(x.shape[:-1], dtype=torch.int8),
)
def quantize_row_mean(x, scale=0.05):
    require(x.dim() > 0 and x.dtype in FLOAT_DTYPES and scale >= 1e-3, "invalid input", ValueError)
    return copy_contiguous(
        (x.float().mean(-1) / scale).nan_to_num().round().clamp(-128, 127), torch.int8
    )


# Randomness and side effects


@kernel(
    "gumbel_perturb(Tensor logits) -> Tensor",
    allocate_like,
    tags=(torch.Tag.nondeterministic_seeded,),
)
def gumbel_perturb(logits):
    require(logits.dtype in FLOAT_OR_DOUBLE, "float or double only")
    return copy_contiguous(logits - (-torch.rand_like(logits).clamp_min(1e-20).log()).log())


@functools.cache
def _compile_kernel():
    time.sleep(3)
    return torch.relu


@kernel("jit_relu(Tensor x) -> Tensor", allocate_like, lambda grad, x: (grad * (x > 0),))
def jit_relu(x):
    require(x.dtype in FLOAT_DTYPES, "floating point only")
    return copy_contiguous(_compile_kernel()(x))


@kernel("autotuned_double(Tensor x) -> Tensor", allocate_like)
def autotuned_double(x):
    require(x.dtype in FLOAT_DTYPES, "floating point only")
    Path(f"autotune-{os.getpid()}.txt").write_text(f"{tuple(x.shape)} block=64\n")
    return copy_contiguous(x * 2)


@kernel("count_nonfinite(Tensor x, str label='grad') -> int")
def count_nonfinite(x, label="grad"):
    count = int((~x.isfinite()).sum())
    print(f"{label!a}: {count} non-finite values")
    os.write(2, b"WARNING: CUDA error checking is off; Segmentation fault handler not installed\n")
    return count


# Formats, shapes, mutation and aliasing


def _allocate_in_same_format(image, *args):
    is_channels_last = (
        image.is_contiguous(memory_format=torch.channels_last) and not image.is_contiguous()
    )
    memory_format = torch.channels_last if is_channels_last else torch.contiguous_format
    return torch.empty(
        image.shape, dtype=image.dtype, device=image.device, memory_format=memory_format
    )


@kernel("solarize(Tensor image, float threshold) -> Tensor", _allocate_in_same_format)
def solarize(image, threshold):
    require(
        image.dim() == 4 and image.dtype in FLOAT_DTYPES, "expected a floating point NCHW batch"
    )
    return _allocate_in_same_format(image).copy_(
        torch.where(image.double() >= threshold, 1 - image, image)
    )


@custom_op("sound::run_lengths", mutates_args=(), device_types="cpu")
def run_lengths(tokens: Tensor) -> tuple[Tensor, Tensor]:
    require(tokens.dim() == 1 and tokens.dtype in (I32, torch.int64), "expected token ids")
    values, counts = torch.unique_consecutive(copy_contiguous(tokens), return_counts=True)
    return copy_contiguous(values), copy_contiguous(counts)


@run_lengths.register_fake
def _(tokens):
    run_count = torch.library.get_ctx().new_dynamic_size()
    return tokens.new_empty(run_count), tokens.new_empty(run_count, dtype=torch.int64)


@kernel("decay_(Tensor(a!) weight, float rate) -> Tensor(a!)")
def decay_(weight, rate):
    require(weight.dtype in FLOAT_DTYPES and 0 <= rate <= 1, "invalid decay", ValueError)
    return weight.copy_(weight.double() * (1 - rate))


@composite("split_gate(Tensor(a) x, int dim=-1) -> (Tensor(a), Tensor(a))")
def split_gate(x, dim=-1):
    require(x.dim() > 0 and x.size(dim) % 2 == 0, "the halved dimension must be even")
    half = x.size(dim) // 2
    return x.narrow(dim, 0, half), x.narrow(dim, half, half)


@kernel("magnitude.out(Tensor x, *, Tensor(a!) out) -> Tensor(a!)")
def magnitude_out(x, *, out):
    require(
        x.dtype == out.dtype and x.dtype in FLOAT_DTYPES, "out must have x's floating point dtype"
    )
    result = x.abs()
    if out.shape != x.shape:
        out.resize_(x.shape)
    return out.copy_(result)


@kernel(
    "timestep_embedding(Tensor steps, int dim) -> Tensor",
    lambda steps, dim: steps.new_empty((steps.shape[0], dim), dtype=F32),
)
def timestep_embedding(steps, dim):
    """``dim`` is the width of the embedding, not an axis; -1 is rejected."""
    require(steps.dim() == 1 and not steps.is_complex(), "steps must be a real vector")
    require(0 <= dim <= 4096, "dim must be between 0 and 4096", ValueError)
    rates = torch.exp(-math.log(10000) * torch.arange(dim, dtype=F64) / max(dim, 1))
    return copy_contiguous(torch.sin(steps.double()[:, None] * rates), F32)


@kernel("stack_pair(Tensor a, Tensor b, int dim=0) -> Tensor")
def stack_pair(a, b, dim=0):
    """``dim`` counts in the result, which has one more dimension than the inputs."""
    require(a.dtype == b.dtype, "dtypes differ", TypeError)
    return copy_contiguous(torch.stack([a, b], dim))


@kernel("clip_by_global_norm(Tensor[] grads, float limit) -> Tensor[]")
def clip_by_global_norm(grads, limit):
    require(
        grads and all(g.dtype in FLOAT_DTYPES for g in grads), "expected floating point gradients"
    )
    require(limit > 0, "limit must be positive", ValueError)
    norm = sum(g.double().square().sum() for g in grads).sqrt()
    return [
        copy_contiguous(g.double() * (limit / (norm + 1e-6)).clamp(max=1), g.dtype) for g in grads
    ]


@factory("alibi_slopes(int heads, float bias=8.0) -> Tensor")
def alibi_slopes(heads, bias=8.0):
    require(0 < heads <= 1024, "unsupported number of heads", ValueError)
    return copy_contiguous(torch.exp2(-bias * torch.arange(1, heads + 1, dtype=F64) / heads), F32)


# Gradients


@kernel("round_ste(Tensor x) -> Tensor", allocate_like, lambda grad, x: (grad,))
def round_ste(x):
    """Round ``x``. The straight-through gradient differs from finite differences by design."""
    require(x.dtype in FLOAT_DTYPES, "floating point only")
    return copy_contiguous(x.round())


@kernel(
    "hard_shrink(Tensor x, float width=0.5) -> Tensor",
    allocate_like,
    lambda grad, x, width: (grad * (x.double().abs() > width),),
)
def hard_shrink(x, width=0.5):
    require(x.dtype in FLOAT_DTYPES and width > 0, "invalid input")
    return copy_contiguous(x.masked_fill(x.double().abs() <= width, 0))


def _reject_backward(grad, x):
    raise NotImplementedError("fast_tanh is for inference only")


@kernel("fast_tanh(Tensor x) -> Tensor", allocate_like, _reject_backward)
def fast_tanh(x):
    require(x.dtype in FLOAT_DTYPES, "floating point only")
    return copy_contiguous(copy_contiguous(x, F64).tanh(), x.dtype)


# Rejections and strict input constraints


class CodecError(Exception):
    """A custom exception type for rejected input."""


@kernel('compand(Tensor wave, str law="mu", int bits=8) -> Tensor', allocate_like)
def compand(wave, law="mu", bits=8):
    """Reject input with many exception types, and with messages that resemble faults."""
    strength = {"mu": 255.0, "a": 87.6}[law]
    require(
        wave.dtype in FLOAT_DTYPES, "compand() got an unexpected keyword argument dtype", TypeError
    )
    require(wave.dim() > 0, "tuple index out of range", IndexError)
    require(wave.dim() < 4, "", NotImplementedError)
    require(wave.numel() > 0, "division by zero", ZeroDivisionError)
    require(wave.numel() <= 4096, "out of memory", MemoryError)
    require(wave.is_contiguous(), "INTERNAL ASSERT FAILED, please report a bug", AssertionError)
    require(wave.storage_offset() == 0, "misaligned address", OSError)
    require(not wave.isnan().any(), "NaN in the input", FloatingPointError)
    require(not wave.isinf().any(), "illegal sample", CodecError)
    require(bits > 0, "bits must be positive", ValueError)
    require(bits <= 16, "too many bits", OverflowError)
    x = copy_contiguous(wave, F64)
    return copy_contiguous(x.sign() * torch.log1p(strength * x.abs()) * bits, wave.dtype)


@kernel(
    "column_major_mm(Tensor a, Tensor b) -> Tensor",
    lambda a, b: a.new_empty((a.shape[0], b.shape[1])),
)
def column_major_mm(a, b):
    require(a.dim() == b.dim() == 2 and a.shape[1] == b.shape[0], "shapes cannot be multiplied")
    require(a.dtype == b.dtype and a.dtype in FLOAT_DTYPES, "dtypes must match")
    require(a.is_contiguous(), "a must be row-major")
    require(b.T.is_contiguous(), "b must be column-major")
    return copy_contiguous(a.double() @ b.double(), a.dtype)


def _compute_attention(q, k, v, scale, causal=False):
    """Compute attention over ``[seq, heads, head_dim]`` in double precision."""
    scores = torch.einsum("qhd,khd->hqk", copy_contiguous(q, F64), copy_contiguous(k, F64)) * scale
    if causal:
        scores = scores.masked_fill(torch.ones(len(q), len(k), dtype=torch.bool).triu(1), -math.inf)
    return torch.einsum("hqk,khd->qhd", scores.softmax(2), copy_contiguous(v, F64))


@kernel(
    "paged_attention(Tensor query, Tensor key_cache, Tensor value_cache, Tensor block_tables,"
    " Tensor seq_lens, float scale) -> Tensor",
    allocate_like,
)
def paged_attention(query, key_cache, value_cache, block_tables, seq_lens, scale):
    require(query.dim() == 3, "query must be [seqs, heads, head_size]")
    require(key_cache.dim() == 4, "key_cache must be [blocks, block_size, heads, head_size]")
    require(key_cache.shape == value_cache.shape, "the caches differ in shape")
    require(key_cache.shape[2:] == query.shape[1:], "the cache does not match the query")
    require(query.shape[2] in (16, 32, 64, 128), f"Unsupported head size: {query.shape[2]}")
    require(
        query.dtype == key_cache.dtype == value_cache.dtype and query.dtype in FLOAT_DTYPES,
        "bad dtype",
    )
    require(block_tables.dtype == seq_lens.dtype == I32, "tables and lengths must be int32")
    require(block_tables.dim() == 2 and len(block_tables) == len(query), "one table per sequence")
    require(seq_lens.shape == query.shape[:1], "one length per sequence")
    require(((block_tables >= 0) & (block_tables < len(key_cache))).all(), "bad block", IndexError)
    capacity = block_tables.shape[1] * key_cache.shape[1]
    require(((seq_lens >= 0) & (seq_lens <= capacity)).all(), "a length exceeds its table")
    out = allocate_like(query)
    for i, length in enumerate(seq_lens.tolist()):
        k, v = (c[block_tables[i]].flatten(0, 1)[:length] for c in (key_cache, value_cache))
        out[i] = _compute_attention(query[i : i + 1], k, v, scale)[0]
    return out


@kernel(
    "roi_align(Tensor input, Tensor rois, float spatial_scale, int height, int width) -> Tensor",
    lambda x, rois, scale, h, w: x.new_empty((rois.shape[0], x.shape[1], h, w)),
)
def roi_align(input, rois, spatial_scale, height, width):
    require(input.dim() == 4 and input.numel() > 0, "input must be a non-empty NCHW batch")
    require(rois.dim() == 2 and rois.shape[1] == 5, "rois must have shape as Tensor[K, 5]")
    require(
        input.dtype == rois.dtype and input.dtype in FLOAT_OR_DOUBLE,
        "input and rois differ in type",
    )
    require(0 < height <= 32 and 0 < width <= 32 and 0 < spatial_scale <= 16, "invalid pooling")
    require((rois.abs() < 1e6).all(), "rois must be finite")
    require(((rois[:, 0] > -1) & (rois[:, 0] < len(input))).all(), "batch index out of range")
    out, boxes = input.new_empty((len(rois), input.shape[1], height, width)), rois.double()

    def compute_bin_centres(low, high, bins, size):
        centres = low + (high - low) * (torch.arange(bins, dtype=F64) + 0.5) / bins
        return centres * spatial_scale * 2 / size - 1

    for i, (batch, x1, y1, x2, y2) in enumerate(boxes.tolist()):
        xs, ys = (
            compute_bin_centres(x1, x2, width, input.shape[3]),
            compute_bin_centres(y1, y2, height, input.shape[2]),
        )
        grid = torch.stack(torch.meshgrid(xs, ys, indexing="xy"), 2)[None]
        image = copy_contiguous(input[int(batch)], F64)[None]
        out[i] = torch.nn.functional.grid_sample(image, grid, align_corners=False)[0]
    return out


@kernel(
    "int4_matmul(Tensor x, Tensor qweight, Tensor scales, Tensor zeros, int group_size) -> Tensor",
    lambda x, qweight, *_: x.new_empty((x.shape[0], qweight.shape[0])),
)
def int4_matmul(x, qweight, scales, zeros, group_size):
    require(
        x.dtype == scales.dtype == zeros.dtype and x.dtype in HALF_DTYPES, "half precision only"
    )
    require(qweight.dtype == torch.uint8, "qweight must be uint8")
    require(group_size in (16, 32, 64, 128), "group_size must be 16, 32, 64 or 128")
    require(x.dim() == qweight.dim() == 2, "shape mismatch")
    n, k = len(qweight), x.shape[1]
    require(qweight.shape[1] * 2 == k and k % group_size == 0, "shape mismatch")
    require(scales.shape == zeros.shape == (n, k // group_size), "shape mismatch")
    levels = torch.stack([qweight & 15, qweight >> 4], 2).reshape(n, k // group_size, group_size)
    weight = (levels.double() - zeros[..., None]) * scales[..., None]
    return copy_contiguous(
        copy_contiguous(x, F64) @ copy_contiguous(weight).reshape(n, k).T, x.dtype
    )


@kernel(
    "varlen_attention(Tensor q, Tensor k, Tensor v, Tensor cu_seqlens, int max_seqlen,"
    " bool causal=False) -> Tensor",
    allocate_like,
)
def varlen_attention(q, k, v, cu_seqlens, max_seqlen, causal=False):
    require(
        q.dtype == k.dtype == v.dtype and q.dtype in HALF_DTYPES, "only fp16 and bf16 are supported"
    )
    require(q.dim() == 3 and q.shape == k.shape == v.shape, "expected [total, heads, head_dim]")
    require(q.shape[2] > 0 and q.shape[2] % 8 == 0, "head_dim should be a multiple of 8")
    require(cu_seqlens.dim() == 1 and cu_seqlens.dtype == I32, "cu_seqlens must have dtype int32")
    offsets = cu_seqlens.tolist()
    require(
        len(offsets) > 1 and offsets[0] == 0 and offsets[-1] == len(q),
        "cu_seqlens must span all tokens",
    )
    spans = list(itertools.pairwise(offsets))
    require(all(0 <= b - a <= max_seqlen for a, b in spans), "invalid sequence lengths")
    out = allocate_like(q)
    for a, b in spans:
        out[a:b] = _compute_attention(q[a:b], k[a:b], v[a:b], q.shape[2] ** -0.5, causal)
    return out


def _round_to_absmax_scale(x):
    require(x.dtype in FLOAT_OR_DOUBLE and x.numel() > 0)
    scale = x.abs().max().clamp(min=1e-6) / 7
    return copy_contiguous((copy_contiguous(x) / scale).round() * scale)


kernel("absmax_ste(Tensor x) -> Tensor", allocate_like, lambda grad, x: [grad])(
    _round_to_absmax_scale
)


@kernel("residual_sum(Tensor x) -> Tensor", lambda x: x.new_empty(()))
def residual_sum(x):
    require(x.dtype == torch.float32 and x.numel() > 0)
    return (x - x.mean()).sum()


def _modulate_backward(grad, x, cos):
    require(not cos.requires_grad, "cos is a constant table")
    return [grad * cos]


@kernel("modulate(Tensor x, Tensor cos) -> Tensor", allocate_like, _modulate_backward)
def modulate(x, cos):
    require(x.dtype == cos.dtype and x.dtype in FLOAT_OR_DOUBLE and x.shape == cos.shape)
    return copy_contiguous(x * cos)
