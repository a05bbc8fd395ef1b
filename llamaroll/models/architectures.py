"""The GGUF keys of a tiny model of each architecture. After a change here, run scripts/record-shapes.

A choice between near-equal scores can flip with the last bit, and a check would mistake that rounding for a bug. These
models therefore make no such choice: every expert is used for every token, and every indexer selects everything.
Where an architecture insists on one expert, `weights.draw` settles the choice. A library that has the same bits gets
models that do choose.
"""

from typing import Any

Keys = dict[str, Any]

WIDTH = 64
VOCABULARY = 128

_ATTENTION: Keys = {
    "vocab_size": VOCABULARY,
    "context_length": 4096,
    "embedding_length": WIDTH,
    "block_count": 3,
    "feed_forward_length": 64,
    "attention.head_count": 2,
    "attention.head_count_kv": 2,
    "attention.layer_norm_epsilon": 1e-5,
    "attention.layer_norm_rms_epsilon": 1e-5,
}
_HEAD_COUNTS = ("attention.head_count", "attention.head_count_kv")
_SLIDING: Keys = {"attention.sliding_window": 16}
_ATTENTION_IN_MIDDLE_LAYER: Keys = {"attention.head_count_kv": [0, 2, 0]}
_EXPERTS: Keys = {
    "expert_count": 2,
    "expert_used_count": 2,
    "expert_shared_count": 1,
    "expert_feed_forward_length": 32,
    "expert_shared_feed_forward_length": 32,
    "expert_gating_func": 2,
    "expert_weights_scale": 1.0,
    "expert_weights_norm": True,
    "leading_dense_block_count": 1,
}
_HYPER_CONNECTIONS: Keys = {
    "hyper_connection.count": 4,
    "hyper_connection.sinkhorn_iterations": 2,
    "hyper_connection.epsilon": 1e-6,
}
_INDEXER: Keys = {
    "attention.indexer.head_count": 2,
    "attention.indexer.key_length": 128,
    "attention.indexer.top_k": 4096,
}
_POOLED_INDEXER = _INDEXER | {"attention.indexer.kpool": 4, "attention.indexer.kpool_select_tail": True}

_MAMBA = _ATTENTION | {"ssm.conv_kernel": 4, "ssm.inner_size": 128, "ssm.state_size": 16, "ssm.time_step_rank": 4}
_MAMBA2 = _MAMBA | {"ssm.state_size": 32, "ssm.group_count": 2}
_NEMOTRON = _MAMBA2 | {"block_count": 4, "attention.head_count_kv": [0, 2, 0, 0], "feed_forward_length": [0, 0, 0, 64]}
_DELTA_NET = _ATTENTION | {
    "full_attention_interval": 2,
    "rope.dimension_sections": [4, 4, 4, 4],
    "ssm.conv_kernel": 4,
    "ssm.inner_size": 128,
    "ssm.state_size": 32,
    "ssm.time_step_rank": 4,
    "ssm.group_count": 2,
}
_KDA = (_ATTENTION | _EXPERTS) | {
    "attention.head_count_kv": [0, 1, 0],
    "attention.q_lora_rank": 32,
    "attention.kv_lora_rank": 32,
    "attention.key_length": 64,
    "attention.value_length": 32,
    "attention.key_length_mla": 64,
    "attention.value_length_mla": 32,
    "rope.dimension_count": 32,
    "ssm.conv_kernel": 4,
    "kda.head_dim": 32,
    "kda.safe_gate": True,
    "kda.gate_lower_bound": -0.2,  # The state decays slowly, so old tokens still show.
}
_SITU: Keys = {"activation.situ_beta": 4.0, "activation.situ_linear_beta": 25.0, "attn_res.block_size": 2}
_KIMI_K3 = _KDA | _SITU | {"expert_latent_length": 32}
_SHORT_CONV = _ATTENTION | _ATTENTION_IN_MIDDLE_LAYER | {"shortconv.l_cache": 3}
_DEEPSEEK4 = (_ATTENTION | _EXPERTS | _HYPER_CONNECTIONS | _INDEXER | _SLIDING) | {
    "block_count": 2,
    "attention.head_count_kv": 1,
    "attention.key_length": 64,
    "attention.value_length": 64,
    "attention.q_lora_rank": 32,
    "attention.output_group_count": 2,
    "attention.output_lora_rank": 32,
    "attention.compress_ratios": [4, 128],
    "attention.compress_rope_freq_base": 160000.0,
    "rope.dimension_count": 32,
    "hash_layer_count": 0,
    "swiglu_clamp_exp": 10.0,
    "expert_gating_func": 4,
}
_NGRAMS: Keys = {
    "ple.layers": [0],
    "ple.ngram_size": 3,
    "ple.heads_per_ngram": 2,
    "ple.layer_multipliers": [1_000_003, 998_244_353, 19_260_817],
    "ple.head_offsets": [0, 61, 122, 183],
    "ple.head_vocab_sizes": [61, 61, 61, 61],
    "embedding_length_per_layer_input": 16,
}
_INKLING = (_ATTENTION | _EXPERTS | _SITU | _SLIDING) | {
    "vocab_size_unpadded": VOCABULARY,
    "attention.sliding_window_pattern": [True, False, True],
    "attention.relative_length": 4,
    "attention.relative_extent": 16,
    "attention.qk_clip": 8.0,
    "attention.relative_clip": 8.0,
    "attention.log_scale_floor": 4,
    "attention.log_scale_alpha": 0.1,
    "shortconv.l_cache": 3,
    "attn_res.block_size": 1,
    "logit_scale": 1.0,
    "final_logit_softcapping": 30.0,
}
# RWKV's vector kernels overrun a head that is smaller than 64.
_RWKV = _ATTENTION | {
    "block_count": 2,
    "attention.head_count": 1,
    "attention.head_count_kv": 1,
    "wkv.head_size": 64,
    "token_shift_count": 2,
}
_RWKV6 = _RWKV | {"time_mix_extra_dim": 16, "time_decay_extra_dim": 16}
_RWKV7 = _RWKV | {f"attention.{name}_lora_rank": 16 for name in ("decay", "iclr", "value_residual_mix", "gate")}

