"""LFM2's gated short convolution. Ranks split the channels."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from trireme.kernels.operations import Multiply
from trireme.kvcache.specs import RecurrentState
from trireme.layers.interfaces import CacheBinding
from trireme.layers.linear import ColumnParallelLinear, Projection, RowParallelLinear, locate
from trireme.layers.recurrent.convolution import Convolution
from trireme.loader.planner import Planner

if TYPE_CHECKING:
    from torch import Tensor

    from trireme.kernels.interface import Batch


@dataclass(frozen=True, kw_only=True)
class ShortConvSpec:
    """out_proj(C * conv(B * x)), where in_proj gives B, C and x."""

    channels: int
    taps: int
    bias: bool = False  # On the convolution and on both projections.

    @property
    def cache_spec(self) -> RecurrentState:
        return RecurrentState(self.channels, self.taps - 1)

    @property
    def rope(self) -> None:
        return None

    @property
    def shardable(self) -> tuple[int, str]:
        return self.channels, "channels"

    def build(self, planner: Planner, hidden_size: int) -> ShortConv:
        return ShortConv(self, planner.within("conv."), hidden_size)


class ShortConv:
    def __init__(self, spec: ShortConvSpec, planner: Planner, hidden_size: int) -> None:
        channels = spec.channels
        own = planner.share(channels)
        b, c, x = locate(["in_proj"], [(channels, own)] * 3)
        self.gated_input = ColumnParallelLinear(planner, [b, x], hidden_size, bias=spec.bias, gated=True)
        self.output_gate = ColumnParallelLinear(planner, [c], hidden_size, bias=spec.bias)
        self.convolution = Convolution(
            planner, [Projection("conv", channels, own)], spec.taps, bias=spec.bias, activation="none"
        )
        self._multiply = planner.operation(lambda _: Multiply())
        self.output = RowParallelLinear(planner, Projection("out_proj", channels, own), hidden_size, bias=spec.bias)

    def bind(self, binding: CacheBinding) -> None:
        self.convolution.bind(binding)

    def forward(self, hidden: Tensor, batch: Batch, residual: Tensor | None = None) -> Tensor:
        mixed = self.convolution(self.gated_input(hidden), batch)
        return self.output(self._multiply.kernel(mixed, self.output_gate(hidden)), residual)

    __call__ = forward
