"""One example call of 30 of flash-linear-attention's `autograd.Function` classes.

They are `random.Random(0).sample` of the 130 in fla-core 0.6.2, in the order of their files.
"""

import torch
from calling import make_calls
from torch.nn.functional import logsigmoid, normalize

torch.manual_seed(0)
B, T, H, K, V = 2, 20, 3, 16, 32
draw = torch.randn


def draw_decay(*sizes):
    return logsigmoid(draw(*sizes)) / 4


def draw_unit(*sizes):
    return normalize(draw(*sizes), dim=-1)


q, k, v = draw(B, T, H, K), draw_unit(B, T, H, K), draw(B, T, H, V)
state, beta, scale = draw(B, H, K, V), torch.rand(B, T, H), K**-0.5
head_decay, key_decay = draw_decay(B, T, H), draw_decay(B, T, H, K)
value_decay = draw_decay(B, T, H, V)
tokens, gate, angles = draw(B, T, K), draw(B, T, K), draw(T, K // 2)
residuals = [draw(T, K) for _ in range(3)]
attention_residuals = (draw(K), draw(K), None, 1e-6, 1.0, False, 1, *residuals)
streams = (draw(B, T, 4, K), torch.rand(B, T, 4))

ARGUMENTS = {
    "modules.activations.ops:PowGLULinearFunction": (tokens, gate, draw(V, K), draw(V), 3.0),
    "modules.activations.ops:SigmoidGLULinearFunction": (tokens, gate, draw(V, K), draw(V)),
    "modules.dynamic_conv.ops:DynamicConv1dFunction": (
        tokens, draw(B, T, V), draw(K * 4, V) / 4, draw(K * 4), None, None, False, None, None,
    ),
    "modules.fused_cross_entropy.ops:FusedCrossEntropyFunction": (
        draw(6, V), torch.randint(V, (6,)),
    ),
    "modules.norm.l2norm:L2NormFunction": (tokens,),
    "modules.rotary.ops:RotaryEmbeddingFunction": (q, angles.cos(), angles.sin()),
    "modules.token_shift.ops:TokenShift": (tokens,),
    "ops.attnres.backends.gluon:FusedAttnresGluonFunction": attention_residuals,
    "ops.attnres.fused:FusedAttnresFunction": attention_residuals,
    "ops.common.fused_recurrent:FusedRecurrentFunction": (
        q, k, v, head_decay, None, None, None, scale, state, True,
    ),
    "ops.cyfa.fused_recurrent:FusedRecurrentCyFAFunction": lambda module: (
        module.fused_recurrent_cyfa(
            q, k, v, head_decay, torch.rand(B, T, H), beta, draw(H, 31, 31) / 4, draw(K), draw(K),
            1e-6, 1e-6,
        )
    ),
    "ops.gated_oja_rule.fused_recurrent:FusedRecurrentFunction": (
        q, k, draw_unit(B, T, H, V), value_decay, beta, scale, state, True,
    ),
    "ops.gated_oja_rule2.chunk:ChunkOja2Function": (
        q, k, draw_unit(B, T, H, V), value_decay, torch.rand(B, T, H, V), torch.rand(B, T, H, K),
        scale, state, True,
    ),
    "ops.gdn2.chunk:ChunkGDN2Function": lambda module: module.chunk_gdn2(
        q, k, v, key_decay, torch.rand(B, T, H, K), torch.rand(B, T, H, V), scale, state, True
    ),
    "ops.generalized_delta_rule.dplr.chunk:ChunkDPLRDeltaRuleFunction": (
        q, k, v, -k, k / 2, key_decay, scale, state, True,
    ),
    "ops.generalized_delta_rule.iplr.fused_recurrent:FusedRecurrentIPLRDeltaRuleFunction": (
        q, k, v, -k, k / 2, scale, state, True,
    ),
    "ops.gsa.chunk:ChunkGSAFunction": (
        q, k, v, draw(B, T, H, 24), draw_decay(B, T, H, 24), scale, None, None, False, False, 2,
        None, None,
    ),
    "ops.hc.fused:FusedHCPreFunction": streams,
    "ops.hc.gluon:FusedHCPreGluonFunction": streams,
    "ops.log_linear_attn.chunk:ChunkLogLinearAttentionFunction": lambda module: (
        module.chunk_log_linear_attn(
            draw(B, T, 1, 64), draw(B, T, 1, 64) / 8, v, head_decay, torch.rand(B, T, H, 15)
        )
    ),
    "ops.momentum_delta_rule.fused_recurrent:FusedRecurrentMomentumDeltaRuleFunction": (
        lambda module: module.fused_recurrent_momentum_delta_rule(
            q, k, v, head_decay, draw_decay(B, T, H), beta=beta, eta=torch.rand(B, T, H)
        )
    ),
    "ops.nsa.parallel:ParallelNSAFunction": (
        draw(B, T, 16, V), draw(B, T, 1, V), draw(B, T, 1, V),
        torch.zeros(B, T, 1, 1, dtype=torch.int32), 1, 32, V**-0.5, None,
    ),
    "ops.parallax.parallel:ParallaxFunction": (
        *(draw(B, T, H, K, dtype=torch.float16) for _ in range(4)), scale, -1, None,
    ),
    "ops.precond_gated_delta_rule.chunk:ChunkPrecondGatedDeltaRuleFunction": lambda module: (
        module.chunk_precond_gated_delta_rule(
            q, k, v, draw_decay(B, T, H), head_decay, torch.rand(B, T, H), beta
        )
    ),
    "ops.rwkv4.fused_recurrent:FusedRecurrentRWKV4Function": (
        draw(K), draw(K), tokens, gate, torch.rand(B, 3, 1, K),
    ),
    "ops.rwkv6.chunk:ChunkRWKV6Function": (
        q, k, v, key_decay, draw(H, K), scale, state, True, None, None,
    ),
    "ops.rwkv7.fused_k_update:KUpdateFunction": (tokens, gate, draw(K)),
    "ops.simple_gla.chunk:ChunkSimpleGLAFunction": (
        q, k, v, head_decay, None, scale, state, True, False, None, None,
    ),
    "ops.stickbreaking_attn.decoding:ParallelStickBreakingAttentionDecodingFunction": (
        draw(B, 5, H, K), k, v, scale, False, None, None,
    ),
    "ops.utils.pack:PackSequenceFunction": (tokens, torch.tensor([0, 7, 27]), "left"),
}  # fmt: skip

if __name__ == "__main__":
    make_calls("fla", ARGUMENTS)
