"""Cohere's Command R and Command A: parallel blocks, LayerNorm without a bias, and scaled logits."""

from collections.abc import Sequence
from dataclasses import replace

from trireme.checkpoint.config import Config
from trireme.layers.attention import AttentionSpec
from trireme.layers.norm import NormSpec
from trireme.models.families import parts
from trireme.models.families.registry import family
from trireme.models.transformer import TransformerSpec


@family("cohere")
def cohere(config: Config) -> TransformerSpec:
    mixer = attention(config)
    if config.get("use_qk_norm", bool, False):
        mixer = replace(mixer, qk_norms=parts.qk_norms(layer_norm(config)), qk_norm_style="per_head")
    return _decoder(config, [mixer] * parts.layer_count(config))


@family("cohere2")
def cohere2(config: Config) -> TransformerSpec:
    """Only the layers that slide rotate."""
    mixer = attention(config)
    windows = parts.windows_with_last_full(config, pattern=config.size("sliding_window_pattern", 4))
    return _decoder(config, [replace(mixer, window=window, rope=mixer.rope if window else None) for window in windows])


@family("cohere_compass_text")
def cohere_compass_text(config: Config) -> TransformerSpec:
    """Its rope is not interleaved."""
    return _decoder(config, parts.attentions_by_layer_type(config, bias=config.get("attention_bias", bool)))


def attention(config: Config) -> AttentionSpec:
    return parts.interleaved(parts.attention(config, bias=config.get("attention_bias", bool)))


def layer_norm(config: Config) -> NormSpec:
    return NormSpec("", config.get("layer_norm_eps", float), centered=True)


def _decoder(config: Config, mixers: Sequence[AttentionSpec]) -> TransformerSpec:
    norm = layer_norm(config)
    mlp = parts.gated_mlp(config)
    spec = parts.decoder(config, [parts.parallel(parts.block(mixer, mlp, norm)) for mixer in mixers], norm)
    return replace(spec, head=replace(spec.head, scale=config.positive("logit_scale", 1.0)))
