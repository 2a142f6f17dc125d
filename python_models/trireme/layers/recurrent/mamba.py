"""Mamba's selective state-space mixer. Ranks split the channels, whose recurrences are independent."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from trireme.kernels.recurrent import SelectiveScan
from trireme.kvcache.specs import RecurrentState
from trireme.layers.interfaces import CacheBinding
from trireme.layers.linear import STEERING, ColumnParallelLinear, Projection, RowParallelLinear, locate
from trireme.layers.recurrent.convolution import Convolution
from trireme.loader.planner import Planner

if TYPE_CHECKING:
    from torch import Tensor

    from trireme.kernels.interface import Batch


@dataclass(frozen=True, kw_only=True)
class MambaSpec:
    channels: int
    state_size: int
    conv_taps: int
    step_rank: int  # The time step is a low-rank function of the input.
    bias: bool  # On the input and output projections.
    conv_bias: bool

    @property
    def cache_spec(self) -> RecurrentState:
        """The convolution's last inputs, and the scan's state."""
        return RecurrentState(self.channels, self.conv_taps - 1 + self.state_size)

    @property
    def rope(self) -> None:
        return None

    @property
    def shardable(self) -> tuple[int, str]:
        return self.channels, "channels"

    def build(self, planner: Planner, hidden_size: int) -> Mamba:
        return Mamba(self, planner, hidden_size)


class Mamba:
    def __init__(self, spec: MambaSpec, planner: Planner, hidden_size: int) -> None:
        channels = spec.channels
        own = planner.share(channels)
        inputs, gates = locate(["mixer.in_proj"], [(channels, own)] * 2)
        self.input = ColumnParallelLinear(planner, [inputs], hidden_size, bias=spec.bias)
        self.gate = ColumnParallelLinear(planner, [gates], hidden_size, bias=spec.bias, activation="silu")
        convolved = [Projection("mixer.conv1d", channels, own)]
        self.convolution = Convolution(planner, convolved, spec.conv_taps, bias=spec.conv_bias)

        # The selection is the step's low-rank form, then B, then C. The step's projection ignores B and C.
        b_and_c = 2 * spec.state_size
        self.selection = RowParallelLinear(
            planner, Projection("mixer.x_proj", channels, own), spec.step_rank + b_and_c, spared_by=STEERING
        )
        self.step = ColumnParallelLinear(
            planner,
            [Projection("mixer.dt_proj", channels, own)],
            spec.step_rank,
            bias=True,
            spared_by=STEERING,
            spare_inputs=b_and_c,
        )

        self._a_log = planner.tensor("mixer.A_log", channels, spec.state_size, rows=own)
        self._d = planner.tensor("mixer.D", channels, rows=own)
        self.output = RowParallelLinear(
            planner, Projection("mixer.out_proj", channels, own), hidden_size, bias=spec.bias, overflows_float16=True
        )

    def bind(self, binding: CacheBinding) -> None:
        states = self.convolution.bind(binding)
        self._scan = binding.kernels.prepare(SelectiveScan(-self._a_log.value.exp(), self._d.value, states))

    def forward(self, hidden: Tensor, batch: Batch, residual: Tensor | None = None) -> Tensor:
        x = self.convolution(self.input(hidden), batch)
        selection = self.selection(x)
        y = self._scan(x, self.step(selection), selection, self.gate(hidden), batch)
        return self.output(y, residual)

    __call__ = forward
