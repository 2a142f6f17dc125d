"""Each GGUF architecture's own part of a config.json. A function gets the settings that all have in common."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from trireme.checkpoint.gguf.header import Entry, Metadata

Settings = dict[str, Any]  # Some of a config.json.

_SOFTMAX, _SIGMOID = 1, 2  # Values of expert_gating_func.
_USE_OTHER = "Use the model's safetensors checkpoint."


@dataclass(frozen=True)
class Contents:
    """What a config is made from."""

    metadata: Metadata
    tensors: Mapping[str, Entry]  # By GGUF's names.
    rope_factors: Mapping[str, list[float]]  # The values of those tensors that are settings of the rope.

    def key(self, name: str) -> str:
        """The key of one of the model's settings, which begins with its architecture."""
        return f"{self.metadata.get('general.architecture', str)}.{name}"

    def get(self, name: str, kind: Any, *default: Any) -> Any:
        return self.metadata.get(self.key(name), kind, *default)

    def size(self, name: str, *default: int) -> int:
        return self.metadata.size(self.key(name), *default)

    def sizes(self, name: str, *default: int) -> list[int]:
        """For each layer. The file may give one for all."""
        count = self.size("block_count")
        if not isinstance(self.metadata.values.get(self.key(name)), list):
            return [self.size(name, *default)] * count
        sizes: list[int] = self.get(name, list[int])
        if len(sizes) != count:
            raise self.metadata.error(f"{self.key(name)} is not given for {count} layers. Convert the model again.")
        return sizes

    def first_size(self, name: str, *default: int) -> int:
        return self.sizes(name, *default)[0]


def llama(contents: Contents, common: Settings) -> Settings:
    """Mistral and Mixtral are stored as llama too. The file has no sliding window for them."""
    if contents.get("expert_count", int, 0):
        return {"model_type": "mixtral", "sliding_window": None, **_experts(contents, "num_local_experts")}
    return {"model_type": "llama", **_biases(contents)}


def mistral3(contents: Contents, common: Settings) -> Settings:
    """Ministral 3 differs from Mistral by queries that grow with their position."""
    growth = contents.get("attention.temperature_scale", float, None)
    if growth is None:
        return {"model_type": "mistral", "sliding_window": None}
    rope = common["rope_parameters"] | {"llama_4_scaling_beta": growth}
    if mscale := contents.get("rope.scaling.yarn_log_multiplier", float, None):
        rope |= {"mscale": 1.0, "mscale_all_dim": mscale}
    return {"model_type": "ministral3", "sliding_window": None, "rope_parameters": rope}


def smollm3(contents: Contents, common: Settings) -> Settings:
    return {"model_type": "smollm3", **_layers_with_rope(contents), **_biases(contents)}


def qwen2(contents: Contents, common: Settings) -> Settings:
    return {"model_type": "qwen2"}


def qwen2_moe(contents: Contents, common: Settings) -> Settings:
    return {
        "model_type": "qwen2_moe",
        "moe_intermediate_size": contents.size("expert_feed_forward_length"),
        "shared_expert_intermediate_size": contents.size("expert_shared_feed_forward_length"),
        "norm_topk_prob": False,
        **_experts(contents, "num_experts"),
    }


def qwen3(contents: Contents, common: Settings) -> Settings:
    return {"model_type": "qwen3", "attention_bias": _biases(contents)["attention_bias"]}


def qwen3_moe(contents: Contents, common: Settings) -> Settings:
    return qwen3(contents, common) | {
        "model_type": "qwen3_moe",
        "moe_intermediate_size": contents.size("expert_feed_forward_length"),
        "norm_topk_prob": True,
        **_experts(contents, "num_experts"),
    }


def phi3(contents: Contents, common: Settings) -> Settings:
    return {
        "model_type": "phi3",
        "sliding_window": contents.get("attention.sliding_window", int, 0) or None,
        "original_max_position_embeddings": contents.size(
            "rope.scaling.original_context_length", common["max_position_embeddings"]
        ),
    }


def gemma(contents: Contents, common: Settings) -> Settings:
    return {"model_type": "gemma"}


