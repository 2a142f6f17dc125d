"""Cohere's mixtures of experts. Its first layers may be dense, and have a pattern of windows of their own."""

from dataclasses import replace

from trireme.checkpoint.config import Config
from trireme.layers.moe import MoESpec
from trireme.models.families import parts
from trireme.models.families.dense import cohere
from trireme.models.families.moe import mixtures
from trireme.models.families.registry import family
from trireme.models.transformer import TransformerSpec


@family("cohere2_moe")
def cohere2_moe(config: Config) -> TransformerSpec:
    """The layers that slide rotate. So do the dense ones, if their pattern has no windows."""
    norm = cohere.layer_norm(config) if config.nullable("rms_norm_eps", float) is None else parts.rms_norm(config)
    attention = cohere.attention(config)
    moe = _mixture(config)
    dense = parts.gated_mlp(config)
    dense = replace(dense, size=config.size("prefix_dense_intermediate_size", dense.size))
    dense_count = config.get("first_k_dense_replace", int, 0)
    dense_rotates = config.size("prefix_dense_sliding_window_pattern") == 1

    blocks = []
    for window, sparse in zip(_windows(config, dense_count), mixtures.sparse_layers(config, dense_count), strict=True):
        rotates = window or (dense_rotates and not sparse)
        mixer = replace(attention, window=window, rope=attention.rope if rotates else None)
        blocks.append(parts.parallel(parts.block(mixer, moe if sparse else dense, norm)))
    spec = parts.decoder(config, blocks, norm)
    return replace(spec, head=replace(spec.head, scale=config.positive("logit_scale")))


def _windows(config: Config, dense_count: int) -> list[int]:
    dense_pattern = config.size("prefix_dense_sliding_window_pattern")
    pattern = config.size("sliding_window_pattern")
    sliding = [
        (number + 1) % dense_pattern > 0 if number < dense_count else (number - dense_count + 1) % pattern > 0
        for number in range(parts.layer_count(config))
    ]
    return parts.layer_windows(config, config.nullable("sliding_window", int), sliding)


def _mixture(config: Config) -> MoESpec:
    moe = mixtures.softmax_mixture(config, renormalize=True, size_key="intermediate_size")
    rule = moe.router.rule
    if config.choice("expert_selection_fn", {"softmax": False, "sigmoid": True}):
        rule = replace(rule, scoring="sigmoid", renormalize=config.get("norm_topk_prob", bool))
    shared_size = moe.experts.size * config.get("num_shared_experts", int)
    if shared := mixtures.shared_expert(moe.experts, shared_size, "shared_experts"):
        scale = config.choice("shared_expert_combination_strategy", {"sum": 1.0, "average": 0.5})
        rule = replace(rule, scale=scale)
        moe = replace(moe, shared=shared, shared_scale=scale)
    return replace(moe, router=replace(moe.router, rule=rule))
