"""Liquid's LFM2: gated short convolutions, with attention in some layers."""

from collections.abc import Sequence
from dataclasses import replace

from trireme.checkpoint.config import Config
from trireme.layers.block import BlockSpec
from trireme.layers.interfaces import FeedForwardSpec, MixerSpec
from trireme.layers.mlp import MLPSpec
from trireme.layers.norm import NormSpec
from trireme.layers.recurrent.short_conv import ShortConvSpec
from trireme.models.families import parts
from trireme.models.families.hybrid import hybrid_parts
from trireme.models.families.registry import family
from trireme.models.transformer import TransformerSpec


@family("lfm2")
def lfm2(config: Config) -> TransformerSpec:
    return _decoder(config, _blocks(config, [_mlp(_mlp_size(config))] * parts.layer_count(config)))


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


def _blocks(config: Config, feed_forwards: Sequence[FeedForwardSpec]) -> list[BlockSpec]:
    qk_norms = parts.qk_norms(_norm(config), "self_attn.q_layernorm", "self_attn.k_layernorm")
    kinds: dict[str, MixerSpec] = {
        "full_attention": replace(parts.attention(config), qk_norms=qk_norms, output_name="self_attn.out_proj"),
        "conv": ShortConvSpec(
            channels=config.size("hidden_size"), taps=config.size("conv_L_cache"), bias=config.get("conv_bias", bool)
        ),
    }
    numbers = range(parts.layer_count(config))
    attending = config.get("full_attn_idxs", list[int], numbers)
    by_default = ["full_attention" if number in attending else "conv" for number in numbers]
    return [
        BlockSpec(mixer_norm=_norm(config, "operator_norm"), mixer=mixer, mlp_norm=_norm(config, "ffn_norm"), mlp=mlp)
        for mixer, mlp in zip(hybrid_parts.by_layer_type(config, kinds, by_default), feed_forwards, strict=True)
    ]


def _decoder(config: Config, blocks: Sequence[BlockSpec]) -> TransformerSpec:
    """Despite its name, embedding_norm is the final norm."""
    spec = parts.decoder(config, blocks, _norm(config))
    tied = config.get(("tie_embedding", "tie_word_embeddings"), bool)
    return replace(spec, head=replace(spec.head, tied=tied, norm=_norm(config, "embedding_norm")))
