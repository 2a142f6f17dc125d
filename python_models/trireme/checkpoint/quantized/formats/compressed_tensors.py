"""compressed-tensors, as llm-compressor saves it: its config, and its integers of 4 or 8 bits.

weight_packed      int32 [outputs, inputs / codes in a word]; or unpacked, weight as int8 [outputs, inputs]
weight_scale       float [outputs, groups], or one number for the matrix
weight_zero_point  if asymmetric: int8 in the scales' shape, or int32 [outputs / codes in a word, groups]
weight_g_idx       if act-order: [inputs], each input's group

A stack of experts has one more dimension in each, first, and is named as experts.down_proj_packed is.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from trireme.checkpoint.config import Config
from trireme.checkpoint.headers import Stored
from trireme.checkpoint.quantized.codes import Codes, as_slice
from trireme.checkpoint.quantized.formats.base import (
    ACTIVATION_SCALES,
    USE_ANOTHER_FORMAT,
    Quantized,
    StoredFormat,
    int32_words,
)
from trireme.checkpoint.quantized.settings import Scheme

if TYPE_CHECKING:
    from torch import Tensor

_MEMBERS = ("weight_scale", "weight_zero_point", "weight_g_idx", "weight_shape")
_STACKS = (".experts.gate_up_proj_packed", ".experts.down_proj_packed")
_WIDTHS = (4, 8)
# For each type of weight and its bits, how it may be scaled. compressed_floats.py reads the floats.
_STRATEGIES = {
    ("int", 4): ("tensor", "channel", "group"),
    ("int", 8): ("tensor", "channel", "group"),
    ("float", 4): ("group", "tensor_group"),
    ("float", 8): ("tensor", "channel", "group", "block"),
}


@dataclass(frozen=True)
class CompressedTensors(StoredFormat):
    method = "compressed-tensors"
    ignores = ACTIVATION_SCALES | {r".*\.experts\.\w+_proj_shape": "the shape of packed weights"}

    group_size: int = 0  # 0 leaves it to the scales' shape.
    unpacked_bits: int = 8  # An int8 tensor may hold codes of 4 bits.

    @classmethod
    def from_config(cls, config: Config) -> Self:
        settings = read_weight_settings(config, "int")
        widths = {weights.size("num_bits", 8) for weights in settings}
        group_sizes = {max(weights.get("group_size", int, 0), 0) for weights in settings}
        return cls(
            group_size=group_sizes.pop() if len(group_sizes) == 1 else 0, unpacked_bits=4 if widths == {4} else 8
        )

    def recognise(self, headers: Mapping[str, Stored]) -> Iterator[Quantized]:
        yield from self._matrices(headers, "weight_packed", *_MEMBERS)
        for matrix in self._matrices(headers, "weight_scale", "weight", *_MEMBERS):
            if f"{matrix.name}_packed" not in headers:
                yield matrix
        for packed in headers.values():
            if packed.name.endswith(_STACKS) and len(packed.shape) == 3:
                stack = packed.name.removesuffix("_packed")
                names = {suffix: stack + suffix.removeprefix("weight") for suffix in ("weight_packed", *_MEMBERS)}
                members = {suffix: headers[name] for suffix, name in names.items() if name in headers}
                members.pop("weight_shape", None)  # It may be the whole stack's.
                experts, _, projection = stack.rpartition(".")
                yield from self._experts(experts, projection, members, self.method)

    def plan(self, matrix: Quantized) -> Scheme:
        outputs, inputs = matrix.shape
        scales = matrix.member_shape("weight_scale")
        groups = scales[1] if len(scales) == 2 else 1
        matrix.expect("weight_scale", (outputs, groups), (1,), ())
        if "weight_packed" in matrix.members:
            shapes = [(outputs, int32_words(inputs, bits)) for bits in _WIDTHS]
            bits = _WIDTHS[matrix.expect("weight_packed", *shapes, dtype="I32")]
        else:
            bits = self.unpacked_bits
            matrix.expect("weight", (outputs, inputs), dtype="I8")
        if zeros := matrix.members.get("weight_zero_point"):
            matrix.expect("weight_zero_point", (int32_words(outputs, bits), groups) if zeros.dtype == "I32" else scales)
        if "weight_g_idx" in matrix.members:
            matrix.expect("weight_g_idx", (inputs,))
        scale_bytes = 4 if matrix.member("weight_scale").dtype == "F32" else 2  # A zero point takes as many.
        group_bytes = scale_bytes * (2 if zeros else 1)
        return Scheme(matrix.format, bits, matrix.group_size(groups, self.group_size), group_bytes)

    def decode(self, matrix: Quantized, tensors: Mapping[str, Tensor], rows: range) -> Codes:
        import torch

        from trireme.checkpoint.quantized import packing

        assert matrix.scheme
        bits = matrix.scheme.bits

        def by_row(tensor: Tensor) -> Tensor:
            return tensor[as_slice(rows)] if tensor.dim() == 2 else tensor.reshape(1, 1).expand(len(rows), 1)

        def unsigned(signed: Tensor) -> Tensor:
            return (signed.short() + (1 << (bits - 1))).byte()

        if "weight_packed" in tensors:
            values = packing.split_words(by_row(tensors["weight_packed"]), bits)[:, : matrix.shape[1]]
        else:
            values = unsigned(by_row(tensors["weight"]))
        scales = by_row(tensors["weight_scale"])
        zeros = tensors.get("weight_zero_point")
        if zeros is not None:
            packed = zeros.dtype == torch.int32
            zeros = packing.packed_outputs(zeros.T, rows, bits) if packed else unsigned(by_row(zeros))
            zeros = zeros.to(scales.dtype)
        groups = packing.input_groups(matrix, tensors.get("weight_g_idx"), scales.shape[1])
        return Codes(bits, values, groups, scales, zeros)


def read_weight_settings(config: Config, wanted_type: str) -> list[Config]:
    """The `weights` of each config group whose type is this one, "int" or "float". Refuses what cannot be decoded."""
    config = Config({key: value for key, value in config.values.items() if value != {}}, config.path)
    config.refuse("transform_config")
    sparsity = config.get("sparsity_config", dict, {}).get("format", "dense")
    if sparsity != "dense":
        raise config.error(f"sparse weights in the {sparsity} format cannot be read. {USE_ANOTHER_FORMAT}")
    layout = config.get("format", str, "")
    if layout.startswith("marlin"):
        raise config.error(f"weights in the {layout} layout cannot be read. {USE_ANOTHER_FORMAT}", "format")
    wanted = []
    for group in config.get("config_groups", dict[str, dict[str, Any]], {}).values():
        weights = Config(group.get("weights") or {}, config.path)
        kind = weights.get("type", str, "int")
        bits = weights.size("num_bits", 8)
        strategy = weights.get("strategy", str, "group")
        if strategy not in _STRATEGIES.get((kind, bits), ()):
            raise config.error(f"{bits}-bit {kind} weights scaled by {strategy} cannot be read. {USE_ANOTHER_FORMAT}")
        if kind == "float" and not weights.get("symmetric", bool, True):
            raise config.error(f"float weights with zero points cannot be read. {USE_ANOTHER_FORMAT}", "symmetric")
        if kind == wanted_type and weights.values:
            wanted.append(weights)
    return wanted