def gemma2(contents: Contents, common: Settings) -> Settings:
    return {
        "model_type": "gemma2",
        "query_pre_attn_scalar": _gemma_query_scalar(common, layers_of_27b=46),
        "attn_logit_softcapping": contents.get("attn_logit_softcapping", float, 50.0),
        "final_logit_softcapping": contents.get("final_logit_softcapping", float, 30.0),
        **_windows(contents, contents.size("attention.sliding_window", 4096), period=2),
    }


def gemma3(contents: Contents, common: Settings) -> Settings:
    local_rope = {"rope_type": "default", "rope_theta": contents.get("rope.freq_base_swa", float, 1e4)}
    return {
        "model_type": "gemma3_text",
        "query_pre_attn_scalar": _gemma_query_scalar(common, layers_of_27b=62),
        "final_logit_softcapping": contents.get("final_logit_softcapping", float, None),
        "rope_parameters": {"full_attention": common["rope_parameters"], "sliding_attention": local_rope},
        **_windows(contents, contents.get("attention.sliding_window", int, 0), period=6),
    }


def gemma4(contents: Contents, common: Settings) -> Settings:
    """The common settings of a head are those of the full layers, and the MLP's size is the first layer's."""
    windows = _windows(contents, contents.size("attention.sliding_window"), period=6)
    full = [kind == "full_attention" for kind in windows["layer_types"]]
    if len(full) != common["num_hidden_layers"] or all(full) or not any(full):
        raise contents.metadata.error(f"its layers are not some sliding and some full. {_USE_OTHER}")
    kv_heads = contents.sizes("attention.head_count_kv")
    local_rope = {"rope_type": "default", "rope_theta": contents.get("rope.freq_base_swa", float, 1e4)}
    experts = {}
    if contents.get("expert_count", int, 0):
        experts = {
            "enable_moe_block": True,
            "num_experts": contents.size("expert_count"),
            "top_k_experts": contents.size("expert_used_count"),
            "moe_intermediate_size": contents.size("expert_feed_forward_length"),
        }
    return {
        "model_type": "gemma4_text",
        "head_dim": contents.size("attention.key_length_swa"),
        "global_head_dim": common["head_dim"],
        "num_key_value_heads": kv_heads[full.index(False)],
        "num_global_key_value_heads": kv_heads[full.index(True)],
        "attention_k_eq_v": f"blk.{full.index(True)}.attn_v.weight" not in contents.tensors,
        "num_kv_shared_layers": contents.get("attention.shared_kv_layers", int, 0),
        "use_double_wide_mlp": len(set(contents.sizes("feed_forward_length"))) > 1,
        "hidden_size_per_layer_input": contents.get("embedding_length_per_layer_input", int, 0),
        "vocab_size_per_layer_input": common["vocab_size"],
        "final_logit_softcapping": contents.get("final_logit_softcapping", float, None),
        "rope_parameters": {"full_attention": common["rope_parameters"], "sliding_attention": local_rope},
        **windows,
        **experts,
    }


def llama4(contents: Contents, common: Settings) -> Settings:
    """The file does not say whether Q and K are normed. In Maverick, known by its experts, they are not."""
    return {
        "model_type": "llama4_text",
        "intermediate_size": contents.size("expert_feed_forward_length"),
        "intermediate_size_mlp": common["intermediate_size"],
        "interleave_moe_layer_step": contents.size("interleave_moe_layer_step"),
        "use_qk_norm": contents.size("expert_count") != 128,
        **_experts(contents, "num_local_experts"),
        **_layers_with_rope(contents),
    }


def minimax_m2(contents: Contents, common: Settings) -> Settings:
    return {"model_type": "minimax_m2", **_experts(contents, "num_local_experts")}


def gpt_oss(contents: Contents, common: Settings) -> Settings:
    return {
        "model_type": "gpt_oss",
        "intermediate_size": contents.size("expert_feed_forward_length"),
        "rope_parameters": {"truncate": False} | common["rope_parameters"],  # Older files leave it out.
        **_experts(contents, "num_local_experts"),
        **_windows(contents, contents.size("attention.sliding_window"), period=2),
    }


def glm4_moe(contents: Contents, common: Settings) -> Settings:
    return {
        "model_type": "glm4_moe",
        "rope_parameters": {"partial_rotary_factor": 1.0} | common["rope_parameters"],
        "attention_bias": _biases(contents)["attention_bias"],
        "use_qk_norm": "blk.0.attn_q_norm.weight" in contents.tensors,
        **_grouped_experts(contents),
    }


