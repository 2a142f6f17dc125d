"""Qwen2-MoE and Qwen3-MoE."""

from dataclasses import replace

from trireme.checkpoint.config import Config
from trireme.layers.attention import AttentionSpec
from trireme.layers.moe import MoESpec
from trireme.models.families import parts
from trireme.models.families.moe import mixtures
from trireme.models.families.registry import family
from trireme.models.transformer import TransformerSpec


@family("qwen2_moe")
def qwen2_moe(config: Config) -> TransformerSpec:
    """If the config turns the window on, it is for every other layer before max_window_layers."""
    attention = replace(parts.attention(config), qkv_bias=config.get("qkv_bias", bool))
    last_sliding = config.get("max_window_layers", int)
    sliding = [number % 2 == 0 and number < last_sliding for number in range(parts.layer_count(config))]
    attentions = [replace(attention, window=window) for window in parts.layer_windows(config, _window(config), sliding)]
    moe = _mixture(config)
    shared = mixtures.shared_expert(moe.experts, config.size("shared_expert_intermediate_size"), "shared_expert")
    return _decoder(config, attentions, replace(moe, shared=shared, shared_gate_name="shared_expert_gate"))


@family("qwen3_moe")
def qwen3_moe(config: Config) -> TransformerSpec:
    return qwen3_moe_text(config, _mixture(config))


def qwen3_moe_text(config: Config, moe: MoESpec) -> TransformerSpec:
    qk_norms = parts.qk_norms(parts.rms_norm(config))
    attention = parts.attention(config, bias=config.get("attention_bias", bool))
    attention = replace(attention, qk_norms=qk_norms, window=_window(config) or 0)
    return _decoder(config, [attention] * parts.layer_count(config), moe)


def _window(config: Config) -> int | None:
    window: int | None = config.nullable("sliding_window", int)
    return window if config.get("use_sliding_window", bool, False) else None


def _mixture(config: Config) -> MoESpec:
    return mixtures.softmax_mixture(config, renormalize=config.get("norm_topk_prob", bool))


def _decoder(config: Config, attentions: list[AttentionSpec], moe: MoESpec) -> TransformerSpec:
    """Every decoder_sparse_step-th layer has experts, unless it is among mlp_only_layers."""
    norm = parts.rms_norm(config)
    dense_layers = config.get("mlp_only_layers", list[int], [])
    step = config.size("decoder_sparse_step")
    blocks = [
        parts.block(attention, parts.gated_mlp(config) if number in dense_layers or (number + 1) % step else moe, norm)
        for number, attention in enumerate(attentions)
    ]
    return parts.decoder(config, blocks, norm)
