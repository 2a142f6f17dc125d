"""Mixtral, and Phi-3.5-MoE, which is stored as it is."""

from dataclasses import replace

from trireme.checkpoint.config import Config
from trireme.layers.norm import layer_norm
from trireme.layers.rope_config import Rope, rope_settings
from trireme.models.families import parts
from trireme.models.families.moe import mixtures
from trireme.models.families.registry import NotNative, family
from trireme.models.transformer import TransformerSpec

PREFIXES = ("block_sparse_moe.", "mlp.")  # As it is published, and as transformers has it in memory.


@family("mixtral")
def mixtral(config: Config) -> TransformerSpec:
    norm = parts.rms_norm(config)
    attention = replace(parts.attention(config), window=config.nullable("sliding_window", int) or 0)
    moe = replace(mixtures.softmax_mixture(config, renormalize=True, size_key="intermediate_size"), prefixes=PREFIXES)
    return parts.decoder(config, [parts.block(attention, moe, norm)] * parts.layer_count(config), norm)


@family("phimoe")
def phimoe(config: Config) -> TransformerSpec:
    """It routes with SparseMixer, which chooses two experts whatever the config says."""
    norm = layer_norm("", config.get("rms_norm_eps", float))
    attention = parts.attention(config, bias=config.get("attention_bias", bool))
    assert attention.rope
    window = config.nullable("sliding_window", int) or 0
    attention = replace(attention, rope=_phimoe_rope(config, attention.rope), window=window)
    two_experts = config.overridden(num_experts_per_tok=2)
    moe = mixtures.softmax_mixture(two_experts, renormalize=False, size_key="intermediate_size")
    rule = replace(moe.router.rule, margin=2.0 * config.get("router_jitter_noise", float))
    moe = replace(moe, prefixes=PREFIXES, router=replace(moe.router, rule=rule, names=("gate", "router")))
    spec = parts.decoder(config, [parts.block(attention, moe, norm)] * parts.layer_count(config), norm)
    return replace(spec, head=replace(spec.head, bias=config.get("lm_head_bias", bool)))


def _phimoe_rope(config: Config, rope: Rope) -> Rope:
    """transformers gives this family longrope's short factors at every length, and a magnitude from the config."""
    if rope.kind == "default":
        return rope
    if rope.kind != "longrope":
        raise NotNative(f"rope type {rope.kind}")
    settings = rope_settings(config)
    magnitude = settings.positive("short_mscale")
    if settings.positive("long_mscale") != magnitude:
        raise NotNative("a long_mscale that differs from short_mscale")
    return replace(rope, magnitude=magnitude, long_factors=rope.short_factors)
