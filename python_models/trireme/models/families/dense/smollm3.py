"""SmolLM3, in which some layers have no rotary embedding."""

from dataclasses import replace

from trireme.checkpoint.config import Config
from trireme.models.families import parts
from trireme.models.families.registry import family
from trireme.models.transformer import TransformerSpec


@family("smollm3")
def smollm3(config: Config) -> TransformerSpec:
    """If the config turns the window on, it is for the layers that do not rotate."""
    norm = parts.rms_norm(config)
    attention = parts.attention(config, bias=config.get("attention_bias", bool))
    mlp = parts.gated_mlp(config, bias=config.get("mlp_bias", bool))
    rotating = _rotating_layers(config)
    sliding = [config.get("use_sliding_window", bool) and not rotates for rotates in rotating]
    windows = parts.layer_windows(config, config.nullable("sliding_window", int), sliding)
    blocks = [
        parts.block(replace(attention, rope=attention.rope if rotates else None, window=window), mlp, norm)
        for rotates, window in zip(rotating, windows, strict=True)
    ]
    return parts.decoder(config, blocks, norm)


def _rotating_layers(config: Config) -> list[bool]:
    """Despite its name, no_rope_layers has a 1 for each layer that does rotate. It may be longer than the model."""
    count = parts.layer_count(config)
    if (flags := config.nullable("no_rope_layers", list[int])) is None:
        return [(number + 1) % config.size("no_rope_layer_interval") != 0 for number in range(count)]
    if len(flags) < count:
        raise config.error(f"no_rope_layers must have a 0 or a 1 for each of {count} layers.", "no_rope_layers")
    return [bool(flag) for flag in flags[:count]]
