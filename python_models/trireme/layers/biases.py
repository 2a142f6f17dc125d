"""Tables of what ALiBi and T5 add to attention scores."""

import math
from functools import cache

import torch
from torch import Tensor


class PositionBiases:
    """Makes the tables for sequences of up to `max_length` tokens. Layers that ask for the same one share it."""

    def __init__(self, max_length: int) -> None:
        self.max_length = max_length
        self.alibi = cache(self._alibi)
        self.relative = cache(self._relative)

    def _alibi(self, style: str, heads: int, head_dim: int, own: range) -> tuple[Tensor, Tensor | None]:
        """The bias for each key's position, [own heads, max_length]; and the slopes, if they give exactly that."""
        whole = 2 ** int(math.log2(heads))  # Heads beyond a power of two take the slopes in between.
        exponents = [*range(1, whole + 1), *(number + 0.5 for number in range(heads - whole))]
        slopes = torch.tensor([2 ** (-8 * exponents[head] / whole) for head in own])
        positions = torch.arange(self.max_length)
        if style == "bloom":
            return slopes[:, None] * positions, slopes
        # Falcon was trained with this bias rounded to bfloat16, and scaled along with the scores.
        return (slopes.bfloat16()[:, None] * positions).float() / math.sqrt(head_dim), None

    def _relative(self, table: Tensor, max_distance: int, causal: bool, own: range) -> Tensor:
        """From T5's [buckets, heads] to [own heads, 2 * max_length + 1], by how far a key lies after its query."""
        ahead = torch.arange(-self.max_length, self.max_length + 1)
        distance = (-ahead).clamp(min=0) if causal else ahead.abs()
        buckets = len(table) if causal else len(table) // 2  # For each direction.
        exact = buckets // 2  # Shorter distances have a bucket each. Longer ones share them, logarithmically.
        far = (distance.clamp(min=exact) / exact).log() / math.log(max_distance / exact) * (buckets - exact)
        bucket = torch.where(distance < exact, distance, (exact + far.long()).clamp(max=buckets - 1))
        if not causal:
            bucket += buckets * (ahead > 0)
        return table[bucket, own.start : own.stop].T.contiguous()
