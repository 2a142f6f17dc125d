"""Nemotron-H and Nemotron 3. A layer is one norm and one module: Mamba-2, attention, an MLP or experts."""

from dataclasses import replace

from trireme.checkpoint.config import Config
from trireme.layers.attention import AttentionSpec
from trireme.layers.block import ChainBlockSpec, Sublayer
from trireme.layers.embedding import EmbeddingSpec, HeadSpec
from trireme.layers.interfaces import FeedForwardSpec, MixerSpec
from trireme.layers.mlp import MLPSpec
from trireme.layers.moe import LatentExperts, MoESpec
from trireme.layers.norm import NormSpec
from trireme.layers.recurrent.mamba2 import Mamba2Spec
from trireme.models.families import parts
from trireme.models.families.hybrid import hybrid_parts
from trireme.models.families.moe import mixtures
from trireme.models.families.registry import family
from trireme.models.transformer import TransformerSpec

_LETTERS = {"M": "linear_attention", "*": "full_attention", "-": "mlp", "E": "moe"}  # In hybrid_override_pattern.


@family("nemotron_h")
def nemotron_h(config: Config) -> TransformerSpec:
    """A block here is a layer with a mixer, and the feed-forward layers that follow it."""
    norm = NormSpec("norm", config.get("layer_norm_epsilon", float))
    mixers: dict[str, MixerSpec] = {"linear_attention": _mamba(config, norm), "full_attention": _attention(config)}
    blocks: list[ChainBlockSpec] = []
    for number, kind in enumerate(_layer_types(config)):
        prefix = f"layers.{number}."
        if kind in mixers:
            blocks.append(ChainBlockSpec(prefix=prefix, mixer_norm=norm, mixer=mixers[kind]))
        elif blocks:
            mlp: FeedForwardSpec = _mixture(config) if kind == "moe" else _mlp(config, "intermediate_size", "mixer")
            blocks[-1] = replace(blocks[-1], followed_by=(*blocks[-1].followed_by, Sublayer(prefix, norm, mlp)))
        else:
            raise config.error(f"the first layer is {kind}, and only Mamba or attention can come first.")
    return TransformerSpec(
        family="nemotron_h",
        vocab_size=config.size("vocab_size"),
        hidden_size=config.size("hidden_size"),
        context=config.size("max_position_embeddings"),
        embedding=EmbeddingSpec(names=("embeddings", "embedding")),
        blocks=tuple(blocks),
        head=HeadSpec(tied=False, norm=replace(norm, name="norm_f")),
        harmless=mixtures.MTP_MODULES,
    )


def _layer_types(config: Config) -> list[str]:
    pattern = config.get("hybrid_override_pattern", str, "ME*-")
    kinds = config.get("layers_block_type", list[str], None)
    if not kinds and (not pattern or not set(pattern) <= set(_LETTERS)):
        problem = f"hybrid_override_pattern must have one of {' '.join(_LETTERS)} for each layer."
        raise config.error(problem, "hybrid_override_pattern")
    known = {kind: kind for kind in _LETTERS.values()}
    return hybrid_parts.by_layer_type(config, known, kinds or [*map(_LETTERS.get, pattern)], "layers_block_type")


def _mamba(config: Config, norm: NormSpec) -> Mamba2Spec:
    """Older configs have the keys that begin with mamba_, which then count."""
    heads = config.size("mamba_num_heads")
    groups = config.size(("mamba_n_groups", "n_groups"))
    hybrid_parts.check_groups(config, heads, groups, "n_groups")
    limits_key = "mamba_dt_limit" if "mamba_dt_limit" in config.values else "time_step_limit"
    return Mamba2Spec(
        heads=heads,
        head_dim=config.size("mamba_head_dim"),
        groups=groups,
        state_size=config.size("ssm_state_size"),
        conv_taps=config.size(("mamba_d_conv", "conv_kernel")),
        norm=norm,
        activation=parts.activation(config, "mamba_hidden_act"),
        step_limits=hybrid_parts.step_limits(config, limits_key),
        bias=config.get("use_bias", bool),
        conv_bias=config.get(("mamba_conv_bias", "use_conv_bias"), bool),
    )


def _attention(config: Config) -> AttentionSpec:
    names = ("mixer.q_proj", "mixer.k_proj", "mixer.v_proj")
    return replace(parts.attention(config), rope=None, qkv_names=names, output_name="mixer.o_proj")


def _mlp(config: Config, size_key: str, module: str) -> MLPSpec:
    return MLPSpec(
        size=config.size(size_key),
        activation=parts.activation(config, "mlp_hidden_act"),
        gated=False,
        bias=config.get("mlp_bias", bool),
        input_names=(f"{module}.up_proj",),
        output_name=f"{module}.down_proj",
    )


def _mixture(config: Config) -> MoESpec:
    moe = mixtures.grouped_mixture(config.overridden(hidden_act=config.get("mlp_hidden_act", str)))
    latent_size = config.nullable("moe_latent_size", int)
    return replace(
        moe,
        prefixes=("mixer.",),
        experts=replace(moe.experts, gated=False),
        shared=_mlp(config, "moe_shared_expert_intermediate_size", "shared_experts"),
        latent=LatentExperts(latent_size, config.get("mlp_bias", bool)) if latent_size else None,
    )
