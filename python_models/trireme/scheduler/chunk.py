"""What the scheduler asks a model to compute."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from trireme.config.images import Run
from trireme.kvcache.manager import SavedState

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(slots=True)
class ChunkImages:
    """The tokens of a chunk that are images'."""

    runs: list[Run]  # By their positions in the sequence.
    positions: list[int]  # For a rope with three axes: each of the chunk's tokens' three.
    features: list[Tensor]  # For each run. Only rank 0 has them.


@dataclass(slots=True)
class Chunk:
    """Consecutive tokens of one sequence. A list of these tells every rank what to compute in a step.

    It is valid only while that step is being run: a decoding sequence's is used again for the next.
    """

    # The last token may not have reached the host yet. It is then -1 - n, for the nth that the last step sampled.
    tokens: list[int]
    start: int  # The position of the first.
    prompt_length: int
    block_tables: list[list[int]]  # One for each cache group.
    samples: int = 0  # How many of the last tokens' logits are needed.
    targets: Sequence[int] = ()  # Prompt tokens to score: targets[i] follows tokens[i].
    adapter: int = 0
    top_logprobs: int = 0  # Alternatives to report for each target.
    # If there are none, each recurrent state is saved after the last token, to the block that it was read from.
    saved_states: Sequence[SavedState] = ()
    images: ChunkImages | None = None
    rope_shift: int = 0  # Added to the tokens' positions for the rope. See SequenceImages.
