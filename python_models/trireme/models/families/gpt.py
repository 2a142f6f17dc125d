"""GPT-2, GPT-BigCode (StarCoder) and GPT-NeoX, with its Japanese variant."""

from dataclasses import replace

from trireme.checkpoint.config import Config
from trireme.layers.attention import AttentionSpec
from trireme.layers.block import BlockSpec
from trireme.layers.embedding import EmbeddingSpec, LearntPositions
from trireme.layers.mlp import MLPSpec
from trireme.layers.rope_config import Rope, read_rope
from trireme.models.families import gpt_parts, parts
from trireme.models.families.registry import family
from trireme.models.transformer import TransformerSpec


@family("gpt2")
def gpt2(config: Config) -> TransformerSpec:
    attention = replace(_gpt2_attention(config), transposed=True)
    layers = [attention] * gpt_parts.sizes(config).layers
    if config.get("scale_attn_by_inverse_layer_idx", bool):
        layers = [replace(attention, scale=_gpt2_scale(config) / (number + 1)) for number in range(len(layers))]
    return replace(_gpt2_decoder(config, layers), harmless={r"multiple_choice_head\..*": "a head for another task"})


@family("gpt_bigcode")
def gpt_bigcode(config: Config) -> TransformerSpec:
    attention = replace(_gpt2_attention(config), grouped_qkv=True)
    if config.get("multi_query", bool):
        attention = replace(attention, kv_heads=1)
    return _gpt2_decoder(config, [attention] * gpt_parts.sizes(config).layers)


@family("gpt_neox")
def gpt_neox(config: Config) -> TransformerSpec:
    size = gpt_parts.sizes(config)
    attention = _neox_attention(config, config.get("attention_bias", bool))
    block = _neox_block(config, attention, gpt_parts.mlp(config.size("intermediate_size"), parts.activation(config)))
    if config.get("use_parallel_residual", bool):
        block = replace(block, style="parallel")
    return _neox_decoder(config, [block] * size.layers)


@family("gpt_neox_japanese")
def gpt_neox_japanese(config: Config) -> TransformerSpec:
    """Of its projections, only the last layer's attention output has a bias."""
    size = gpt_parts.sizes(config)
    attention = _neox_attention(config, bias=False)
    mlp_size = int(size.hidden * config.positive("intermediate_multiple_size"))
    block = _neox_block(config, attention, gpt_parts.mlp(mlp_size, parts.activation(config), bias=False))
    last = replace(block, mixer=replace(attention, output_bias=True))
    spec = _neox_decoder(config, [*[block] * (size.layers - 1), last])
    return replace(spec, renames={r"\.dense_bias": ".dense.bias"})


def _neox_rope(config: Config) -> Rope:
    older_spelling = config.overridden(
        rope_theta=config.positive("rotary_emb_base", config.defaults["rope_theta"]),
        partial_rotary_factor=config.positive("rotary_pct", config.defaults["partial_rotary_factor"]),
    )
    return read_rope(older_spelling, gpt_parts.sizes(config).head_dim, config.size(gpt_parts.POSITIONS), partial=True)


def _neox_attention(config: Config, bias: bool) -> AttentionSpec:
    attention = gpt_parts.attention(gpt_parts.sizes(config), ("attention.query_key_value",), "attention.dense", bias)
    return replace(attention, rope=_neox_rope(config), grouped_qkv=True)


def _neox_block(config: Config, attention: AttentionSpec, mlp: MLPSpec) -> BlockSpec:
    return parts.block(attention, mlp, gpt_parts.norm(config, ""))


def _neox_decoder(config: Config, blocks: list[BlockSpec]) -> TransformerSpec:
    embedding = EmbeddingSpec(names=("embed_in",))
    final_norm = gpt_parts.norm(config, "final_layer_norm")
    spec = gpt_parts.decoder(config, embedding, "layers.{}.", blocks, final_norm, _neox_rope(config).context)
    return replace(spec, head=replace(spec.head, names=("embed_out", "lm_head")))


def _gpt2_scale(config: Config) -> float:
    return gpt_parts.sizes(config).head_dim ** -0.5 if config.get("scale_attn_weights", bool) else 1.0


def _gpt2_attention(config: Config) -> AttentionSpec:
    attention = gpt_parts.attention(gpt_parts.sizes(config), ("attn.c_attn",), "attn.c_proj")
    return replace(attention, scale=_gpt2_scale(config))


def _gpt2_decoder(config: Config, layers: list[AttentionSpec]) -> TransformerSpec:
    mlp_size = config.size("n_inner", 4 * gpt_parts.sizes(config).hidden)
    activation = parts.activation(config, "activation_function")
    mlp = gpt_parts.mlp(mlp_size, activation, names=("mlp.c_fc", "mlp.c_proj"))
    blocks = [
        BlockSpec(
            mixer_norm=gpt_parts.norm(config, "ln_1"),
            mixer=attention,
            mlp_norm=gpt_parts.norm(config, "ln_2"),
            mlp=replace(mlp, transposed=attention.transposed),
        )
        for attention in layers
    ]
    context = config.size(gpt_parts.POSITIONS)
    embedding = EmbeddingSpec(names=("wte",), positions=LearntPositions("wpe", context))
    return gpt_parts.decoder(config, embedding, "h.{}.", blocks, gpt_parts.norm(config, "ln_f"), context)
