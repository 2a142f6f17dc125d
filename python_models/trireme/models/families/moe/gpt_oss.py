"""gpt-oss."""

from dataclasses import replace

from trireme.checkpoint.config import Config
from trireme.kernels.experts import ClampedGate, RoutingRule
from trireme.layers.moe import MoESpec, RouterSpec
from trireme.loader.experts import ExpertsSpec
from trireme.models.families import parts
from trireme.models.families.moe import mixtures
from trireme.models.families.registry import family
from trireme.models.transformer import TransformerSpec


@family("gpt_oss")
def gpt_oss(config: Config) -> TransformerSpec:
    """Its attention has sinks, and slides in every other layer."""
    norm = parts.rms_norm(config)
    attention = replace(parts.attention(config, bias=config.get("attention_bias", bool)), sinks="self_attn.sinks")
    windows = parts.windows_with_last_full(config, pattern=2)
    moe = _mixture(config)
    blocks = [parts.block(replace(attention, window=window), moe, norm) for window in windows]
    return parts.decoder(config, blocks, norm)


def _mixture(config: Config) -> MoESpec:
    rule = RoutingRule(top_k=config.size("num_experts_per_tok"), renormalize=True)
    experts = ExpertsSpec(
        count=config.size("num_local_experts"),
        size=config.size("intermediate_size"),
        bias=True,
        interleaved=True,
        clamped=ClampedGate(config.positive("swiglu_limit"), config.get("swiglu_alpha", float)),
    )
    return mixtures.checked(
        config, MoESpec(router=RouterSpec(rule=rule, names=("router",), bias=True), experts=experts)
    )
