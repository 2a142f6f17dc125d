"""A request's state inside the engine."""

import time
from collections.abc import Iterable, Set
from dataclasses import dataclass

from trireme.config.images import PromptImage
from trireme.config.request import Request
from trireme.sampling.context import SamplingContext
from trireme.sampling.grammar import Grammar
from trireme.sampling.ngram import NgramProposer
from trireme.scheduler.chunk import Chunk
from trireme.scheduler.images import SequenceImages
from trireme.text.answer import Token


@dataclass(frozen=True)
class SequenceRules:
    """How a model takes its tokens. By default it takes them in any chunks, and never needs them again."""

    # For an encoder-decoder: the prompt goes through the encoder in one piece, and this token starts the answer.
    decoder_start: int | None = None
    recompute_after: int = 0  # The whole sequence is computed again when it grows past this length.
    keys_depend_on_length: bool = False  # As with dynamic rope, so that equal prefixes can have different keys.

    @property
    def shareable(self) -> bool:
        """Whether sequences with the same first tokens get the same keys and values for them."""
        return not self.keys_depend_on_length and not self.recompute_after

    @property
    def reversible(self) -> bool:
        """Whether draft tokens can be computed and then taken back."""
        return not self.recompute_after


class Sequence:
    def __init__(
        self, id: str, request: Request, rules: SequenceRules, generated: Iterable[int] = (), adapter: int = 0
    ) -> None:
        self.id = id
        self.request = request
        self.adapter = adapter  # Its number among the loaded ones.
        self._rules = rules

        self.tokens = request.prompt + ([] if rules.decoder_start is None else [rules.decoder_start])
        self.given = len(self.tokens)  # The answer begins after so many.
        self.tokens += generated
        max_tokens = request.params.max_tokens
        self.max_length = None if max_tokens is None else self.given + max_tokens  # Of `tokens`, at its end.
        # How many tokens transformers would have met in its first forward pass. Some ropes depend on it.
        self.prompt_length = len(self.tokens) if rules.recompute_after else len(request.prompt)
        self.computed = 0  # How many of the tokens are in the cache.
        self.cached_tokens = 0  # How many it got from the prefix cache, without ever computing them.
        self._furthest = 0  # The most that it has had in the cache. A preemption does not lower this.
        self.encoder_length = 0 if rules.decoder_start is None else len(request.prompt)
        # A prompt that is to be scored must be computed whole.
        shares = rules.shareable and not request.params.return_prompt_log_probs
        self.prefix_salt = request.params.adapter_id if shares else None
        self.prefix_marks = _marks_of(request.images)
        self.images: SequenceImages | None = None  # The engine's encoder sets it, if the prompt has any.

        self._context = SamplingContext(request, self.tokens, 0)
        self.proposer = NgramProposer()
        self.draft_tokens: list[int] = []  # This step computes these too, in case they come next.
        self.grammar: Grammar | None = None
        self.is_watched = False  # Whether a grammar or a stop string must see each of its tokens.
        self.ending_ids: Set[int] = frozenset()  # The tokens that end it.
        # Its last chunk, if that was of one token and the next can be the same object with the next token in it.
        self.decode_chunk: Chunk | None = None
        self.row = 0  # Its place among the last step's sequences, before they were sorted by adapter.
        self.prompt_logprobs: list[Token] = []
        self.arrived = time.monotonic()
        self.first_scheduled: float | None = None

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.given

    @property
    def uncomputed(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def is_masked(self) -> bool:
        """Whether a grammar restricts its next token. Draft tokens are sampled without a mask."""
        return self.grammar is not None and not self.grammar.is_free

    @property
    def smallest_chunk(self) -> int:
        """An encoder's input cannot be split."""
        return self.given if self.encoder_length and not self.computed else 1

    def sampling_context(self) -> SamplingContext:
        """For its next token. It is the same object at every step."""
        context = self._context
        context.generated = len(self.tokens) - self.given
        if self.encoder_length:
            context.history = self.tokens[self.encoder_length :]
        if self.grammar:
            context.grammar = self.grammar if self.is_masked else None
        return context

    def sampling_contexts(self) -> list[SamplingContext]:
        """One for the next token, and one for the token after each draft token, as if that were accepted."""
        first = self.sampling_context()
        return [first] + [
            SamplingContext(self.request, first.history, first.generated + count, drafts=self.draft_tokens[:count])
            for count in range(1, len(self.draft_tokens) + 1)
        ]

    def advance(self, count: int) -> None:
        """Counts its next so many tokens as computed. Any that it skipped to get there came from the prefix cache."""
        self.cached_tokens += max(self.computed - self._furthest, 0)
        self.computed += count
        self._furthest = max(self._furthest, self.computed)

    def append(self, token: int) -> None:
        if self._rules.recompute_after:
            self.prompt_length = len(self.tokens) + 1
            if len(self.tokens) == self._rules.recompute_after:
                self.computed = 0
        self.tokens.append(token)


def _marks_of(images: Iterable[PromptImage]) -> dict[int, bytes]:
    """All images have the same tokens, so the prefix cache must be told what is behind them."""
    return {image.start: image.digest + repr((image.runs, image.columns)).encode() for image in images}
