"""Granite and HyperCLOVA X, which multiply the embedding, the scores, the branches and the logits by constants."""

from collections.abc import Sequence
from dataclasses import replace

from trireme.checkpoint.config import Config
from trireme.layers.attention import AttentionSpec
from trireme.layers.block import BlockSpec
from trireme.layers.embedding import EmbeddingSpec
from trireme.layers.interfaces import FeedForwardSpec, MixerSpec
from trireme.models.families import parts
from trireme.models.families.registry import family
from trireme.models.transformer import TransformerSpec


@family("granite")
def granite(config: Config) -> TransformerSpec:
    return decoder(config, [block(config, attention(config), _mlp(config))] * parts.layer_count(config))


@family("granite_swa")
def granite_swa(config: Config) -> TransformerSpec:
    return decoder(config, [block(config, mixer, _mlp(config)) for mixer in windowed_attentions(config)])


@family("hyperclovax")
def hyperclovax(config: Config) -> TransformerSpec:
    """It multiplies its logits by logits_scaling, where Granite divides them."""
    layer = block(config, attention(config), _mlp(config))
    if config.get("use_post_norm", bool):
        layer = parts.sandwich(layer, parts.rms_norm(config), "post_norm1", "post_norm2")
    spec = decoder(config, [layer] * parts.layer_count(config))
    return replace(spec, head=replace(spec.head, scale=config.positive("logits_scaling")))


def attention(config: Config) -> AttentionSpec:
    plain = parts.attention(config, bias=config.get("attention_bias", bool))
    return replace(plain, scale=config.get("attention_multiplier", float, plain.head_dim**-0.5))


def windowed_attentions(config: Config) -> list[AttentionSpec]:
    """One for each layer, with sinks. layer_rope_theta gives each its theta, or 0 for no rope."""
    mixer = replace(attention(config), sinks="self_attn.sinks")
    rope = mixer.rope
    assert rope
    windows = parts.windows_with_first_full(config, pattern=4)
    key = "layer_rope_theta"
    thetas = config.get(key, list[float | None], [rope.theta] * len(windows))
    if len(thetas) < len(windows):
        raise config.error(f"{key} must have a number for each of {len(windows)} layers.", key)
    return [
        replace(mixer, window=window, rope=replace(rope, theta=theta) if theta else None)
        for window, theta in zip(windows, thetas, strict=False)
    ]


def block(config: Config, mixer: MixerSpec, mlp: FeedForwardSpec) -> BlockSpec:
    plain = parts.block(mixer, mlp, parts.rms_norm(config))
    return replace(plain, residual_scale=config.get("residual_multiplier", float))


def decoder(config: Config, blocks: Sequence[BlockSpec]) -> TransformerSpec:
    spec = parts.decoder(config, blocks, parts.rms_norm(config))
    return replace(
        spec,
        embedding=EmbeddingSpec(scale=config.get("embedding_multiplier", float)),
        head=replace(spec.head, scale=1 / config.positive("logits_scaling")),
    )


def _mlp(config: Config) -> FeedForwardSpec:
    return parts.gated_mlp(config, bias=config.get("mlp_bias", bool))
