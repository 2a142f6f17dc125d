"""ERNIE 4.5."""

from trireme.checkpoint.config import Config
from trireme.layers.attention import AttentionSpec
from trireme.models.families import parts
from trireme.models.families.registry import family
from trireme.models.transformer import TransformerSpec


@family("ernie4_5")
def ernie4_5(config: Config) -> TransformerSpec:
    norm = parts.rms_norm(config)
    block = parts.block(attention(config), parts.gated_mlp(config, bias=config.get("use_bias", bool)), norm)
    return parts.decoder(config, [block] * parts.layer_count(config), norm)


def attention(config: Config) -> AttentionSpec:
    return parts.interleaved(parts.attention(config, bias=config.get("use_bias", bool)))
