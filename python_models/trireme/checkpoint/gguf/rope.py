"""Turns a GGUF file's settings of the rotary embedding into transformers' rope_parameters."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from trireme.checkpoint.gguf.header import Metadata

# Tensors that hold what each frequency is divided by: for any length, and longrope's for short and long sequences.
_ALWAYS, _SHORT, _LONG = FACTOR_TENSORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")
# transformers' optional settings of YaRN, by their keys after rope.scaling.
_YARN_KEYS = {
    "yarn_beta_fast": ("beta_fast", float),
    "yarn_beta_slow": ("beta_slow", float),
    "yarn_attn_factor": ("attention_factor", float),
    "yarn_truncate": ("truncate", bool),
}
_STANDS_STILL = 1e29  # A pair whose frequency is divided by more does not turn.
_LLAMA3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}


def rope_parameters(metadata: Metadata, factors: Mapping[str, list[float]], head_dim: int) -> dict[str, Any]:
    """`factors` has the values of those FACTOR_TENSORS that the file has."""
    model = metadata.get("general.architecture", str)
    theta = metadata.positive(f"{model}.rope.freq_base", 1e4)
    rope: dict[str, Any] = {"rope_theta": theta}
    if (rotated := metadata.size(f"{model}.rope.dimension_count", head_dim)) != head_dim:
        rope["partial_rotary_factor"] = _share(rotated, head_dim)

    scaling = _scaling(metadata, model, factors)
    if _ALWAYS not in factors:
        return rope | scaling
    if scaling["rope_type"] != "default":
        raise metadata.error(f"it has both {_ALWAYS} and {scaling['rope_type']} scaling. Convert the model again.")
    return rope | _from_factors(factors[_ALWAYS], theta)


def _share(part: int, whole: int) -> float:
    """Rounded up, as it will be multiplied by the whole and rounded down."""
    return math.nextafter(part / whole, 1)


def _scaling(metadata: Metadata, model: str, factors: Mapping[str, list[float]]) -> dict[str, Any]:
    prefix = f"{model}.rope.scaling"
    kind = metadata.get(f"{prefix}.type", str, "linear")
    factor = metadata.get((f"{prefix}.factor", f"{model}.rope.scale_linear"), float, 0.0) or 1.0
    trained = metadata.size(f"{prefix}.original_context_length", metadata.size(f"{model}.context_length"))
    magnitude = metadata.get(f"{prefix}.attn_factor", float, 1.0)
    if _SHORT in factors and _LONG in factors:
        return {
            "rope_type": "longrope",
            "short_factor": factors[_SHORT],
            "long_factor": factors[_LONG],
            "original_max_position_embeddings": trained,
            "attention_factor": magnitude,
        }
    if magnitude != 1:
        raise metadata.error(f"{prefix}.attn_factor is supported only with longrope. Use the safetensors checkpoint.")
    if kind == "none" or (kind == "linear" and factor == 1):
        return {"rope_type": "default"}
    if kind == "linear":
        return {"rope_type": "linear", "factor": factor}
    if kind != "yarn":
        raise metadata.error(f"{prefix}.type {kind} is not supported. Use the model's safetensors checkpoint.")
    optional = {name: metadata.get(f"{prefix}.{key}", kind, None) for key, (name, kind) in _YARN_KEYS.items()}
    given = {name: value for name, value in optional.items() if value is not None}
    return {"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": trained, **given}


def _from_factors(factors: list[float], theta: float) -> dict[str, Any]:
    """The converter leaves only these factors of Gemma 4's rope and of Llama 3's.

    Any others are a longrope that never switches.
    """
    largest = max(factors)
    turning = factors.count(1)
    if largest > _STANDS_STILL and all(factor > _STANDS_STILL for factor in factors[turning:]):
        return {"rope_type": "proportional", "partial_rotary_factor": _share(turning, len(factors))}
    frequencies = theta ** -(np.arange(len(factors)) / len(factors))
    turns = frequencies * _LLAMA3["original_max_position_embeddings"] / math.tau
    kept = np.interp(turns, [_LLAMA3["low_freq_factor"], _LLAMA3["high_freq_factor"]], [0, 1])
    if np.allclose(factors, 1 / ((1 - kept) / largest + kept), rtol=1e-4):
        return {"rope_type": "llama3", "factor": largest, **_LLAMA3}
    return {"rope_type": "longrope", "short_factor": factors, "long_factor": factors, "attention_factor": 1.0}
