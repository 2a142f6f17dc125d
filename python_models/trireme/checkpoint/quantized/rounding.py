"""Quantizes floating-point weights while they load, with no calibration data.

Groups lie at fixed places in the whole matrix, so the result does not depend on how it is sharded.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from trireme.checkpoint.quantized.codes import Codes, as_slice, ceil_div, span
from trireme.checkpoint.quantized.packing import from_blocks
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
_SMALLEST_SCALE = 2**-24  # The smallest positive float16.
_REFITS = 3
_SAMPLED_ROWS = 128  # For estimating each input's importance.


def quantize(weight: Tensor, rows: range, columns: range, scheme: Scheme) -> Codes:
    """Quantizes these rows and columns of a whole [outputs, inputs] matrix, reading little more than them."""
    size = scheme.group
    if scheme in _BOOKS:
        consecutive = span(rows)
        codes = _to_book(weight, consecutive, size, _BOOKS[scheme])
        return codes.rows(range(0, len(consecutive), rows.step)).columns(columns)

    # Whole groups are quantized, even where a shard wants only part of one.
    first = columns.start // size * size
    last = ceil_div(columns.stop, size) * size

    def grouped(which_rows: slice) -> Tensor:
        part = weight[which_rows, first:last].float()
        return F.pad(part, (0, -part.shape[1] % size)).contiguous().view(len(part), -1, size)

    groups = grouped(as_slice(rows))  # [rows, groups, size]
    zeros = None
    if scheme == INT8:
        values, scales = _symmetric_int8(groups)
    else:
        sample = grouped(slice(None, None, ceil_div(len(weight), _SAMPLED_ROWS)))
        values, scales, zeros = _fitted_int4(groups, _importance(sample))
    values = values.byte().flatten(1)
    codes = Codes(scheme.bits, values, torch.arange(values.shape[1]) // size, scales, zeros)
    return codes.columns(range(columns.start - first, columns.stop - first, columns.step))


def _symmetric_int8(groups: Tensor) -> tuple[Tensor, Tensor]:
    """Absmax quantization. Returns the codes and the scales."""
    scales = (groups.abs().amax(-1) / 127 + _SMALLEST_SCALE).half()
    return (groups / scales[..., None]).round_().clamp_(-127, 127).add_(128), scales


def _importance(sample: Tensor) -> Tensor:
    """How much each input's error counts within its group, as [groups, size].

    Training leaves small weights on the inputs with large activations, and errors there cost the most.
    """
    power = sample.square().mean(0).bfloat16().float() + 1e-30
    importance = (power.mean(-1, keepdim=True) / power).clamp(max=16)
    return importance / importance.sum(-1, keepdim=True)


def _fitted_int4(groups: Tensor, importance: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the codes, the scales and the zero points.

    It starts from each group's minimum and maximum, then alternates between rounding and fitting the scale and the
    zero point to the codes by weighted least squares.
    """

    def rounded(scales: Tensor, zeros: Tensor) -> Tensor:
        return torch.addcdiv(zeros, groups, scales).round_().clamp_(0, 15)

    low = groups.amin(-1, keepdim=True).clamp(max=0)
    high = groups.amax(-1, keepdim=True).clamp(min=0)
    scales = (high - low) / 15 + _SMALLEST_SCALE
    zeros = -low / scales
    mean_weight = (groups * importance).sum(-1, keepdim=True)
    for _ in range(_REFITS):
        codes = rounded(scales, zeros)
        mean_code = (codes * importance).sum(-1, keepdim=True)
        codes -= mean_code
        weighted = codes * importance
        slope = (weighted * groups).sum(-1, keepdim=True) / (weighted * codes).sum(-1, keepdim=True)
        usable = (slope > scales / 2) & (slope < scales * 2)  # The fit breaks down where all codes are equal.
        scales = slope.where(usable, scales)
        zeros = (mean_code - mean_weight / slope).where(usable, zeros)
    scales = scales.clamp(min=_SMALLEST_SCALE).half()
    zeros = zeros.half()
    return rounded(scales.float(), zeros.float()), scales[..., 0], zeros[..., 0]


def _to_book(weight: Tensor, rows: range, block_size: int, book: Tensor) -> Codes:
    """Rounds to a code book as bitsandbytes does: in blocks that run on from one row into the next."""
    inputs = weight.shape[1]
    # The blocks that hold these rows, as positions in the flattened matrix.
    start = rows.start * inputs // block_size * block_size
    stop = ceil_div(rows.stop * inputs, block_size) * block_size
    flat = weight[start // inputs : ceil_div(stop, inputs)].float().flatten()[start % inputs :][: stop - start]
    blocks = F.pad(flat, (0, stop - start - len(flat))).view(-1, block_size)
    scales = blocks.abs().amax(1)
    levels, order = book.sort()
    nearest = torch.bucketize(blocks * (1 / scales.clamp(min=1e-38))[:, None], (levels[1:] + levels[:-1]) / 2)
    return from_blocks(order.byte()[nearest].flatten(), scales, block_size, rows, inputs, book)