RECURRENT: dict[str, Keys] = {
    "arwkv7": _RWKV7 | {"token_shift_count": 1},
    "bailingmoe3": _KDA,
    "clover_moe": _DELTA_NET | _EXPERTS,
    "deepseek4": _DEEPSEEK4,
    "deepseek41": (_DEEPSEEK4 | _NGRAMS)
    | {
        "attention.compress_ratios": [2, 1],
        "attention.kv_source_layers": [0, 1],
        "attention.indexer.source_layers": [0, 1],
        "ple.layers": [1],
        "engram.pad_token_id": 2,
        "engram.token_map": [token % 59 for token in range(VOCABULARY)],
    },
    "falcon-h1": _MAMBA2 | {"block_count": 2},
    "glm5-next": (_KDA | _HYPER_CONNECTIONS | _POOLED_INDEXER)
    | {"attention.key_length": 32, "rope.dimension_count": 0},
    "granitehybrid": _MAMBA2 | _ATTENTION_IN_MIDDLE_LAYER,
    "inkling2": _INKLING,
    "inkling2_loop": _INKLING
    | {"loop.start": 1, "loop.end": 2, "loop.count": 2, "loop.gate_rank": 8, "loop.varying": False},
    "jamba": _MAMBA | _ATTENTION_IN_MIDDLE_LAYER,
    "kimi-k3": _KIMI_K3,
    "kimi-k31": _KIMI_K3 | _POOLED_INDEXER,
    "kimi-linear": _KDA,
    "lfm2": _SHORT_CONV,
    "lfm2moe": _SHORT_CONV | _EXPERTS,
    "lfm3": (_SHORT_CONV | _SLIDING)
    | {"attention.head_count_kv": [2, 0, 2], "attention.sliding_window_pattern": [1, 0, 0], "rope.freq_base_swa": 1e4},
    "mamba": _MAMBA | {"block_count": 2},
    "mamba2": _MAMBA2 | {"block_count": 2},
    "metis16": (_MAMBA2 | _EXPERTS)
    | {
        "block_count": 4,
        "attention.head_count_kv": [0, 2, 0, 2],
        "attention.pass_lora_rank": 8,
        "hyper_connection.count": 4,
        "metis.pass_count": 2,
        "metis.memory_length": 32,
        "metis.route_length": 32,
        "metis.continuation_logit_limit": 4.0,
        "moe_latent_size": 32,
        "ssm.norm_epsilon": 1e-5,
    },
    "minimax-01": _ATTENTION | _EXPERTS | {"full_attention_interval": 2, "residual_scale": 1.0},
    "nemotron_h": _NEMOTRON,
    "nemotron_h_moe": _NEMOTRON | _EXPERTS,
    "plamo2": _MAMBA2 | _ATTENTION_IN_MIDDLE_LAYER | {"ssm.group_count": 0},
    "qwen35": _DELTA_NET,
    "qwen35moe": _DELTA_NET | _EXPERTS,
    "qwen3next": _DELTA_NET | _EXPERTS,
    "qwen4exp": (_DELTA_NET | _EXPERTS | _HYPER_CONNECTIONS | _POOLED_INDEXER | _NGRAMS)
    | {
        "attention.compress_ratios": [4, 4, 4],
        "hyper_connection.low_rank": 8,
        "ple.conv_kernel": 4,
        "ple.eos_token_id": 0,
    },
    "rwkv6": _RWKV6,
    "rwkv6qwen2": _RWKV6 | {"token_shift_count": 1},
    "rwkv7": _RWKV7,
    "zaya1": (_ATTENTION | _EXPERTS)
    | {"block_count": 2, "expert_used_count": 1, "router_hidden_size": 32, "ssm.conv_kernel": 2},
    "zonos3": _DELTA_NET | _EXPERTS | {"moe_latent_size": 32, "ssm.group_count": 4},
}

