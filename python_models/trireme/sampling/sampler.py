"""Picks each sequence's next token. Penalties and filters follow transformers' definitions and order."""

import math
from collections import Counter
from collections.abc import Callable, Set
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from trireme.config.request import SamplingParams
from trireme.engine.runner import Result
from trireme.kernels.transfer import upload
from trireme.scheduler.sequence import Sequence
from trireme.text.answer import Token

_LARGEST = torch.finfo(torch.float32).max


@dataclass(frozen=True)
class Draw:
    ids: Tensor | None  # On the device, for a next step that is queued before they are read.
    # Waits for each row's token, which is None if it had no finite choice, and for the step's scores.
    read: Callable[[], tuple[list[Token | None], list[float]]]


class Sampler:
    """Takes each row alone, on the host, so that no row can change another's bits."""

    def __init__(self, eos_ids: Set[int], undecodable_ids: list[int], device: torch.device) -> None:
        self._eos_ids = eos_ids
        self._undecodable = upload(undecodable_ids, device)
        self._has_undecodable = bool(undecodable_ids)

    def ending_ids(self, fields: SamplingParams) -> Set[int]:
        return self._eos_ids if fields.end_id < 0 else self._eos_ids | {fields.end_id}

    @torch.inference_mode()
    def draw(self, result: Result, sequences: list[Sequence]) -> Draw:
        """Overwrites the logits."""
        tokens = self._sample(result.logits, sequences) if sequences else []
        return Draw(None, lambda: (tokens, [] if result.scores is None else result.scores.tolist()))

    def _sample(self, logits: Tensor, sequences: list[Sequence]) -> list[Token | None]:
        wanted = [row for row, sequence in enumerate(sequences) if sequence.request.params.wants_logprobs]
        logprobs = {row: logits[row].log_softmax(0) for row in wanted}
        self._restrict(logits, sequences)
        tokens: list[Token | None] = []
        for row, (sequence, (id, best)) in enumerate(zip(sequences, _best(logits), strict=True)):
            fields = sequence.request.params
            if not math.isfinite(best):
                tokens.append(None)
                continue
            if fields.temperature > 0:
                id = _draw(logits[row] - best, fields, sequence.generated)
            tokens.append(_describe(id, logprobs[row], fields.top_logprobs) if row in logprobs else Token(id))
        return tokens

    def _restrict(self, logits: Tensor, sequences: list[Sequence]) -> None:
        """Applies all rows' penalties and bans, in a few operations."""
        repeated, factors, counted, costs, banned = list[int](), list[float](), list[int](), list[float](), list[int]()
        guided: dict[int, Tensor] = {}
        for row, sequence in enumerate(sequences):
            fields, start = sequence.request.params, row * logits.shape[1]
            if fields.repetition_penalty != 1:
                repeated += [start + id for id in set(sequence.history)]
                factors += [fields.repetition_penalty] * (len(repeated) - len(factors))
            if (fields.presence_penalty or fields.frequency_penalty) and sequence.generated:
                counts = Counter(sequence.tokens[-sequence.generated :])
                counted += [start + id for id in counts]
                costs += [count * fields.frequency_penalty + fields.presence_penalty for count in counts.values()]
            banned += [start + id for id in self._banned(sequence)]
            if bias := sequence.request.bias:
                ids, amounts = upload([*bias], logits.device), upload([*bias.values()], logits.device, np.float32)
                logits[row].index_add_(0, ids, amounts)
            if sequence.guide:
                guided[row] = upload(sequence.guide.forbidden(), logits.device, np.bool_)
        if not (repeated or counted or banned or guided or self._has_undecodable):
            return
        flat, device = logits.view(-1), logits.device
        if repeated:
            index, factor = upload(repeated, device), upload(factors, device, np.float32)
            flat[index] = torch.where((old := flat[index]) < 0, old * factor, old / factor).clamp(-_LARGEST, _LARGEST)
        if counted:
            index, cost = upload(counted, device), upload(np.clip(costs, -_LARGEST, _LARGEST), device, np.float32)
            flat[index] = (flat[index] - cost).clamp(-_LARGEST, _LARGEST)
        if self._has_undecodable:  # After the penalties, whose clamping would make -inf finite.
            logits.index_fill_(1, self._undecodable, -math.inf)
        if banned:
            flat.index_fill_(0, upload(banned, device), -math.inf)
        for row, forbidden in guided.items():
            logits[row].masked_fill_(forbidden, -math.inf)

    def _banned(self, sequence: Sequence) -> list[int]:
        fields, words = sequence.request.params, sequence.request.banned
        banned = [word[-1] for word in words if len(word) == 1 or sequence.history[1 - len(word) :] == word[:-1]]
        return [*banned, *self.ending_ids(fields)] if sequence.generated < fields.min_tokens else banned


def _best(logits: Tensor) -> list[tuple[int, float]]:
    """Each row's highest logit, with its id. A NaN counts as the highest."""
    rows = logits.numpy()  # NumPy's argmax is vectorised, and torch's is not.
    return [(id, float(rows[row, id])) for row, id in enumerate(rows.argmax(axis=1).tolist())]


def candidates(logits: Tensor, fields: SamplingParams) -> tuple[Tensor, Tensor]:
    """The ids that pass the filters, and their scores. The logits' maximum must be 0."""
    scores = logits / fields.temperature
    ids = torch.arange(len(scores))
    if 0 < fields.top_k < len(scores):
        ids, scores = _keep(scores >= scores.topk(fields.top_k, sorted=False).values.min(), ids, scores)
    if fields.top_p < 1:
        mass = scores.softmax(0)
        # Tokens this unlikely hold less than 1 - top_p between them, so they need not be sorted.
        ids, scores, mass = _keep(mass >= (1 - fields.top_p) / len(mass) / 2, ids, scores, mass)
        mass, order = mass.sort(descending=True, stable=True)
        ids, scores = _keep(_within(mass, fields.top_p), ids[order], scores[order])
    if fields.min_p > 0:
        ids, scores = _keep(scores >= scores.max() + math.log(fields.min_p), ids, scores)
    if fields.typical_p < 1:
        logprobs = scores.log_softmax(0)
        entropy = -(logprobs * logprobs.exp()).nansum()
        order = (logprobs + entropy).abs().argsort(stable=True)
        ids, scores = _keep(_within(logprobs[order].exp(), fields.typical_p), ids[order], scores[order])
    return ids, scores


def _within(mass: Tensor, limit: float) -> Tensor:
    """Marks the fewest leading entries whose mass reaches the limit."""
    before = mass.cumsum(0).roll(1)
    before[0] = 0
    return before < limit


def _keep(mask: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
    index = mask.nonzero()[:, 0]
    return tuple(tensor[index] for tensor in tensors)


def _draw(logits: Tensor, fields: SamplingParams, position: int) -> int:
    """The Gumbel-max trick, on noise that is a function of seed, position and token id alone."""
    ids, scores = candidates(logits, fields)
    uniform = np.random.default_rng([position, fields.seed or 0]).random(len(logits))
    noise = -(-torch.from_numpy(uniform)[ids].clamp(min=1e-300).log()).log()
    return int(ids[(scores + noise).argmax()])


def _describe(id: int, logprobs: Tensor, alternatives: int) -> Token:
    top: list[tuple[int, float]] = []
    if alternatives:
        values, ids = logprobs.topk(min(alternatives, len(logprobs)))
        top = list(zip(ids.tolist(), values.tolist(), strict=True))
    return Token(id, float(logprobs[id]), top)
