"""Mistral Small 4."""

from dataclasses import replace

from trireme.checkpoint.config import Config
from trireme.kernels.operations import QueryScaling
from trireme.layers.moe import RouterSpec
from trireme.layers.rope_config import rope_settings
from trireme.models.families.latent import latent_parts
from trireme.models.families.moe import mixtures
from trireme.models.families.registry import family
from trireme.models.transformer import TransformerSpec


@family("mistral4")
def mistral4(config: Config) -> TransformerSpec:
    # Its partial_rotary_factor only repeats what qk_rope_head_dim says.
    config = latent_parts.with_rope_settings(config, partial_rotary_factor=1.0)
    rope = rope_settings(config)
    scaling = QueryScaling(rope.get("llama_4_scaling_beta", float), rope.size("original_max_position_embeddings"))
    attention = latent_parts.attention(config, interleaved=latent_parts.rope_interleave(config))
    attention = replace(attention, query_scaling=scaling)
    moe = mixtures.grouped_mixture(config)
    moe = replace(moe, router=RouterSpec(rule=replace(moe.router.rule, scoring="softmax")))
    blocks = latent_parts.blocks(config, attention, moe, latent_parts.after_dense_layers(config))
    return latent_parts.decoder(config, blocks)
