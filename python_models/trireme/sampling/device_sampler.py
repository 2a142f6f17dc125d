"""Samples a whole batch on its device. The host waits only once, for everything that the step gave."""

import hashlib
import math
from collections.abc import Callable
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from trireme.config.request import SamplingParams
from trireme.kernels.transfer import download, upload
from trireme.sampling.context import SamplingContext
from trireme.sampling.sampler import ModelOutput, Sampled, Sampler, read_logprobs
from trireme.text.answer import Token


class DeviceSampler(Sampler):
    @torch.inference_mode()
    def sample(self, output: ModelOutput, contexts: list[SamplingContext]) -> Sampled:
        logits = output.logits
        prompt_scores = logits.new_empty(0) if output.prompt_scores is None else output.prompt_scores
        if not contexts:
            wait = download(prompt_scores)
            return Sampled(None, lambda: ([], wait()))

        all_params = [context.request.params for context in contexts]
        wanted = [row for row, params in enumerate(all_params) if params.wants_logprobs]
        if wanted:
            wanted_rows = upload(wanted, logits.device)
            logprobs = logits[wanted_rows].log_softmax(1)  # Before any penalty.
        self._process_logits(logits, contexts)
        highest, ids = logits.max(dim=1)
        if random := [row for row, params in enumerate(all_params) if params.temperature > 0]:
            rows = upload(random, logits.device)
            ids[rows] = _draw(logits[rows] - highest[rows, None], [contexts[row] for row in random])

        # Everything goes to the host in one copy, which `_read` takes apart.
        parts = [ids, highest]
        top_logprobs = min(max(params.top_logprobs for params in all_params), logits.shape[1])
        if wanted:
            top_values, top_ids = logprobs.topk(top_logprobs)
            chosen = logprobs.gather(1, ids[wanted_rows, None])
            parts.append(torch.cat([chosen.double(), top_ids.double(), top_values.double()], 1))
        wait = download(torch.cat([part.flatten().double() for part in (*parts, prompt_scores)]))
        return Sampled(ids, lambda: _read(wait(), all_params, top_logprobs))


def _read(
    values: list[float], all_params: list[SamplingParams], top_logprobs: int
) -> tuple[list[Token | None], list[float]]:
    rest = iter(values)
    ids = list(islice(rest, len(all_params)))
    highest = list(islice(rest, len(all_params)))
    tokens: list[Token | None] = []
    for id, logit, params in zip(ids, highest, all_params, strict=True):
        token = Token(int(id))
        if params.wants_logprobs:
            token = read_logprobs(int(id), list(islice(rest, 1 + 2 * top_logprobs)), params.top_logprobs)
        tokens.append(token if math.isfinite(logit) else None)
    return tokens, list(rest)


def filtered(logits: Tensor, all_params: list[SamplingParams]) -> Tensor:
    """Scores, with -inf for what top-k, top-p, min-p and typical-p rule out. Each row's maximum must be 0."""

    def column(value: Callable[[SamplingParams], float], dtype: type = np.float32) -> Tensor:
        return upload([value(params) for params in all_params], logits.device, dtype)[:, None]

    size = logits.shape[1]
    scores = logits / column(lambda params: params.temperature)
    if any(params.top_k or params.top_p < 1 for params in all_params):
        ranked, order = scores.sort(dim=1, descending=True, stable=True)
        kept = ranked >= ranked.gather(1, column(lambda params: min(params.top_k or size, size) - 1, np.int64))
        kept &= _within(ranked.masked_fill(~kept, -math.inf).softmax(1), column(lambda params: params.top_p))
        scores = _keep(scores, order, kept)
    if any(params.min_p for params in all_params):
        floor = column(lambda params: math.log(params.min_p) if params.min_p else -math.inf)
        scores = scores.masked_fill(scores < floor, -math.inf)
    if any(params.typical_p < 1 for params in all_params):
        logprobs = scores.log_softmax(1)
        entropy = -(logprobs * logprobs.exp()).nansum(1, keepdim=True)
        order = (logprobs + entropy).abs().argsort(dim=1, stable=True)
        kept = _within(logprobs.gather(1, order).exp(), column(lambda params: params.typical_p))
        scores = _keep(scores, order, kept)
    return scores


def _within(mass: Tensor, limit: Tensor) -> Tensor:
    """Marks, in each row, the fewest leading entries whose mass reaches that row's limit."""
    before = mass.cumsum(1).roll(1, 1)
    before[:, :1].zero_()
    return (before < limit) | (limit == 1)


def _keep(scores: Tensor, order: Tensor, kept: Tensor) -> Tensor:
    """`kept` is in the sorted order, and the scores are in the vocabulary's."""
    return scores.masked_fill(~torch.empty_like(kept).scatter_(1, order, kept), -math.inf)


def _draw(logits: Tensor, contexts: list[SamplingContext]) -> Tensor:
    """Inverts each row's cumulative distribution."""
    probabilities = filtered(logits, [context.request.params for context in contexts]).softmax(1)
    totals = probabilities.cumsum(1, dtype=torch.float64)  # In float32, rounding could pick a token that is ruled out.
    uniforms = [_uniform(context.request.params.seed or 0, context.generated) for context in contexts]
    points = upload(uniforms, logits.device, np.float64)[:, None] * totals[:, -1:]
    return torch.searchsorted(totals, points)[:, 0].clamp(max=logits.shape[1] - 1)


def _uniform(seed: int, position: int) -> float:
    """A number between 0 and 1 that depends on nothing else."""
    digest = hashlib.blake2b(f"{seed} {position}".encode(), digest_size=5).digest()
    return (int.from_bytes(digest) + 0.5) / 2**40
