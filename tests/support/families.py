"""Settings under which everything that a family brings matters in a tiny model."""

from tests.support.tiny import VOCABULARY

LLAMA4 = {"head_dim": 20, "attention_chunk_size": 11, "no_rope_layer_interval": 2, "floor_scale": 8, "attn_scale": 0.4}
LLAMA4 |= {
    "num_local_experts": 5,
    "num_experts_per_tok": 2,
    "interleave_moe_layer_step": 2,
    "intermediate_size_mlp": 55,
}

# The last two layers read the caches of the two before them, and not the first one's.
_KINDS = ["sliding_attention", "full_attention", "sliding_attention", "sliding_attention", "full_attention"]
GEMMA4_UNIFIED = {"num_hidden_layers": 5, "layer_types": _KINDS, "num_kv_shared_layers": 2, "use_double_wide_mlp": True}
GEMMA4_UNIFIED |= {"head_dim": 12, "global_head_dim": 24, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
GEMMA4_UNIFIED |= {"sliding_window": 9, "final_logit_softcapping": 4.0, "use_bidirectional_attention": "vision"}
GEMMA4 = GEMMA4_UNIFIED | {"hidden_size_per_layer_input": 10, "vocab_size_per_layer_input": VOCABULARY}
GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 37}
