"""The blocks of A.X-K1 and A.X-K2. No other family has them, so their names are fixed here."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from trireme.checkpoint.quantized.settings import INT4, INT8
from trireme.kernels.operations import Activation, Multiply
from trireme.layers.block import BlockSpec, BlockWithMLP
from trireme.layers.linear import ColumnParallelLinear, Projection
from trireme.loader.planner import Planner

if TYPE_CHECKING:
    from torch import Tensor

    from trireme.kernels.interface import Batch


@dataclass(frozen=True, kw_only=True)
class NormedExpertsBlockSpec(BlockSpec):
    """A.X-K1's: a pre-norm block with one more norm, on its feed-forward's output."""

    def build(self, planner: Planner, hidden_size: int) -> NormedExpertsBlock:
        return NormedExpertsBlock(self, planner.at(self.prefix), hidden_size)


class NormedExpertsBlock(BlockWithMLP):
    def __init__(self, spec: BlockSpec, planner: Planner, hidden_size: int) -> None:
        super().__init__(spec, planner, hidden_size)
        assert spec.mlp_norm
        self.mlp_output_norm = replace(spec.mlp_norm, name="post_mlp_layernorm").build(planner, hidden_size)

    def forward(self, hidden: Tensor, batch: Batch) -> Tensor:
        hidden = self.mixer(self.mixer_norm(hidden), batch, residual=hidden)
        return self.mlp_output_norm(self.mlp(self.mlp_norm(hidden)), residual=hidden)


@dataclass(frozen=True, kw_only=True)
class GatedNormBlockSpec(BlockSpec):
    """A.X-K2's: a pre-norm block in which a norm's output is gated."""

    gate_rank: int
    gates_mlp_norm: bool  # The mixer's norm always has a gate.

    def build(self, planner: Planner, hidden_size: int) -> GatedNormBlock:
        return GatedNormBlock(self, planner.at(self.prefix), hidden_size)


class GatedNormBlock(BlockWithMLP):
    def __init__(self, spec: GatedNormBlockSpec, planner: Planner, hidden_size: int) -> None:
        super().__init__(spec, planner, hidden_size)
        self.mixer_gate = _NormGate(planner.within("input_layernorm."), hidden_size, spec.gate_rank)
        self.mlp_gate = None
        if spec.gates_mlp_norm:
            self.mlp_gate = _NormGate(planner.within("post_attention_layernorm."), hidden_size, spec.gate_rank)

    def forward(self, hidden: Tensor, batch: Batch) -> Tensor:
        hidden = self.mixer(self.mixer_gate(self.mixer_norm(hidden)), batch, residual=hidden)
        normed = self.mlp_norm(hidden)
        return self.mlp(self.mlp_gate(normed) if self.mlp_gate else normed, residual=hidden)


class _NormGate:
    """x * sigmoid(up(silu(down(x)))). It is small, so no rank splits it."""

    def __init__(self, planner: Planner, hidden_size: int, rank: int) -> None:
        def linear(module: str, inputs: int, outputs: int, activation: Activation) -> ColumnParallelLinear:
            whole = Projection.whole(module, outputs)
            return ColumnParallelLinear(planner, [whole], inputs, activation=activation, spared_by=(INT8, INT4))

        self.down = linear("W_down", hidden_size, rank, "silu")
        self.up = linear("W_up", rank, hidden_size, "sigmoid")
        self._multiply = planner.operation(lambda _: Multiply())

    def forward(self, x: Tensor) -> Tensor:
        return self._multiply.kernel(x, self.up(self.down(x)))

    __call__ = forward
