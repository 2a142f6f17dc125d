"""NVIDIA's Model Optimizer: its config, and its NVFP4. Its FP8 lies as float8.py says.

weight          uint8 [outputs, inputs / 2], two 4-bit floats (E2M1) in a byte, the low nibble first
weight_scale    F8_E4M3 [outputs, inputs / 16]
weight_scale_2  one number, which multiplies the scales
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from trireme.checkpoint.config import Config
from trireme.checkpoint.headers import Stored
from trireme.checkpoint.quantized.codes import Codes, as_slice, ceil_div
from trireme.checkpoint.quantized.formats.base import ACTIVATION_SCALES, USE_ANOTHER_FORMAT, Quantized, StoredFormat
from trireme.checkpoint.quantized.formats.compressed_floats import plan_nvfp4
from trireme.checkpoint.quantized.settings import Scheme

if TYPE_CHECKING:
    from torch import Tensor

_NVFP4_ALGORITHMS = ("NVFP4", "W4A16_NVFP4", "MIXED_PRECISION")  # The last has some matrices in FP8.


@dataclass(frozen=True)
class ModelOpt(StoredFormat):
    method = "modelopt"
    named_by_tensors = True  # Many releases have their settings only in an hf_quant_config.json.
    ignores = ACTIVATION_SCALES

    @classmethod
    def from_config(cls, config: Config) -> Self:
        algorithm = config.get("quant_algo", str, "FP8")
        if not algorithm.startswith("FP8") and algorithm not in _NVFP4_ALGORITHMS:
            raise config.error(f"ModelOpt's {algorithm} weights cannot be read. {USE_ANOTHER_FORMAT}", "quant_algo")
        return cls()

    def recognise(self, headers: Mapping[str, Stored]) -> Iterator[Quantized]:
        return self._matrices(headers, "weight_scale_2", "weight", "weight_scale", name="nvfp4")

    def plan(self, matrix: Quantized) -> Scheme:
        outputs, inputs = matrix.shape
        matrix.expect("weight", (outputs, ceil_div(inputs, 2)), dtype="U8")
        return plan_nvfp4(matrix, "weight_scale_2")

    def decode(self, matrix: Quantized, tensors: Mapping[str, Tensor], rows: range) -> Codes:
        from trireme.checkpoint.quantized import packing

        own = as_slice(rows)
        codes = packing.float4_codes(matrix, tensors["weight"][own], tensors["weight_scale"][own])
        return packing.with_overall_scale(codes, tensors["weight_scale_2"].float())
