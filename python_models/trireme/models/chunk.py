"""What the scheduler asks a model to compute. No torch here."""

from msgspec import Struct


class Chunk(Struct, array_like=True):
    """Some of one sequence's tokens. A list of these tells every rank what to compute in a step."""

    tokens: list[int]
    start: int
    prompt_length: int
    blocks: list[int]
    samples: bool = False  # Whether the last token's logits are needed.
    targets: list[int] = []  # Prompt tokens to score: those that follow the first so many of `tokens`.
    adapter: int = 0
