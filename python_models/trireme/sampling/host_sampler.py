"""Samples on the CPU. It takes each row by itself, so that no row can change another's bits."""

import math
from collections.abc import Set

import numpy as np
import torch
from torch import Tensor

from trireme.config.request import SamplingParams
from trireme.sampling import penalties
from trireme.sampling.context import SamplingContext
from trireme.sampling.sampler import ModelOutput, Sampled, Sampler
from trireme.text.answer import Token


class HostSampler(Sampler):
    def __init__(self, eos_ids: Set[int], undecodable_ids: list[int]) -> None:
        super().__init__(eos_ids)
        self._undecodable = np.array(undecodable_ids) if undecodable_ids else None
        self._logits = torch.empty(0)  # The last step's, which are often the next one's too, and NumPy's view of them.
        self._rows = self._logits.numpy()

    def sample(self, output: ModelOutput, contexts: list[SamplingContext]) -> Sampled:
        tokens = self._sample_rows(output.logits, contexts) if contexts else []
        return Sampled(None, lambda: (tokens, [] if output.prompt_scores is None else output.prompt_scores.tolist()))

    def _sample_rows(self, logits: Tensor, contexts: list[SamplingContext]) -> list[Token | None]:
        """A plain greedy row takes no call of torch, as each would run cold after the step's products."""
        wanted = [row for row, context in enumerate(contexts) if context.request.params.wants_logprobs]
        logprobs = {row: logits[row].log_softmax(0) for row in wanted}  # Before any penalty.
        if logits is not self._logits:
            self._logits, self._rows = logits, logits.numpy()
        rows = self._rows  # NumPy's argmax is vectorised, and torch's is not. A NaN counts as the highest.
        is_plain = not any(map(_changes_logits, contexts))
        if not is_plain:
            _penalize(logits, contexts)
        # Bans come after the penalties, whose clamping would make -inf finite.
        if self._undecodable is not None:
            rows[:, self._undecodable] = -math.inf
        if not is_plain:
            with torch.inference_mode():
                self._ban(logits, contexts)
                penalties.apply_grammars(logits, contexts)
        tokens: list[Token | None] = []
        for row, id in enumerate(rows.argmax(1).tolist()):
            params = contexts[row].request.params
            highest = rows.item(row, id)
            if not math.isfinite(highest):
                tokens.append(None)
                continue
            if params.temperature > 0:
                id = _draw(logits[row] - highest, params, contexts[row].generated)
            tokens.append(_with_logprobs(id, logprobs[row], params.top_logprobs) if row in logprobs else Token(id))
        return tokens


@torch.inference_mode()
def _penalize(logits: Tensor, contexts: list[SamplingContext]) -> None:
    penalties.add_logit_bias(logits, contexts)
    penalties.apply_repetition_penalty(logits, contexts)
    penalties.apply_presence_and_frequency_penalties(logits, contexts)


def _changes_logits(context: SamplingContext) -> bool:
    request = context.request
    restricted = request.banned or context.grammar or context.generated < request.params.min_tokens
    return bool(restricted or request.bias or penalties.has_penalty(request.params))


def candidates(logits: Tensor, params: SamplingParams) -> tuple[Tensor, Tensor]:
    """The ids that pass top-k, top-p, min-p and typical-p, and their scores. The logits' maximum must be 0."""
    scores = logits / params.temperature
    ids = torch.arange(len(scores))
    if 0 < params.top_k < len(scores):
        ids, scores = _keep(scores >= scores.topk(params.top_k, sorted=False).values.min(), ids, scores)
    if params.top_p < 1:
        mass = scores.softmax(0)
        # Tokens this unlikely hold less than 1 - top_p between them, so they need not be sorted.
        ids, scores, mass = _keep(mass >= (1 - params.top_p) / len(mass) / 2, ids, scores, mass)
        order = stable_order(mass, descending=True)
        ids, scores = _keep(_within(mass[order], params.top_p), ids[order], scores[order])
    if params.min_p > 0:
        ids, scores = _keep(scores >= scores.max() + math.log(params.min_p), ids, scores)
    if params.typical_p < 1:
        logprobs = scores.log_softmax(0)
        entropy = -(logprobs * logprobs.exp()).nansum()
        order = stable_order((logprobs + entropy).abs())
        ids, scores = _keep(_within(logprobs[order].exp(), params.typical_p), ids[order], scores[order])
    return ids, scores


def stable_order(values: Tensor, descending: bool = False) -> Tensor:
    """A stable argsort of values that are not negative, whose bits therefore sort as they do.

    A high temperature leaves the whole vocabulary to sort. NumPy's radix sort, which takes 16 bits at a time, does
    that several times faster than torch.
    """
    bits = values.float().numpy().view(np.uint32)
    keys = ~bits if descending else bits
    by_low_half = keys.astype(np.uint16).argsort(kind="stable")
    return torch.from_numpy(by_low_half[(keys[by_low_half] >> 16).astype(np.uint16).argsort(kind="stable")])


def _within(mass: Tensor, limit: float) -> Tensor:
    """Marks the fewest leading entries whose mass reaches the limit."""
    before = mass.cumsum(0).roll(1)
    before[0] = 0
    return before < limit


def _keep(mask: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
    index = mask.nonzero()[:, 0]
    return tuple(tensor[index] for tensor in tensors)


def _draw(logits: Tensor, params: SamplingParams, position: int) -> int:
    """The Gumbel-max trick, on noise that is a function of seed, position and token id alone."""
    ids, scores = candidates(logits, params)
    uniform = np.random.default_rng([position, params.seed or 0]).random(len(logits))
    noise = -(-torch.from_numpy(uniform)[ids].clamp(min=1e-300).log()).log()
    return int(ids[(scores + noise).argmax()])


def _with_logprobs(id: int, logprobs: Tensor, top_logprobs: int) -> Token:
    top: list[tuple[int, float]] = []
    if top_logprobs:
        values, ids = logprobs.topk(min(top_logprobs, len(logprobs)))
        top = list(zip(ids.tolist(), values.tolist(), strict=True))
    return Token(id, float(logprobs[id]), top)
