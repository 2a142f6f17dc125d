"""MiniMax-Text-01's block, in which each branch is alpha * norm(x) + beta * f(norm(x))."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from trireme.kernels.operations import Multiply
from trireme.layers.block import BlockSpec, BlockWithMLP
from trireme.loader.planner import Planner

if TYPE_CHECKING:
    from torch import Tensor

    from trireme.kernels.interface import Batch


@dataclass(frozen=True)
class Factors:
    alpha: float  # Of the residual stream.
    beta: float  # Of the branch.


@dataclass(frozen=True, kw_only=True)
class WeightedBlockSpec(BlockSpec):
    mixer_factors: Factors
    mlp_factors: Factors

    def build(self, planner: Planner, hidden_size: int) -> WeightedBlock:
        return WeightedBlock(self, planner.at(self.prefix), hidden_size)


class WeightedBlock(BlockWithMLP):
    def __init__(self, spec: WeightedBlockSpec, planner: Planner, hidden_size: int) -> None:
        super().__init__(spec, planner, hidden_size)
        self._add_mixed = _WeightedSum(spec.mixer_factors, planner)
        self._add_transformed = _WeightedSum(spec.mlp_factors, planner)

    def forward(self, hidden: Tensor, batch: Batch) -> Tensor:
        normed = self.mixer_norm(hidden)
        hidden = self._add_mixed(normed, self.mixer(normed, batch))
        normed = self.mlp_norm(hidden)
        return self._add_transformed(normed, self.mlp(normed))


class _WeightedSum:
    def __init__(self, factors: Factors, planner: Planner) -> None:
        self._alpha = planner.operation(lambda _: Multiply(factors.alpha))
        self._beta = planner.operation(lambda _: Multiply(factors.beta))

    def __call__(self, residual: Tensor, branch: Tensor) -> Tensor:
        return self._beta.kernel(branch, None, self._alpha.kernel(residual))
