"""Zyphra's Zamba2: Mamba-2 in every layer, and in the hybrid ones also a block of attention that they share."""

import math
from dataclasses import replace

from trireme.checkpoint.config import Config
from trireme.layers.attention import AttentionSpec
from trireme.layers.block import BlockSpec
from trireme.layers.norm import NormSpec
from trireme.layers.recurrent.mamba2 import Mamba2Spec
from trireme.layers.recurrent.zamba2 import AfterSharedBlockSpec, FirstBlockSpec, SharedBlockSpec
from trireme.models.families import parts
from trireme.models.families.hybrid import hybrid_parts
from trireme.models.families.registry import family
from trireme.models.transformer import TransformerSpec

# transformers has these in its code, and not in the config.
_MAMBA_NORM_EPS = 1e-5
_LONG_CONTEXT = 16384
_DEFAULT_HYBRID_LAYERS = (6, 12, 18, 24, 30, 36, 42, 47, 51)


@family("zamba2")
def zamba2(config: Config) -> TransformerSpec:
    if not config.get("tie_word_embeddings", bool):
        problem = "without tie_word_embeddings the layers share no block, which is not supported. Use a plain Zamba2."
        raise config.error(problem, "tie_word_embeddings")
    if config.get("use_long_context", bool):
        config = config.overridden(max_position_embeddings=_LONG_CONTEXT)
    hybrid_layers = _hybrid_layers(config)
    norm = replace(parts.rms_norm(config), name="input_layernorm")
    mamba = _mamba(config)

    blocks: list[BlockSpec] = [FirstBlockSpec(prefix="layers.0.", mixer_norm=norm, mixer=mamba)]
    for number in range(1, parts.layer_count(config)):
        if number in hybrid_layers:
            blocks.append(_shared_block(config, hybrid_layers, hybrid_layers.index(number)))
            blocks.append(AfterSharedBlockSpec(prefix=f"layers.{number}.mamba_decoder.", mixer_norm=norm, mixer=mamba))
        else:
            blocks.append(BlockSpec(prefix=f"layers.{number}.", mixer_norm=norm, mixer=mamba))
    borrowers = "|".join(map(str, hybrid_layers[config.size("num_mem_blocks") :]))
    copies = {rf"layers\.({borrowers})\.shared_transformer\..*": "a copy of a shared block"}
    return replace(hybrid_parts.jamba_decoder(config, blocks), blocks=tuple(blocks), harmless=copies)


def _hybrid_layers(config: Config) -> list[int]:
    numbers = range(parts.layer_count(config))
    by_default = ["hybrid" if number in _DEFAULT_HYBRID_LAYERS else "linear_attention" for number in numbers]
    kinds = {"linear_attention": False, "hybrid": True}
    is_hybrid = hybrid_parts.by_layer_type(config, kinds, by_default, "layers_block_type")
    if is_hybrid[0]:
        raise config.error("the first layer is hybrid, and only plain Mamba-2 can come first. Use a plain Zamba2.")
    return [number for number in numbers if is_hybrid[number]]


def _mamba(config: Config) -> Mamba2Spec:
    heads = config.size("n_mamba_heads")
    groups = config.size("mamba_ngroups")
    hybrid_parts.check_groups(config, heads, groups, "mamba_ngroups")
    return Mamba2Spec(
        heads=heads,
        head_dim=config.size("mamba_expand") * config.size("hidden_size") // heads,
        groups=groups,
        state_size=config.size("mamba_d_state"),
        conv_taps=config.size("mamba_d_conv"),
        norm=NormSpec("norm", _MAMBA_NORM_EPS),
        step_limits=(config.get("time_step_min", float), math.inf),
        bias=config.get("add_bias_linear", bool),
        prefix="mamba.",
    )


def _shared_block(config: Config, hybrid_layers: list[int], index: int) -> SharedBlockSpec:
    """That of the index-th hybrid layer. They take turns among num_mem_blocks sets of weights."""
    owner = hybrid_layers[index % config.size("num_mem_blocks")]
    loras = {"feed_forward.gate_up_proj": f"feed_forward.gate_up_proj_adapter_list.{index}"}
    if config.get("use_shared_attention_adapter", bool):
        loras |= {f"self_attn.{letter}_proj": f"self_attn.linear_{letter}_adapter_list.{index}" for letter in "qkv"}
    sized = config.overridden(intermediate_size=config.size("intermediate_size", 4 * config.size("hidden_size")))
    mlp = hybrid_parts.feed_forward_mlp(sized, bias=config.get("add_bias_linear", bool))
    norm = parts.rms_norm(config)
    return SharedBlockSpec(
        prefix=f"layers.{owner}.shared_transformer.",
        mixer_norm=replace(norm, name="input_layernorm"),
        mixer=_attention(config),
        mlp_norm=replace(norm, name="pre_ff_layernorm"),
        mlp=replace(mlp, input_names=("feed_forward.gate_up_proj",)),
        loras=loras,
        projection_name=f"layers.{hybrid_layers[index]}.linear",
    )


def _attention(config: Config) -> AttentionSpec:
    """Its input and its heads are twice the usual width, and its scale is that of the usual heads."""
    width = 2 * config.size("hidden_size")
    attention = parts.attention(config.overridden(hidden_size=width))
    rope = attention.rope if config.get("use_mem_rope", bool) else None
    return replace(attention, input_size=width, scale=(attention.head_dim / 2) ** -0.5, rope=rope)
