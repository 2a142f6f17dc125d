"""The common form of a quantized matrix, between a checkpoint's format and the kernels' layout."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

if TYPE_CHECKING:  # The stored formats import this module, and `trireme check` imports them without torch.
    from torch import Tensor, dtype

# Beside the codes themselves, the fields that have a row for each output.
BY_OUTPUT = ("scales", "zeros", "minimums", "super_scales", "super_minimums")


@dataclass(frozen=True)
class Codes:
    """Unpacked codes with their scales. A weight is level * scale - minimum.

    A code's level is code - zero, or book[code], or its value as an 8-bit float. Scales are floats, or one byte each:
    int8, float8_e4m3fn or float8_e8m0fnu. Zeros and minimums have the scales' dtype.
    """

    bits: int  # 4, 5, 6 or 8.
    values: Tensor  # [outputs, inputs] uint8, one code in each.
    groups: Tensor  # [inputs] int64: each input's column in the scales, zeros and minimums.
    scales: Tensor  # [outputs, groups]
    zeros: Tensor | None = None  # [outputs, groups]. None is the middle of the codes' range, or 0 with minimums.
    book: Tensor | None = None  # [16] float32: the code book of NF4 or FP4.
    float_type: dtype | None = None  # float8_e4m3fn or float8_e5m2, if the codes are such floats.
    minimums: Tensor | None = None  # [outputs, groups], for integer codes without zeros.
    # A second level of scales, as in GGUF's super-blocks. They multiply the scales and the minimums of their groups.
    super_groups: Tensor | None = None  # [groups] int64: each group's column in the next two.
    super_scales: Tensor | None = None  # [outputs, super-groups] float32
    super_minimums: Tensor | None = None  # Likewise.

    def rows(self, wanted: range) -> Self:
        """The codes of these outputs."""
        return replace(self, **tensor_rows(self, ("values", *BY_OUTPUT), as_slice(wanted)))

    def columns(self, wanted: range) -> Self:
        """The codes of these inputs."""
        own = as_slice(wanted)
        return replace(self, values=self.values[:, own], groups=self.groups[own])

    def dequantized(self) -> Tensor:
        """The weights in float32, as [outputs, inputs]."""
        if self.book is not None:
            levels = self.book[self.values.int()]
        elif self.float_type is not None:
            levels = self.values.view(self.float_type).float()
        elif self.zeros is not None:
            levels = self.values.float() - self.zeros[:, self.groups]
        else:
            levels = self.values.float() - (2 ** (self.bits - 1) if self.minimums is None else 0)
        weights = levels * self._by_input(self.scales, self.super_scales)
        return weights if self.minimums is None else weights - self._by_input(self.minimums, self.super_minimums)

    def _by_input(self, by_group: Tensor, by_super_group: Tensor | None) -> Tensor:
        by_group = by_group.float()
        if by_super_group is not None:
            by_group = by_group * by_super_group[:, self.super_groups]
        return by_group[:, self.groups]


def tensor_rows(owner: object, fields: Sequence[str], index: Tensor | slice) -> dict[str, Any]:
    """These rows of each of the owner's tensors that is not None, by its field."""
    return {field: tensor[index] for field in fields if (tensor := getattr(owner, field)) is not None}


def as_slice(numbers: range) -> slice:
    return slice(numbers.start, numbers.stop, numbers.step)


def span(numbers: range) -> range:
    """Every number from the first of these to the last, with a step of 1."""
    return range(numbers[0], numbers[-1] + 1) if numbers else range(numbers.start, numbers.start)


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)
