"""FP8, as transformers, DeepSeek, AutoFP8, FBGEMM and ModelOpt save it. A weight is its 8-bit float times its scale.

weight        F8_E4M3 or F8_E5M2 [outputs, inputs]
weight_scale  one number, one for each output, or [blocks of outputs, blocks of inputs], of which the last may be
              partial. Floats, or powers of two in a byte (ue8m0). As weight_scale_inv, it still multiplies

A stack of experts has one more dimension in both, first. The other two may then be swapped. ModelOpt has one
scale for a whole stack. The shards of a table, such as Qwen4's n-grams, may share the table's one scale.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, NamedTuple, Self

from trireme.checkpoint.config import Config
from trireme.checkpoint.headers import FLOATS, Stored
from trireme.checkpoint.quantized.codes import Codes, as_slice, ceil_div
from trireme.checkpoint.quantized.formats.base import ACTIVATION_SCALES, Quantized, StoredFormat
from trireme.checkpoint.quantized.settings import Scheme
from trireme.config.errors import LoadError

if TYPE_CHECKING:
    from torch import Tensor

_CODE_DTYPES = ("F8_E4M3", "F8_E5M2")
_EXPONENT_DTYPES = ("F8_E8M0", "U8")
_SHARD = re.compile(r"\.shard_\d+$")
# The tensors that hold all of a layer's experts: their gate and up projections, and their down projections.
_STACKS = ((".experts.gate_up_proj", ".experts.down_proj"), (".input_linear.weight", ".output_linear.weight"))


class Block(NamedTuple):
    """The size of the part of a matrix that has one scale."""

    outputs: int
    inputs: int

    def grid(self, outputs: int, inputs: int) -> tuple[int, int]:
        """How many of them cover a matrix."""
        return ceil_div(outputs, self.outputs), ceil_div(inputs, self.inputs)


_DEFAULT_BLOCK = Block(128, 128)
_MXFP8_BLOCK = Block(1, 32)


@dataclass(frozen=True)
class Float8(StoredFormat):
    method = "fp8"
    named_by_tensors = True
    ignores = ACTIVATION_SCALES

    blocks: tuple[Block, ...] = (_DEFAULT_BLOCK,)  # Besides whole rows and the whole matrix, which need no config.

    @classmethod
    def from_config(cls, config: Config) -> Self:
        if "weight_block_size" not in config.values:
            return cls()
        return cls(read_blocks(config, "weight_block_size"))

    def recognise(self, headers: Mapping[str, Stored]) -> Iterator[Quantized]:
        for weight in headers.values():
            if weight.dtype not in _CODE_DTYPES:
                continue
            members = {"weight": weight}
            if scales := next((headers[name] for name in _scale_names(weight.name) if name in headers), None):
                members["weight_scale"] = scales
            if len(weight.shape) == 3:
                yield from self._stack(headers, members)
            elif weight.name.endswith(".weight"):
                yield self._matrix(weight.name, members, "fp8")

    def _stack(self, headers: Mapping[str, Stored], members: dict[str, Stored]) -> Iterator[Quantized]:
        name = members["weight"].name
        for pair in _STACKS:
            for ending, projection in zip(pair, ("gate_up_proj", "down_proj"), strict=True):
                if name.endswith(ending):
                    mixture = name.removesuffix(ending)
                    transposed = _are_transposed(*(headers.get(mixture + each) for each in pair))
                    yield from self._experts(f"{mixture}.experts", projection, members, "fp8", transposed)

    def plan(self, matrix: Quantized) -> Scheme:
        matrix.expect("weight", matrix.shape[::-1] if matrix.transposed else matrix.shape)
        block = self._block(matrix)
        scales = matrix.member("weight_scale")
        if scales.dtype not in FLOATS and scales.dtype not in _EXPONENT_DTYPES:
            raise LoadError(
                f"{scales.name} in {scales.file} is {scales.dtype}, but the scales of FP8 weights are floats or "
                "ue8m0 exponents. Quantize the checkpoint again."
            )
        return Scheme(matrix.format, bits=8, group=block.inputs, group_bytes=4 if scales.dtype in FLOATS else 1)

    def _block(self, matrix: Quantized) -> Block:
        if "weight_scale" not in matrix.members:
            weight = matrix.member("weight")
            raise LoadError(
                f"{weight.name} in {weight.file} is {weight.dtype}, but the checkpoint has neither {weight.name}_scale "
                f"nor {weight.name}_scale_inv. Copy or quantize the checkpoint again."
            )
        blocks = _blocks_by_shape(self.blocks, *matrix.shape, matrix.transposed)
        return list(blocks.values())[matrix.expect("weight_scale", *blocks)]

    def decode(self, matrix: Quantized, tensors: Mapping[str, Tensor], rows: range) -> Codes:
        import torch

        from trireme.checkpoint.quantized import packing

        block = self._block(matrix)
        grid = block.grid(*matrix.shape)
        weight, scales = tensors["weight"], tensors["weight_scale"]
        if matrix.transposed:
            weight, scales = weight.T, scales.reshape(grid[::-1]).T
        scales = scales.reshape(grid)[torch.arange(rows.start, rows.stop) // block.outputs]
        scales = scales.view(torch.float8_e8m0fnu) if scales.element_size() == 1 else scales.float()
        values = weight[as_slice(rows)].view(torch.uint8)
        return Codes(8, values, packing.input_groups(matrix), scales, float_type=weight.dtype)


def read_blocks(config: Config, key: str) -> tuple[Block, ...]:
    """The block that the key gives, or none if it is null."""
    sizes = config.get(key, list[int], None)
    if sizes is None:
        return ()
    if len(sizes) != 2 or min(sizes) < 1:
        raise config.error(f"{key} cannot be {sizes}. Give a block's outputs and inputs, such as [128, 128].", key)
    return (Block(*sizes),)


def _scale_names(weight: str) -> tuple[str, ...]:
    module = weight.removesuffix(".weight")
    by_weight = (f"{weight}_{ending}" for ending in ("scale_inv", "scale", "weight_scale"))
    table = _SHARD.sub("", module)
    return *by_weight, f"{module}.scale", f"{module}.qscale_weight", f"{table}.weight_scale"


def _are_transposed(gate_up: Stored | None, down: Stored | None) -> bool:
    """Whether the stacks are [experts, hidden, 2 * inner] and [experts, inner, hidden]. One alone may be square."""
    if not gate_up or not down or len(down.shape) != 3:
        return False
    experts, inner, hidden = down.shape
    return gate_up.shape == (experts, hidden, 2 * inner)


@cache
def _blocks_by_shape(
    configured: tuple[Block, ...], outputs: int, inputs: int, transposed: bool
) -> dict[tuple[int, ...], Block]:
    """Each shape that a matrix's scales may have, and the block that it means. The config's come first."""
    row, whole = Block(1, inputs), Block(outputs, inputs)
    blocks: dict[tuple[int, ...], Block] = {}
    for block in (*configured, row, whole, _MXFP8_BLOCK):
        grid = block.grid(outputs, inputs)
        blocks.setdefault(grid[::-1] if transposed else grid, block)
    # FBGEMM has a column of scales even for a transposed down projection.
    for shape, block in (((outputs, 1), row), ((outputs,), row), ((1,), whole), ((), whole)):
        blocks.setdefault(shape, block)
    return blocks
