"""Picks each sequence's next token. Penalties and filters follow transformers' definitions and order."""

import math
from collections.abc import Callable, Set
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from trireme.config.request import SamplingParams
from trireme.kernels.transfer import upload
from trireme.sampling import penalties
from trireme.sampling.context import SamplingContext
from trireme.text.answer import Token


@dataclass(frozen=True)
class ModelOutput:
    """What a forward pass hands to the sampler."""

    logits: Tensor  # [samples, vocabulary]. The next step may overwrite them.
    # For each prompt token that is scored, end to end: its log-probability, its alternatives' ids, and then theirs.
    prompt_scores: Tensor | None = None


@dataclass(frozen=True)
class Sampled:
    """A step's tokens, which may still be on the device."""

    ids: Tensor | None  # For a next step that is queued before they are read.
    # Waits for each row's token, which is None if the row had no finite logit, and for the prompt scores.
    read: Callable[[], tuple[list[Token | None], list[float]]]


class Sampler:
    """Samples each row by itself on the host, so that no row can change another's bits."""

    def __init__(self, eos_ids: Set[int], undecodable_ids: list[int], device: torch.device) -> None:
        self._eos_ids = eos_ids
        self._undecodable = upload(undecodable_ids, device) if undecodable_ids else None

    def ending_ids(self, params: SamplingParams) -> Set[int]:
        return self._eos_ids if params.end_id < 0 else self._eos_ids | {params.end_id}

    @torch.inference_mode()
    def sample(self, output: ModelOutput, contexts: list[SamplingContext]) -> Sampled:
        """Takes a context for each row of the logits, and overwrites them."""
        tokens = self._sample_rows(output.logits, contexts) if contexts else []
        return Sampled(None, lambda: (tokens, [] if output.prompt_scores is None else output.prompt_scores.tolist()))

    def _sample_rows(self, logits: Tensor, contexts: list[SamplingContext]) -> list[Token | None]:
        wanted = [row for row, context in enumerate(contexts) if context.request.params.wants_logprobs]
        logprobs = {row: logits[row].log_softmax(0) for row in wanted}  # Before any penalty.
        self._process_logits(logits, contexts)
        tokens: list[Token | None] = []
        for row, (context, (id, highest)) in enumerate(zip(contexts, _argmax(logits), strict=True)):
            params = context.request.params
            if not math.isfinite(highest):
                tokens.append(None)
                continue
            if params.temperature > 0:
                id = _draw(logits[row] - highest, params, context.generated)
            tokens.append(_with_logprobs(id, logprobs[row], params.top_logprobs) if row in logprobs else Token(id))
        return tokens

    def _process_logits(self, logits: Tensor, contexts: list[SamplingContext]) -> None:
        penalties.add_logit_bias(logits, contexts)
        penalties.apply_repetition_penalty(logits, contexts)
        penalties.apply_presence_and_frequency_penalties(logits, contexts)
        # Bans come after the penalties, whose clamping would make -inf finite.
        if self._undecodable is not None:
            logits.index_fill_(1, self._undecodable, -math.inf)
        penalties.ban_tokens(logits, [self._banned(context) for context in contexts])
        penalties.apply_grammars(logits, contexts)

    def _banned(self, context: SamplingContext) -> list[int]:
        """The tokens that would complete a bad word, and the ending ones until there are min_tokens."""
        request = context.request
        banned = [
            word[-1] for word in request.banned if len(word) == 1 or context.history[1 - len(word) :] == word[:-1]
        ]
        if context.generated < request.params.min_tokens:
            banned += self.ending_ids(request.params)
            banned += request.params.stop_token_ids
        return banned


def _argmax(logits: Tensor) -> list[tuple[int, float]]:
    """The id and the value of each row's highest logit. A NaN counts as the highest."""
    rows = logits.numpy()  # NumPy's argmax is vectorised, and torch's is not.
    return [(id, float(rows[row, id])) for row, id in enumerate(rows.argmax(axis=1).tolist())]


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
        mass, order = mass.sort(descending=True, stable=True)
        ids, scores = _keep(_within(mass, params.top_p), ids[order], scores[order])
    if params.min_p > 0:
        ids, scores = _keep(scores >= scores.max() + math.log(params.min_p), ids, scores)
    if params.typical_p < 1:
        logprobs = scores.log_softmax(0)
        entropy = -(logprobs * logprobs.exp()).nansum()
        order = (logprobs + entropy).abs().argsort(stable=True)
        ids, scores = _keep(_within(logprobs[order].exp(), params.typical_p), ids[order], scores[order])
    return ids, scores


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


def read_logprobs(id: int, values: list[float], top_logprobs: int) -> Token:
    """`values` are the token's log-probability, some alternatives' ids, and then theirs. Keeps `top_logprobs`."""
    count = len(values) // 2
    alternatives = zip(map(int, values[1 : 1 + count]), values[1 + count :], strict=True)
    return Token(id, values[0], list(alternatives)[:top_logprobs])
