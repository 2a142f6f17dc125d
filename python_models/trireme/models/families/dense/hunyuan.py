"""Hunyuan."""

from dataclasses import replace

from trireme.checkpoint.config import Config
from trireme.layers.attention import AttentionSpec
from trireme.layers.rope_config import rope_settings
from trireme.models.families import parts
from trireme.models.families.registry import family
from trireme.models.transformer import TransformerSpec


@family("hunyuan_v1_dense")
def hunyuan_v1_dense(config: Config) -> TransformerSpec:
    norm = parts.rms_norm(config)
    block = parts.block(attention(config), parts.gated_mlp(config), norm)
    return parts.decoder(config, [block] * parts.layer_count(config), norm)


def attention(config: Config) -> AttentionSpec:
    qk_norms = parts.qk_norms(parts.rms_norm(config), "self_attn.query_layernorm", "self_attn.key_layernorm")
    plain = parts.attention(_with_fixed_ntk(config), bias=config.get("attention_bias", bool))
    return replace(plain, qk_norms=qk_norms, qk_norms_after_rope=True)


def _with_fixed_ntk(config: Config) -> Config:
    """A dynamic rope with an alpha is a plain one, whose theta is raised by the NTK rule once and for all."""
    rope = rope_settings(config)
    if rope.get(("rope_type", "type"), str, "default") != "dynamic" or not rope.get("alpha", float, 0):
        return config
    dim = config.size("head_dim", config.size("hidden_size") // config.size("num_attention_heads"))
    theta = rope.positive("rope_theta") * rope.positive("alpha") ** (dim / (dim - 2))
    return config.overridden(rope_scaling={"rope_theta": theta})
