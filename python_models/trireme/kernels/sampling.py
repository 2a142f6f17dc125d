"""The operations by which a device samples a batch. Each takes a table with every row's settings."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Protocol

from torch import Tensor

from trireme.kernels.operations import Operation

# A table of token counts has, for each token, this much for each time in the answer, and 1 if it is in the prompt.
IN_ANSWER = 2


class Setting(IntEnum):
    """The columns of the settings, which are [rows, len(Setting)] float64."""

    INVERSE_TEMPERATURE = 0  # 0 is greedy.
    TOP_K = 1  # 0 is all.
    TOP_P = 2
    MIN_P_DISTANCE = 3  # -log(min_p), which may be infinite.
    TYPICAL_P = 4
    UNIFORM = 5  # The draw, between 0 and 1.
    REPETITION_PENALTY = 6
    PRESENCE_PENALTY = 7
    FREQUENCY_PENALTY = 8
    COUNTS_ROW = 9  # The row's own in the table of token counts, or -1 if it has no penalty.


class PenalizeKernel(Protocol):
    def __call__(self, logits: Tensor, settings: Tensor, counts: Tensor, drafts: Tensor | None, /) -> None:
        """Changes the logits in place. `counts` is [sequences, vocabulary] int32.

        `drafts` is [rows, most] int64, filled up with -1: tokens that count as the answer's for that row alone.
        """


class SampleKernel(Protocol):
    def __call__(self, logits: Tensor, settings: Tensor, /) -> tuple[Tensor, Tensor]:
        """Each row's token, and its highest logit. If that is not finite, the token is any of the vocabulary's."""


@dataclass(frozen=True)
class Penalize(Operation[PenalizeKernel]):
    """The repetition penalty, and then the presence and frequency penalties."""


@dataclass(frozen=True)
class Sample(Operation[SampleKernel]):
    """Applies top-k, top-p, min-p and typical-p in that order, and inverts the cumulative distribution of the rest.

    A filter keeps all tokens that tie with the last one that it needs.
    """
