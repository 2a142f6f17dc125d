"""Qwen3-Next and Qwen3.5: the gated delta rule in three layers of four, and gated attention in the fourth."""

from collections.abc import Sequence
from dataclasses import replace

from trireme.checkpoint.config import Config
from trireme.layers.attention import AttentionSpec, OutputGate
from trireme.layers.interfaces import FeedForwardSpec, MixerSpec
from trireme.layers.moe import MoESpec
from trireme.layers.norm import NormSpec
from trireme.layers.recurrent.delta_net import DeltaNetSpec
from trireme.models.families import parts
from trireme.models.families.hybrid import hybrid_parts
from trireme.models.families.moe import mixtures
from trireme.models.families.registry import family
from trireme.models.transformer import TransformerSpec


@family("qwen3_5_text")
def qwen3_5_text(config: Config) -> TransformerSpec:
    return _decoder(config, delta_net(config), [parts.gated_mlp(config)] * parts.layer_count(config))


@family("qwen3_5_moe_text")
def qwen3_5_moe_text(config: Config) -> TransformerSpec:
    return _decoder(config, delta_net(config), [mixture(config, renormalize=True)] * parts.layer_count(config))


@family("qwen3_next")
def qwen3_next(config: Config) -> TransformerSpec:
    """Every decoder_sparse_step-th layer has experts, unless it is among mlp_only_layers."""
    mixer = replace(delta_net(config), fused_by_key_head=True, qkv_names=("in_proj_qkvz",), beta_name="in_proj_ba")
    dense_layers = config.get("mlp_only_layers", list[int], [])
    step = config.size("decoder_sparse_step")

    def feed_forward(number: int) -> FeedForwardSpec:
        if number in dense_layers or (number + 1) % step or not config.get("num_experts", int):
            return parts.gated_mlp(config)
        return mixture(config, renormalize=config.get("norm_topk_prob", bool))

    return _decoder(config, mixer, [*map(feed_forward, range(parts.layer_count(config)))])


def offset_norm(config: Config) -> NormSpec:
    """All norms but the delta rule's own store each weight less one."""
    return replace(parts.rms_norm(config), offset=1.0)


def delta_net(config: Config) -> DeltaNetSpec:
    key_heads = config.size("linear_num_key_heads")
    value_heads = config.size("linear_num_value_heads")
    hybrid_parts.check_groups(config, value_heads, key_heads, "linear_num_key_heads")
    return DeltaNetSpec(
        key_heads=key_heads,
        value_heads=value_heads,
        key_dim=config.size("linear_key_head_dim"),
        value_dim=config.size("linear_value_head_dim"),
        conv_taps=config.size("linear_conv_kernel_dim"),
        norm=replace(parts.rms_norm(config), name="norm"),
        activation=parts.activation(config),
    )


def gated_attention(config: Config) -> AttentionSpec:
    attention = parts.attention(config, bias=config.get("attention_bias", bool), partial_rope=True)
    return replace(attention, gate=OutputGate(), qk_norms=parts.qk_norms(offset_norm(config)))


def mixture(config: Config, *, renormalize: bool) -> MoESpec:
    moe = mixtures.softmax_mixture(config, renormalize=renormalize)
    shared = mixtures.shared_expert(moe.experts, config.size("shared_expert_intermediate_size"), "shared_expert")
    return replace(moe, shared=shared, shared_gate_name="shared_expert_gate")


def default_layer_types(config: Config) -> list[str]:
    interval = config.size("full_attention_interval", 4)
    numbers = range(1, parts.layer_count(config) + 1)
    return ["linear_attention" if number % interval else "full_attention" for number in numbers]


def _decoder(config: Config, recurrent: DeltaNetSpec, feed_forwards: Sequence[FeedForwardSpec]) -> TransformerSpec:
    norm = offset_norm(config)
    kinds: dict[str, MixerSpec] = {"linear_attention": recurrent, "full_attention": gated_attention(config)}
    mixers = hybrid_parts.by_layer_type(config, kinds, default_layer_types(config))
    blocks = [parts.block(mixer, mlp, norm) for mixer, mlp in zip(mixers, feed_forwards, strict=True)]
    return replace(parts.decoder(config, blocks, norm), harmless=mixtures.MTP_MODULES)
