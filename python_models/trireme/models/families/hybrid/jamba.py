"""AI21's Jamba, with Mamba and experts, and IBM's Bamba, with Mamba-2. Both have attention in a few layers."""

from collections.abc import Sequence
from dataclasses import replace

from trireme.checkpoint.config import Config
from trireme.layers.interfaces import FeedForwardSpec, MixerSpec
from trireme.layers.moe import MoESpec
from trireme.layers.recurrent.mamba import MambaSpec
from trireme.models.families import parts
from trireme.models.families.hybrid import hybrid_parts
from trireme.models.families.moe import mixtures
from trireme.models.families.registry import family
from trireme.models.transformer import TransformerSpec


@family("jamba")
def jamba(config: Config) -> TransformerSpec:
    config.choice("hidden_act", {"silu": None, "swish": None})
    attention = replace(parts.attention(config), rope=None)
    mamba = MambaSpec(
        channels=config.size("mamba_expand") * config.size("hidden_size"),
        state_size=config.size("mamba_d_state"),
        conv_taps=config.size("mamba_d_conv"),
        step_rank=hybrid_parts.step_rank(config, "mamba_dt_rank"),
        bias=config.get("mamba_proj_bias", bool),
        conv_bias=config.get("mamba_conv_bias", bool),
        selection_norm=parts.rms_norm(config),
        prefix="mamba.",
    )
    dense = hybrid_parts.feed_forward_mlp(config)
    sparse = _mixture(config) if config.size("num_experts") > 1 else dense
    mixers = [attention if attends else mamba for attends in _periodic(config, "attn_layer")]
    feed_forwards = [sparse if has_experts else dense for has_experts in _periodic(config, "expert_layer")]
    return _decoder(config, mixers, feed_forwards)


@family("bamba")
def bamba(config: Config) -> TransformerSpec:
    half_rotated = config.overridden(partial_rotary_factor=0.5)  # Only rope_parameters can say otherwise.
    attention = parts.attention(half_rotated, bias=config.get("attention_bias", bool), partial_rope=True)
    mamba = hybrid_parts.bamba_mixer(config)
    attending = config.get("attn_layer_indices", list[int], [])
    mixers = [attention if number in attending else mamba for number in range(parts.layer_count(config))]
    mlp = hybrid_parts.feed_forward_mlp(config, bias=config.get("mlp_bias", bool))
    return _decoder(config, mixers, [mlp] * len(mixers))


def _periodic(config: Config, kind: str) -> list[bool]:
    """For each layer, whether it is at this kind's offset within its period."""
    period = config.size(f"{kind}_period")
    offset = config.get(f"{kind}_offset", int)
    if offset not in range(period):
        raise config.error(f"{kind}_offset must be below {kind}_period. Fix that value.", f"{kind}_offset")
    return [number % period == offset for number in range(parts.layer_count(config))]


def _mixture(config: Config) -> MoESpec:
    moe = mixtures.softmax_mixture(config, renormalize=False, size_key="intermediate_size")
    return replace(moe, router=replace(moe.router, names=("router",)), prefixes=("feed_forward.",))


def _decoder(config: Config, mixers: Sequence[MixerSpec], feed_forwards: Sequence[FeedForwardSpec]) -> TransformerSpec:
    norm = parts.rms_norm(config)
    blocks = [
        replace(parts.block(mixer, mlp, norm), mlp_norm=replace(norm, name="pre_ff_layernorm"))
        for mixer, mlp in zip(mixers, feed_forwards, strict=True)
    ]
    return hybrid_parts.jamba_decoder(config, blocks)
