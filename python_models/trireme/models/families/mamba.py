"""Mamba, in transformers' format and in its authors' own."""

import math
from dataclasses import replace

from trireme.checkpoint.config import Config
from trireme.layers.block import BlockSpec
from trireme.layers.embedding import EmbeddingSpec, HeadSpec
from trireme.layers.norm import NormSpec
from trireme.layers.recurrent.mamba import MambaSpec
from trireme.models.families import parts
from trireme.models.families.registry import family, with_defaults
from trireme.models.transformer import TransformerSpec

_CONTEXT = 8192  # A recurrence sets no limit of its own.
# The authors' names for the settings in ssm_cfg, and transformers'.
_SSM_KEYS = {
    "d_state": "state_size",
    "d_conv": "conv_kernel",
    "expand": "expand",
    "dt_rank": "time_step_rank",
    "bias": "use_bias",
    "conv_bias": "use_conv_bias",
}
_TRAINING_KEYS = {"layer", "dt_min", "dt_max", "dt_init", "dt_scale", "dt_init_floor", "use_fast_path"}


@family("mamba")
def mamba(config: Config) -> TransformerSpec:
    hidden_size = config.size("hidden_size")
    config.choice("hidden_act", {"silu": None, "swish": None})
    automatic_rank = config.values.get("time_step_rank") in (None, "auto")
    mixer = MambaSpec(
        channels=config.size("intermediate_size", int(config.positive("expand") * hidden_size)),
        state_size=config.size("state_size"),
        conv_taps=config.size("conv_kernel"),
        step_rank=math.ceil(hidden_size / 16) if automatic_rank else config.size("time_step_rank"),
        bias=config.get("use_bias", bool),
        conv_bias=config.get("use_conv_bias", bool),
    )
    eps = config.get("layer_norm_epsilon", float)
    block = BlockSpec(mixer_norm=NormSpec("norm", eps), mixer=mixer)
    return TransformerSpec(
        family="mamba",
        vocab_size=config.size("vocab_size"),
        hidden_size=hidden_size,
        context=_CONTEXT,
        embedding=EmbeddingSpec(names=("embeddings", "embedding")),
        blocks=parts.numbered([block] * parts.layer_count(config), "layers.{}."),
        head=HeadSpec(tied=config.get("tie_word_embeddings", bool), norm=NormSpec("norm_f", eps)),
    )


def original_mamba(config: Config) -> TransformerSpec:
    """The authors' config has no model_type, and their checkpoints have no tokenizer."""
    ssm = Config(config.get("ssm_cfg", dict, {}), config.path)
    ssm.choice("layer", {"Mamba1": None}, "Mamba1")
    ssm.refuse(*(ssm.values.keys() - _SSM_KEYS.keys() - _TRAINING_KEYS))
    config.refuse("d_intermediate")
    if config.get("attn_layer_idx", list, []) or not config.get("rms_norm", bool, True):
        raise config.error("a Mamba with attn_layer_idx or without rms_norm is not supported. Use a plain Mamba.")
    vocab_size = config.size("vocab_size")
    values = {
        "model_type": "mamba",
        "hidden_size": config.size("d_model"),
        "num_hidden_layers": config.size("n_layer"),
        "vocab_size": vocab_size + -vocab_size % config.size("pad_vocab_size_multiple", 8),
        "tie_word_embeddings": config.get("tie_embeddings", bool, True),
        **{modern: ssm.values[original] for original, modern in _SSM_KEYS.items() if original in ssm.values},
    }
    modern = with_defaults(Config(values, config.path), "mamba")
    return replace(mamba(modern), eos_token_ids=(0,), tokenizer="EleutherAI/gpt-neox-20b", transformers_config=modern)
