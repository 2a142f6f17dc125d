"""The embedding of hashed n-grams, in plain torch."""

from itertools import accumulate

import torch
from torch import Tensor

from trireme.kernels import ngrams as ops
from trireme.kernels.interface import Kernels


class NGramEmbedding:
    def __init__(self, operation: ops.NGramEmbedding, kernels: Kernels) -> None:
        self.table = operation.table
        self.separator = operation.separator
        self.dtype = kernels.activations
        self.multipliers = operation.multipliers.to(kernels.device)
        self.sizes = operation.sizes.to(kernels.device)
        self.offsets = (operation.offsets - operation.first_row).to(kernels.device)

    def __call__(self, context: Tensor, residual: Tensor | None = None, /) -> Tensor:
        own, earlier = context.long().tensor_split([1], dim=1)
        reached = (earlier != 0).cumprod(1)
        ids = torch.cat([own, earlier * reached], dim=1) + self.separator
        _, *hashes = accumulate((ids * self.multipliers).unbind(1), torch.bitwise_xor)
        by_head = torch.stack(hashes, dim=1).repeat_interleave(len(self.sizes) // len(hashes), dim=1)
        rows = by_head % self.sizes + self.offsets
        held = rows.clamp(0, len(self.table.values) - 1)
        return self._look_up(held).masked_fill((held != rows)[:, :, None], 0).flatten(1).to(self.dtype)

    def _look_up(self, rows: Tensor) -> Tensor:
        table = self.table
        values = table.values[rows]
        if table.levels is None or table.scales is None:
            return values
        groups = torch.arange(values.shape[-1], device=rows.device) // table.group_size
        return table.levels[values.long()] * table.scales[rows][..., groups]
