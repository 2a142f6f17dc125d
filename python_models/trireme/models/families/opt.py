"""OPT. The 350m model differs from the rest: it is post-norm, and its embedding is narrower than its hidden size."""

from dataclasses import replace

from trireme.checkpoint.config import Config
from trireme.layers.block import BlockSpec
from trireme.layers.embedding import EmbeddingSpec, LearntPositions
from trireme.layers.norm import layer_norm
from trireme.models.families import gpt_parts
from trireme.models.families.parts import ACTIVATIONS
from trireme.models.families.registry import family
from trireme.models.transformer import TransformerSpec

_NORM_EPS = 1e-5  # torch's default. The config has no key for it.


@family("opt")
def opt(config: Config) -> TransformerSpec:
    size = gpt_parts.sizes(config)
    bias = config.get("enable_bias", bool)
    pre_norm = config.get("do_layer_norm_before", bool)
    norm = replace(layer_norm("", _NORM_EPS), learnt=config.get("layer_norm_elementwise_affine", bool))
    qkv_names = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    activation = config.choice("activation_function", ACTIVATIONS)
    block = BlockSpec(
        style="pre_norm" if pre_norm else "post_norm",
        mixer_norm=replace(norm, name="self_attn_layer_norm"),
        mixer=gpt_parts.attention(size, qkv_names, "self_attn.out_proj", bias),
        mlp_norm=replace(norm, name="final_layer_norm"),
        mlp=gpt_parts.mlp(config.size("ffn_dim"), activation, bias, names=("fc1", "fc2")),
    )

    context = config.size(gpt_parts.POSITIONS)
    width = config.size("word_embed_proj_dim", size.hidden)
    projects = width != size.hidden
    embedding = EmbeddingSpec(
        names=("decoder.embed_tokens",),
        width=width,
        projection="decoder.project_in" if projects else None,
        positions=LearntPositions("decoder.embed_positions", context, offset=2),
    )
    has_final_norm = pre_norm and not config.get("_remove_final_layer_norm", bool)
    final_norm = replace(norm, name="decoder.final_layer_norm") if has_final_norm else None
    spec = gpt_parts.decoder(config, embedding, "decoder.layers.{}.", [block] * size.layers, final_norm, context)
    return replace(
        spec,
        head=replace(spec.head, projection="decoder.project_out" if projects else None),
        harmless={r"decoder\.version": "a marker from fairseq"},
    )
