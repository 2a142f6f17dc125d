"""What a sampler knows of the sequence behind one row of logits. No torch here."""

from dataclasses import dataclass

from trireme.config.request import Request
from trireme.sampling.grammar import Grammar


@dataclass(slots=True)
class SamplingContext:
    request: Request
    history: list[int]  # The tokens before the one to sample. An encoder's input is not among them.
    generated: int  # How many of the last of those are the answer's.
    grammar: Grammar | None = None
