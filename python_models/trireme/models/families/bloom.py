"""BLOOM, and Falcon, which grew out of it."""

from dataclasses import replace

from trireme.checkpoint.config import Config
from trireme.layers.attention import AttentionSpec
from trireme.layers.block import BlockSpec
from trireme.layers.embedding import EmbeddingSpec
from trireme.layers.rope_config import read_rope
from trireme.models.families import gpt_parts
from trireme.models.families.parts import ACTIVATIONS, check_kv_heads
from trireme.models.families.registry import family
from trireme.models.transformer import TransformerSpec

_BLOOM_CONTEXT = 2048  # What it was trained on. ALiBi sets no limit, and its config names none.


@family("bloom")
def bloom(config: Config) -> TransformerSpec:
    size = gpt_parts.sizes(config)
    block = BlockSpec(
        style="normed_residual" if config.get("apply_residual_connection_post_layernorm", bool) else "pre_norm",
        mixer_norm=gpt_parts.norm(config, "input_layernorm"),
        mixer=replace(_attention(size, bias=True), alibi="bloom"),
        mlp_norm=gpt_parts.norm(config, "post_attention_layernorm"),
        mlp=gpt_parts.mlp(4 * size.hidden, "gelu_tanh"),
    )
    embedding = EmbeddingSpec(names=("word_embeddings",), norm=gpt_parts.norm(config, "word_embeddings_layernorm"))
    context = config.size(gpt_parts.POSITIONS, _BLOOM_CONTEXT)
    return gpt_parts.decoder(config, embedding, "h.{}.", [block] * size.layers, gpt_parts.norm(config, "ln_f"), context)


@family("falcon", "RefinedWeb", "RefinedWebModel")
def falcon(config: Config) -> TransformerSpec:
    """Also reads the configs of its first releases, so that their own code need not run."""
    size = gpt_parts.sizes(config)
    # Configs like the first 40B's name their KV heads n_head_kv, even if someone has changed their model_type.
    like_first_40b = config.get("model_type", str) == "RefinedWeb" or "n_head_kv" in config.values
    key = "new_decoder_architecture"
    new_architecture = like_first_40b if config.values.get(key) is None else config.get(key, bool)
    parallel = config.nullable("parallel_attn", bool)
    if new_architecture and not parallel:
        raise config.error("new_decoder_architecture needs parallel_attn. Fix that value.", "parallel_attn")

    if new_architecture:
        kv_heads = config.size(("num_kv_heads", "n_head_kv"), size.heads)
    else:
        kv_heads = 1 if config.nullable("multi_query", bool) else size.heads
    check_kv_heads(config, size.heads, kv_heads)
    bias = config.get("bias", bool)
    attention = replace(_attention(size, bias), kv_heads=kv_heads)
    context = config.size(gpt_parts.POSITIONS)
    if config.get("alibi", bool):
        attention = replace(attention, alibi="falcon")
    else:
        rope = read_rope(config, size.head_dim, context)
        attention = replace(attention, rope=rope)
        context = rope.context

    if new_architecture and config.get("num_ln_in_parallel_attn", int, 2) == 2:
        mixer_norm, mlp_norm = gpt_parts.norm(config, "ln_attn"), gpt_parts.norm(config, "ln_mlp")
    else:
        mixer_norm, mlp_norm = (gpt_parts.norm(config, f"{at}_layernorm") for at in ("input", "post_attention"))
    has_mlp_norm = not parallel or mlp_norm.name == "ln_mlp"
    mlp_size = config.size("ffn_hidden_size", 4 * size.hidden)
    block = BlockSpec(
        style="parallel" if parallel else "pre_norm",
        mixer_norm=mixer_norm,
        mixer=attention,
        mlp_norm=mlp_norm if has_mlp_norm else None,
        mlp=gpt_parts.mlp(mlp_size, config.choice("activation", ACTIVATIONS), bias),
    )
    embedding = EmbeddingSpec(names=("word_embeddings",))
    spec = gpt_parts.decoder(config, embedding, "h.{}.", [block] * size.layers, gpt_parts.norm(config, "ln_f"), context)

    modern = None
    if "n_head" in config.values:
        modern = config.overridden(model_type="falcon", num_attention_heads=size.heads, num_hidden_layers=size.layers)
        if new_architecture:
            modern = modern.overridden(new_decoder_architecture=True, num_kv_heads=kv_heads)
    return replace(spec, family="falcon", transformers_config=modern)


def _attention(size: gpt_parts.Sizes, bias: bool) -> AttentionSpec:
    attention = gpt_parts.attention(size, ("self_attention.query_key_value",), "self_attention.dense", bias)
    return replace(attention, grouped_qkv=True)
