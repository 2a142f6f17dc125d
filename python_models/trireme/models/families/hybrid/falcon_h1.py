"""Falcon-H1: attention and Mamba-2 side by side in every layer, with a multiplier on nearly everything.

A gate's multiplier comes before its activation, which is fused into its matrix. So it is put on the branch's input
instead, and whatever else reads that input is divided by it. That holds only for matrices without a bias.
"""

from dataclasses import replace

from trireme.checkpoint.config import Config
from trireme.layers.recurrent.falcon_h1 import FirstMixerSpec, Multipliers, SecondMixerSpec
from trireme.models.families import parts
from trireme.models.families.hybrid import hybrid_parts
from trireme.models.families.registry import family
from trireme.models.transformer import TransformerSpec


@family("falcon_h1")
def falcon_h1(config: Config) -> TransformerSpec:
    config.refuse("mamba_proj_bias", "projectors_bias", "mlp_bias")
    layer = _attention_block(config), _mamba_block(config)
    numbers = range(parts.layer_count(config))
    blocks = tuple(replace(block, prefix=f"layers.{number}.") for number in numbers for block in layer)
    spec = hybrid_parts.jamba_decoder(config, blocks)
    return replace(
        spec,
        embedding=replace(spec.embedding, scale=config.get("embedding_multiplier", float)),
        blocks=blocks,
        head=replace(spec.head, scale=config.get("lm_head_multiplier", float)),
    )


def _attention_block(config: Config) -> FirstMixerSpec:
    attention = parts.attention(config, bias=config.get("attention_bias", bool))
    return FirstMixerSpec(
        mixer_norm=replace(parts.rms_norm(config), name="input_layernorm"),
        mixer=replace(attention, scale=config.positive("key_multiplier") * attention.head_dim**-0.5),
        mixer_multipliers=Multipliers(
            config.get("attention_in_multiplier", float), config.get("attention_out_multiplier", float)
        ),
    )


def _mamba_block(config: Config) -> SecondMixerSpec:
    gate, x, b, c, step = _multipliers(config, "ssm_multipliers", 5)
    mlp_gate, mlp_down = _multipliers(config, "mlp_multipliers", 2)
    mamba = hybrid_parts.bamba_mixer(config, channels=config.nullable("mamba_d_ssm", int))
    return SecondMixerSpec(
        mixer_norm=None,
        mixer=replace(
            mamba,
            norm=mamba.norm if config.nullable("mamba_rms_norm", bool) else None,
            norm_before_gate=bool(config.nullable("mamba_norm_before_gate", bool)),
            x_b_c_scales=(x / gate, b / gate, c / gate),
            step_scale=step / gate,
        ),
        mixer_multipliers=Multipliers(
            config.get("ssm_in_multiplier", float) * gate, config.get("ssm_out_multiplier", float)
        ),
        mlp_norm=replace(parts.rms_norm(config), name="pre_ff_layernorm"),
        mlp=hybrid_parts.feed_forward_mlp(config),
        mlp_multipliers=Multipliers(mlp_gate, mlp_down / mlp_gate),
    )


def _multipliers(config: Config, key: str, count: int) -> list[float]:
    """The first is a gate's."""
    multipliers: list[float] = config.get(key, list[float], [1.0] * count)
    if len(multipliers) != count or not multipliers[0]:
        raise config.error(f"{key} must have {count} numbers, and the first cannot be 0. Fix that value.", key)
    return multipliers
