"""Quantizes floating-point weights, with no calibration data.

Groups lie at fixed places in the whole matrix, so the result does not depend on how ranks share it out.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from trireme.checkpoint.quantized.codes import Codes
from trireme.checkpoint.quantized.settings import FP4, INT8, NF4, Scheme

# bitsandbytes' code books. The first is from the QLoRA paper (Dettmers et al., 2023).
_BOOKS = {
    NF4: torch.tensor([
        -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635,
        -0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725,
        0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
    ]),
    FP4: torch.tensor([sign * size / 12 for sign in (1, -1) for size in (0, 0.0625, 8, 12, 4, 6, 2, 3)]),
}  # fmt: skip
_SMALLEST_SCALE = 2**-24  # In float16.
_REFITS = 3
_SAMPLED_ROWS = 128


def quantize(weight: Tensor, rows: range, columns: range, scheme: Scheme) -> Codes:
    """Takes the whole matrix, as [outputs, inputs], and reads little more of it than these rows and columns."""
    size = scheme.group
    if scheme in _BOOKS:
        return _to_book(weight, rows, size, _BOOKS[scheme]).columns(columns)
    first = columns.start // size * size

    def grouped(which: slice) -> Tensor:
        part = weight[which, first : -(-columns.stop // size) * size].float()
        return F.pad(part, (0, -part.shape[1] % size)).contiguous().view(len(part), -1, size)

    groups, sample = grouped(slice(rows.start, rows.stop)), slice(None, None, -(-len(weight) // _SAMPLED_ROWS))
    values, scales, zeros = _symmetric(groups) if scheme == INT8 else _fitted(groups, _importance(grouped(sample)))
    values = values.byte().flatten(1)
    codes = Codes(scheme.bits, values, torch.arange(values.shape[1]) // size, scales, zeros)
    return codes.columns(range(columns.start - first, columns.stop - first))


def _symmetric(groups: Tensor) -> tuple[Tensor, Tensor, None]:
    scales = (groups.abs().amax(-1) / 127 + _SMALLEST_SCALE).half()
    return (groups / scales[..., None]).round_().clamp_(-127, 127).add_(128), scales, None


def _importance(sample: Tensor) -> Tensor:
    """Each input's share of its group. Training leaves small weights on large inputs, where errors cost the most."""
    power = sample.square().mean(0).bfloat16().float() + 1e-30
    importance = (power.mean(-1, keepdim=True) / power).clamp(max=16)
    return importance / importance.sum(-1, keepdim=True)


def _fitted(groups: Tensor, importance: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Starts from each group's range, then takes turns at rounding and at fitting scale and zero by least squares."""

    def rounded(scales: Tensor, zeros: Tensor) -> Tensor:
        return torch.addcdiv(zeros, groups, scales).round_().clamp_(0, 15)

    low, high = groups.amin(-1, keepdim=True).clamp(max=0), groups.amax(-1, keepdim=True).clamp(min=0)
    scales = (high - low) / 15 + _SMALLEST_SCALE
    zeros, mean = -low / scales, (groups * importance).sum(-1, keepdim=True)
    for _ in range(_REFITS):
        codes = rounded(scales, zeros)
        codes -= (middle := (codes * importance).sum(-1, keepdim=True))
        weighted = codes * importance
        slope = (weighted * groups).sum(-1, keepdim=True) / (weighted * codes).sum(-1, keepdim=True)
        sound = (slope > scales / 2) & (slope < scales * 2)  # Not so where all codes are equal.
        scales, zeros = slope.where(sound, scales), (middle - mean / slope).where(sound, zeros)
    scales, zeros = scales.clamp(min=_SMALLEST_SCALE).half(), zeros.half()
    return rounded(scales.float(), zeros.float()), scales[..., 0], zeros[..., 0]


def _to_book(weight: Tensor, rows: range, size: int, book: Tensor) -> Codes:
    """As bitsandbytes does it: in blocks that run on from one row into the next."""
    inputs = weight.shape[1]
    start, stop = rows.start * inputs // size * size, -(-rows.stop * inputs // size) * size
    flat = weight[start // inputs : -(-stop // inputs)].float().flatten()[start % inputs :][: stop - start]
    blocks = F.pad(flat, (0, stop - start - len(flat))).view(-1, size)
    scales, (levels, order) = blocks.abs().amax(1), book.sort()
    nearest = torch.bucketize(blocks * (1 / scales.clamp(min=1e-38))[:, None], (levels[1:] + levels[:-1]) / 2)
    return from_blocks(order.byte()[nearest].flatten(), scales, size, rows, inputs, book)


def from_blocks(values: Tensor, scales: Tensor, size: int, rows: range, inputs: int, book: Tensor) -> Codes:
    """Both begin with the block that the first row begins in. A group is as long as is sure to lie in one block."""
    skipped, group = rows.start * inputs % size, math.gcd(inputs, size)
    starts = torch.arange(skipped, skipped + len(rows) * inputs, group).view(len(rows), -1)
    values = values[skipped : skipped + len(rows) * inputs].view(len(rows), -1)
    return Codes(4, values, torch.arange(inputs) // group, scales[starts // size], book=book)