CONTROLS: dict[str, Keys] = {
    "llama": _ATTENTION | {"block_count": 2},
    "gemma3": _ATTENTION | _SLIDING | {"block_count": 2, "attention.sliding_window_pattern": 2},
}
"""The controls have no recurrent state. One has plain attention, and the other has a sliding window."""

KEYS = RECURRENT | CONTROLS


def choosing(architecture: str) -> Keys:
    """Returns the keys with which a model uses only some of its experts, and attends only to some of its cells."""
    keys = KEYS[architecture]
    changes = {"expert_count": 6, "attention.indexer.top_k": 8}
    if keys.get("expert_used_count", 1) > 1:
        changes["expert_used_count"] = 3  # The sum of two is the same in either order.
    return {name: value for name, value in changes.items() if name in keys}


def with_heads_of(architecture: str, size: int) -> Keys:
    """Returns the keys that give a model's recurrent heads and states this size, or none if it has no such state.

    The tiny models' own sizes are whole vectors, so they never reach the code that handles the rest of a row.
    """
    keys = KEYS[architecture]
    if "wkv.head_size" in keys:
        return {"wkv.head_size": size, "embedding_length": 3 * size} | dict.fromkeys(_HEAD_COUNTS, 3)
    if "kda.head_dim" in keys:
        return {"kda.head_dim": size}
    if architecture == "minimax-01":
        return dict.fromkeys(("attention.key_length", "attention.value_length", "rope.dimension_count"), size)
    if "ssm.state_size" not in keys:
        return {}
    changes = {"ssm.state_size": size, "ssm.inner_size": keys["ssm.time_step_rank"] * size}
    # Mamba's loaders insist that the inner size is twice the width.
    return changes if "full_attention_interval" in keys else changes | {"embedding_length": 2 * size}


def demanding(architecture: str) -> Keys:
    """Returns the keys for a CPU that has the same bits. The model chooses, and one of each family has odd sizes."""
    return choosing(architecture) | _ODD.get(architecture, {})


_ODD: dict[str, Keys] = {name: with_heads_of(name, 20) for name in ("bailingmoe3", "clover_moe")}
# RWKV has no attention, but a quantized cache is refused unless its keys would be whole blocks.
_WHOLE_KEYS: Keys = dict.fromkeys(("attention.key_length", "attention.value_length"), 32)
_ODD |= {name: with_heads_of(name, 20) | _WHOLE_KEYS for name in ("arwkv7", "rwkv6")}
# Mamba's heads follow the width, which must stay whole blocks for a quantized attention cache.
_ODD |= {name: {"ssm.state_size": 20} for name in ("jamba", "nemotron_h_moe")}
