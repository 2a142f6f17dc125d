"""OLMo 1, 2 and 3."""

from collections.abc import Sequence
from dataclasses import replace

from trireme.checkpoint.config import Config
from trireme.layers.attention import AttentionSpec
from trireme.layers.norm import layer_norm
from trireme.layers.rope_config import ropes_by_layer_type
from trireme.models.families import parts
from trireme.models.families.registry import NotNative, family
from trireme.models.transformer import TransformerSpec

_FIRST_NORM_EPS = 1e-5  # OLMo 1's config has no key for it.


@family("olmo")
def olmo(config: Config) -> TransformerSpec:
    norm = replace(layer_norm("", _FIRST_NORM_EPS), learnt=False)
    mixer = replace(
        parts.attention(config, bias=config.get("attention_bias", bool)),
        clip_qkv=config.nullable("clip_qkv", float) or 0.0,
    )
    return parts.decoder(config, [parts.block(mixer, parts.gated_mlp(config), norm)] * parts.layer_count(config), norm)


@family("olmo2")
def olmo2(config: Config) -> TransformerSpec:
    return _decoder(config, [attention(config)] * parts.layer_count(config))


@family("olmo3")
def olmo3(config: Config) -> TransformerSpec:
    """Each kind of layer has a rope of its own. An older config's flat keys are only for full attention."""
    ropes = ropes_by_layer_type(config)
    if config.get("rope_parameters", dict, {}) and not ropes:
        raise NotNative("rope_parameters that are not by layer type")
    theta = config.defaults["default_theta"]
    full_rope = {"rope_theta": config.positive("rope_theta", theta), **(ropes.get("full_attention") or {})}
    full_rope |= config.get("rope_scaling", dict, {})
    sliding_rope = {"rope_theta": theta, **(ropes.get("sliding_attention") or {})}

    full = attention(config.overridden(rope_scaling=full_rope))
    sliding = attention(config.overridden(rope_scaling=sliding_rope))
    windows = parts.windows_with_last_full(config, pattern=4)
    return _decoder(config, [replace(sliding, window=window) if window else full for window in windows])


def attention(config: Config) -> AttentionSpec:
    """OLMo 2's, in which the norms of Q and K span all heads."""
    plain = parts.attention(config, bias=config.get("attention_bias", bool))
    return replace(plain, qk_norms=parts.qk_norms(parts.rms_norm(config)), qk_norm_style="whole")


def _decoder(config: Config, mixers: Sequence[AttentionSpec]) -> TransformerSpec:
    norm = parts.rms_norm(config)
    mlp = parts.gated_mlp(config)
    return parts.decoder(config, [parts.output_norm_block(mixer, mlp, norm) for mixer in mixers], norm)
