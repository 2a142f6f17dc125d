"""Gated DeltaNet, the linear attention of Qwen3-Next and Qwen3.5. Ranks split the value heads."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from trireme.distributed.partition import share_heads
from trireme.kernels.operations import Activation
from trireme.kernels.recurrent import DeltaRule, StateHeads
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
class DeltaNetSpec:
    """The default names are Qwen3.5's."""

    key_heads: int  # Each serves consecutive value heads.
    value_heads: int
    key_dim: int
    value_dim: int
    conv_taps: int
    norm: NormSpec  # Of each head's result, before the gate.
    activation: Activation = "silu"  # After the convolution.
    gate_activation: Activation = "silu"
    beta_scale: float = 1.0

    prefix: str = "linear_attn."  # Of its modules' names.
    qkv_names: tuple[str, ...] = ("in_proj_qkv",)  # Or a module for each.
    conv_names: tuple[str, ...] = ("conv1d",)  # The same.
    gate_name: str = "in_proj_z"
    beta_name: str = "in_proj_b"
    step_name: str = "in_proj_a"
    output_name: str = "out_proj"
    # Qwen3-Next's layout. For each key head, the QKV module has its query, its key, its values and their gates, and
    # beta's module has its betas and their steps.
    fused_by_key_head: bool = False

    @property
    def cache_spec(self) -> RecurrentState:
        """The rule's state, and the convolution's last inputs."""
        history = self.conv_taps - 1
        per_head = self.value_dim * (self.key_dim + history)
        return RecurrentState(self.value_heads, per_head, self.key_heads, 2 * self.key_dim * history)

    @property
    def rope(self) -> None:
        return None

    @property
    def shardable(self) -> tuple[int, str]:
        return self.value_heads, "linear attention heads"

    def build(self, planner: Planner, hidden_size: int) -> DeltaNet:
        return DeltaNet(self, planner.within(self.prefix), hidden_size)


@dataclass(frozen=True)
class _Inputs:
    """Where one rank's rows of the input projections are stored."""

    qkv: list[Projection]
    gate: list[Projection]
    beta: list[Projection]
    step: list[Projection]


class DeltaNet:
    def __init__(self, spec: DeltaNetSpec, planner: Planner, hidden_size: int) -> None:
        self._spec = spec
        heads, key_heads = share_heads(spec.value_heads, spec.key_heads, planner.rank, planner.ranks)
        self._heads = StateHeads(len(heads), len(key_heads), spec.key_dim, spec.value_dim)
        keys = spec.key_heads * spec.key_dim, features_of(key_heads, spec.key_dim)
        values = spec.value_heads * spec.value_dim, features_of(heads, spec.value_dim)

        if spec.fused_by_key_head:
            inputs = _fused_by_key_head(spec, heads, key_heads)
        else:
            inputs = _Inputs(
                qkv=locate(spec.qkv_names, [keys, keys, values]),
                gate=[Projection(spec.gate_name, *values)],
                beta=[Projection(spec.beta_name, spec.value_heads, heads)],
                step=[Projection(spec.step_name, spec.value_heads, heads)],
            )
        self.qkv = ColumnParallelLinear(planner, inputs.qkv, hidden_size)
        self.gate = ColumnParallelLinear(planner, inputs.gate, hidden_size, activation=spec.gate_activation)
        self.beta = ColumnParallelLinear(planner, inputs.beta, hidden_size, spared_by=STEERING)
        self.step = ColumnParallelLinear(planner, inputs.step, hidden_size, spared_by=STEERING)

        convolved = locate(spec.conv_names, [keys, keys, values])
        self.convolution = Convolution(planner, convolved, spec.conv_taps, activation=spec.activation)
        self._a_log = planner.tensor("A_log", spec.value_heads, rows=heads)
        self._step_bias = planner.tensor("dt_bias", spec.value_heads, rows=heads)
        self.norm = GroupNorm(spec.norm, planner, spec.value_heads, spec.value_dim, values[1], shared_weight=True)
        self.output = RowParallelLinear(planner, Projection(spec.output_name, *values), hidden_size)

    def bind(self, binding: CacheBinding) -> None:
        states = self.convolution.bind(binding)
        rule = DeltaRule(self._heads, self._a_log.value.exp(), self._step_bias.value, states, self._spec.beta_scale)
        self._rule = binding.kernels.prepare(rule)

    def forward(self, hidden: Tensor, batch: Batch, residual: Tensor | None = None) -> Tensor:
        qkv = self.convolution(self.qkv(hidden), batch)
        recalled = self._rule(qkv, self.beta(hidden), self.step(hidden), batch)
        return self.output(self.norm(recalled, self.gate(hidden)), residual)

    __call__ = forward


def _fused_by_key_head(spec: DeltaNetSpec, heads: range, key_heads: range) -> _Inputs:
    group = spec.value_heads // spec.key_heads
    key = spec.key_dim, range(spec.key_dim)
    by_key_head = []
    for key_head in key_heads:
        own = range(max(heads.start - key_head * group, 0), min(heads.stop - key_head * group, group))  # Of its group.
        value = group * spec.value_dim, features_of(own, spec.value_dim)
        wide = _of_one_head(spec.qkv_names[0], [key, key, value, value], key_head, spec.key_heads)
        by_key_head.append(wide + _of_one_head(spec.beta_name, [(group, own)] * 2, key_head, spec.key_heads))
    queries, keys, values, gates, betas, steps = map(list, zip(*by_key_head, strict=True))
    return _Inputs(queries + keys + values, gates, betas, steps)


def _of_one_head(module: str, parts: list[tuple[int, range]], head: int, heads: int) -> list[Projection]:
    """As `locate`, in a module that has such parts for each of its heads in turn."""
    width = sum(features for features, _ in parts)
    offset = head * width
    located = [each.own for each in locate([module], parts)]
    return [Projection(module, heads * width, range(offset + own.start, offset + own.stop)) for own in located]