def deepseek(contents: Contents, common: Settings) -> Settings:
    """DeepSeek-V2 and V3, which differ in their routers. Older files give a head's sizes without the _mla."""
    rope_size = contents.size("rope.dimension_count")
    key_size = contents.size("attention.key_length_mla", common["head_dim"])
    rope = {key: value for key, value in common["rope_parameters"].items() if key != "partial_rotary_factor"}
    if tenth := contents.get("rope.scaling.yarn_log_multiplier", float, None):  # The published models' two are equal.
        rope |= dict.fromkeys(["mscale", "mscale_all_dim"], round(tenth * 10, 6))
    if contents.get("attention.temperature_scale", float, None):
        raise contents.metadata.error(f"{contents.key('attention.temperature_scale')} is not supported. {_USE_OTHER}")
    return {
        **_deepseek_router(contents),
        **_grouped_experts(contents),
        "num_key_value_heads": common["num_attention_heads"],
        "q_lora_rank": contents.get("attention.q_lora_rank", int, 0) or None,
        "kv_lora_rank": contents.size("attention.kv_lora_rank"),
        "qk_nope_head_dim": key_size - rope_size,
        "qk_rope_head_dim": rope_size,
        "head_dim": rope_size,
        "v_head_dim": contents.size("attention.value_length_mla", contents.size("attention.value_length")),
        "rope_parameters": rope,
    }


def _deepseek_router(contents: Contents) -> Settings:
    has_choice_bias = any(name.endswith(".exp_probs_b.bias") for name in contents.tensors)
    scoring = contents.get("expert_gating_func", int, _SIGMOID if has_choice_bias else _SOFTMAX)
    if scoring == _SIGMOID:
        return {"model_type": "deepseek_v3"}
    if scoring != _SOFTMAX:
        raise contents.metadata.error(f"{contents.key('expert_gating_func')} {scoring} is not supported. {_USE_OTHER}")
    grouped = contents.get("expert_group_count", int, 1) > 1
    return {"model_type": "deepseek_v2", "topk_method": "group_limited_greedy" if grouped else "greedy"}


def _grouped_experts(contents: Contents) -> Settings:
    """A file from before the groups were stored is routed without them, as in llama.cpp."""
    return {
        **_experts(contents, "n_routed_experts"),
        "moe_intermediate_size": contents.size("expert_feed_forward_length"),
        "n_shared_experts": contents.get("expert_shared_count", int, 0),
        "first_k_dense_replace": contents.get("leading_dense_block_count", int, 0),
        "routed_scaling_factor": contents.get("expert_weights_scale", float, 1.0),
        "norm_topk_prob": contents.get("expert_weights_norm", bool, False),
        "n_group": contents.get("expert_group_count", int, 1) or 1,
        "topk_group": contents.get("expert_group_used_count", int, 1) or 1,
    }


def _gemma_query_scalar(common: Settings, layers_of_27b: int) -> int:
    """The file does not say. It is a head's size, but for the largest model, which llama.cpp knows by its depth."""
    if common["num_hidden_layers"] == layers_of_27b:
        return int(common["hidden_size"] // common["num_attention_heads"])
    return int(common["head_dim"])


def _layers_with_rope(contents: Contents) -> Settings:
    rotating = contents.get("attention.rope_pattern", list[bool], None)
    return {"no_rope_layers": list(map(int, rotating))} if rotating else {}


def _biases(contents: Contents) -> Settings:
    return {
        "attention_bias": "blk.0.attn_q.bias" in contents.tensors,
        "mlp_bias": "blk.0.ffn_up.bias" in contents.tensors,
    }


def _experts(contents: Contents, count_key: str) -> Settings:
    return {count_key: contents.size("expert_count"), "num_experts_per_tok": contents.size("expert_used_count")}


def _windows(contents: Contents, window: int, period: int) -> Settings:
    """Of every `period` layers the last has full attention, unless the file gives another period, or each layer."""
    sliding = contents.get("attention.sliding_window_pattern", int | list[bool], period)
    if isinstance(sliding, int):
        sliding = [sliding == 0 or (layer + 1) % sliding > 0 for layer in range(contents.size("block_count"))]
    kinds = ["sliding_attention" if slides and window else "full_attention" for slides in sliding]
    return {"layer_types": kinds, **({"sliding_window": window} if window else {})}
