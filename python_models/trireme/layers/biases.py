"""Tables of what ALiBi and T5 add to attention scores."""

import math

import torch
from torch import Tensor


def alibi(style: str, heads: int, head_dim: int, length: int) -> tuple[Tensor, Tensor | None]:
    """Each head's bias for each key's position, [heads, length]; and its slopes, if they give exactly that."""
    whole = 2 ** int(math.log2(heads))  # Heads beyond a power of two take the slopes in between.
    exponents = [*range(1, whole + 1), *(number + 0.5 for number in range(heads - whole))]
    slopes, positions = torch.tensor([2 ** (-8 * exponent / whole) for exponent in exponents]), torch.arange(length)
    if style == "bloom":
        return slopes[:, None] * positions, slopes
    # Falcon was trained with this bias rounded to bfloat16, and scaled along with the scores.
    return (slopes.bfloat16()[:, None] * positions).float() / math.sqrt(head_dim), None


def relative_bias(table: Tensor, max_distance: int, length: int, causal: bool) -> Tensor:
    """From T5's [buckets, heads] to [heads, 2 * length + 1], by how far a key lies after its query."""
    ahead = torch.arange(-length, length + 1)
    buckets = len(table) if causal else len(table) // 2
    distance, exact = (-ahead).clamp(min=0) if causal else ahead.abs(), buckets // 2
    far = (distance.clamp(min=exact) / exact).log() / math.log(max_distance / exact) * (buckets - exact)
    bucket = torch.where(distance < exact, distance, (exact + far.long()).clamp(max=buckets - 1))
    return table[bucket if causal else bucket + buckets * (ahead > 0)].T.contiguous()
