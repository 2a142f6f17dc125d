"""The form that every quantized matrix takes on its way from a checkpoint to the kernels."""

from dataclasses import dataclass, replace
from typing import Self

from torch import Tensor


@dataclass(frozen=True)
class Codes:
    """A weight is (code - zero) * scale, or book[code] * scale."""

    bits: int
    values: Tensor  # [outputs, inputs] uint8
    groups: Tensor  # [inputs] int64: each input's column in the scales and zeros.
    scales: Tensor  # [outputs, groups]
    zeros: Tensor | None = None  # Likewise. None is the middle of the range.
    book: Tensor | None = None  # [16] float32

    def columns(self, wanted: range) -> Self:
        own = slice(wanted.start, wanted.stop)
        return replace(self, values=self.values[:, own], groups=self.groups[own])

    def dequantized(self) -> Tensor:
        if self.book is not None:
            levels = self.book[self.values.int()]
        else:
            levels = self.values.float() - (1 << self.bits - 1 if self.zeros is None else self.zeros[:, self.groups])
        return levels * self.scales[:, self.groups]
