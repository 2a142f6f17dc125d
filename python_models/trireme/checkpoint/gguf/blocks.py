"""Splits the blocks of each quantized GGUF type into codes and scales. It imports torch.

Each function takes uint8 [blocks, bytes], and its docstring gives a block's fields with their sizes in bytes.
In a block of 256 weights the groups' scales are small integers, which count in a unit that the block gives.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from trireme.checkpoint.gguf.types import BLOCK_TYPES
from trireme.checkpoint.quantized.codes import Codes
from trireme.checkpoint.quantized.packing import E2M1

_IQ4_BOOK = torch.tensor([-127.0, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113])


@dataclass(frozen=True)
class _Fields:
    """The fields of Codes, with a row for each block."""

    codes: Tensor
    scales: Tensor
    minimums: Tensor | None = None
    super_scales: Tensor | None = None
    super_minimums: Tensor | None = None
    book: Tensor | None = None


def decode_rows(dtype: str, data: Tensor) -> Codes:
    """`data` is uint8 [rows, bytes]. No weight changes its value."""
    block = BLOCK_TYPES[dtype]
    fields = _DECODERS[dtype](data.reshape(-1, block.nbytes))

    def by_row(field: Tensor | None) -> Tensor | None:
        return None if field is None else field.reshape(len(data), -1)

    codes = fields.codes.reshape(len(data), -1)
    inputs = torch.arange(codes.shape[1])
    return Codes(
        bits=block.bits,
        values=codes,
        groups=inputs // block.group,
        scales=fields.scales.reshape(len(data), -1),
        book=fields.book,
        minimums=by_row(fields.minimums),
        super_groups=None if fields.super_scales is None else inputs[:: block.group] // block.size,
        super_scales=by_row(fields.super_scales),
        super_minimums=by_row(fields.super_minimums),
    )


def _half(data: Tensor) -> Tensor:
    """Two bytes of each block, as the float16 that they hold."""
    return data.clone(memory_format=torch.contiguous_format).view(torch.float16)


def _signed(data: Tensor) -> Tensor:
    return data.view(torch.int8)


def _split_bytes(data: Tensor, bits: int, run: int) -> Tensor:
    """The numbers of so many bits in some bytes. A run of bytes gives all its lowest bits first, then the next."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8)[:, None]
    numbers: Tensor = (data.unflatten(1, (-1, 1, run)) >> shifts) & (2**bits - 1)
    return numbers.flatten(1)


def _five_bits(high: Tensor, low: Tensor) -> Tensor:
    return _split_bytes(low, 4, run=16) | _split_bytes(high, 1, run=1) << 4


def _q8_0(blocks: Tensor) -> _Fields:
    """Scale 2, signed codes 32."""
    scale, codes = blocks.split([2, 32], dim=1)
    return _Fields(codes ^ 128, _half(scale))


def _q4_0(blocks: Tensor) -> _Fields:
    """Scale 2, codes 16."""
    scale, codes = blocks.split([2, 16], dim=1)
    return _Fields(_split_bytes(codes, 4, run=16), _half(scale))


def _q4_1(blocks: Tensor) -> _Fields:
    """Scale 2, minimum 2, codes 16."""
    scale, minimum, codes = blocks.split([2, 2, 16], dim=1)
    return _Fields(_split_bytes(codes, 4, run=16), _half(scale), -_half(minimum))


def _q5_0(blocks: Tensor) -> _Fields:
    """Scale 2, the codes' high bits 4, their low bits 16."""
    scale, high, low = blocks.split([2, 4, 16], dim=1)
    return _Fields(_five_bits(high, low), _half(scale))


def _q5_1(blocks: Tensor) -> _Fields:
    """Scale 2, minimum 2, the codes' high bits 4, their low bits 16."""
    scale, minimum, high, low = blocks.split([2, 2, 4, 16], dim=1)
    return _Fields(_five_bits(high, low), _half(scale), -_half(minimum))


def _q2_k(blocks: Tensor) -> _Fields:
    """The groups' scales and minimums 16, codes 64, the scales' unit 2, the minimums' unit 2."""
    pairs, codes, scale_unit, minimum_unit = blocks.split([16, 64, 2, 2], dim=1)
    units = _half(scale_unit).float(), _half(minimum_unit).float()
    return _Fields(_split_bytes(codes, 2, run=32), _signed(pairs & 15), _signed(pairs >> 4), *units)


