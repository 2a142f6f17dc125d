"""Mamba's selective state-space mixer. Ranks split the channels, whose recurrences are independent."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from trireme.kernels.operations import GroupedNorm
from trireme.kernels.recurrent import SelectiveScan
from trireme.kvcache.specs import RecurrentState
from trireme.layers.interfaces import CacheBinding
from trireme.layers.linear import STEERING, ColumnParallelLinear, Projection, RowParallelLinear, locate
from trireme.layers.norm import NormSpec
from trireme.layers.recurrent.convolution import Convolution
from trireme.loader.planner import Planner, joined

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
    selection_norm: NormSpec | None = None  # Of the step's low-rank form, of B and of C. They have Jamba's names.
    prefix: str = "mixer."  # Of its modules' names.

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
        return Mamba(self, planner.within(self.prefix), hidden_size)


class Mamba:
    def __init__(self, spec: MambaSpec, planner: Planner, hidden_size: int) -> None:
        channels = spec.channels
        own = planner.share(channels)
        inputs, gates = locate(["in_proj"], [(channels, own)] * 2)
        self.input = ColumnParallelLinear(planner, [inputs], hidden_size, bias=spec.bias)
        self.gate = ColumnParallelLinear(planner, [gates], hidden_size, bias=spec.bias, activation="silu")
        convolved = [Projection("conv1d", channels, own)]
        self.convolution = Convolution(planner, convolved, spec.conv_taps, bias=spec.conv_bias)

        selection = _NormedSelection if spec.selection_norm else _Selection
        self.select = selection(spec, planner, own)
        self._a_log = planner.tensor("A_log", channels, spec.state_size, rows=own)
        self._d = planner.tensor("D", channels, rows=own)
        self.output = RowParallelLinear(
            planner, Projection("out_proj", channels, own), hidden_size, bias=spec.bias, overflows_float16=True
        )

    def bind(self, binding: CacheBinding) -> None:
        states = self.convolution.bind(binding)
        self._scan = binding.kernels.prepare(SelectiveScan(-self._a_log.value.exp(), self._d.value, states))

    def forward(self, hidden: Tensor, batch: Batch, residual: Tensor | None = None) -> Tensor:
        x = self.convolution(self.input(hidden), batch)
        step, selection = self.select(x)
        y = self._scan(x, step, selection, self.gate(hidden), batch)
        return self.output(y, residual)

    __call__ = forward


class _Selection:
    """x_proj gives the step's low-rank form, then B, then C. The step's projection ignores B and C."""

    def __init__(self, spec: MambaSpec, planner: Planner, own: range) -> None:
        self.project = _x_proj(spec, planner, own)
        self.step = _dt_proj(spec, planner, own, spare_inputs=2 * spec.state_size)

    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The step, and rows that end with B and C."""
        selection = self.project(x)
        return self.step(selection), selection


class _NormedSelection:
    """The same, with a norm of each of x_proj's three results."""

    def __init__(self, spec: MambaSpec, planner: Planner, own: range) -> None:
        norm = spec.selection_norm
        assert norm
        size = spec.state_size
        self.low_rank_step = _x_proj(spec, planner, own, range(spec.step_rank))
        self.step_norm = replace(norm, name="dt_layernorm").build(planner, spec.step_rank)
        self.step = _dt_proj(spec, planner, own)
        self.b_and_c = _x_proj(spec, planner, own, range(spec.step_rank, spec.step_rank + 2 * size))
        weights = [planner.tensor(f"{name}_layernorm.weight", size) for name in "bc" if norm.learnt]
        any_tensor = planner.tensor("D", spec.channels, rows=own)  # Ones are made from it, as there is no torch here.

        def b_and_c_norm(_: object) -> GroupedNorm:
            return GroupedNorm(joined(weights) if weights else any_tensor.value.new_ones(2 * size), size, norm.eps)

        self._norm = planner.operation(b_and_c_norm)

    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor]:
        step = self.step(self.step_norm(self.low_rank_step(x)))
        return step, self._norm.kernel(self.b_and_c(x), None, None)


def _x_proj(spec: MambaSpec, planner: Planner, own: range, rows: range | None = None) -> RowParallelLinear:
    outputs = spec.step_rank + 2 * spec.state_size
    return RowParallelLinear(planner, Projection("x_proj", spec.channels, own), outputs, spared_by=STEERING, rows=rows)


def _dt_proj(spec: MambaSpec, planner: Planner, own: range, spare_inputs: int = 0) -> ColumnParallelLinear:
    step = [Projection("dt_proj", spec.channels, own)]
    return ColumnParallelLinear(planner, step, spec.step_rank, bias=True, spared_by=STEERING, spare_inputs=spare_inputs)
