"""Liquid's LFM2 and LFM3: gated short convolutions, with attention in some layers."""

from collections.abc import Sequence
from dataclasses import replace

from trireme.checkpoint.config import Config
from trireme.kernels.experts import RoutingRule
from trireme.layers.attention import OutputGate
from trireme.layers.block import BlockSpec
from trireme.layers.interfaces import FeedForwardSpec, MixerSpec
from trireme.layers.mlp import MLPSpec
from trireme.layers.moe import MoESpec, RouterSpec
from trireme.layers.norm import NormSpec
from trireme.layers.recurrent.short_conv import ShortConvSpec
from trireme.models.families import parts
from trireme.models.families.hybrid import hybrid_parts
from trireme.models.families.moe import mixtures
from trireme.models.families.multimodal.wrapper import Wrapper
from trireme.models.families.registry import family
from trireme.models.transformer import TransformerSpec


@family("lfm2")
def lfm2(config: Config) -> TransformerSpec:
    return _decoder(config, _blocks(config, [_mlp(_mlp_size(config))] * parts.layer_count(config)))


@family("lfm2_moe")
def lfm2_moe(config: Config) -> TransformerSpec:
    dense = _mlp(config.size("intermediate_size"))
    moe = _mixture(config)
    dense_layers = config.get("num_dense_layers", int)
    feed_forwards = [dense if number < dense_layers else moe for number in range(parts.layer_count(config))]
    return _decoder(config, _blocks(config, feed_forwards))


@family("lfm2_vl")
def lfm2_vl(config: Config) -> TransformerSpec:
    wrapper = Wrapper(("vision_tower", "multi_modal_projector"))
    return wrapper.read(config.overridden(tie_word_embeddings=_is_tied(config)))


@family("lfm3")
def lfm3(config: Config) -> TransformerSpec:
    """Its attention is gated, and slides in some layers."""
    norm = _norm(config)
    gate = OutputGate("self_attn.g_proj", per_head=True) if config.get("use_attention_gate", bool) else None
    by_default = [*map(_lfm3_layer_type, range(parts.layer_count(config)))]
    known = {kind: kind for kind in ("conv", "full_attention", "sliding_attention")}
    kinds = hybrid_parts.by_layer_type(config, known, by_default)

    def block(kind: str) -> BlockSpec:
        mixer: MixerSpec = _short_conv(config)
        if kind != "conv":
            one_layer = config.overridden(num_hidden_layers=1, layer_types=[kind])
            [attention] = parts.attentions_by_layer_type(one_layer, bias=config.get("attention_bias", bool))
            mixer = replace(attention, qk_norms=parts.qk_norms(norm), gate=gate)
        plain = _block(config, mixer, _mlp(config.size("intermediate_size")))
        if not config.get("use_sandwich_norm", bool):
            return plain
        return parts.sandwich(plain, norm, "post_operator_norm", "post_ffn_norm")

    return replace(_decoder(config, [*map(block, kinds)]), renames={r"\.self_attn\.gate_proj\b": ".self_attn.g_proj"})


def _lfm3_layer_type(number: int) -> str:
    if number % 2 or not number:
        return "conv"
    return "full_attention" if number % 4 else "sliding_attention"


def _mixture(config: Config) -> MoESpec:
    rule = RoutingRule(
        top_k=config.size("num_experts_per_tok"),
        scoring="sigmoid",
        renormalize=config.get("norm_topk_prob", bool),
        scale=config.get("routed_scaling_factor", float),
    )
    router = RouterSpec(rule=rule, choice_bias_names=("expert_bias",) if config.get("use_expert_bias", bool) else ())
    experts = mixtures.experts(config.overridden(hidden_act="silu"))
    return mixtures.checked(config, MoESpec(router=router, experts=experts, prefixes=("feed_forward.",)))


def _mlp_size(config: Config) -> int:
    size = config.size(("block_ff_dim", "intermediate_size"))
    if not config.get("block_auto_adjust_ff_dim", bool):
        return size
    size = 2 * size // 3
    if (multiplier := config.nullable("block_ffn_dim_multiplier", float)) is None:
        return size
    size = int(multiplier * size)
    return size + -size % config.size("block_multiple_of")


def _mlp(size: int) -> MLPSpec:
    inputs = ("feed_forward.w1", "feed_forward.w3")
    return MLPSpec(size=size, activation="silu", input_names=inputs, output_name="feed_forward.w2")


def _norm(config: Config, name: str = "") -> NormSpec:
    return NormSpec(name, config.get("norm_eps", float))


def _short_conv(config: Config) -> ShortConvSpec:
    return ShortConvSpec(
        channels=config.size("hidden_size"), taps=config.size("conv_L_cache"), bias=config.get("conv_bias", bool)
    )


def _block(config: Config, mixer: MixerSpec, mlp: FeedForwardSpec) -> BlockSpec:
    return BlockSpec(
        mixer_norm=_norm(config, "operator_norm"), mixer=mixer, mlp_norm=_norm(config, "ffn_norm"), mlp=mlp
    )


def _blocks(config: Config, feed_forwards: Sequence[FeedForwardSpec]) -> list[BlockSpec]:
    qk_norms = parts.qk_norms(_norm(config), "self_attn.q_layernorm", "self_attn.k_layernorm")
    kinds: dict[str, MixerSpec] = {
        "full_attention": replace(parts.attention(config), qk_norms=qk_norms, output_name="self_attn.out_proj"),
        "conv": _short_conv(config),
    }
    numbers = range(parts.layer_count(config))
    attending = config.get("full_attn_idxs", list[int], numbers)
    by_default = ["full_attention" if number in attending else "conv" for number in numbers]
    mixers = hybrid_parts.by_layer_type(config, kinds, by_default)
    return [_block(config, mixer, mlp) for mixer, mlp in zip(mixers, feed_forwards, strict=True)]


def _decoder(config: Config, blocks: Sequence[BlockSpec]) -> TransformerSpec:
    """Despite its name, embedding_norm is the final norm."""
    spec = parts.decoder(config, blocks, _norm(config))
    return replace(spec, head=replace(spec.head, tied=_is_tied(config), norm=_norm(config, "embedding_norm")))


def _is_tied(config: Config) -> bool:
    return bool(config.get(("tie_embedding", "tie_word_embeddings"), bool))
