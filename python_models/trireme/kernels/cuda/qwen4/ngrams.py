"""The embedding of hashed n-grams, in the Triton language."""

import triton
import triton.language as tl
from torch import Tensor

from trireme.kernels.reference import ngrams as reference


@triton.jit
def _embed_ngrams(
    context: tl.tensor, values: tl.tensor, levels: tl.tensor, scales: tl.tensor, multipliers: tl.tensor,
    sizes: tl.tensor, offsets: tl.tensor, y: tl.tensor, rows: tl.tensor, SEPARATOR: tl.constexpr, LENGTH: tl.constexpr,
    HEADS: tl.constexpr, SIZE: tl.constexpr, GROUP_SIZE: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """One head of one token. LENGTH is that of the longest n-gram."""
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    ids = context + token * LENGTH
    own_length = 2 + head // (HEADS // (LENGTH - 1))
    hashed = (tl.load(ids).to(tl.int64) + SEPARATOR) * tl.load(multipliers)
    reached = head >= 0
    for back in tl.static_range(1, LENGTH):
        earlier = tl.load(ids + back).to(tl.int64)
        reached = reached & (earlier != 0)
        term = (tl.where(reached, earlier, 0) + SEPARATOR) * tl.load(multipliers + back)
        hashed = tl.where(back < own_length, hashed ^ term, hashed)
    size = tl.load(sizes + head)
    row = tl.load(offsets + head) + (hashed % size + size) % size  # Here a remainder may be negative, as in C.

    d = tl.arange(0, WIDTH)
    held = (row >= 0) & (row < rows) & (d < SIZE)
    numbers = tl.load(values + row * SIZE + d, mask=held, other=0)
    if levels is not None:
        GROUPS: tl.constexpr = (SIZE + GROUP_SIZE - 1) // GROUP_SIZE
        scale = tl.load(scales + row * GROUPS + d // GROUP_SIZE, mask=held, other=0.0)
        numbers = tl.load(levels + numbers.to(tl.int32), mask=held, other=0.0) * scale
    tl.store(y + (token * HEADS + head) * SIZE + d, numbers, mask=d < SIZE)


class NGramEmbedding(reference.NGramEmbedding):
    def __call__(self, context: Tensor, residual: Tensor | None = None, /) -> Tensor:
        table = self.table
        rows, size = table.values.shape
        tokens, length = context.shape
        heads = len(self.sizes)
        y = context.new_empty((tokens, heads * size), dtype=self.dtype)
        _embed_ngrams[tokens, heads](
            context, table.values, table.levels, table.scales, self.multipliers, self.sizes, self.offsets, y, rows,
            SEPARATOR=self.separator, LENGTH=length, HEADS=heads, SIZE=size, GROUP_SIZE=table.group_size,
            WIDTH=triton.next_power_of_2(size), num_warps=1,
        )  # fmt: skip
        return y
