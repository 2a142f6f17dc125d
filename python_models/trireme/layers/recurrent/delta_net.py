"""Gated DeltaNet, the linear attention of Qwen3-Next, Qwen3.5 and Kimi Linear. Ranks split the value heads."""

from __future__ import annotations

from collections.abc import Callable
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

_SEPARATE_CONVOLUTIONS = ("q_conv1d", "k_conv1d", "v_conv1d")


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
    decays_by_row: bool = False  # Kimi's: a step for each of a head's key features, instead of one for the head.
    log_decay_floor: float = 0.0  # See DeltaRule.

    prefix: str = "linear_attn."  # Of its modules' names.
    qkv_names: tuple[str, ...] = ("in_proj_qkv",)  # Or a module for each.
    gate_name: str = "in_proj_z"
    beta_name: str = "in_proj_b"
    step_name: str = "in_proj_a"
    output_name: str = "out_proj"
    # Modules that first narrow the input to key_dim features, for a gate and a step of low rank.
    gate_down_name: str | None = None
    step_down_name: str | None = None
    # A checkpoint may instead have this module, with Q, K, V, the gate, beta and the step.
    fused_name: str | None = None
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
        betas = spec.value_heads, heads
        steps = (spec.value_heads * spec.key_dim, features_of(heads, spec.key_dim)) if spec.decays_by_row else betas

        if spec.fused_by_key_head:
            inputs = _fused_by_key_head(spec, heads, key_heads)
        elif spec.fused_name and planner.stored_shape(f"{spec.fused_name}.weight"):
            *qkv, gate, beta, step = locate([spec.fused_name], [keys, keys, values, values, betas, steps])
            inputs = _Inputs(qkv, [gate], [beta], [step])
        else:
            inputs = _Inputs(
                qkv=locate(spec.qkv_names, [keys, keys, values]),
                gate=[Projection(spec.gate_name, *values)],
                beta=[Projection(spec.beta_name, *betas)],
                step=[Projection(spec.step_name, *steps)],
            )
        self.qkv = ColumnParallelLinear(planner, inputs.qkv, hidden_size)
        self.gate_down, gate_inputs = _narrowing(planner, spec.gate_down_name, spec.key_dim, hidden_size)
        self.gate = ColumnParallelLinear(planner, inputs.gate, gate_inputs, activation=spec.gate_activation)
        self.beta = ColumnParallelLinear(planner, inputs.beta, hidden_size, spared_by=STEERING)
        self.step_down, step_inputs = _narrowing(planner, spec.step_down_name, spec.key_dim, hidden_size)
        self.step = ColumnParallelLinear(planner, inputs.step, step_inputs, spared_by=STEERING)

        convolved = _convolved(planner, [keys, keys, values])
        self.convolution = Convolution(planner, convolved, spec.conv_taps, activation=spec.activation)
        kimi_shape = (1, 1, spec.value_heads, 1)
        a_log_shape = kimi_shape if planner.stored_shape("A_log") == kimi_shape else (spec.value_heads,)
        self._a_log = planner.tensor("A_log", *a_log_shape)  # Of all ranks' heads.
        self._own_heads = slice(heads.start, heads.stop)
        self._step_bias = planner.tensor("dt_bias", steps[0], rows=steps[1])
        self.norm = GroupNorm(spec.norm, planner, spec.value_heads, spec.value_dim, values[1], shared_weight=True)
        self.output = RowParallelLinear(planner, Projection(spec.output_name, *values), hidden_size)

    def bind(self, binding: CacheBinding) -> None:
        spec = self._spec
        states = self.convolution.bind(binding)
        rates = self._a_log.value.flatten()[self._own_heads].exp()
        rule = DeltaRule(self._heads, rates, self._step_bias.value, states, spec.beta_scale, spec.log_decay_floor)
        self._rule = binding.kernels.prepare(rule)

    def forward(self, hidden: Tensor, batch: Batch, residual: Tensor | None = None) -> Tensor:
        qkv = self.convolution(self.qkv(hidden), batch)
        recalled = self._rule(qkv, self.beta(hidden), self.step(self.step_down(hidden)), batch)
        return self.output(self.norm(recalled, self.gate(self.gate_down(hidden))), residual)

    __call__ = forward


def _narrowing(
    planner: Planner, module: str | None, size: int, hidden_size: int
) -> tuple[Callable[[Tensor], Tensor], int]:
    """The first half of a low-rank projection, which every rank has whole, and its width. Without one, the identity."""
    if module is None:
        return lambda hidden: hidden, hidden_size
    return ColumnParallelLinear(planner, [Projection.whole(module, size)], hidden_size, spared_by=STEERING), size


def _convolved(planner: Planner, parts: list[tuple[int, range]]) -> list[Projection]:
    """This rank's channels of Q, K and V, in one convolution or in three that lie end to end."""
    fused = locate(["conv1d"], parts)
    shapes = [planner.stored_shape(f"{module}.weight") for module in _SEPARATE_CONVOLUTIONS]
    if not any(shapes):
        return fused
    if not all(shapes) or sum(shape[0] for shape in shapes) != fused[0].features:
        return locate(_SEPARATE_CONVOLUTIONS, parts)  # So that the error names the tensor that is wrong.
    # transformers saves three equal ones, even if V is wider than Q and K.
    pieces = []
    offset = 0
    for module, (channels, *_) in zip(_SEPARATE_CONVOLUTIONS, shapes, strict=True):
        overlaps = [range(max(each.own.start - offset, 0), min(each.own.stop - offset, channels)) for each in fused]
        owned = [own for own in overlaps if own] or [range(0)]  # Each is asked for, so that none is found unused.
        pieces += [Projection(module, channels, own) for own in owned]
        offset += channels
    return pieces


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
