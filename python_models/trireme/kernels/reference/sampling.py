"""Penalties and sampling for a batch, in plain torch. The filters sort the vocabulary."""

import math

import torch
from torch import Tensor

from trireme.kernels import sampling as ops
from trireme.kernels.interface import Kernels
from trireme.kernels.sampling import IN_ANSWER, Setting

LARGEST = torch.finfo(torch.float32).max


class Penalize:
    def __init__(self, operation: ops.Penalize, kernels: Kernels) -> None:
        """It has no operands."""

    def __call__(self, logits: Tensor, settings: Tensor, counts: Tensor, drafts: Tensor | None, /) -> None:
        rows = settings[:, Setting.COUNTS_ROW].long()
        own = counts[rows.clamp(min=0)]
        if drafts is not None:
            own.scatter_add_(1, drafts.clamp(min=0), (drafts >= 0).int() * IN_ANSWER)
        factor = _column(settings, Setting.REPETITION_PENALTY)
        penalized = torch.where(logits < 0, logits * factor, logits / factor).clamp(-LARGEST, LARGEST)
        times = own // IN_ANSWER
        cost = times * _column(settings, Setting.FREQUENCY_PENALTY) + _column(settings, Setting.PRESENCE_PENALTY)
        penalized = (penalized - cost.clamp(-LARGEST, LARGEST) * (times > 0)).clamp(-LARGEST, LARGEST)
        logits.copy_(penalized.where((own > 0) & (rows >= 0)[:, None], logits))


class Sample:
    def __init__(self, operation: ops.Sample, kernels: Kernels) -> None:
        """It has no operands."""

    def __call__(self, logits: Tensor, settings: Tensor, /) -> tuple[Tensor, Tensor]:
        highest, best = logits.max(dim=1)
        probabilities = filtered(logits - highest[:, None], settings).softmax(1)
        totals = probabilities.cumsum(1, dtype=torch.float64)  # In float32, rounding could pick one that is ruled out.
        points = settings[:, Setting.UNIFORM, None] * totals[:, -1:]
        drawn = torch.searchsorted(totals, points)[:, 0].clamp(max=logits.shape[1] - 1)
        return drawn.where(settings[:, Setting.INVERSE_TEMPERATURE] > 0, best), highest


def filtered(logits: Tensor, settings: Tensor) -> Tensor:
    """Scores, with -inf for what top-k, top-p, min-p and typical-p rule out. Each row's maximum must be 0."""
    scores = logits * _column(settings, Setting.INVERSE_TEMPERATURE)
    ranked = scores.sort(dim=1, descending=True).values
    size = scores.shape[1]
    top_k = settings[:, Setting.TOP_K, None].long()
    floor = ranked.gather(1, top_k.where(top_k > 0, size).clamp(max=size) - 1)
    mass = ranked.masked_fill(ranked < floor, -math.inf).softmax(1)
    floor = floor.maximum(ranked.gather(1, _last_needed(mass, _column(settings, Setting.TOP_P))))
    floor = floor.maximum(-_column(settings, Setting.MIN_P_DISTANCE))
    scores = scores.masked_fill(scores < floor, -math.inf)

    logprobs = scores.log_softmax(1)
    entropy = -(logprobs * logprobs.exp()).nansum(1, keepdim=True)
    surprise = (logprobs + entropy).abs()
    ranked, order = surprise.sort(dim=1)
    last = _last_needed(logprobs.gather(1, order).exp(), _column(settings, Setting.TYPICAL_P))
    return scores.masked_fill(surprise > ranked.gather(1, last), -math.inf)


def _last_needed(mass: Tensor, limit: Tensor) -> Tensor:
    """In each row, the index of the last of the fewest leading entries whose mass reaches that row's limit."""
    short = (mass.cumsum(1) < limit) | (limit == 1)
    return short.sum(1, keepdim=True).clamp(max=mass.shape[1] - 1)


def _column(settings: Tensor, setting: Setting) -> Tensor:
    return settings[:, setting, None].float()
