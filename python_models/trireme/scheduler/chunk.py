"""What the scheduler asks a model to compute. No torch here."""

from dataclasses import dataclass, field


@dataclass
class Chunk:
    """Some of one sequence's tokens. A list of these tells every rank what to compute in a step."""

    tokens: list[int]  # The last may be -1 - n, for the nth id that the step before drew, and the host has yet to see.
    start: int
    prompt_length: int
    blocks: list[int]
    samples: int = 0  # How many of the last tokens' logits are needed.
    # Prompt tokens to score: those that follow the first so many of `tokens`.
    targets: list[int] = field(default_factory=list)
    adapter: int = 0
    alternatives: int = 0  # For each target.
