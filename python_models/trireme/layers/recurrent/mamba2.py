"""Mamba-2's mixer. Ranks split the heads. With more ranks than groups, several compute one group's B and C."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from trireme.distributed.partition import share_heads
from trireme.kernels.operations import Activation, Multiply
from trireme.kernels.recurrent import Mamba2Scan, StateHeads
from trireme.kvcache.specs import RecurrentState
from trireme.layers.attention import features_of
from trireme.layers.interfaces import CacheBinding
from trireme.layers.linear import STEERING, ColumnParallelLinear, Projection, RowParallelLinear, locate
from trireme.layers.norm import NormSpec
from trireme.layers.recurrent.convolution import Convolution
from trireme.layers.recurrent.group_norm import GroupNorm
from trireme.loader.planner import Planner

if TYPE_CHECKING:
    from torch import Tensor

    from trireme.kernels.interface import Batch


@dataclass(frozen=True, kw_only=True)
class Mamba2Spec:
    """in_proj gives the gate z, then x, B and C, which are convolved, and then the time step dt."""

    heads: int
    head_dim: int
    groups: int  # Consecutive heads share one group's B and C.
    state_size: int
    conv_taps: int
    norm: NormSpec | None  # Within each group.
    norm_before_gate: bool = False
    x_b_c_scales: tuple[float, float, float] = (1.0, 1.0, 1.0)  # They multiply in_proj's results,
    step_scale: float = 1.0  # and so does this.
    activation: Activation = "silu"  # After the convolution.
    step_limits: tuple[float, float] = (0.0, math.inf)
    bias: bool = False  # On the input and output projections.
    conv_bias: bool = True
    prefix: str = "mixer."  # Of its modules' names.

    @property
    def cache_spec(self) -> RecurrentState:
        """The scan's state, and the convolution's last inputs."""
        history = self.conv_taps - 1
        per_head = self.head_dim * (self.state_size + history)
        return RecurrentState(self.heads, per_head, self.groups, 2 * self.state_size * history)

    @property
    def rope(self) -> None:
        return None

    @property
    def shardable(self) -> tuple[int, str]:
        return self.heads, "Mamba heads"

    def build(self, planner: Planner, hidden_size: int) -> Mamba2:
        return Mamba2(self, planner.within(self.prefix), hidden_size)


class Mamba2:
    def __init__(self, spec: Mamba2Spec, planner: Planner, hidden_size: int) -> None:
        self._spec = spec
        heads, groups = share_heads(spec.heads, spec.groups, planner.rank, planner.ranks)
        self._heads = StateHeads(len(heads), len(groups), spec.state_size, spec.head_dim)
        channels = spec.heads * spec.head_dim, features_of(heads, spec.head_dim)
        keys = spec.groups * spec.state_size, features_of(groups, spec.state_size)

        gate, *x_b_c, step = locate(["in_proj"], [channels, channels, keys, keys, (spec.heads, heads)])
        self.gate = ColumnParallelLinear(planner, [gate], hidden_size, bias=spec.bias, activation="silu")
        self.input = ColumnParallelLinear(planner, x_b_c, hidden_size, bias=spec.bias)
        self.step = ColumnParallelLinear(planner, [step], hidden_size, bias=spec.bias, spared_by=STEERING)
        self._scale_step = planner.operation(lambda _: Multiply(spec.step_scale)) if spec.step_scale != 1 else None
        convolved = locate(["conv1d"], [channels, keys, keys])
        self.convolution = Convolution(
            planner,
            convolved,
            spec.conv_taps,
            bias=spec.conv_bias,
            activation=spec.activation,
            input_scales=spec.x_b_c_scales,
        )
        self._a_log = planner.tensor("A_log", spec.heads, rows=heads)
        self._d = planner.tensor("D", spec.heads, rows=heads)
        self._step_bias = planner.tensor("dt_bias", spec.heads, rows=heads)
        group_size = spec.heads // spec.groups * spec.head_dim
        self.norm = GroupNorm(spec.norm, planner, spec.groups, group_size, channels[1]) if spec.norm else None
        self.output = RowParallelLinear(
            planner, Projection("out_proj", *channels), hidden_size, bias=spec.bias, overflows_float16=True
        )

    def bind(self, binding: CacheBinding) -> None:
        states = self.convolution.bind(binding)
        a = -self._a_log.value.exp()
        scan = Mamba2Scan(self._heads, a, self._d.value, self._step_bias.value, states, self._spec.step_limits)
        self._scan = binding.kernels.prepare(scan)

    def forward(self, hidden: Tensor, batch: Batch, residual: Tensor | None = None) -> Tensor:
        x_b_c = self.convolution(self.input(hidden), batch)
        step = self.step(hidden)
        if self._scale_step:
            step = self._scale_step.kernel(step)
        gate = self.gate(hidden)
        if self.norm and self._spec.norm_before_gate:
            return self.output(self.norm(self._scan(x_b_c, step, None, batch), gate), residual)
        y = self._scan(x_b_c, step, gate, batch)
        return self.output(self.norm(y) if self.norm else y, residual)

    __call__ = forward
