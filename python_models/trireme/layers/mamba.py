"""Mamba's selective state-space mixer. Ranks split the channels, whose recurrences are independent."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from trireme.checkpoint.quantized.settings import INT4, INT8
from trireme.kernels import operations as ops
from trireme.kvcache.specs import RecurrentState
from trireme.layers.interfaces import CacheBinding
from trireme.layers.linear import ColumnParallelLinear, Projection, RowParallelLinear, locate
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
        self._filter = planner.tensor("mixer.conv1d.weight", channels, 1, spec.conv_taps, rows=own)
        self._filter_bias = planner.tensor("mixer.conv1d.bias", channels, rows=own) if spec.conv_bias else None

        # These two small matrices steer the recurrence, so integer schemes leave them unquantized.
        # The selection is the step's low-rank form, then B, then C. The step's projection ignores B and C.
        b_and_c = 2 * spec.state_size
        self.selection = RowParallelLinear(
            planner, Projection("mixer.x_proj", channels, own), spec.step_rank + b_and_c, spared_by=(INT8, INT4)
        )
        self.step = ColumnParallelLinear(
            planner,
            [Projection("mixer.dt_proj", channels, own)],
            spec.step_rank,
            bias=True,
            spared_by=(INT8, INT4),
            spare_inputs=b_and_c,
        )

        self._a_log = planner.tensor("mixer.A_log", channels, spec.state_size, rows=own)
        self._d = planner.tensor("mixer.D", channels, rows=own)
        self.output = RowParallelLinear(
            planner, Projection("mixer.out_proj", channels, own), hidden_size, bias=spec.bias, overflows_float16=True
        )

    def bind(self, binding: CacheBinding) -> None:
        filter = self._filter.value[:, 0]
        channels, taps = filter.shape
        bias = self._filter_bias.value if self._filter_bias else filter.new_zeros(channels)
        conv_states, scan_states = binding.cache.tensor_split([(taps - 1) * channels], dim=1)
        self._convolve = binding.kernels.prepare(ops.CausalConv(filter, bias, conv_states))
        self._scan = binding.kernels.prepare(ops.SelectiveScan(-self._a_log.value.exp(), self._d.value, scan_states))

    def forward(self, hidden: Tensor, batch: Batch, residual: Tensor | None = None) -> Tensor:
        x = self._convolve(self.input(hidden), batch)
        selection = self.selection(x)
        y = self._scan(x, self.step(selection), selection, self.gate(hidden), batch)
        return self.output(y, residual)

    __call__ = forward
