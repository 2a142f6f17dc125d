"""MPT."""

from dataclasses import replace

from trireme.checkpoint.config import Config
from trireme.layers.block import BlockSpec
from trireme.layers.embedding import EmbeddingSpec
from trireme.layers.norm import layer_norm
from trireme.models.families import gpt_parts
from trireme.models.families.registry import family
from trireme.models.transformer import TransformerSpec

_ALIBI_BIAS_MAX = 8
_EXPANSION = 4


@family("mpt")
def mpt(config: Config) -> TransformerSpec:
    size = gpt_parts.sizes(config)
    settings = Config(config.get("attn_config", dict, {}), config.path)
    _refuse_what_transformers_ignores(config, settings)
    attention = replace(
        gpt_parts.attention(size, ("attn.Wqkv",), "attn.out_proj", bias=False),
        alibi="bloom",
        scale=settings.get("softmax_scale", float, None),
        clip_qkv=settings.get("clip_qkv", float, 0.0),
    )
    norm = layer_norm("", config.get("layer_norm_epsilon", float), bias=False)
    block = BlockSpec(
        mixer_norm=replace(norm, name="norm_1"),
        mixer=attention,
        mlp_norm=replace(norm, name="norm_2"),
        mlp=gpt_parts.mlp(_EXPANSION * size.hidden, "gelu", bias=False, names=("ffn.up_proj", "ffn.down_proj")),
    )
    embedding = EmbeddingSpec(names=("wte",))
    final_norm = replace(norm, name="norm_f")
    context = config.size("max_seq_len")
    return gpt_parts.decoder(config, embedding, "blocks.{}.", [block] * size.layers, final_norm, context)


def _refuse_what_transformers_ignores(config: Config, settings: Config) -> None:
    """These change the output in the code that MPT was trained with. The others of their kind change its tensors."""
    config.refuse("logit_scale", "final_logit_softcapping")
    config.choice("norm_type", dict.fromkeys(("low_precision_layernorm", "layernorm")))
    settings.refuse("prefix_lm", "rope", "attn_logit_softcapping")
    if settings.get("sliding_window_size", int, -1) != -1:
        raise config.error("sliding_window_size is not supported. Use a checkpoint without it.", "sliding_window_size")
    if not settings.get("alibi", bool, True) or settings.size("alibi_bias_max", _ALIBI_BIAS_MAX) != _ALIBI_BIAS_MAX:
        problem = f"only ALiBi with an alibi_bias_max of {_ALIBI_BIAS_MAX} is supported. Use a checkpoint that has it."
        raise config.error(problem, "attn_config")
