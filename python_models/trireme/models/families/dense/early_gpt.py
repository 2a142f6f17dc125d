"""The first GPT, GPT-Neo and CTRL."""

from dataclasses import replace

from trireme.checkpoint.config import Config
from trireme.kernels.operations import Activation
from trireme.layers.block import BlockSpec
from trireme.layers.embedding import EmbeddingSpec, LearntPositions, SinusoidalPositions
from trireme.layers.norm import layer_norm
from trireme.models.families import gpt_parts, parts
from trireme.models.families.registry import NotNative, family
from trireme.models.transformer import TransformerSpec

_CTRL_BLOCK_EPS = 1e-6  # The config's is only for the final norm.
_FIRST_GPT_ACTIVATIONS: dict[str, Activation] = {"gelu": "gelu_tanh", "relu": "relu", "silu": "silu", "swish": "silu"}


@family("openai-gpt")
def openai_gpt(config: Config) -> TransformerSpec:
    size = gpt_parts.sizes(config)
    activation = config.choice("afn", _FIRST_GPT_ACTIVATIONS)
    block = BlockSpec(
        style="post_norm",
        mixer_norm=gpt_parts.norm(config, "ln_1"),
        mixer=replace(gpt_parts.attention(size, ("attn.c_attn",), "attn.c_proj"), transposed=True),
        mlp_norm=gpt_parts.norm(config, "ln_2"),
        mlp=replace(gpt_parts.mlp(4 * size.hidden, activation, names=("mlp.c_fc", "mlp.c_proj")), transposed=True),
    )
    context = config.size(gpt_parts.POSITIONS)
    embedding = EmbeddingSpec(names=("tokens_embed",), positions=LearntPositions("positions_embed", context))
    spec = gpt_parts.decoder(config, embedding, "h.{}.", [block] * size.layers, None, context)
    return replace(spec, harmless={r"position_ids": "a buffer that is computed, not learnt"})


@family("gpt_neo")
def gpt_neo(config: Config) -> TransformerSpec:
    """It does not scale its scores."""
    size = gpt_parts.sizes(config)
    qkv_names = ("attn.attention.q_proj", "attn.attention.k_proj", "attn.attention.v_proj")
    attention = replace(gpt_parts.attention(size, qkv_names, "attn.attention.out_proj"), qkv_bias=False, scale=1.0)
    activation = parts.activation(config, "activation_function")
    mlp = gpt_parts.mlp(config.size("intermediate_size", 4 * size.hidden), activation, names=("mlp.c_fc", "mlp.c_proj"))
    blocks = [
        BlockSpec(
            mixer_norm=gpt_parts.norm(config, "ln_1"),
            mixer=replace(attention, window=config.size("window_size") if kind == "local" else 0),
            mlp_norm=gpt_parts.norm(config, "ln_2"),
            mlp=mlp,
        )
        for kind in _gpt_neo_layers(config, size.layers)
    ]
    context = config.size(gpt_parts.POSITIONS)
    embedding = EmbeddingSpec(names=("wte",), positions=LearntPositions("wpe", context))
    return gpt_parts.decoder(config, embedding, "h.{}.", blocks, gpt_parts.norm(config, "ln_f"), context)


@family("ctrl")
def ctrl(config: Config) -> TransformerSpec:
    size = gpt_parts.sizes(config)
    qkv_names = ("multi_head_attention.Wq", "multi_head_attention.Wk", "multi_head_attention.Wv")
    block = BlockSpec(
        mixer_norm=layer_norm("layernorm1", _CTRL_BLOCK_EPS),
        mixer=gpt_parts.attention(size, qkv_names, "multi_head_attention.dense"),
        mlp_norm=layer_norm("layernorm2", _CTRL_BLOCK_EPS),
        mlp=gpt_parts.mlp(config.size("dff"), "relu", names=("ffn.0", "ffn.2")),
    )
    if size.hidden % 2:
        raise NotNative("an odd n_embd")
    context = config.size(gpt_parts.POSITIONS)
    positions = SinusoidalPositions(context, steps=size.hidden // 2)
    embedding = EmbeddingSpec(names=("w",), scale=size.hidden**0.5, positions=positions)
    final_norm = gpt_parts.norm(config, "layernorm")
    spec = gpt_parts.decoder(config, embedding, "h.{}.", [block] * size.layers, final_norm, context)
    return replace(spec, head=replace(spec.head, bias=True))


def _gpt_neo_layers(config: Config, count: int) -> list[str]:
    """attention_types has runs of [kinds, repeats]. A saved config also spells them out, as attention_layers."""
    kinds: list[str] | None = config.nullable("attention_layers", list[str])
    if kinds is None:
        runs = config.get("attention_types", list[list[list[str] | int]], [[["global", "local"], 12]])
        well_formed = all([type(item) for item in run] == [list, int] for run in runs)
        kinds = [kind for run, repeats in runs for kind in run * repeats] if well_formed else []
    if len(kinds) != count or not set(kinds) <= {"global", "local"}:
        raise config.error(f"attention_types must say global or local for each of {count} layers.", "attention_types")
    return kinds
