"""AWQ in its GEMM layout, as AutoAWQ and transformers save it.

qweight  int32 [inputs, outputs / 8]
qzeros   int32 [groups, outputs / 8]
scales   float [groups, outputs]
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from trireme.checkpoint.config import Config
from trireme.checkpoint.headers import Stored
from trireme.checkpoint.quantized.codes import Codes, as_slice
from trireme.checkpoint.quantized.formats.base import Quantized, StoredFormat, int32_words
from trireme.checkpoint.quantized.formats.gptq import plan_groups, read_group_size, read_layout
from trireme.checkpoint.quantized.settings import Scheme

if TYPE_CHECKING:
    from torch import Tensor

_BITS = 4
_ORDER = (0, 4, 1, 5, 2, 6, 3, 7)  # Which nibble of a word holds each of its eight outputs.


@dataclass(frozen=True)
class AWQ(StoredFormat):
    method = "awq"
    named_by_flag = True

    group_size: int = 0  # 0 leaves it to the scales' shape.
    act_order: bool = False

    @classmethod
    def from_config(cls, config: Config) -> Self:
        read_layout(config, cls.method, layouts=("gemm",), widths=(_BITS,))
        return cls(read_group_size(config), config.get("desc_act", bool, False))

    def recognise(self, headers: Mapping[str, Stored]) -> Iterator[Quantized]:
        return self._matrices(headers, "qweight", "qzeros", "scales", "g_idx")

    def plan(self, matrix: Quantized) -> Scheme:
        outputs, inputs = matrix.shape
        matrix.expect("qweight", (inputs, int32_words(outputs, _BITS)), dtype="I32")
        return plan_groups(matrix, _BITS, self.group_size, self.act_order)

    def decode(self, matrix: Quantized, tensors: Mapping[str, Tensor], rows: range) -> Codes:
        from trireme.checkpoint.quantized import packing

        values = packing.packed_outputs(tensors["qweight"], rows, _BITS, _ORDER)
        zeros = packing.packed_outputs(tensors["qzeros"], rows, _BITS, _ORDER)
        scales = tensors["scales"][:, as_slice(rows)].T
        groups = packing.input_groups(matrix, tensors.get("g_idx"), scales.shape[1])
        return Codes(_BITS, values, groups, scales, zeros.to(scales.dtype))
