"""The one layout of quantized matrices in memory, in 4 or 8 bits.

Inputs are taken in runs of 32 that lie within one group. Where a checkpoint's groups are scattered (act-order),
short, or cut by a rank's share, `columns` sorts the inputs by group and pads each group to whole runs.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from trireme.checkpoint.quantized.codes import Codes

RUN = 32


@dataclass(frozen=True)
class Packed:
    """A quantized [outputs, inputs] matrix."""

    bits: int
    inputs: int
    codes: Tensor  # [outputs, runs * 4 * bits] uint8. In 4 bits, a run's byte j has code j, and j + 16 above it.
    scales: Tensor  # [outputs, groups]
    zeros: Tensor | None  # Likewise. None is the middle of the range.
    run_groups: Tensor  # [runs] int32
    columns: Tensor | None  # [runs * RUN] int32: each place's input, or `inputs` for padding. None is in order.
    book: Tensor | None  # [16] float32
    factors: Tensor | None = None  # [inputs] float32, which the inputs are first multiplied by.

    @classmethod
    def of(cls, codes: Codes, spare_inputs: int = 0) -> Self:
        """Packs a matrix's codes. The result takes, and ignores, `spare_inputs` further inputs."""
        count = len(codes.groups)
        used, groups, sizes = codes.groups.unique(return_inverse=True, return_counts=True)
        runs = (sizes + RUN - 1) // RUN  # For each group.
        order = groups.argsort(stable=True)
        padding = runs * RUN - sizes
        places = torch.arange(count) + (padding.cumsum(0) - padding)[groups[order]]
        columns = torch.full((int(runs.sum()) * RUN,), count + spare_inputs, dtype=torch.int32)
        columns[places] = order.int()
        in_order = not spare_inputs and torch.equal(columns[:count], torch.arange(count, dtype=torch.int32))
        values = codes.values if in_order else codes.values.index_select(1, columns.clamp(max=count - 1))
        values = F.pad(values, (0, len(columns) - values.shape[1])).unflatten(1, (-1, 2, RUN // 2))
        return cls(
            bits=codes.bits,
            inputs=count + spare_inputs,
            codes=(values if codes.bits == 8 else values[:, :, 0] | values[:, :, 1] << 4).flatten(1).contiguous(),
            scales=codes.scales[:, used],
            zeros=None if codes.zeros is None else codes.zeros[:, used],
            run_groups=torch.arange(len(used), dtype=torch.int32).repeat_interleave(runs),
            columns=None if in_order else columns,
            book=None if codes.book is None else codes.book.clone(),
        )

    @classmethod
    def stack(cls, parts: Sequence[Self]) -> Self:
        """Joins the rows of matrices that are all `alike`."""
        middle = 1 << parts[0].bits - 1
        zeros = torch.cat([torch.full_like(p.scales, middle) if p.zeros is None else p.zeros for p in parts])
        codes = torch.cat([part.codes for part in parts])
        scales = torch.cat([part.scales for part in parts])
        return replace(parts[0], codes=codes, scales=scales, zeros=None if bool((zeros == middle).all()) else zeros)

    def __len__(self) -> int:
        return len(self.codes)

    def alike(self, other: Self) -> bool:
        """Whether both have the same bits, grouping of inputs and code book."""
        pairs = zip(
            (self.run_groups, self.columns, self.book), (other.run_groups, other.columns, other.book), strict=True
        )
        return self.bits == other.bits and all(a is b if a is None or b is None else a.equal(b) for a, b in pairs)

    def to(self, device: torch.device) -> Self:
        return replace(self, **{k: v.to(device).contiguous() for k, v in vars(self).items() if isinstance(v, Tensor)})  # type: ignore[arg-type]

    def rows(self, index: Tensor | slice) -> Tensor:
        """Dequantizes these rows, as [rows, inputs] float32."""
        values = self.codes[index]
        if self.bits == 4:
            values = values.unflatten(1, (-1, RUN // 2))
            values = torch.cat([values & 15, values >> 4], dim=2).flatten(1)
        zeros = None if self.zeros is None else self.zeros[index]
        groups = self.run_groups[:, None].expand(-1, RUN).flatten()
        weights = Codes(self.bits, values, groups, self.scales[index], zeros, self.book).dequantized()
        if self.columns is not None:
            weights = weights.new_zeros(len(weights), self.inputs + 1).index_copy_(1, self.columns.long(), weights)
        return weights[:, : self.inputs] if self.factors is None else weights[:, : self.inputs] * self.factors
