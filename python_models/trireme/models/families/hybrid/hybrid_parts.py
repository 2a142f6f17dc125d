"""Reads what several hybrid families have in common."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from trireme.checkpoint.config import Config
from trireme.layers.block import BlockSpec
from trireme.layers.mlp import MLPSpec
from trireme.layers.norm import NormSpec
from trireme.layers.recurrent.mamba2 import Mamba2Spec
from trireme.models.families import parts
from trireme.models.transformer import TransformerSpec

Layer = TypeVar("Layer")

_OLDER_NAMES = {"mamba": "linear_attention", "attention": "full_attention"}


def by_layer_type(
    config: Config, layers: Mapping[str, Layer], by_default: Sequence[str], key: str = "layer_types"
) -> list[Layer]:
    """For each layer, what `layers` has for its type. `by_default` has the types of a config without them."""
    kinds = [_OLDER_NAMES.get(kind, kind) for kind in config.get(key, list[str], by_default)]
    if len(kinds) != len(by_default) or not set(kinds) <= set(layers):
        raise config.error(f"{key} must say {' or '.join(layers)} for each of {len(by_default)} layers.", key)
    return [layers[kind] for kind in kinds]


def check_groups(config: Config, heads: int, groups: int, key: str) -> None:
    if heads % groups:
        raise config.error(f"{heads} recurrent heads cannot share {groups} groups evenly. Fix the counts.", key)


def bamba_mixer(config: Config, channels: int | None = None) -> Mamba2Spec:
    """Mamba-2, under the keys and the names that Bamba, Granite and Falcon-H1 use."""
    channels = channels or int(config.positive("mamba_expand") * config.size("hidden_size"))
    heads = config.size("mamba_n_heads")
    head_dim = channels // heads if config.get("mamba_d_head", int | str) == "auto" else config.size("mamba_d_head")
    if heads * head_dim != channels:
        problem = f"{heads} Mamba heads of {head_dim} do not make the mixer's {channels} channels. Fix the sizes."
        raise config.error(problem, "mamba_n_heads")
    groups = config.size("mamba_n_groups")
    check_groups(config, heads, groups, "mamba_n_groups")
    return Mamba2Spec(
        heads=heads,
        head_dim=head_dim,
        groups=groups,
        state_size=config.size("mamba_d_state"),
        conv_taps=config.size("mamba_d_conv"),
        norm=NormSpec("norm", config.get("rms_norm_eps", float)),
        activation=parts.activation(config),
        step_limits=step_limits(config),
        bias=config.get("mamba_proj_bias", bool),
        conv_bias=config.get("mamba_conv_bias", bool),
        prefix="mamba.",
    )


def step_rank(config: Config, key: str) -> int:
    """The rank of Mamba's time step."""
    is_automatic = config.values.get(key) in (None, "auto")
    return math.ceil(config.size("hidden_size") / 16) if is_automatic else config.size(key)


def feed_forward_mlp(config: Config, *, bias: bool = False) -> MLPSpec:
    """A gated MLP, under Jamba's names."""
    inputs = ("feed_forward.gate_proj", "feed_forward.up_proj")
    return replace(parts.gated_mlp(config, bias=bias), input_names=inputs, output_name="feed_forward.down_proj")


def jamba_decoder(config: Config, blocks: Sequence[BlockSpec]) -> TransformerSpec:
    """With the final norm under Jamba's name."""
    norm = parts.rms_norm(config)
    spec = parts.decoder(config, blocks, norm)
    return replace(spec, head=replace(spec.head, norm=replace(norm, name="final_layernorm")))


def step_limits(config: Config, key: str = "time_step_limit") -> tuple[float, float]:
    """The least and the most of Mamba-2's time step."""
    given = config.values.get(key) or (0.0, math.inf)
    try:
        least, most = map(_number, given)
    except (KeyError, TypeError, ValueError):
        raise config.error(f"{key} cannot be {given!r}. Give the least step and the most.", key) from None
    return least, most


def _number(value: Any) -> float:
    """transformers 5 writes infinity as {"__float__": "Infinity"}."""
    return float(value["__float__"] if isinstance(value, dict) else value)
