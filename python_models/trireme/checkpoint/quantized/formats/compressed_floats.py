"""compressed-tensors' floats. Those of 8 bits lie as float8.py says. Those of 4 bits (E2M1) are MXFP4 or NVFP4.

weight_packed        uint8 [outputs, inputs / 2], the low nibble first
weight_scale         MXFP4: uint8 [outputs, inputs / 32], each exponent plus 127. NVFP4: F8_E4M3 [outputs, inputs / 16]
weight_global_scale  NVFP4: one number, which divides the scales
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

from trireme.checkpoint.config import Config
from trireme.checkpoint.headers import Stored
from trireme.checkpoint.quantized.codes import Codes, as_slice, ceil_div
from trireme.checkpoint.quantized.formats import mxfp4
from trireme.checkpoint.quantized.formats.base import ACTIVATION_SCALES, Quantized, StoredFormat
from trireme.checkpoint.quantized.formats.compressed_tensors import read_weight_settings
from trireme.checkpoint.quantized.formats.float8 import Block, Float8, read_blocks
from trireme.checkpoint.quantized.settings import Scheme

if TYPE_CHECKING:
    from torch import Tensor

_NVFP4_GROUP = 16


@dataclass(frozen=True)
class CompressedFloat8(Float8):
    method = "compressed-tensors"
    named_by_tensors = False

    @classmethod
    def from_config(cls, config: Config) -> Self:
        blocks: list[Block] = []
        for weights in read_weight_settings(config, "float"):
            blocks += read_blocks(weights, "block_structure")
            if (group_size := weights.get("group_size", int, 0)) > 0:
                blocks.append(Block(1, group_size))
        return cls(tuple(blocks))


@dataclass(frozen=True)
class CompressedFloat4(StoredFormat):
    method = "compressed-tensors"
    ignores = ACTIVATION_SCALES

    def recognise(self, headers: Mapping[str, Stored]) -> Iterator[Quantized]:
        for matrix in self._matrices(headers, "weight_packed", "weight_scale", "weight_global_scale"):
            if matrix.member("weight_packed").dtype == "U8":
                name = "mxfp4" if matrix.member("weight_scale").dtype == "U8" else "nvfp4"
                yield replace(matrix, dtype=name, format=name)

    def plan(self, matrix: Quantized) -> Scheme:
        outputs, inputs = matrix.shape
        matrix.expect("weight_packed", (outputs, ceil_div(inputs, 2)))
        if matrix.format == "mxfp4" and "weight_global_scale" not in matrix.members:
            matrix.expect("weight_scale", (outputs, ceil_div(inputs, mxfp4.SCHEME.group)))
            return mxfp4.SCHEME
        return plan_nvfp4(matrix, "weight_global_scale")

    def decode(self, matrix: Quantized, tensors: Mapping[str, Tensor], rows: range) -> Codes:
        from trireme.checkpoint.quantized import packing

        own = as_slice(rows)
        codes = packing.float4_codes(matrix, tensors["weight_packed"][own], tensors["weight_scale"][own])
        if "weight_global_scale" not in tensors:
            return codes
        return packing.with_overall_scale(codes, tensors["weight_global_scale"].float().reciprocal())


def plan_nvfp4(matrix: Quantized, overall_scale: str) -> Scheme:
    """Checks weight_scale, and the member that has one number for the whole matrix."""
    outputs, inputs = matrix.shape
    matrix.expect("weight_scale", (outputs, ceil_div(inputs, _NVFP4_GROUP)), dtype="F8_E4M3")
    matrix.expect(overall_scale, (1,), ())
    return Scheme("nvfp4", bits=4, group=_NVFP4_GROUP, group_bytes=1, super_group=inputs, super_bytes=4)
