"""Reads the rotary embedding's settings, in transformers' old and new spellings. No torch here."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from trireme.checkpoint.config import Config

KINDS = ("default", "linear", "dynamic", "yarn", "longrope", "llama3", "proportional")
_LAYER_TYPES = ("full_attention", "sliding_attention")


@dataclass(frozen=True)
class Rope:
    """A rotary position embedding. It pairs dimension i of a head with i + dim / 2, unless it is interleaved."""

    kind: str  # One of KINDS.
    dim: int  # How many of a head's dimensions it rotates.
    theta: float
    context: int  # The longest sequence that these settings are meant for.
    trained_context: int  # The longest before scaling.
    interleaved: bool = False  # It pairs dimension 2i with 2i + 1, as GPT-J does.
    backwards: bool = False  # It turns the other way.
    factor: float = 1.0
    magnitude: float = 1.0  # Multiplies cos and sin.
    turning_pairs: int | None = None  # proportional: the later pairs stand still.
    fast_turns: float = 0.0  # yarn, llama3: pairs that turn this often in trained_context are not scaled,
    slow_turns: float = 0.0  # and pairs that turn this seldom are scaled in full.
    round_ramp: bool = True  # yarn
    short_factors: tuple[float, ...] = ()  # longrope
    long_factors: tuple[float, ...] = ()

    @property
    def depends_on_length(self) -> bool:
        """Whether a position's angles change as the sequence grows."""
        return self.kind == "dynamic" or self.short_factors != self.long_factors


def rope_settings(config: Config) -> Config:
    """What transformers 5 calls rope_parameters, from either spelling."""
    inner = config.get("rope_scaling", dict, None) or config.get("rope_parameters", dict, {})
    outer = {key: config.get(key, float, None) for key in ("rope_theta", "partial_rotary_factor")}
    return Config(outer | inner, config.path)


def ropes_by_layer_type(config: Config, default: Mapping[str, Any] = {}) -> dict[str, dict[str, Any] | None]:
    """For a family with a rope for each type of layer. transformers may save a flat rope's keys beside these."""
    given = config.get("rope_parameters", dict, default)
    ropes = config.overridden(rope_parameters={key: given[key] for key in _LAYER_TYPES if key in given})
    return dict(ropes.get("rope_parameters", dict[str, dict[str, Any] | None]))


def read_rope(config: Config, head_dim: int, positions: int, *, partial: bool = False) -> Rope:
    """`positions` is max_position_embeddings. Only `partial` families rotate a part of each head."""
    settings = rope_settings(config)
    kind = settings.get(("rope_type", "type"), str, "default")
    if kind == "mrope":  # With text alone, all axes of a multi-axis rope have the same position.
        kind = "default"
    if kind not in KINDS:
        raise config.error(f"rope type {kind} is not supported. These are: {', '.join(KINDS)}.")
    share = settings.positive("partial_rotary_factor", 1.0)
    dim = int(head_dim * share) if partial and kind != "proportional" else head_dim
    if dim % 2 or not 0 < dim <= head_dim:
        raise config.error(f"a rotary embedding cannot turn {dim} of a head's {head_dim} dimensions. Fix the sizes.")
    rope = Rope(kind, dim, settings.positive("rope_theta", 10000.0), positions, positions)
    if kind == "default":
        return rope
    if kind == "proportional":
        return replace(rope, factor=settings.positive("factor", 1.0), turning_pairs=int(share * head_dim // 2))
    if share != 1 and not partial:
        raise config.error(f"partial_rotary_factor {share} is not supported with rope type {kind}. Remove it.")
    if kind in ("linear", "dynamic"):
        factor = settings.positive("factor")
        # Dynamic scaling only begins past max_position_embeddings.
        return replace(rope, factor=factor, context=int(positions * max(factor, 1)) if kind == "dynamic" else positions)

    key = "original_max_position_embeddings"
    trained = config.size(key, settings.size(key, positions))
    rope = replace(rope, trained_context=trained, factor=settings.positive("factor", positions / trained))
    if kind == "llama3":
        fast_turns = settings.positive("high_freq_factor")
        return replace(rope, fast_turns=fast_turns, slow_turns=settings.positive("low_freq_factor"))
    return _yarn(rope, settings) if kind == "yarn" else _longrope(rope, settings)


def _yarn(rope: Rope, settings: Config) -> Rope:
    def growth(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(rope.factor, 1))

    mscale = settings.get("mscale", float, 0)
    mscale_all_dim = settings.get("mscale_all_dim", float, 0)
    magnitude = growth(mscale) / growth(mscale_all_dim) if mscale and mscale_all_dim else growth(1)
    return replace(
        rope,
        context=max(rope.context, int(rope.trained_context * rope.factor)),
        magnitude=settings.get("attention_factor", float, magnitude),
        fast_turns=settings.get("beta_fast", float, 0) or 32,
        slow_turns=settings.get("beta_slow", float, 0) or 1,
        round_ramp=settings.get("truncate", bool, True),
    )


def _longrope(rope: Rope, settings: Config) -> Rope:
    short, long = (settings.get(key, tuple[float, ...]) for key in ("short_factor", "long_factor"))
    if not len(short) == len(long) == rope.dim // 2:
        raise settings.error(
            f"short_factor and long_factor need {rope.dim // 2} numbers each, not {len(short)} and {len(long)}."
        )
    magnitude = math.sqrt(1 + math.log(max(rope.factor, 1)) / math.log(rope.trained_context))
    magnitude = settings.get("attention_factor", float, magnitude)
    return replace(rope, magnitude=magnitude, short_factors=short, long_factors=long)
