"""MXFP4, as gpt-oss stores its experts: 4-bit floats (E2M1), with a power of two for each 32 inputs.

experts.<projection>_blocks  uint8 [experts, outputs, inputs / 32, 16], two codes in a byte, the low nibble first
experts.<projection>_scales  uint8 [experts, outputs, inputs / 32], each exponent plus 127
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from trireme.checkpoint.headers import Stored
from trireme.checkpoint.quantized.codes import Codes, as_slice, ceil_div
from trireme.checkpoint.quantized.formats.base import Quantized, StoredFormat
from trireme.checkpoint.quantized.settings import Scheme
from trireme.config.errors import LoadError

if TYPE_CHECKING:
    from torch import Tensor

SCHEME = Scheme("mxfp4", bits=4, group=32, group_bytes=1)


@dataclass(frozen=True)
class MXFP4(StoredFormat):
    method = "mxfp4"
    named_by_tensors = True

    def recognise(self, headers: Mapping[str, Stored]) -> Iterator[Quantized]:
        for blocks in headers.values():
            if blocks.name.endswith((".experts.gate_up_proj_blocks", ".experts.down_proj_blocks")) and blocks.shape:
                stack = blocks.name.removesuffix("_blocks")
                if f"{stack}_scales" not in headers:
                    raise LoadError(
                        f"{blocks.file} has {blocks.name}, but the checkpoint lacks {stack}_scales. Copy it again."
                    )
                experts, _, projection = stack.rpartition(".")
                members = {"blocks": blocks, "scales": headers[f"{stack}_scales"]}
                yield from self._experts(experts, projection, members, self.method)

    def plan(self, matrix: Quantized) -> Scheme:
        outputs, inputs = matrix.shape
        groups = ceil_div(inputs, SCHEME.group)
        matrix.expect("blocks", (outputs, groups, SCHEME.group // 2), dtype="U8")
        matrix.expect("scales", (outputs, groups), dtype="U8")
        return SCHEME

    def decode(self, matrix: Quantized, tensors: Mapping[str, Tensor], rows: range) -> Codes:
        from trireme.checkpoint.quantized import packing

        return packing.float4_codes(matrix, tensors["blocks"][as_slice(rows)], tensors["scales"][as_slice(rows)])
