"""GLM-4. Its releases of April 2025 and later are glm4, and also norm each branch's output."""

from dataclasses import replace

from trireme.checkpoint.config import Config
from trireme.layers.block import BlockSpec
from trireme.models.families import parts
from trireme.models.families.registry import family
from trireme.models.transformer import TransformerSpec


@family("glm")
def glm(config: Config) -> TransformerSpec:
    return parts.decoder(config, [_block(config)] * parts.layer_count(config), parts.rms_norm(config))


@family("glm4")
def glm4(config: Config) -> TransformerSpec:
    norm = parts.rms_norm(config)
    block = parts.sandwich(_block(config), norm, "post_self_attn_layernorm", "post_mlp_layernorm")
    return parts.decoder(config, [block] * parts.layer_count(config), norm)


def _block(config: Config) -> BlockSpec:
    attention = parts.interleaved(parts.attention(config, partial_rope=True))
    attention = replace(attention, qkv_bias=config.get("attention_bias", bool))
    mlp = replace(parts.gated_mlp(config), input_names=("mlp.gate_up_proj",))
    return parts.block(attention, mlp, parts.rms_norm(config))
