"""Tensor operations that several stored formats decode with. It imports torch, so they import it inside `decode`."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from trireme.checkpoint.quantized.codes import Codes, ceil_div
from trireme.checkpoint.quantized.formats.base import Quantized
from trireme.config.errors import LoadError

# The 4-bit floats of MXFP4 and NVFP4: a sign, two bits of exponent and one of mantissa.
E2M1 = torch.tensor([sign * size for sign in (1, -1) for size in (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)])


def split_words(words: Tensor, bits: int) -> Tensor:
    """Splits int32 or uint8 [rows, words] into uint8 [rows, codes], taking each word's low bits first."""
    data = words.flatten().contiguous().view(torch.uint8).view(len(words), -1)
    if bits == 8:
        return data
    pairs = data.short()  # Each becomes two bytes, which is far faster than interleaving them.
    return ((pairs | pairs << 4) & 0x0F0F).view(torch.uint8)


def packed_outputs(words: Tensor, rows: range, bits: int, order: Sequence[int] = ()) -> Tensor:
    """Takes these outputs from int32 [n, words], where each word holds several outputs. Returns uint8 [rows, n].

    `order` gives the position in a word of each of its outputs, if they are interleaved.
    """
    per_word = 32 // bits
    codes = split_words(words[:, rows.start // per_word : ceil_div(rows.stop, per_word)], bits)
    if order:
        codes = codes.unflatten(1, (-1, per_word))[..., list(order)].flatten(1)
    return codes.narrow(1, rows.start % per_word, len(rows)).T


def input_groups(matrix: Quantized, g_idx: Tensor | None = None, count: int = 0) -> Tensor:
    """The group of each input: consecutive, unless an act-order `g_idx` assigns them among `count` groups."""
    assert matrix.scheme
    if g_idx is None or bool((g_idx == -1).all()):
        return torch.arange(matrix.shape[1]) // matrix.scheme.group
    if not 0 <= int(g_idx.min()) <= int(g_idx.max()) < count:
        raise LoadError(f"The g_idx of {matrix.name} in {matrix.file} names groups that it lacks. Quantize it again.")
    return g_idx.long()


def float4_codes(matrix: Quantized, data: Tensor, scales: Tensor) -> Codes:
    """Rows of MXFP4 or NVFP4. `data` has two codes in a byte. Scales that are plain bytes are exponents."""
    scales = scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales
    return Codes(4, split_words(data, 4)[:, : matrix.shape[1]], input_groups(matrix), scales, book=E2M1)


def with_overall_scale(codes: Codes, scale: Tensor) -> Codes:
    """`scale` is one number, which multiplies every group's scale."""
    rows, groups = codes.scales.shape
    return replace(codes, super_groups=torch.zeros(groups, dtype=torch.int64), super_scales=scale.expand(rows, 1))


def from_blocks(values: Tensor, scales: Tensor, block_size: int, rows: range, inputs: int, book: Tensor) -> Codes:
    """Turns bitsandbytes' blocks, which run on from one row into the next, into groups within rows.

    `values` and `scales` are flat, and begin with the block in which the first of `rows` begins.
    """
    first = rows.start * inputs % block_size
    last = first + len(rows) * inputs
    group = math.gcd(inputs, block_size)  # The longest run that never straddles two blocks.
    group_starts = torch.arange(first, last, group).view(len(rows), -1)
    values = values[first:last].view(len(rows), -1)
    return Codes(4, values, torch.arange(inputs) // group, scales[group_starts // block_size], book=book)
