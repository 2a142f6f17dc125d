"""Llama; Mistral, which adds a sliding window; and Ministral 3, which scales the queries of late positions."""

from dataclasses import replace

from trireme.checkpoint.config import Config
from trireme.kernels.operations import QueryScaling
from trireme.layers.rope_config import rope_settings
from trireme.models.families import parts
from trireme.models.families.registry import family
from trireme.models.transformer import TransformerSpec


@family("llama")
def llama(config: Config) -> TransformerSpec:
    norm = parts.rms_norm(config)
    attention = parts.attention(config, bias=config.get("attention_bias", bool))
    mlp = parts.gated_mlp(config, bias=config.get("mlp_bias", bool))
    return parts.decoder(config, [parts.block(attention, mlp, norm)] * parts.layer_count(config), norm)


@family("mistral")
def mistral(config: Config) -> TransformerSpec:
    norm = parts.rms_norm(config)
    attention = parts.attention(config)
    mlp = parts.gated_mlp(config)
    # With layer_types, transformers makes it a Ministral, in which only some layers slide.
    windows = parts.layer_windows(config, config.nullable("sliding_window", int), [True] * parts.layer_count(config))
    blocks = [parts.block(replace(attention, window=window), mlp, norm) for window in windows]
    return parts.decoder(config, blocks, norm)


@family("ministral3")
def ministral3(config: Config) -> TransformerSpec:
    norm = parts.rms_norm(config)
    rope = rope_settings(config)
    period = rope.size("original_max_position_embeddings", config.size("max_position_embeddings"))
    attention = replace(
        parts.attention(config),
        window=config.nullable("sliding_window", int) or 0,
        query_scaling=QueryScaling(rope.get("llama_4_scaling_beta", float), period),
    )
    block = parts.block(attention, parts.gated_mlp(config), norm)
    return parts.decoder(config, [block] * parts.layer_count(config), norm)
