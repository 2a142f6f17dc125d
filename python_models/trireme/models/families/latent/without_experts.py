"""Latent attention with dense MLPs."""

from dataclasses import replace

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


@family("minicpm3")
def minicpm3(config: Config) -> TransformerSpec:
    hidden_size = config.size("hidden_size")
    layers = parts.layer_count(config)
    config = config.overridden(v_head_dim=config.size("v_head_dim", hidden_size // config.size("num_attention_heads")))
    norm = parts.rms_norm(config)
    attention = latent_parts.attention(config, interleaved=False)
    block = parts.block(attention, parts.gated_mlp(config, bias=config.get("mlp_bias", bool)), norm)
    block = replace(block, residual_scale=config.get("scale_depth", float, layers**0.5) / layers**0.5)
    spec = parts.decoder(config, [block] * layers, norm)
    embedding = replace(spec.embedding, scale=config.get("scale_emb", float))
    head = replace(spec.head, scale=config.size("dim_model_base", hidden_size) / hidden_size)
    return replace(spec, embedding=embedding, head=head)
