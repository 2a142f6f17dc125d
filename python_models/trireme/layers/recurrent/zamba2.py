"""Zamba2's blocks. Before some of its Mamba-2 layers comes a block of attention whose weights those layers share.

That block reads the token's embedding beside the residual stream. Its result is added only to Mamba-2's input.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from trireme.kernels.operations import Concatenate
from trireme.layers.block import Block, BlockSpec, MixerBlock
from trireme.layers.linear import Projection, RowParallelLinear
from trireme.loader.planner import Planner

if TYPE_CHECKING:
    from torch import Tensor

    from trireme.kernels.interface import Batch


@dataclass(frozen=True, kw_only=True)
class FirstBlockSpec(BlockSpec):
    def build(self, planner: Planner, hidden_size: int) -> FirstBlock:
        return FirstBlock(self, planner.at(self.prefix), hidden_size)


class FirstBlock(MixerBlock):
    """Its input is the embedding, which it keeps for the shared blocks."""

    def __init__(self, spec: BlockSpec, planner: Planner, hidden_size: int) -> None:
        super().__init__(spec, planner, hidden_size)
        self._embedding = planner.carried["embedding"]

    def forward(self, hidden: Tensor, batch: Batch) -> Tensor:
        self._embedding.value = hidden
        return super().forward(hidden, batch)


@dataclass(frozen=True, kw_only=True)
class SharedBlockSpec(BlockSpec):
    """`prefix` is that of the first layer with these weights, where they are stored."""

    loras: Mapping[str, str]  # This layer's own changes to those weights: see Planner.shared_by_layers.
    projection_name: str  # The whole name of this layer's own projection of the result.

    def build(self, planner: Planner, hidden_size: int) -> SharedBlock:
        return SharedBlock(self, planner.shared_by_layers(self.prefix, self.loras), hidden_size)


class SharedBlock(Block):
    """It leaves the residual stream as it is."""

    def __init__(self, spec: SharedBlockSpec, planner: Planner, hidden_size: int) -> None:
        assert spec.mixer_norm and spec.mlp_norm and spec.mlp
        self.spec = spec
        self._concatenate = planner.operation(lambda _: Concatenate(2 * hidden_size))
        self.mixer_norm = spec.mixer_norm.build(planner, 2 * hidden_size)
        self.mixer = spec.mixer.build(planner, hidden_size)
        self.mlp_norm = spec.mlp_norm.build(planner, hidden_size)
        self.mlp = spec.mlp.build(planner, hidden_size)
        whole = Projection.whole(spec.projection_name, hidden_size)
        self.projection = RowParallelLinear(planner.at(""), whole, hidden_size)
        self.projection.reduces = False  # Every rank has all of it.
        self._embedding = planner.carried["embedding"]
        self._mamba_input = planner.carried["Mamba-2's input"]

    def forward(self, hidden: Tensor, batch: Batch) -> Tensor:
        both = self._concatenate.kernel(hidden, self._embedding.value)
        attended = self.mixer(self.mixer_norm(both), batch)
        transformed = self.mlp(self.mlp_norm(attended))
        self._mamba_input.value = self.projection(transformed, residual=hidden)
        return hidden


@dataclass(frozen=True, kw_only=True)
class AfterSharedBlockSpec(BlockSpec):
    def build(self, planner: Planner, hidden_size: int) -> AfterSharedBlock:
        return AfterSharedBlock(self, planner.at(self.prefix), hidden_size)


class AfterSharedBlock(Block):
    """x + mixer(norm(x + the shared block's result))"""

    def __init__(self, spec: BlockSpec, planner: Planner, hidden_size: int) -> None:
        super().__init__(spec, planner, hidden_size)
        self._input = planner.carried["Mamba-2's input"]

    def forward(self, hidden: Tensor, batch: Batch) -> Tensor:
        return self.mixer(self.mixer_norm(self._input.value), batch, residual=hidden)
