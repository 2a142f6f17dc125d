"""MiniMax's lightning attention: linear attention with a fixed decay for each head. Ranks split the heads.

That is Mamba-2's scan with a time step of 1 and no skip connection. V is its x, K its B and Q its C.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from trireme.kernels.operations import Activation
from trireme.kernels.recurrent import Mamba2Scan, StateHeads
from trireme.kvcache.specs import RecurrentState
from trireme.layers.attention import features_of
from trireme.layers.interfaces import CacheBinding
from trireme.layers.linear import ColumnParallelLinear, Projection, RowParallelLinear
from trireme.layers.norm import NormSpec
from trireme.layers.recurrent.group_norm import GroupNorm
from trireme.loader.planner import Planner

if TYPE_CHECKING:
    from torch import Tensor

    from trireme.kernels.interface import Batch


@dataclass(frozen=True, kw_only=True)
class LightningAttentionSpec:
    heads: int
    head_dim: int
    rates: tuple[float, ...]  # A head's decay is exp(-rate). If the checkpoint has a slope_rate, that counts.
    activation: Activation  # Of Q, K and V.
    norm: NormSpec  # Across all heads, before the gate.

    @property
    def cache_spec(self) -> RecurrentState:
        return RecurrentState(self.heads, self.head_dim**2)

    @property
    def rope(self) -> None:
        return None

    @property
    def shardable(self) -> tuple[int, str]:
        return self.heads, "linear attention heads"

    def build(self, planner: Planner, hidden_size: int) -> LightningAttention:
        return LightningAttention(self, planner.within("self_attn."), hidden_size)


class LightningAttention:
    def __init__(self, spec: LightningAttentionSpec, planner: Planner, hidden_size: int) -> None:
        self._spec = spec
        self._heads = heads = planner.share(spec.heads)
        dim = spec.head_dim
        width = spec.heads * dim
        own = features_of(heads, dim)

        starts = [(3 * head + part) * dim for part in (2, 1, 0) for head in heads]  # Stored as Q, K, V for each head.
        v_k_q = [Projection("qkv_proj", 3 * width, range(start, start + dim)) for start in starts]
        self.input = ColumnParallelLinear(planner, v_k_q, hidden_size, activation=spec.activation)
        gate = Projection("output_gate", width, own)
        self.gate = ColumnParallelLinear(planner, [gate], hidden_size, activation="sigmoid")
        # The scan takes a step for each head, which its limits turn into 1. So any matrix of that height will do.
        self.step = ColumnParallelLinear(planner, [Projection("output_gate", width, heads)], hidden_size)
        has_rates = planner.stored_shape("slope_rate")
        self._stored_rates = planner.tensor("slope_rate", spec.heads, 1, 1, rows=heads) if has_rates else None
        self.norm = GroupNorm(spec.norm, planner, 1, width, own)
        self.output = RowParallelLinear(planner, Projection("out_proj", width, own), hidden_size)

    def bind(self, binding: CacheBinding) -> None:
        states = binding.cache
        count = len(self._heads)
        rates = states.new_tensor([self._spec.rates[head] for head in self._heads])
        if self._stored_rates:
            rates = self._stored_rates.value.flatten()
        zeros = rates.new_zeros(count)
        heads = StateHeads(count, count, self._spec.head_dim, self._spec.head_dim)
        self._scan = binding.kernels.prepare(Mamba2Scan(heads, -rates, zeros, zeros, states, step_limits=(1.0, 1.0)))

    def forward(self, hidden: Tensor, batch: Batch, residual: Tensor | None = None) -> Tensor:
        recalled = self._scan(self.input(hidden), self.step(hidden), None, batch)
        return self.output(self.norm(recalled, self.gate(hidden)), residual)

    __call__ = forward
