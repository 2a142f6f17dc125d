"""Gemma 1, 2 and 3."""

from dataclasses import replace

from trireme.checkpoint.config import Config
from trireme.layers.attention import AttentionSpec
from trireme.layers.block import BlockSpec
from trireme.layers.embedding import EmbeddingSpec
from trireme.layers.norm import NormSpec
from trireme.layers.rope_config import read_rope, ropes_by_layer_type
from trireme.models.families import parts
from trireme.models.families.registry import family
from trireme.models.transformer import TransformerSpec


@family("gemma")
def gemma(config: Config) -> TransformerSpec:
    attention = parts.attention(config, bias=config.get("attention_bias", bool))
    mlp = parts.gated_mlp(config)
    if config.get("hidden_act", str) == "gelu":  # The first releases say so, and were trained with its approximation.
        mlp = replace(mlp, activation="gelu_tanh")
    return _decoder(config, [parts.block(attention, mlp, _norm(config))] * parts.layer_count(config))


@family("gemma2")
def gemma2(config: Config) -> TransformerSpec:
    attention = replace(_attention(config), softcap=config.nullable("attn_logit_softcapping", float) or 0.0)
    windows = parts.windows_with_last_full(config, pattern=2)
    blocks = [_sandwich(config, replace(attention, window=window)) for window in windows]
    return _decoder(config, blocks, softcap=config.nullable("final_logit_softcapping", float) or 0.0)


@family("gemma3_text")
def gemma3_text(config: Config) -> TransformerSpec:
    """Its sliding layers have a rope of their own. Older configs spell both ropes in flat keys."""
    ropes = ropes_by_layer_type(config)
    full_rope = {"rope_theta": config.positive("rope_theta", 1e6), **(ropes.get("full_attention") or {})}
    full_rope |= config.get("rope_scaling", dict, {})
    local_rope = {"rope_theta": config.positive("rope_local_base_freq", 1e4), **(ropes.get("sliding_attention") or {})}

    full = replace(_attention(config.overridden(rope_scaling=full_rope)), qk_norms=parts.qk_norms(_norm(config)))
    rope = read_rope(config.overridden(rope_scaling=local_rope), full.head_dim, config.size("max_position_embeddings"))
    windows = parts.windows_with_last_full(config, pattern=config.size("sliding_window_pattern", 6))
    blocks = [_sandwich(config, replace(full, window=window, rope=rope) if window else full) for window in windows]
    return _decoder(config, blocks, softcap=config.get("final_logit_softcapping", float, 0.0))


def _norm(config: Config, name: str = "") -> NormSpec:
    return replace(parts.rms_norm(config), name=name, offset=1.0)


def _attention(config: Config) -> AttentionSpec:
    attention = parts.attention(config, bias=config.get("attention_bias", bool))
    return replace(attention, scale=config.positive("query_pre_attn_scalar") ** -0.5)


def _sandwich(config: Config, attention: AttentionSpec) -> BlockSpec:
    return BlockSpec(
        style="sandwich",
        mixer_norm=_norm(config, "input_layernorm"),
        mixer=attention,
        mlp_norm=_norm(config, "pre_feedforward_layernorm"),
        mlp=parts.gated_mlp(config, activation_key="hidden_activation"),
        output_norms=(_norm(config, "post_attention_layernorm"), _norm(config, "post_feedforward_layernorm")),
    )


def _decoder(config: Config, blocks: list[BlockSpec], softcap: float = 0.0) -> TransformerSpec:
    spec = parts.decoder(config, blocks, _norm(config))
    return replace(spec, embedding=EmbeddingSpec(scale=spec.hidden_size**0.5), head=replace(spec.head, softcap=softcap))
