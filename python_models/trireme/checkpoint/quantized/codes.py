"""The common form of a quantized matrix, between a checkpoint's format and the kernels' layout."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

if TYPE_CHECKING:  # The stored formats import this module, and `trireme check` imports them without torch.
    from torch import Tensor


@dataclass(frozen=True)
class Codes:
    """Unpacked integer codes with their scales. A weight is (code - zero) * scale, or book[code] * scale."""

    bits: int
    values: Tensor  # [outputs, inputs] uint8, one code in each.
    groups: Tensor  # [inputs] int64: each input's column in the scales and zeros.
    scales: Tensor  # [outputs, groups]
    zeros: Tensor | None = None  # [outputs, groups]. None is symmetric: the middle of the codes' range.
    book: Tensor | None = None  # [16] float32: the code book of NF4 or FP4.

    def rows(self, wanted: range) -> Self:
        """The codes of these outputs."""
        own = as_slice(wanted)
        zeros = None if self.zeros is None else self.zeros[own]
        return replace(self, values=self.values[own], scales=self.scales[own], zeros=zeros)

    def columns(self, wanted: range) -> Self:
        """The codes of these inputs."""
        own = as_slice(wanted)
        return replace(self, values=self.values[:, own], groups=self.groups[own])

    def dequantized(self) -> Tensor:
        """The weights in float32, as [outputs, inputs]."""
        if self.book is not None:
            levels = self.book[self.values.int()]
        elif self.zeros is not None:
            levels = self.values.float() - self.zeros[:, self.groups]
        else:
            levels = self.values.float() - 2 ** (self.bits - 1)
        return levels * self.scales[:, self.groups]


def as_slice(numbers: range) -> slice:
    return slice(numbers.start, numbers.stop, numbers.step)


def span(numbers: range) -> range:
    """Every number from the first of these to the last, with a step of 1."""
    return range(numbers[0], numbers[-1] + 1) if numbers else range(numbers.start, numbers.start)


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)
