"""GPTQ, as AutoGPTQ, GPTQModel and transformers save it.

qweight  int32 [inputs / codes in a word, outputs]
qzeros   int32 [groups, outputs / codes in a word]
scales   float [groups, outputs]
g_idx    int32 [inputs], each input's group. Act-order needs it
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from trireme.checkpoint.config import Config
from trireme.checkpoint.headers import Stored
from trireme.checkpoint.quantized.codes import Codes, as_slice
from trireme.checkpoint.quantized.formats.base import USE_ANOTHER_FORMAT, Quantized, StoredFormat, int32_words
from trireme.checkpoint.quantized.settings import Scheme

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class GPTQ(StoredFormat):
    method = "gptq"
    named_by_flag = True
    adds_zero_biases = True

    group_size: int = 0  # 0 leaves it to the scales' shape.
    zeros_less_one: bool = True  # The first version stores each zero point minus one; gptq_v2 does not.
    act_order: bool = False

    @classmethod
    def from_config(cls, config: Config) -> Self:
        layout = read_layout(config, cls.method, layouts=("gptq", "gptq_v2"), widths=(4, 8))
        return cls(read_group_size(config), layout == "gptq", config.get("desc_act", bool, False))

    def recognise(self, headers: Mapping[str, Stored]) -> Iterator[Quantized]:
        return self._matrices(headers, "qweight", "qzeros", "scales", "g_idx")

    def plan(self, matrix: Quantized) -> Scheme:
        outputs, inputs = matrix.shape
        widths = (4, 8)
        shapes = [(int32_words(inputs, bits), outputs) for bits in widths]
        bits = widths[matrix.expect("qweight", *shapes, dtype="I32")]
        return plan_groups(matrix, bits, self.group_size, self.act_order)

    def decode(self, matrix: Quantized, tensors: Mapping[str, Tensor], rows: range) -> Codes:
        from trireme.checkpoint.quantized import packing

        assert matrix.scheme
        bits = matrix.scheme.bits
        values = packing.split_words(tensors["qweight"][:, as_slice(rows)].T, bits)[:, : matrix.shape[1]]
        scales = tensors["scales"][:, as_slice(rows)].T
        zeros = packing.packed_outputs(tensors["qzeros"], rows, bits)
        if self.zeros_less_one:
            zeros = (zeros + 1) & (2**bits - 1)
        groups = packing.input_groups(matrix, tensors.get("g_idx"), scales.shape[1])
        return Codes(bits, values, groups, scales, zeros.to(scales.dtype))


# AWQ took its config's keys, its scales and its zero points from GPTQ, and shares these three functions.


def read_layout(config: Config, method: str, layouts: tuple[str, ...], widths: tuple[int, ...]) -> str:
    """Returns the config's layout, by default the first. Refuses other layouts, and other numbers of bits."""
    layout: str = config.get(("checkpoint_format", "version", "format"), str, layouts[0]).lower()
    if config.get("is_marlin_format", bool, False):
        layout = "marlin"
    if layout not in layouts:
        raise config.error(f"{method} weights in the {layout} layout cannot be read. {USE_ANOTHER_FORMAT}")
    bits = config.size(("bits", "w_bit"), 4)
    if bits not in widths:
        raise config.error(f"{method} weights of {bits} bits cannot be read. {USE_ANOTHER_FORMAT}", "bits")
    config.refuse("rotation", "adapter")
    return layout


def read_group_size(config: Config) -> int:
    """0 if the config has none, or has -1 for one scale a row."""
    size: int = config.get(("group_size", "q_group_size"), int, 0)
    return max(size, 0)


def plan_groups(matrix: Quantized, bits: int, group_size: int, act_order: bool) -> Scheme:
    """Checks scales, qzeros and g_idx."""
    outputs, inputs = matrix.shape
    scales = matrix.member("scales").shape
    groups = scales[0] if scales else 1
    matrix.expect("scales", (groups, outputs))
    matrix.expect("qzeros", (groups, int32_words(outputs, bits)), dtype="I32")
    if act_order or "g_idx" in matrix.members:
        matrix.expect("g_idx", (inputs,))
    return Scheme(matrix.format, bits, matrix.group_size(groups, group_size), group_bytes=4)
