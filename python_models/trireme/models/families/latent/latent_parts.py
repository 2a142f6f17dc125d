"""Reads latent attention, and the stack of blocks around it, from the config keys that DeepSeek introduced."""

import math
from collections.abc import Sequence
from dataclasses import replace

from trireme.checkpoint.config import Config
from trireme.layers.block import BlockSpec
from trireme.layers.interfaces import FeedForwardSpec
from trireme.layers.latent.attention import LatentAttentionSpec
from trireme.layers.latent.indexer import IndexerSpec
from trireme.layers.rope_config import read_rope, rope_settings
from trireme.models.families import parts
from trireme.models.families.moe import mixtures
from trireme.models.transformer import TransformerSpec


def attention(config: Config, *, interleaved: bool) -> LatentAttentionSpec:
    """`interleaved` says whether the rope pairs neighbouring dimensions."""
    nope_dim = config.size("qk_nope_head_dim")
    rope = read_rope(config, config.size("qk_rope_head_dim"), config.size("max_position_embeddings"))
    # A scaled rope may sharpen the attention on all dimensions, and not only on those that it turns.
    sharpening = 1 + 0.1 * rope_settings(config).get("mscale_all_dim", float, 0) * math.log(max(rope.factor, 1))
    has_query_latent = config.nullable("q_lora_rank", int) is not None
    return LatentAttentionSpec(
        heads=config.size("num_attention_heads"),
        query_rank=config.size("q_lora_rank") if has_query_latent else None,
        latent_size=config.size("kv_lora_rank"),
        nope_dim=nope_dim,
        value_dim=config.size("v_head_dim"),
        scale=(nope_dim + rope.dim) ** -0.5 * sharpening**2,
        rope=replace(rope, interleaved=interleaved),
        bias=config.get("attention_bias", bool),
    )


def rope_interleave(config: Config) -> bool:
    """For the families that let the config choose."""
    return bool(config.nullable("rope_interleave", bool))


def with_rope_settings(config: Config, **changes: object) -> Config:
    return config.overridden(rope_scaling=rope_settings(config).values | changes)


def indexed_attention(config: Config, *, interleaved_indexer: bool) -> LatentAttentionSpec:
    """DeepSeek sparse attention. The indexer's rope may pair other dimensions than the attention's does."""
    dense = attention(config, interleaved=True)
    indexer = IndexerSpec(
        heads=config.size("index_n_heads"),
        head_dim=config.size("index_head_dim"),
        top_k=config.size("index_topk"),
        interleaved=interleaved_indexer,
    )
    if indexer.head_dim < dense.rope.dim:
        problem = (
            f"the rope cannot turn {dense.rope.dim} of the indexer's {indexer.head_dim} dimensions. Fix the sizes."
        )
        raise config.error(problem, "index_head_dim")
    return replace(dense, indexer=indexer)


def after_dense_layers(config: Config) -> list[bool]:
    """For each layer, whether it has experts. All do but the first few."""
    dense_layers = config.get("first_k_dense_replace", int)
    return [number >= dense_layers for number in range(parts.layer_count(config))]


def blocks(
    config: Config, attention: LatentAttentionSpec, moe: FeedForwardSpec, sparse: Sequence[bool]
) -> list[BlockSpec]:
    """Pre-norm blocks. Those that are not sparse have a dense MLP."""
    norm = parts.rms_norm(config)
    return [parts.block(attention, moe if has_experts else parts.gated_mlp(config), norm) for has_experts in sparse]


def decoder(config: Config, blocks: Sequence[BlockSpec]) -> TransformerSpec:
    return replace(parts.decoder(config, blocks, parts.rms_norm(config)), harmless=mixtures.unused_layers(config))
