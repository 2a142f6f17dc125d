"""The rotary embedding's angles."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from trireme.kernels.interface import Rotation
from trireme.kernels.transfer import upload
from trireme.layers.rope_config import Rope

_TABLE_FLOATS = 1 << 23


class Rotary:
    """Gives the cosines and sines of one rope for a step's tokens.

    Dynamic and longrope scaling depend on the sequence's length. transformers rotates a prompt for the prompt's
    length, and each later token for the length at which it arrived. We take that same length for every token, so
    that chunking a prompt, or computing a preempted sequence again, changes nothing.
    """

    def __init__(self, rope: Rope, device: torch.device, max_length: int) -> None:
        self._rope = rope
        last = {"dynamic": max_length, "longrope": rope.trained_context + 1}.get(rope.kind, 0)
        lengths = range(rope.trained_context, max(last, rope.trained_context) + 1)
        self._frequencies = torch.stack([_frequencies(rope, length) for length in lengths]).to(device)
        # On a CPU one look-up is far cheaper than the arithmetic's several calls.
        tabled = device.type == "cpu" and len(lengths) == 1 and max_length * rope.dim <= _TABLE_FLOATS
        self._table = _Table(self._computed(torch.arange(max_length), self._frequencies)) if tabled else None

    def __call__(self, positions: Tensor, prompt_lengths: Tensor) -> Rotation:
        """Both are [tokens]. The next call may overwrite the result."""
        if self._table:
            return self._table.look_up(positions)
        frequencies = self._frequencies
        if len(frequencies) > 1:
            beyond = torch.maximum(prompt_lengths, positions + 1) - self._rope.trained_context
            frequencies = frequencies[beyond.clamp(0, len(frequencies) - 1)]
        return self._computed(positions, frequencies)

    def on_axes(self, positions: Tensor, prompt_lengths: Tensor, axis_of: Callable[[int], int]) -> Rotation:
        """Takes [axes, tokens]. Each pair turns by the position on its own axis, exactly as text's would."""
        by_axis = []
        for own in positions:
            rotation = self(own, prompt_lengths)
            by_axis.append(torch.stack([rotation.cos, rotation.sin]))
        angles = torch.stack(by_axis)  # [axes, 2, tokens, pairs]
        axes = upload([*map(axis_of, range(angles.shape[3]))], angles.device)
        return Rotation(*angles.gather(0, axes.expand(1, *angles.shape[1:]))[0].contiguous())

    def _computed(self, positions: Tensor, frequencies: Tensor) -> Rotation:
        angles = positions[:, None].float() * frequencies
        if self._rope.backwards:
            angles = -angles
        return Rotation(angles.cos() * self._rope.magnitude, angles.sin() * self._rope.magnitude)


class _Table:
    """Every position's angles, on a CPU. Steps that reuse their tensor of positions need no call of torch."""

    def __init__(self, rotation: Rotation) -> None:
        self._angles = torch.stack([rotation.cos, rotation.sin]).numpy()  # [2, positions, pairs]
        self._bind(torch.empty(0, dtype=torch.int64))

    def look_up(self, positions: Tensor) -> Rotation:
        if positions is not self._positions:
            self._bind(positions)
        self._angles.take(self._indices, 1, self._chosen)
        return self._rotation

    def _bind(self, positions: Tensor) -> None:
        self._positions = positions
        self._indices = positions.numpy()
        chosen = torch.empty((2, len(positions), self._angles.shape[2]))
        self._chosen = chosen.numpy()
        self._rotation = Rotation(*chosen)


def _frequencies(rope: Rope, length: int) -> Tensor:
    """Radians per position for each pair; in float32, whose rounding the models were trained with."""
    theta = rope.theta
    if rope.kind == "dynamic":
        theta *= (rope.factor * (length / rope.trained_context - 1) + 1) ** (rope.dim / (rope.dim - 2))
    periods: Tensor = theta ** (torch.arange(0, rope.dim, 2).float() / rope.dim)
    plain = periods.reciprocal()
    if rope.kind in ("linear", "proportional"):
        if rope.turning_pairs is not None:
            plain[rope.turning_pairs :] = 0
        return plain / rope.factor
    if rope.kind == "longrope":
        factors = rope.long_factors if length > rope.trained_context else rope.short_factors
        return (torch.tensor(factors) * periods).reciprocal()
    if rope.kind == "llama3":
        turns = plain * (rope.trained_context / math.tau)
        kept = ((turns - rope.slow_turns) / (rope.fast_turns - rope.slow_turns)).clamp(0, 1)
        return torch.lerp(plain / rope.factor, plain, kept)
    if rope.kind == "yarn":
        return torch.lerp(plain, plain / rope.factor, _yarn_ramp(rope))
    return plain


def _yarn_ramp(rope: Rope) -> Tensor:
    """How much of the scaling each pair takes."""

    def pair_that_turns(times: float) -> float:
        return rope.dim / 2 * math.log(rope.trained_context / (times * math.tau), rope.theta)

    first, last = pair_that_turns(rope.fast_turns), pair_that_turns(rope.slow_turns)
    if rope.round_ramp:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, rope.dim - 1)
    return ((torch.arange(rope.dim // 2) - first) / ((last - first) or 0.001)).clamp(0, 1)
