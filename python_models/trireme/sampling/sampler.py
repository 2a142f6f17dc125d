"""Picks each sequence's next token. Penalties and filters follow transformers' definitions and order."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Set
from dataclasses import dataclass

from torch import Tensor

from trireme.config.request import SamplingParams, pack_tokens
from trireme.sampling import penalties
from trireme.sampling.context import SamplingContext
from trireme.text.answer import Token


@dataclass(slots=True)
class ModelOutput:
    """What a forward pass hands to the sampler."""

    logits: Tensor  # [samples, vocabulary]. The next step may overwrite them.
    # For each prompt token that is scored, end to end: its log-probability, its alternatives' ids, and then theirs.
    prompt_scores: Tensor | None = None


@dataclass(slots=True)
class Sampled:
    """A step's tokens, which may still be on the device."""

    ids: Tensor | None  # For a next step that is queued before they are read.
    # Waits for each row's token, which is None if the row had no finite logit, and for the prompt scores.
    read: Callable[[], tuple[list[Token | None], list[float]]]


class Sampler(ABC):
    is_on_host = True  # If so, the model runs on the CPU too.

    def __init__(self, eos_ids: Set[int]) -> None:
        self._eos_ids = eos_ids

    def ending_ids(self, params: SamplingParams) -> Set[int]:
        return self._eos_ids if params.end_id < 0 else self._eos_ids | {params.end_id}

    @abstractmethod
    def sample(self, output: ModelOutput, contexts: list[SamplingContext]) -> Sampled:
        """Takes a context for each row of the logits, and overwrites them."""

    def _ban(self, logits: Tensor, contexts: list[SamplingContext]) -> None:
        """Rules out what bad words and min_tokens forbid."""
        banned = {
            row: self._banned(context)
            for row, context in enumerate(contexts)
            if context.request.banned or context.generated < context.request.params.min_tokens
        }
        penalties.ban_tokens(logits, banned)

    def _banned(self, context: SamplingContext) -> list[int]:
        """The tokens that would complete a bad word, and the ending ones until there are min_tokens."""
        request = context.request
        recent = pack_tokens(context.last(max(map(len, request.banned), default=1) - 1))
        banned = [last for earlier, last in request.banned_endings if recent.endswith(earlier)]
        if context.generated < request.params.min_tokens:
            banned += self.ending_ids(request.params)
            banned += request.params.stop_token_ids
        return banned


def read_logprobs(id: int, values: list[float], top_logprobs: int) -> Token:
    """`values` are the token's log-probability, some alternatives' ids, and then theirs. Keeps `top_logprobs`."""
    count = len(values) // 2
    alternatives = zip(map(int, values[1 : 1 + count]), values[1 + count :], strict=True)
    return Token(id, values[0], list(alternatives)[:top_logprobs])
