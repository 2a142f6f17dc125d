"""What a sampler knows of the sequence behind one row of logits. No torch here."""

from dataclasses import dataclass, field

from trireme.config.request import Request
from trireme.sampling.grammar import Grammar


@dataclass(slots=True, eq=False)
class SamplingContext:
    """A sequence's next token has the same context at every step, so a sampler may keep state for it.

    A row after draft tokens has a context of its own, and follows that of the next token.
    """

    request: Request
    history: list[int]  # The sequence's tokens, which only grow. An encoder's input is not among them.
    generated: int  # How many of the last of those and of the drafts are the answer's.
    grammar: Grammar | None = None
    drafts: list[int] = field(default_factory=list)  # They come between the history and the token to sample.

    def last(self, count: int) -> list[int]:
        """So many of the tokens before the one to sample, or all if there are fewer."""
        return (self.history[-count:] + self.drafts)[-count:] if count else []
