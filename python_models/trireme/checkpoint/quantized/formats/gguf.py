"""GGUF's quantized types. A matrix is one tensor, in which each block of a row has its scales beside its codes.

blocks  uint8 [outputs, a row's bytes]
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from trireme.checkpoint.gguf.types import BLOCK_TYPES
from trireme.checkpoint.headers import Stored
from trireme.checkpoint.quantized.codes import Codes, as_slice
from trireme.checkpoint.quantized.formats.base import Quantized, StoredFormat
from trireme.checkpoint.quantized.settings import Scheme

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class GGUF(StoredFormat):
    """No config names it: it is the format of every checkpoint that is a GGUF file, and of no other."""

    method = "gguf"

    def recognise(self, headers: Mapping[str, Stored]) -> Iterator[Quantized]:
        for tensor in headers.values():
            if tensor.dtype in BLOCK_TYPES:
                yield Quantized(
                    tensor.file,
                    tensor.name,
                    shape=(),
                    dtype=self.method,
                    format=self.method,
                    stored_format=self,
                    members={"blocks": tensor},
                )

    def plan(self, matrix: Quantized) -> Scheme:
        matrix.expect("blocks", matrix.shape)
        dtype = matrix.member("blocks").dtype
        block = BLOCK_TYPES[dtype]
        numbers = 2 if block.has_minimum else 1
        if block.size > block.group:  # One byte for each number of a group, and four for each of the block's.
            return Scheme(dtype, block.bits, block.group, numbers, super_group=block.size, super_bytes=4 * numbers)
        return Scheme(dtype, block.bits, block.group, group_bytes=1 if dtype == "MXFP4" else 2 * numbers)

    def decode(self, matrix: Quantized, tensors: Mapping[str, Tensor], rows: range) -> Codes:
        from trireme.checkpoint.gguf.blocks import decode_rows

        return decode_rows(matrix.member("blocks").dtype, tensors["blocks"][as_slice(rows)])
