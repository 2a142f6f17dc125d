"""The one layout of quantized matrices in memory, in 4, 5, 6 or 8 bits.

Inputs are taken in runs of 32. A run is one span, or two spans of 16 where groups are that short, and each span lies
within one group. Where a checkpoint's groups are scattered (act-order), of other sizes, or cut by a rank's share,
`columns` sorts the inputs by group and pads each group to whole spans.

A run of 8-bit codes is their 32 bytes. Any other begins with the codes' low four bits: byte j has code j, and code
j + 16 above it. Then come the high bits, in one word of four bytes for 5 bits and in two for 6. A word's byte b has
those of the codes b, b + 4, b + 8 and so on, from its low end.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from trireme.checkpoint.quantized.codes import BY_OUTPUT, Codes, ceil_div, tensor_rows

RUN = 32


@dataclass(frozen=True)
class Packed:
    """A quantized [outputs, inputs] matrix. A field that Codes has too means the same."""

    bits: int
    inputs: int
    codes: Tensor  # [outputs, runs * 4 * bits] uint8
    run_groups: Tensor  # [runs, spans in a run] int32: each span's group.
    columns: Tensor | None  # [runs * RUN] int32: each place's input, or `inputs` for padding. None is in order.
    book: Tensor | None
    float_type: torch.dtype | None
    scales: Tensor
    zeros: Tensor | None = None
    minimums: Tensor | None = None
    super_groups: Tensor | None = None  # int32
    super_scales: Tensor | None = None
    super_minimums: Tensor | None = None
    factors: Tensor | None = None  # [inputs] float32, which the inputs are first multiplied by.

    @classmethod
    def of(cls, codes: Codes, spare_inputs: int = 0) -> Self:
        """Packs a matrix's codes. The result takes, and ignores, `spare_inputs` further inputs."""
        count = len(codes.groups)
        used, groups, sizes = codes.groups.unique(return_inverse=True, return_counts=True)
        span = RUN // 2 if len(used) > 1 and int(sizes.max()) <= RUN // 2 else RUN
        spans = (sizes + span - 1) // span  # For each group.
        runs = ceil_div(int(spans.sum()) * span, RUN)
        span_groups = torch.arange(len(used), dtype=torch.int32).repeat_interleave(spans)
        span_groups = F.pad(span_groups, (0, runs * RUN // span - len(span_groups)))

        order = groups.argsort(stable=True)
        padding = spans * span - sizes
        places = torch.arange(count) + (padding.cumsum(0) - padding)[groups[order]]
        columns = torch.full((runs * RUN,), count + spare_inputs, dtype=torch.int32)
        columns[places] = order.int()
        in_order = not spare_inputs and torch.equal(columns[:count], torch.arange(count, dtype=torch.int32))
        values = codes.values if in_order else codes.values.index_select(1, columns.clamp(max=count - 1))
        return cls(
            bits=codes.bits,
            inputs=count + spare_inputs,
            codes=_pack_runs(F.pad(values, (0, len(columns) - values.shape[1])), codes.bits),
            run_groups=span_groups.view(runs, -1),
            columns=None if in_order else columns,
            book=None if codes.book is None else codes.book.clone(),
            float_type=codes.float_type,
            **_scales_of(codes, used),
        )

    @classmethod
    def stack(cls, parts: Sequence[Self]) -> Self:
        """Joins the rows of matrices that are all `alike`."""
        first = parts[0]
        fields = [field for field in ("codes", *BY_OUTPUT) if field != "zeros" and getattr(first, field) is not None]
        joined: dict[str, Any] = {field: torch.cat([getattr(part, field) for part in parts]) for field in fields}
        middle = 1 << first.bits - 1
        zeros = None
        if any(part.zeros is not None and bool((part.zeros != middle).any()) for part in parts):
            zeros = torch.cat([torch.full_like(p.scales, middle) if p.zeros is None else p.zeros for p in parts])
        return replace(first, zeros=zeros, **joined)

    def __len__(self) -> int:
        return len(self.codes)

    def alike(self, other: Self) -> bool:
        """Whether both have the same kinds of codes and of scales, and the same grouping of inputs."""
        fields = ("run_groups", "columns", "book", "super_groups")
        pairs = ((getattr(self, field), getattr(other, field)) for field in fields)
        return self._kind() == other._kind() and all(a is b if a is None or b is None else a.equal(b) for a, b in pairs)

    def _kind(self) -> tuple[object, ...]:
        byte_scales = self.scales.dtype if self.scales.element_size() == 1 else None  # Wider ones can be promoted.
        return self.bits, self.float_type, byte_scales, self.minimums is None, self.super_minimums is None

    def to(self, device: torch.device) -> Self:
        return replace(self, **{k: v.to(device).contiguous() for k, v in vars(self).items() if isinstance(v, Tensor)})  # type: ignore[arg-type]

    def rows(self, index: Tensor | slice) -> Tensor:
        """Dequantizes these rows, as [rows, inputs] float32."""
        weights = Codes(
            bits=self.bits,
            values=_unpack_runs(self.codes[index], self.bits),
            groups=self.run_groups[..., None].expand(-1, -1, RUN // self.run_groups.shape[1]).flatten(),
            book=self.book,
            float_type=self.float_type,
            super_groups=self.super_groups,
            **tensor_rows(self, BY_OUTPUT, index),
        ).dequantized()
        if self.columns is not None:
            weights = weights.new_zeros(len(weights), self.inputs + 1).index_copy_(1, self.columns.long(), weights)
        return weights[:, : self.inputs] if self.factors is None else weights[:, : self.inputs] * self.factors


def _scales_of(codes: Codes, groups: Tensor) -> dict[str, Any]:
    """Copies all that belongs to these groups, by its field."""

    def copied(fields: Sequence[str], wanted: Tensor) -> dict[str, Tensor]:
        return {field: tensor[:, wanted] for field in fields if (tensor := getattr(codes, field)) is not None}

    scales = copied(("scales", "zeros", "minimums"), groups)
    if codes.super_groups is None:
        return scales
    used, super_groups = codes.super_groups[groups].unique(return_inverse=True)
    return scales | copied(("super_scales", "super_minimums"), used) | {"super_groups": super_groups.int()}


def _pack_runs(values: Tensor, bits: int) -> Tensor:
    """From uint8 [rows, runs * RUN] to [rows, runs * 4 * bits]."""
    if bits == 8:
        return values.contiguous()
    runs: Tensor = values.unflatten(1, (-1, RUN))
    nibbles = runs.contiguous().view(torch.int64) & 0x0F0F0F0F0F0F0F0F  # Eight codes at a time.
    first, second = nibbles.chunk(2, dim=2)
    low = (first | second << 4).view(torch.uint8)
    if bits == 4:
        return low.flatten(1).contiguous()
    extra = bits - 4
    high = (runs >> 4).unflatten(2, (extra, -1, 4)) << _high_shifts(extra, values.device)  # [.., word, quad, byte]
    return torch.cat([low, high.sum(3, dtype=torch.uint8).flatten(2)], dim=2).flatten(1)


def _unpack_runs(data: Tensor, bits: int) -> Tensor:
    if bits == 8:
        return data
    runs = data.unflatten(1, (-1, 4 * bits))
    values = torch.cat([runs[..., : RUN // 2] & 15, runs[..., : RUN // 2] >> 4], dim=2)
    if extra := bits - 4:
        high = runs[..., RUN // 2 :].unflatten(2, (extra, 1, 4)) >> _high_shifts(extra, data.device)
        values |= (high & (1 << extra) - 1).flatten(2) << 4
    return values.flatten(1)


def _high_shifts(extra: int, device: torch.device) -> Tensor:
    """Where in a byte each code's `extra` high bits lie, as a column."""
    return torch.arange(0, 8, extra, dtype=torch.uint8, device=device)[:, None]
