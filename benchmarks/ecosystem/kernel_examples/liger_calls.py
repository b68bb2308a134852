"""One example call of each `autograd.Function` in `liger_kernel.ops`."""

import torch
from calling import make_calls

torch.manual_seed(0)
ROWS, HIDDEN, VOCABULARY = 6, 16, 32


def draw(*sizes, dtype=torch.float32):
    return torch.randn(*sizes, dtype=dtype)


def draw_labels(*sizes):
    return torch.randint(VOCABULARY, sizes)


def draw_probabilities():
    return draw(ROWS, VOCABULARY).softmax(-1)


x, weight, logits = draw(ROWS, HIDDEN), draw(HIDDEN), draw(ROWS, VOCABULARY)
head, labels = draw(VOCABULARY, HIDDEN) / 4, draw_labels(ROWS)
# Rotary kernels get the transposed views that attention layers pass.
query, key = draw(2, 6, 8, 16).transpose(1, 2), draw(2, 6, 4, 16).transpose(1, 2)
angles = draw(1, 6, 8).repeat(1, 1, 2)
section_angles = draw(3, 2, 6, 8).repeat(1, 1, 1, 2)
streams = draw(2, 6, 4, 16, dtype=torch.bfloat16)
token_values = [draw(2, 6) - 3 for _ in range(2)]

ARGUMENTS = {
    "attn_res:LigerAttnResFunction": (draw(4, 2, 6, HIDDEN), weight, draw(HIDDEN), 1e-6),
    "cross_entropy:LigerCrossEntropyFunction": (logits, labels, None),
    "dyt:LigerDyTFunction": (x, draw(1), weight, draw(HIDDEN)),
    "experimental.embedding:LigerEmbeddingFunction": (head, draw_labels(2, ROWS)),
    "fused_add_rms_norm:LigerFusedAddRMSNormFunction": (x, draw(ROWS, HIDDEN), weight, 1e-6),
    "fused_ce_tvd:LigerFusedCETVDFunction": (logits, draw(ROWS, VOCABULARY), labels),
    "fused_linear_cross_entropy:LigerFusedLinearCrossEntropyFunction": (x, head, labels),
    "fused_linear_jsd:LigerFusedLinearJSDFunction": (x, head, draw(ROWS, 8), draw(VOCABULARY, 8)),
    "fused_linear_kl_div:LigerFusedLinearKLDivFunction": (x, head, draw_probabilities()),
    "fused_linear_scaled_cross_entropy:_FusedLinearPPOFallbackFunction": (
        x, head, labels, 1.0, -100, True,
    ),
    "fused_linear_scaled_cross_entropy:_TensorParallelFusedLinearPPOFallbackFunction": (
        x, head, labels, 1.0, -100, True, None,
    ),
    "fused_linear_score_centering:LigerFusedLinearScoreCenteringFunction": (
        draw(2, 6, HIDDEN), head, draw_labels(2, 6), torch.ones(2, 6), draw(2), token_values[0],
        torch.arange(4).expand(2, 6, 4).contiguous(), draw(2, 6, 4) / 4 - 3,
    ),
    "fused_moe:LigerFusedMoEFunction": (
        x, draw(4, 64, HIDDEN) / 4, draw(4, HIDDEN, 32) / 4,
        draw(ROWS, 4).topk(2).indices.int(), draw(ROWS, 2).softmax(-1),
    ),
    "fused_neighborhood_attention:LigerFusedNeighborhoodAttentionFunction": (
        *(draw(2, 4, 12, 16) for _ in range(3)), 3,
    ),
    "geglu:LigerGELUMulFunction": (x, draw(ROWS, HIDDEN)),
    "group_norm:LigerGroupNormFunction": (draw(6, 4, 16), draw(4), draw(4), 4, 2, 1e-6),
    "grpo_loss:GrpoLossFunction": (
        draw(2, 7, VOCABULARY), *token_values, draw_labels(2, 6), draw(2),
        torch.ones(2, 6, dtype=torch.int32), 0.9, 0.04, 0.2, 0.4, False,
    ),
    "jsd:LigerJSDFunction": (draw_probabilities().log(), draw_probabilities().log()),
    "kl_div:LigerKLDivLossFunction": (draw_probabilities().log(), draw_probabilities()),
    "layer_norm:LigerLayerNormFunction": (x, weight, draw(HIDDEN), 1e-6),
    "llama4_rope:LigerLlama4RopeFunction": (draw(2, 6, 4, 32), draw(2, 6, 4, 32), draw(6, 16, 2)),
    "mhc:LigerMHCCoeffsFunction": (
        streams, draw(64, 24, dtype=torch.bfloat16) / 8, draw(24), *draw(3).unbind(), False, 4,
        1e-6, 0.0, 1e-6, 2.0,
    ),
    "mhc:LigerMHCPreFunction": (streams, draw(2, 6, 4)),
    "mhc:LigerMHCPostResFunction": (
        streams, draw(2, 6, 16, dtype=torch.bfloat16), draw(2, 6, 4), draw(2, 6, 4, 4),
    ),
    "mlp:LigerMLPFunction": (draw(2, 6, HIDDEN), head, draw(32, HIDDEN) / 4, draw(HIDDEN, 32) / 4),
    "modulated_rms_norm:LigerModulatedRMSNormFunction": (
        x, weight, draw(ROWS, HIDDEN), draw(ROWS, HIDDEN), 1e-6,
    ),
    "multi_token_attention:LigerMultiTokenAttentionFunction": (
        draw(2, 4, 8, 8), draw(4, 4, 3, 3), None, 1, 1,
    ),
    "poly_norm:LigerPolyNormFunction": (x, draw(3), draw(())),
    "qwen2vl_mrope:LigerQwen2VLMRopeFunction": (
        query, key, section_angles.cos(), section_angles.sin(), [2, 3, 3],
    ),
    "relu_squared:LigerReLUSquaredFunction": (x,),
    "rms_norm:LigerRMSNormFunction": (x, weight, 1e-6),
    "rope:LigerRopeFunction": (query, key, angles.cos(), angles.sin()),
    "rope:LigerStridedRopeFunction": (
        draw(6, 2, 8, 16), draw(6, 2, 4, 16), angles[0].cos(), angles[0].sin(),
    ),
    "softmax:LigerSoftmaxFunction": (x,),
    "sparsemax:LigerSparsemaxFunction": (x, -1),
    "swiglu:LigerSiLUMulFunction": (x, draw(ROWS, HIDDEN)),
    "swiglu:LigerFusedGateUpSiLUMulFunction": (logits,),
    "tvd:LigerTVDLossFunction": (draw_probabilities(), draw_probabilities()),
    "vocab_parallel_cross_entropy:LigerVocabParallelCEFunction": (
        draw(6, 2, VOCABULARY), draw_labels(6, 2), None, -100, 0.0, "pytorch", "global",
    ),
}  # fmt: skip

if __name__ == "__main__":
    make_calls("liger_kernel.ops", ARGUMENTS)
