"""Falcon-H1's layer, in which attention and Mamba-2 read the same norm, and their results are added.

A block has one cache, so the layer is two blocks. The first leaves the residual stream as it is.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from trireme.kernels.operations import Multiply
from trireme.layers.block import Block, BlockSpec, BlockWithMLP
from trireme.loader.planner import Planner

if TYPE_CHECKING:
    from torch import Tensor

    from trireme.kernels.interface import Batch


@dataclass(frozen=True)
class Multipliers:
    """What a branch's input and its result are multiplied by."""

    input: float
    output: float


@dataclass(frozen=True, kw_only=True)
class FirstMixerSpec(BlockSpec):
    mixer_multipliers: Multipliers

    def build(self, planner: Planner, hidden_size: int) -> FirstMixer:
        return FirstMixer(self, planner.at(self.prefix), hidden_size)


class FirstMixer(Block):
    def __init__(self, spec: FirstMixerSpec, planner: Planner, hidden_size: int) -> None:
        super().__init__(spec, planner, hidden_size)
        self.mixer.output.reduces = False  # One all-reduce serves both mixers.
        self._branch = _Branch(spec.mixer_multipliers, planner)
        self._normed = planner.carried["mixers' input"]
        self._mixed = planner.carried["first mixer's result"]

    def forward(self, hidden: Tensor, batch: Batch) -> Tensor:
        self._normed.value = self.mixer_norm(hidden)
        self._mixed.value = self._branch(lambda x: self.mixer(x, batch), self._normed.value)
        return hidden


@dataclass(frozen=True, kw_only=True)
class SecondMixerSpec(BlockSpec):
    mixer_multipliers: Multipliers
    mlp_multipliers: Multipliers

    def build(self, planner: Planner, hidden_size: int) -> SecondMixer:
        return SecondMixer(self, planner.at(self.prefix), hidden_size)


class SecondMixer(BlockWithMLP):
    def __init__(self, spec: SecondMixerSpec, planner: Planner, hidden_size: int) -> None:
        super().__init__(spec, planner, hidden_size)
        planner.refuse_lora_bias(r"(mamba\.in_proj|feed_forward\..*)")  # Their multipliers are folded into others.
        self.mixer.output.reduces = False
        self._mixer_branch = _Branch(spec.mixer_multipliers, planner)
        self._mlp_branch = _Branch(spec.mlp_multipliers, planner)
        self._normed = planner.carried["mixers' input"]
        self._mixed = planner.carried["first mixer's result"]
        self._all_reduce = planner.all_reduce if planner.ranks > 1 else None
        self._add = planner.operation(lambda _: Multiply())

    def forward(self, hidden: Tensor, batch: Batch) -> Tensor:
        mixed = self._mixer_branch(lambda x: self.mixer(x, batch), self._normed.value, residual=self._mixed.value)
        hidden = self._all_reduce.kernel(mixed, hidden) if self._all_reduce else self._add.kernel(mixed, None, hidden)
        return self._mlp_branch(self.mlp, self.mlp_norm(hidden), residual=hidden)


class _Branch:
    """multipliers.output * layer(multipliers.input * x) + residual"""

    def __init__(self, multipliers: Multipliers, planner: Planner) -> None:
        self._scale_input = planner.operation(lambda _: Multiply(multipliers.input))
        self._scale_output = planner.operation(lambda _: Multiply(multipliers.output))

    def __call__(self, layer: Callable[[Tensor], Tensor], x: Tensor, residual: Tensor | None = None) -> Tensor:
        return self._scale_output.kernel(layer(self._scale_input.kernel(x)), None, residual)
