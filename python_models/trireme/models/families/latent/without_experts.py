"""Latent attention with dense MLPs."""

from trireme.checkpoint.config import Config
from trireme.models.families import parts
from trireme.models.families.latent import latent_parts
from trireme.models.families.registry import family
from trireme.models.transformer import TransformerSpec


@family("youtu")
def youtu(config: Config) -> TransformerSpec:
    norm = parts.rms_norm(config)
    attention = latent_parts.attention(config, interleaved=latent_parts.rope_interleave(config))
    block = parts.block(attention, parts.gated_mlp(config), norm)
    return parts.decoder(config, [block] * parts.layer_count(config), norm)
