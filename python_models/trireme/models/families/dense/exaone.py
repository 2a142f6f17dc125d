"""EXAONE 3, which is Llama under GPT's names, and EXAONE 4."""

from dataclasses import replace

from trireme.checkpoint.config import Config
from trireme.layers.attention import AttentionSpec
from trireme.layers.block import BlockSpec
from trireme.layers.embedding import EmbeddingSpec
from trireme.models.families import parts
from trireme.models.families.registry import family
from trireme.models.transformer import TransformerSpec


@family("exaone")
def exaone(config: Config) -> TransformerSpec:
    norm = parts.rms_norm(config)
    mixer = replace(
        parts.attention(config, bias=config.get("attention_bias", bool)),
        qkv_names=("attn.attention.q_proj", "attn.attention.k_proj", "attn.attention.v_proj"),
        output_name="attn.attention.out_proj",
    )
    mlp = replace(
        parts.gated_mlp(config, bias=config.get("mlp_bias", bool)),
        input_names=("mlp.c_fc_0", "mlp.c_fc_1"),
        output_name="mlp.c_proj",
    )
    block = BlockSpec(mixer_norm=replace(norm, name="ln_1"), mixer=mixer, mlp_norm=replace(norm, name="ln_2"), mlp=mlp)
    spec = parts.decoder(config, [block] * parts.layer_count(config), norm)
    return replace(
        spec,
        embedding=EmbeddingSpec(names=("wte",)),
        blocks=parts.numbered(spec.blocks, "h.{}."),
        head=replace(spec.head, norm=replace(norm, name="ln_f")),
    )


@family("exaone4")
def exaone4(config: Config) -> TransformerSpec:
    norm = parts.rms_norm(config)
    mlp = parts.gated_mlp(config)
    return parts.decoder(config, [parts.output_norm_block(mixer, mlp, norm) for mixer in attentions(config)], norm)


def attentions(config: Config) -> list[AttentionSpec]:
    """One for each layer. If the config has a window, only the layers that slide rotate."""
    attention = replace(parts.attention(config), qk_norms=parts.qk_norms(parts.rms_norm(config)))
    if config.nullable("sliding_window", int) is None:
        return [attention] * parts.layer_count(config)
    # Beside layer_types, the pattern may be letters, such as "LLLG". It then plays no part.
    pattern = 1 if config.nullable("layer_types", list[str]) else config.size("sliding_window_pattern")
    windows = parts.windows_with_last_full(config, pattern)
    return [replace(attention, window=window, rope=attention.rope if window else None) for window in windows]
