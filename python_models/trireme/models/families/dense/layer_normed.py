"""Families that have Llama's names and rope, and LayerNorm in place of its RMSNorm."""

from dataclasses import replace

from trireme.checkpoint.config import Config
from trireme.layers.norm import layer_norm
from trireme.models.families import parts
from trireme.models.families.registry import family
from trireme.models.transformer import TransformerSpec


@family("jais2")
def jais2(config: Config) -> TransformerSpec:
    norm = layer_norm("", config.get("layer_norm_eps", float))
    attention = parts.attention(config, bias=config.get("attention_bias", bool))
    mlp = parts.plain_mlp(config, bias=config.get("mlp_bias", bool))
    return parts.decoder(config, [parts.block(attention, mlp, norm)] * parts.layer_count(config), norm)


@family("nemotron")
def nemotron(config: Config) -> TransformerSpec:
    norm = replace(layer_norm("", config.get("norm_eps", float)), offset=1.0)
    attention = parts.attention(config, bias=config.get("attention_bias", bool), partial_rope=True)
    mlp = parts.plain_mlp(config, bias=config.get("mlp_bias", bool))
    return parts.decoder(config, [parts.block(attention, mlp, norm)] * parts.layer_count(config), norm)


@family("starcoder2")
def starcoder2(config: Config) -> TransformerSpec:
    norm = layer_norm("", config.get("norm_epsilon", float))
    bias = config.get("use_bias", bool)
    attention = replace(parts.attention(config, bias=bias), window=config.nullable("sliding_window", int) or 0)
    mlp = parts.plain_mlp(config, bias=bias, names=("mlp.c_fc", "mlp.c_proj"))
    return parts.decoder(config, [parts.block(attention, mlp, norm)] * parts.layer_count(config), norm)


@family("stablelm")
def stablelm(config: Config) -> TransformerSpec:
    norm = layer_norm("", config.get("layer_norm_eps", float))
    attention = replace(parts.attention(config, partial_rope=True), qkv_bias=config.get("use_qkv_bias", bool))
    if config.get("qk_layernorm", bool):
        names = "self_attn.q_layernorm.norms.{}", "self_attn.k_layernorm.norms.{}"
        qk_norms = parts.qk_norms(replace(norm, bias=False), *names)
        attention = replace(attention, qk_norms=qk_norms, qk_norm_style="per_head")
    block = parts.block(attention, parts.gated_mlp(config), norm)
    if config.get("use_parallel_residual", bool):
        block = parts.parallel(block)
    return parts.decoder(config, [block] * parts.layer_count(config), norm)


@family("persimmon")
def persimmon(config: Config) -> TransformerSpec:
    norm = layer_norm("", config.get("layer_norm_eps", float))
    attention = replace(
        parts.attention(config.overridden(num_key_value_heads=None), bias=True, partial_rope=True),
        qkv_names=("self_attn.query_key_value",),
        grouped_qkv=True,
        output_name="self_attn.dense",
    )
    if config.get("qk_layernorm", bool):
        attention = replace(attention, qk_norms=parts.qk_norms(norm, "self_attn.q_layernorm", "self_attn.k_layernorm"))
    mlp = parts.plain_mlp(config, bias=True, names=("mlp.dense_h_to_4h", "mlp.dense_4h_to_h"))
    spec = parts.decoder(config, [parts.block(attention, mlp, norm)] * parts.layer_count(config), norm)
    return replace(spec, head=replace(spec.head, norm=replace(norm, name="final_layernorm")))
