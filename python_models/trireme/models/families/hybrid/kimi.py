"""Kimi Linear and Ling 3: Kimi's delta rule, which has a decay for each key feature, among latent attention."""

from collections.abc import Sequence
from dataclasses import replace

from trireme.checkpoint.config import Config
from trireme.kernels.experts import ClampedGate
from trireme.layers.interfaces import FeedForwardSpec, MixerSpec
from trireme.layers.moe import MoESpec
from trireme.layers.recurrent.delta_net import DeltaNetSpec
from trireme.models.families import parts
from trireme.models.families.hybrid import hybrid_parts
from trireme.models.families.latent import latent_parts
from trireme.models.families.moe import mixtures
from trireme.models.families.registry import family
from trireme.models.transformer import TransformerSpec

_FORGET_GATE = {r"\.forget_gate\.": "."}  # A module that only transformers' memory has.


@family("kimi_linear")
def kimi_linear(config: Config) -> TransformerSpec:
    config.choice("moe_router_activation_func", {"sigmoid": None}, "sigmoid")
    if not config.get("mla_use_nope", bool, True):
        raise config.error("a Kimi Linear with a rope is not supported. Use another checkpoint.", "mla_use_nope")
    published = Config(config.get("linear_attn_config", dict, {}), config.path)
    plain = _delta_net(
        config,
        heads=published.size("num_heads", config.size("linear_num_heads")),
        head_dim=published.size("head_dim", config.size("linear_head_dim")),
        conv_taps=published.size("short_conv_kernel_size", config.size("linear_conv_kernel_dim")),
    )
    recurrent = replace(
        plain, gate_down_name="g_a_proj", gate_name="g_b_proj", step_down_name="f_a_proj", step_name="f_b_proj"
    )
    # The heads share a part of their key, as in DeepSeek, but none of it is turned.
    standing_still = config.overridden(rope_scaling={"rope_type": "default"})
    attention = latent_parts.attention(standing_still, interleaved=False)
    attention = replace(attention, rope=replace(attention.rope, kind="proportional", turning_pairs=0))

    numbers = range(parts.layer_count(config))
    from_one = published.get("full_attn_layers", list[int], [number + 1 for number in numbers[4::4]])
    mixers = _mixers(config, recurrent, attention, attends=[number + 1 in from_one for number in numbers])
    moe = mixtures.grouped_mixture(config)
    sparse = mixtures.sparse_layers(config, config.get("first_k_dense_replace", int, 1))
    spec = _decoder(config, mixers, [moe if has_experts else parts.gated_mlp(config) for has_experts in sparse])
    return replace(spec, renames=_FORGET_GATE | {r"\.block_sparse_moe\.": ".mlp."})


@family("bailing_hybrid")
def bailing_hybrid(config: Config) -> TransformerSpec:
    """transformers saves the delta rule's sizes under keys of their own, and the rope's size as head_dim."""
    plain = _delta_net(
        config,
        heads=config.size(("linear_num_heads", "num_attention_heads")),
        head_dim=config.size(("linear_head_dim", "head_dim")),
        conv_taps=config.size(("linear_conv_kernel_dim", "short_conv_kernel_size")),
    )
    recurrent = replace(plain, gate_name="g_proj", step_name="f_proj", log_decay_floor=_log_decay_floor(config))
    attention = replace(latent_parts.attention(config, interleaved=True), head_gate_name="g_proj")
    period = config.size("layer_group_size")
    numbers = range(parts.layer_count(config))
    mixers = _mixers(config, recurrent, attention, attends=[(number + 1) % period == 0 for number in numbers])
    sparse = mixtures.sparse_layers(config, config.get("first_k_dense_replace", int))
    feed_forwards = [_ling_mixture(config, number) if sparse[number] else parts.gated_mlp(config) for number in numbers]
    renames = {
        r"^word_embeddings\b": "embed_tokens",
        r"\.attention\.": ".self_attn.",
        r"\.self_attn\.dense\b": ".self_attn.o_proj",
        r"\.mlp\.gate\.expert_bias": ".mlp.gate.e_score_correction_bias",
    }
    return replace(_decoder(config, mixers, feed_forwards), renames=renames | _FORGET_GATE)


def _ling_mixture(config: Config, layer: int) -> MoESpec:
    moe = mixtures.grouped_mixture(config)
    routed = replace(moe.experts, clamped=_clamp(config, "expert_swiglu_limit_list", layer))
    shared = moe.shared and replace(moe.shared, clamped=_clamp(config, "share_expert_swiglu_limit_list", layer))
    return replace(moe, experts=routed, shared=shared)


def _clamp(config: Config, key: str, layer: int) -> ClampedGate | None:
    """A limit of 0 is none."""
    count = parts.layer_count(config)
    limits = config.get(key, list[float], [0.0] * count)
    if len(limits) != count or min(limits) < 0:
        raise config.error(f"{key} must have a limit of 0 or more for each of {count} layers.", key)
    if not limits[layer]:
        return None
    config.choice("hidden_act", {"silu": None, "swish": None})
    return ClampedGate(limits[layer], after_silu=True)


def _log_decay_floor(config: Config) -> float:
    if not config.get("kda_safe_gate", bool):
        return 0.0
    floor: float = config.get("kda_lower_bound", float)
    if floor >= 0:
        raise config.error(f"kda_lower_bound cannot be {floor}. Make it negative.", "kda_lower_bound")
    return floor


def _delta_net(config: Config, *, heads: int, head_dim: int, conv_taps: int) -> DeltaNetSpec:
    return DeltaNetSpec(
        key_heads=heads,
        value_heads=heads,
        key_dim=head_dim,
        value_dim=head_dim,
        conv_taps=conv_taps,
        norm=replace(parts.rms_norm(config), name="o_norm"),
        activation=parts.activation(config),
        gate_activation="sigmoid",
        decays_by_row=True,
        prefix="self_attn.",
        qkv_names=("q_proj", "k_proj", "v_proj"),
        beta_name="b_proj",
        output_name="o_proj",
    )


def _mixers(config: Config, recurrent: MixerSpec, attention: MixerSpec, attends: Sequence[bool]) -> list[MixerSpec]:
    """`attends` is for a config without layer_types."""
    by_default = ["full_attention" if each else "linear_attention" for each in attends]
    return hybrid_parts.by_layer_type(config, {"linear_attention": recurrent, "full_attention": attention}, by_default)


def _decoder(config: Config, mixers: Sequence[MixerSpec], feed_forwards: Sequence[FeedForwardSpec]) -> TransformerSpec:
    norm = parts.rms_norm(config)
    blocks = [parts.block(mixer, mlp, norm) for mixer, mlp in zip(mixers, feed_forwards, strict=True)]
    return latent_parts.decoder(config, blocks)
