"""Samples a whole batch on its device. The host waits only once, for everything that the step gave."""

import hashlib
import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from trireme.config.request import SamplingParams
from trireme.engine.runner import Result
from trireme.kernels.transfer import download, upload
from trireme.sampling.sampler import Draw, Sampler
from trireme.scheduler.sequence import Sequence
from trireme.text.answer import Token


class DeviceSampler(Sampler):
    @torch.inference_mode()
    def draw(self, result: Result, sequences: list[Sequence]) -> Draw:
        logits, device, fields = result.logits, result.logits.device, [s.request.params for s in sequences]
        scores = logits.new_empty(0) if result.scores is None else result.scores
        if not sequences:
            wait = download(scores)
            return Draw(None, lambda: ([], wait()))
        wanted = [row for row, own in enumerate(fields) if own.wants_logprobs]
        if wanted:
            index = upload(wanted, device)
            logprobs = logits[index].log_softmax(1)
        self._restrict(logits, sequences)
        best, ids = logits.max(dim=1)
        if random := [row for row, own in enumerate(fields) if own.temperature > 0]:
            rows = upload(random, device)
            ids[rows] = _draw(logits[rows] - best[rows, None], [sequences[row] for row in random])
        parts, alternatives = [ids, best], min(max(own.top_logprobs for own in fields), logits.shape[1])
        if wanted:
            values, top = logprobs.topk(alternatives)
            parts.append(torch.cat([logprobs.gather(1, ids[index, None]).double(), top.double(), values.double()], 1))
        wait = download(torch.cat([part.flatten().double() for part in (*parts, scores)]))
        return Draw(ids, lambda: _read(wait(), fields, alternatives))


def _read(
    values: list[float], fields: list[SamplingParams], alternatives: int
) -> tuple[list[Token | None], list[float]]:
    tokens, at = list[Token | None](), 2 * len(fields)
    for id, best, own in zip(values, values[len(fields) :], fields, strict=False):
        token = Token(int(id))
        if own.wants_logprobs:
            (logprob, *top), at = values[at : at + 1 + 2 * alternatives], at + 1 + 2 * alternatives
            pairs = [(int(top[n]), top[alternatives + n]) for n in range(min(own.top_logprobs, alternatives))]
            token = Token(int(id), logprob, pairs)
        tokens.append(token if math.isfinite(best) else None)
    return tokens, values[at:]


def filtered(logits: Tensor, fields: list[SamplingParams]) -> Tensor:
    """Scores, with -inf for what the filters rule out. Each row's maximum must be 0."""

    def column(value: Callable[[SamplingParams], float], dtype: type = np.float32) -> Tensor:
        return upload([*map(value, fields)], logits.device, dtype)[:, None]

    def within(mass: Tensor, limit: Tensor) -> Tensor:
        before = mass.cumsum(1).roll(1, 1)
        before[:, :1].zero_()
        return (before < limit) | (limit == 1)

    def keep(scores: Tensor, order: Tensor, kept: Tensor) -> Tensor:
        return scores.masked_fill(~torch.empty_like(kept).scatter_(1, order, kept), -math.inf)

    scores, size = logits / column(lambda own: own.temperature), logits.shape[1]
    if any(own.top_k or own.top_p < 1 for own in fields):
        ranked, order = scores.sort(dim=1, descending=True, stable=True)
        kept = ranked >= ranked.gather(1, column(lambda own: min(own.top_k or size, size) - 1, np.int64))
        kept &= within(ranked.masked_fill(~kept, -math.inf).softmax(1), column(lambda own: own.top_p))
        scores = keep(scores, order, kept)
    if any(own.min_p for own in fields):
        scores = scores.masked_fill(
            scores < column(lambda own: math.log(own.min_p) if own.min_p else -math.inf), -math.inf
        )
    if any(own.typical_p < 1 for own in fields):
        logprobs = scores.log_softmax(1)
        order = (logprobs - (logprobs * logprobs.exp()).nansum(1, keepdim=True)).abs().argsort(dim=1, stable=True)
        scores = keep(scores, order, within(logprobs.gather(1, order).exp(), column(lambda own: own.typical_p)))
    return scores


def _draw(logits: Tensor, sequences: list[Sequence]) -> Tensor:
    """Inverts each row's cumulative distribution. In float32, rounding could give a token that was ruled out a step."""
    totals = filtered(logits, [s.request.params for s in sequences]).softmax(1).cumsum(1, dtype=torch.float64)
    points = upload([_uniform(s.request.params.seed or 0, s.generated) for s in sequences], logits.device, np.float64)
    return torch.searchsorted(totals, points[:, None] * totals[:, -1:])[:, 0].clamp(max=logits.shape[1] - 1)


def _uniform(seed: int, position: int) -> float:
    digest = hashlib.blake2b(f"{seed} {position}".encode(), digest_size=5).digest()
    return (int.from_bytes(digest) + 0.5) / 2**40
