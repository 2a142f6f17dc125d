"""The operations of a model with several residual streams. No torch here: see operations.py.

A token's streams lie side by side, as [tokens, streams * size].
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from trireme.kernels.operations import Operation, PairKernel

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class SumStreams(Operation[PairKernel]):
    """Takes the streams and a weight for each of their features. Gives the weighted sum of the streams."""

    streams: int
    size: int

    @property
    def output_width(self) -> int:
        return self.size


class SpreadKernel(Protocol):
    def __call__(self, x: Tensor, weights: Tensor | None = None, residual: Tensor | None = None, /) -> Tensor:
        """`x` is [tokens, size], and `weights` is [tokens, streams]. Absent weights are ones."""


@dataclass(frozen=True)
class SpreadOverStreams(Operation[SpreadKernel]):
    """Gives each stream scale * its weight * x + its residual."""

    streams: int
    size: int
    scale: float = 1.0

    @property
    def output_width(self) -> int:
        return self.streams * self.size


@dataclass(frozen=True)
class StreamGates(Operation[PairKernel]):
    """Takes a query and a key for each stream, and gives each stream a gate.

    With s = query . key / sqrt(size), the gate is sigmoid(sign(s) * sqrt(max(|s|, floor))).
    """

    streams: int
    size: int
    floor: float

    @property
    def output_width(self) -> int:
        return self.streams
