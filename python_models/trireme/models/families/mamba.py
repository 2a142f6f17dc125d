"""Mamba and Mamba-2, in transformers' format and in their authors' own, and Falcon Mamba."""

from dataclasses import replace
from typing import Any

from trireme.checkpoint.config import Config
from trireme.layers.block import BlockSpec
from trireme.layers.embedding import EmbeddingSpec, HeadSpec
from trireme.layers.interfaces import MixerSpec
from trireme.layers.norm import NormSpec
from trireme.layers.recurrent.mamba import MambaSpec
from trireme.layers.recurrent.mamba2 import Mamba2Spec
from trireme.models.families import parts
from trireme.models.families.hybrid import hybrid_parts
from trireme.models.families.registry import FAMILIES, family, with_defaults
from trireme.models.transformer import TransformerSpec

_CONTEXT = 8192  # A recurrence sets no limit of its own.
# The authors' names for the settings in ssm_cfg, and transformers'.
_COMMON_KEYS = {
    "d_state": "state_size",
    "d_conv": "conv_kernel",
    "expand": "expand",
    "bias": "use_bias",
    "conv_bias": "use_conv_bias",
}
_SSM_KEYS = {
    "mamba": _COMMON_KEYS | {"dt_rank": "time_step_rank"},
    "mamba2": _COMMON_KEYS | {"headdim": "head_dim", "ngroups": "n_groups", "dt_limit": "time_step_limit"},
}
_TRAINING_KEYS = {"layer", "dt_min", "dt_max", "dt_init", "dt_scale", "dt_init_floor", "use_fast_path"}
_TRAINING_KEYS |= {"A_init_range", "conv_init", "chunk_size", "use_mem_eff_path"}


@family("mamba")
def mamba(config: Config) -> TransformerSpec:
    return _decoder(config, _mixer(config))


@family("falcon_mamba")
def falcon_mamba(config: Config) -> TransformerSpec:
    norm = NormSpec("", config.get("mixer_rms_eps", float), learnt=False)
    return _decoder(config, replace(_mixer(config), selection_norm=norm))


@family("mamba2")
def mamba2(config: Config) -> TransformerSpec:
    heads = config.size("num_heads")
    groups = config.size("n_groups")
    hybrid_parts.check_groups(config, heads, groups, "n_groups")
    mixer = Mamba2Spec(
        heads=heads,
        head_dim=config.size("head_dim"),
        groups=groups,
        state_size=config.size("state_size"),
        conv_taps=config.size("conv_kernel"),
        norm=NormSpec("norm", config.get("layer_norm_epsilon", float)),
        activation=parts.activation(config),
        step_limits=hybrid_parts.step_limits(config),
        bias=config.get("use_bias", bool),
        conv_bias=config.get("use_conv_bias", bool),
    )
    return _decoder(config, mixer)


def original_mamba(config: Config) -> TransformerSpec:
    """The authors' config has no model_type, and their checkpoints have no tokenizer."""
    ssm = Config(config.get("ssm_cfg", dict, {}), config.path)
    model_type = ssm.choice("layer", {"Mamba1": "mamba", "Mamba2": "mamba2"}, "Mamba1")
    keys = _SSM_KEYS[model_type]
    ssm.refuse(*(ssm.values.keys() - keys.keys() - _TRAINING_KEYS - {"rmsnorm"}))
    config.refuse("d_intermediate")
    if config.get("attn_layer_idx", list, []) or not config.get("rms_norm", bool, True):
        raise config.error("a Mamba with attn_layer_idx or without rms_norm is not supported. Use a plain Mamba.")
    vocab_size = config.size("vocab_size")
    values = {
        "model_type": model_type,
        "hidden_size": config.size("d_model"),
        "num_hidden_layers": config.size("n_layer"),
        "vocab_size": vocab_size + -vocab_size % config.size("pad_vocab_size_multiple", 8),
        "tie_word_embeddings": config.get("tie_embeddings", bool, True),
        **(_original_heads(config, ssm) if model_type == "mamba2" else {}),
        **{modern: ssm.values[original] for original, modern in keys.items() if original in ssm.values},
    }
    modern = with_defaults(Config(values, config.path), model_type)
    spec = FAMILIES[model_type].read(modern)
    return replace(spec, eos_token_ids=(0,), tokenizer="EleutherAI/gpt-neox-20b", transformers_config=modern)


def _original_heads(config: Config, ssm: Config) -> dict[str, Any]:
    """The authors' Mamba-2 derives the number of its heads, and by default has one group."""
    if not ssm.get("rmsnorm", bool, True):
        raise config.error("a Mamba-2 without rmsnorm is not supported. Use a plain Mamba-2.", "rmsnorm")
    return {"num_heads": ssm.size("expand", 2) * config.size("d_model") // ssm.size("headdim", 64), "n_groups": 1}


def _mixer(config: Config) -> MambaSpec:
    config.choice("hidden_act", {"silu": None, "swish": None})
    return MambaSpec(
        channels=config.size("intermediate_size", int(config.positive("expand") * config.size("hidden_size"))),
        state_size=config.size("state_size"),
        conv_taps=config.size("conv_kernel"),
        step_rank=hybrid_parts.step_rank(config, "time_step_rank"),
        bias=config.get("use_bias", bool),
        conv_bias=config.get("use_conv_bias", bool),
    )


def _decoder(config: Config, mixer: MixerSpec) -> TransformerSpec:
    eps = config.get("layer_norm_epsilon", float)
    block = BlockSpec(mixer_norm=NormSpec("norm", eps), mixer=mixer)
    return TransformerSpec(
        family=config.get("model_type", str),
        vocab_size=config.size("vocab_size"),
        hidden_size=config.size("hidden_size"),
        context=_CONTEXT,
        embedding=EmbeddingSpec(names=("embeddings", "embedding")),
        blocks=parts.numbered([block] * parts.layer_count(config), "layers.{}."),
        head=HeadSpec(tied=config.get("tie_word_embeddings", bool), norm=NormSpec("norm_f", eps)),
    )