def _q3_k(blocks: Tensor) -> _Fields:
    """The codes' high bits 32, their low bits 64, the scales' low bits 8, their high bits 4, their unit 2."""
    high, low, scales_low, scales_high, unit = blocks.split([32, 64, 8, 4, 2], dim=1)
    codes = _split_bytes(low, 2, run=32) | _split_bytes(high, 1, run=32) << 2
    scales = _split_bytes(scales_low, 4, run=8) | _split_bytes(scales_high, 2, run=4) << 4
    centred = codes + 4  # Their middle is 4, and that of four bits is 8.
    return _Fields(centred, _signed(scales) - 32, super_scales=_half(unit).float())


def _k_fields(codes: Tensor, settings: Tensor) -> _Fields:
    """`settings` has the scales' unit 2, the minimums' unit 2, and eight 6-bit scales and minimums in 12.

    Those of the last four groups have their low bits in the last four bytes, and their high bits atop the others.
    """
    scale_unit, minimum_unit, first_scales, first_minimums, last = settings.split([2, 2, 4, 4, 4], dim=1)
    scales = torch.cat([first_scales & 63, (last & 15) | (first_scales >> 6) << 4], dim=1)
    minimums = torch.cat([first_minimums & 63, (last >> 4) | (first_minimums >> 6) << 4], dim=1)
    return _Fields(codes, _signed(scales), _signed(minimums), _half(scale_unit).float(), _half(minimum_unit).float())


def _q4_k(blocks: Tensor) -> _Fields:
    """Scales and minimums 16, codes 128."""
    settings, codes = blocks.split([16, 128], dim=1)
    return _k_fields(_split_bytes(codes, 4, run=32), settings)


def _q5_k(blocks: Tensor) -> _Fields:
    """Scales and minimums 16, the codes' high bits 32, their low bits 128."""
    settings, high, low = blocks.split([16, 32, 128], dim=1)
    return _k_fields(_split_bytes(low, 4, run=32) | _split_bytes(high, 1, run=32) << 4, settings)


def _q6_k(blocks: Tensor) -> _Fields:
    """The codes' low bits 128, their high bits 64, signed scales 16, their unit 2."""
    low, high, scales, unit = blocks.split([128, 64, 16, 2], dim=1)
    codes = _split_bytes(low, 4, run=64) | _split_bytes(high, 2, run=32) << 4
    return _Fields(codes, _signed(scales), super_scales=_half(unit).float())


def _iq4_nl(blocks: Tensor) -> _Fields:
    """Scale 2, codes 16."""
    scale, codes = blocks.split([2, 16], dim=1)
    return _Fields(_split_bytes(codes, 4, run=16), _half(scale), book=_IQ4_BOOK)


def _iq4_xs(blocks: Tensor) -> _Fields:
    """The scales' unit 2, their high bits 2, their low bits 4, codes 128."""
    unit, high, low, codes = blocks.split([2, 2, 4, 128], dim=1)
    scales = _split_bytes(low, 4, run=1) | _split_bytes(high, 2, run=1) << 4
    codes = _split_bytes(codes, 4, run=16)
    return _Fields(codes, _signed(scales) - 32, super_scales=_half(unit).float(), book=_IQ4_BOOK)


def _mxfp4(blocks: Tensor) -> _Fields:
    """The scale's exponent 1, codes 16."""
    exponent, codes = blocks.split([1, 16], dim=1)
    return _Fields(_split_bytes(codes, 4, run=16), exponent.view(torch.float8_e8m0fnu), book=E2M1)


_DECODERS: dict[str, Callable[[Tensor], _Fields]] = {
    "Q8_0": _q8_0,
    "Q4_0": _q4_0,
    "Q4_1": _q4_1,
    "Q5_0": _q5_0,
    "Q5_1": _q5_1,
    "Q2_K": _q2_k,
    "Q3_K": _q3_k,
    "Q4_K": _q4_k,
    "Q5_K": _q5_k,
    "Q6_K": _q6_k,
    "IQ4_NL": _iq4_nl,
    "IQ4_XS": _iq4_xs,
    "MXFP4": _mxfp4,
}
