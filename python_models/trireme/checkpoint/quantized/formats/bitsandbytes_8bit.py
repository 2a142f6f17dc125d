"""bitsandbytes' 8-bit format, LLM.int8(). Its split of outliers acts on activations, and is not applied.

weight         int8  [outputs, inputs]
SCB            float [outputs], each row's absolute maximum
weight_format  0 for row-major. Other values are tiled for one kind of GPU
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from trireme.checkpoint.headers import Stored
from trireme.checkpoint.quantized.codes import Codes, as_slice
from trireme.checkpoint.quantized.formats.base import Quantized, StoredFormat
from trireme.checkpoint.quantized.settings import Scheme
from trireme.config.errors import LoadError

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Bitsandbytes8Bit(StoredFormat):
    method = "bitsandbytes"
    named_by_tensors = True

    def recognise(self, headers: Mapping[str, Stored]) -> Iterator[Quantized]:
        return self._matrices(headers, "SCB", "weight", "weight_format")

    def plan(self, matrix: Quantized) -> Scheme:
        outputs, inputs = matrix.shape
        matrix.expect("weight", (outputs, inputs), dtype="I8")
        matrix.expect("SCB", (outputs,))
        return Scheme(matrix.format, bits=8, group=inputs, group_bytes=4)

    def decode(self, matrix: Quantized, tensors: Mapping[str, Tensor], rows: range) -> Codes:
        import torch

        from trireme.checkpoint.quantized import packing

        if "weight_format" in tensors and int(tensors["weight_format"]):
            raise LoadError(
                f"{matrix.name} in {matrix.file} is tiled for one kind of GPU. "
                "Save it again with a newer bitsandbytes, or use the unquantized checkpoint with --quantize int8."
            )
        values = tensors["weight"][as_slice(rows)].view(torch.uint8) ^ 128  # Adds 128 to a signed byte.
        scales = tensors["SCB"][as_slice(rows), None].float() / 127
        return Codes(8, values, packing.input_groups(matrix), scales)
