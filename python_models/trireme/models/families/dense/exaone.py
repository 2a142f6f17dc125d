"""EXAONE 3, which is Llama under GPT's names, and EXAONE 4."""

from dataclasses import replace

from trireme.checkpoint.config import Config
from trireme.layers.attention import AttentionSpec
from trireme.models.families import parts
from trireme.models.families.llama import llama
from trireme.models.families.registry import family
from trireme.models.transformer import TransformerSpec

_LLAMA_NAMES = {
    r"^wte\b": "embed_tokens",
    r"^h\.": "layers.",
    r"^ln_f\.": "norm.",
    r"\.attn\.attention\.": ".self_attn.",
    r"\.out_proj\b": ".o_proj",
    r"\.ln_1\.": ".input_layernorm.",
    r"\.ln_2\.": ".post_attention_layernorm.",
    r"\.c_fc_0\b": ".gate_proj",
    r"\.c_fc_1\b": ".up_proj",
    r"\.c_proj\b": ".down_proj",
}


@family("exaone")
def exaone(config: Config) -> TransformerSpec:
    return replace(llama(config), renames=_LLAMA_NAMES)


@family("exaone4", "exaone4_5_text")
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
