"""GPT-2, GPT-BigCode (StarCoder) and GPT-NeoX."""

from dataclasses import replace

from trireme.checkpoint.config import Config
from trireme.layers.attention import AttentionSpec
from trireme.layers.block import BlockSpec
from trireme.layers.embedding import EmbeddingSpec, LearntPositions
from trireme.layers.rope_config import read_rope
from trireme.models.families import gpt_parts
from trireme.models.families.parts import ACTIVATIONS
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
    older_spelling = config.overridden(
        rope_theta=config.positive("rotary_emb_base", config.defaults["rope_theta"]),
        partial_rotary_factor=config.positive("rotary_pct", config.defaults["partial_rotary_factor"]),
    )
    rope = read_rope(older_spelling, size.head_dim, config.size(gpt_parts.POSITIONS), partial=True)
    bias = config.get("attention_bias", bool)
    attention = gpt_parts.attention(size, ("attention.query_key_value",), "attention.dense", bias)
    block = BlockSpec(
        style="parallel" if config.get("use_parallel_residual", bool) else "pre_norm",
        mixer_norm=gpt_parts.norm(config, "input_layernorm"),
        mixer=replace(attention, rope=rope, grouped_qkv=True),
        mlp_norm=gpt_parts.norm(config, "post_attention_layernorm"),
        mlp=gpt_parts.mlp(config.size("intermediate_size"), config.choice("hidden_act", ACTIVATIONS)),
    )
    embedding = EmbeddingSpec(names=("embed_in",))
    final_norm = gpt_parts.norm(config, "final_layer_norm")
    spec = gpt_parts.decoder(config, embedding, "layers.{}.", [block] * size.layers, final_norm, rope.context)
    return replace(spec, head=replace(spec.head, names=("embed_out", "lm_head")))


def _gpt2_scale(config: Config) -> float:
    return gpt_parts.sizes(config).head_dim ** -0.5 if config.get("scale_attn_weights", bool) else 1.0


def _gpt2_attention(config: Config) -> AttentionSpec:
    attention = gpt_parts.attention(gpt_parts.sizes(config), ("attn.c_attn",), "attn.c_proj")
    return replace(attention, scale=_gpt2_scale(config))


def _gpt2_decoder(config: Config, layers: list[AttentionSpec]) -> TransformerSpec:
    mlp_size = config.size("n_inner", 4 * gpt_parts.sizes(config).hidden)
    activation = config.choice("activation_function", ACTIVATIONS)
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
