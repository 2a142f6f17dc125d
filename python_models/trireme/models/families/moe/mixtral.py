"""Mixtral."""

from dataclasses import replace

from trireme.checkpoint.config import Config
from trireme.models.families import parts
from trireme.models.families.moe import mixtures
from trireme.models.families.registry import family
from trireme.models.transformer import TransformerSpec

PREFIXES = ("block_sparse_moe.", "mlp.")  # As it is published, and as transformers has it in memory.


@family("mixtral")
def mixtral(config: Config) -> TransformerSpec:
    norm = parts.rms_norm(config)
    attention = replace(parts.attention(config), window=config.nullable("sliding_window", int) or 0)
    moe = replace(mixtures.softmax_mixture(config, renormalize=True, size_key="intermediate_size"), prefixes=PREFIXES)
    return parts.decoder(config, [parts.block(attention, moe, norm)] * parts.layer_count(config), norm)
