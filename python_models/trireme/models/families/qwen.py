"""Qwen2 and Qwen3."""

from dataclasses import replace

from trireme.checkpoint.config import Config
from trireme.layers.attention import AttentionSpec
from trireme.models.families import parts
from trireme.models.families.registry import family
from trireme.models.transformer import TransformerSpec


@family("qwen2")
def qwen2(config: Config) -> TransformerSpec:
    return _qwen(config, replace(parts.attention(config), qkv_bias=True))


@family("qwen3")
def qwen3(config: Config) -> TransformerSpec:
    attention = parts.attention(config, bias=config.get("attention_bias", bool))
    return _qwen(config, replace(attention, qk_norms=parts.qk_norms(parts.rms_norm(config))))


def _qwen(config: Config, attention: AttentionSpec) -> TransformerSpec:
    """If the config turns the window on, it is for the layers from max_window_layers onwards."""
    norm = parts.rms_norm(config)
    mlp = parts.gated_mlp(config)
    window = config.nullable("sliding_window", int) if config.get("use_sliding_window", bool) else None
    first_sliding = config.get("max_window_layers", int)
    sliding = [number >= first_sliding for number in range(parts.layer_count(config))]
    windows = parts.layer_windows(config, window, sliding)
    blocks = [parts.block(replace(attention, window=window), mlp, norm) for window in windows]
    return parts.decoder(config, blocks, norm)
