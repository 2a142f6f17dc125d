"""The embedding of hashed n-grams. No torch here: see operations.py."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from trireme.kernels.operations import Operation, RowKernel

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Table:
    """Rows that are only ever looked up. They are too many to copy, so they are loaded onto the kernels' device.

    If it is quantized, a number is levels[its code] * the scale of its group.
    """

    values: Tensor  # [rows, width], in the kernels' dtype, or uint8 codes.
    levels: Tensor | None = None  # [256] float32
    scales: Tensor | None = None  # [rows, groups] float32
    group_size: int = 0


@dataclass(frozen=True)
class NGramEmbedding(Operation[RowKernel]):
    """Gives a row of the table for each head. The first heads are for bigrams, as many for trigrams, and so on up to n.

    A head's row is offset + hash % size. The hash is the XOR of each of the n-gram's ids times its multiplier.
    An n-gram does not reach back past a separator: the tokens before one count as separators too.

    It takes [tokens, n] float32: each token's id and then those before it, all less the separator's. It takes no
    residual.
    """

    table: Table  # This rank's rows. Any other row gives zeros.
    first_row: int
    multipliers: Tensor  # [n] int64
    sizes: Tensor  # [heads] int64, above zero
    offsets: Tensor  # [heads] int64
    separator: int

    @property
    def output_width(self) -> int:
        return len(self.sizes) * self.table.values.shape[1]
