"""OPT, BioGPT and XGLM, which were all trained with fairseq."""

from dataclasses import replace

from trireme.checkpoint.config import Config
from trireme.layers.block import BlockSpec
from trireme.layers.embedding import EmbeddingSpec, LearntPositions, SinusoidalPositions
from trireme.layers.mlp import MLPSpec
from trireme.layers.norm import NormSpec, layer_norm
from trireme.models.families import gpt_parts, parts
from trireme.models.families.registry import family
from trireme.models.transformer import TransformerSpec

_NORM_EPS = 1e-5  # torch's default. The config has no key for it.
_OFFSET = 2  # fairseq's first position.
_MLP_NAMES = ("fc1", "fc2")


@family("opt")
def opt(config: Config) -> TransformerSpec:
    """The 350m model differs from the rest: it is post-norm, and its embedding is narrower than its hidden size."""
    size = gpt_parts.sizes(config)
    bias = config.get("enable_bias", bool)
    pre_norm = config.get("do_layer_norm_before", bool)
    norm = replace(layer_norm("", _NORM_EPS), learnt=config.get("layer_norm_elementwise_affine", bool))
    mlp = gpt_parts.mlp(config.size("ffn_dim"), parts.activation(config, "activation_function"), bias, _MLP_NAMES)
    block = replace(_block(size, mlp, norm), style="pre_norm" if pre_norm else "post_norm")

    context = config.size(gpt_parts.POSITIONS)
    width = config.size("word_embed_proj_dim", size.hidden)
    projects = width != size.hidden
    embedding = EmbeddingSpec(
        names=("decoder.embed_tokens",),
        width=width,
        projection="decoder.project_in" if projects else None,
        positions=LearntPositions("decoder.embed_positions", context, offset=_OFFSET),
    )
    has_final_norm = pre_norm and not config.get("_remove_final_layer_norm", bool)
    final_norm = replace(norm, name="decoder.final_layer_norm") if has_final_norm else None
    spec = gpt_parts.decoder(config, embedding, "decoder.layers.{}.", [block] * size.layers, final_norm, context)
    return replace(
        spec,
        head=replace(spec.head, projection="decoder.project_out" if projects else None),
        harmless={r"decoder\.version": "a marker from fairseq"},
    )


@family("biogpt")
def biogpt(config: Config) -> TransformerSpec:
    mlp = gpt_parts.mlp(config.size("intermediate_size"), parts.activation(config), names=_MLP_NAMES)
    spec = _scaled_decoder(config, mlp, LearntPositions("embed_positions", config.size(gpt_parts.POSITIONS), _OFFSET))
    return replace(spec, head=replace(spec.head, names=("output_projection",)))


@family("xglm")
def xglm(config: Config) -> TransformerSpec:
    hidden = gpt_parts.sizes(config).hidden
    if hidden % 2 or config.get("pad_token_id", int, 0) >= _OFFSET:  # Each puts zeros in its table of positions.
        raise config.error(f"d_model must be even, and pad_token_id below {_OFFSET}. Fix those values.")
    mlp = gpt_parts.mlp(config.size("ffn_dim"), parts.activation(config, "activation_function"), names=_MLP_NAMES)
    positions = SinusoidalPositions(config.size(gpt_parts.POSITIONS), steps=hidden // 2 - 1, offset=_OFFSET)
    harmless = {r"embed_positions\.weights": "a buffer that is computed, not learnt"}
    return replace(_scaled_decoder(config, mlp, positions), harmless=harmless)


def _block(size: gpt_parts.Sizes, mlp: MLPSpec, norm: NormSpec) -> BlockSpec:
    """Its attention has biases if its MLP has."""
    qkv_names = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    return BlockSpec(
        mixer_norm=replace(norm, name="self_attn_layer_norm"),
        mixer=gpt_parts.attention(size, qkv_names, "self_attn.out_proj", mlp.bias),
        mlp_norm=replace(norm, name="final_layer_norm"),
        mlp=mlp,
    )


def _scaled_decoder(config: Config, mlp: MLPSpec, positions: LearntPositions | SinusoidalPositions) -> TransformerSpec:
    size = gpt_parts.sizes(config)
    norm = layer_norm("layer_norm", _NORM_EPS)
    scale = size.hidden**0.5 if config.get("scale_embedding", bool) else 1.0
    embedding = EmbeddingSpec(scale=scale, positions=positions)
    blocks = [_block(size, mlp, norm)] * size.layers
    return gpt_parts.decoder(config, embedding, "layers.{}.", blocks, norm, positions.count)
