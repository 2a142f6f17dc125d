"""bitsandbytes' NF4 and FP4, double-quantized or not. Blocks run on from one row of the matrix into the next.

weight                                [bytes, 1], two codes in a byte, the high nibble first
weight.absmax                         [blocks], each block's scale; uint8 codes if double-quantized
weight.quant_map                      [16], the code book
weight.nested_absmax, _quant_map      the scales and the code book of a double-quantized absmax
weight.quant_state.bitsandbytes__nf4  JSON in a uint8 tensor, with the shape and the block sizes. Or __fp4
"""

from __future__ import annotations

import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from trireme.checkpoint.headers import Stored
from trireme.checkpoint.quantized.codes import Codes, ceil_div
from trireme.checkpoint.quantized.formats.base import Quantized, StoredFormat
from trireme.checkpoint.quantized.settings import Scheme
from trireme.config.errors import LoadError

if TYPE_CHECKING:
    from torch import Tensor

_MEMBERS = ("weight", "weight.absmax", "weight.quant_map", "weight.nested_absmax", "weight.nested_quant_map")
_BLOCK_SIZES = (64, 32, 128, 256, 512, 1024, 2048, 4096)  # The default is first, as errors name the first.
_STORAGE_BYTES = {"U8": 1, "F16": 2, "BF16": 2, "F32": 4}  # bnb_4bit_quant_storage may save the bytes as floats.


@dataclass(frozen=True)
class Bitsandbytes4Bit(StoredFormat):
    method = "bitsandbytes"
    named_by_tensors = True

    def recognise(self, headers: Mapping[str, Stored]) -> Iterator[Quantized]:
        for book in ("nf4", "fp4"):
            marker = f"weight.quant_state.bitsandbytes__{book}"
            yield from self._matrices(headers, marker, *_MEMBERS, name=f"bitsandbytes-{book}")

    def plan(self, matrix: Quantized) -> Scheme:
        outputs, inputs = matrix.shape
        elements = outputs * inputs
        itemsize = _STORAGE_BYTES.get(matrix.member("weight").dtype, 1)
        matrix.expect("weight", (ceil_div(elements, 2) // itemsize, 1))
        matrix.expect("weight.quant_map", (16,))
        if matrix.member("weight.absmax").dtype == "U8":
            matrix.expect("weight.nested_quant_map", (256,))
            matrix.member("weight.nested_absmax")
        shapes = [(ceil_div(elements, size),) for size in _BLOCK_SIZES]
        block_size = _BLOCK_SIZES[matrix.expect("weight.absmax", *shapes)]
        return Scheme(matrix.format, bits=4, group=math.gcd(inputs, block_size), group_bytes=4)

    def decode(self, matrix: Quantized, tensors: Mapping[str, Tensor], rows: range) -> Codes:
        import torch

        from trireme.checkpoint.quantized import packing

        state = _QuantState.read(matrix, tensors)
        inputs = matrix.shape[1]
        first_block = rows.start * inputs // state.block_size
        blocks = torch.arange(first_block, ceil_div(rows.stop * inputs, state.block_size))
        scales = tensors["weight.absmax"][blocks]
        if "weight.nested_absmax" in tensors:
            nested_scales = tensors["weight.nested_absmax"][blocks // state.nested_block_size]
            scales = tensors["weight.nested_quant_map"][scales.int()] * nested_scales + state.nested_offset
        data = tensors["weight"].flatten().view(torch.uint8)
        data = data[first_block * state.block_size // 2 : ceil_div(rows.stop * inputs, 2)]
        values = torch.stack([data >> 4, data & 15], dim=-1).flatten()
        book = tensors["weight.quant_map"].float()
        return packing.from_blocks(values, scales.float(), state.block_size, rows, inputs, book)


@dataclass(frozen=True)
class _QuantState:
    block_size: int
    nested_block_size: int = 0
    nested_offset: float = 0.0

    @classmethod
    def read(cls, matrix: Quantized, tensors: Mapping[str, Tensor]) -> Self:
        """Also checks the shape, of which the headers tell only the product."""
        stored = next(tensor for suffix, tensor in tensors.items() if "quant_state" in suffix)
        try:
            values = json.loads(stored.numpy().tobytes())
            state = cls(int(values["blocksize"]))
            shape = tuple(values["shape"])
            if "weight.nested_absmax" in tensors:
                state = cls(state.block_size, int(values["nested_blocksize"]), values["nested_offset"])
        except (ValueError, LookupError, TypeError) as error:
            raise LoadError(
                f"The quant_state of {matrix.name} is damaged ({error!r}). Copy {matrix.file} again."
            ) from None
        if shape != matrix.shape:
            raise LoadError(
                f"{matrix.name} in {matrix.file} has shape {list(shape)}, but config.json calls for "
                f"{list(matrix.shape)}. Check that the config and the weights belong together."
            )
        return state
