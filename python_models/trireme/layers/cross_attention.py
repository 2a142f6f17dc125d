"""A decoder's attention over an encoder's output."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from trireme.kernels import operations as ops
from trireme.kvcache.specs import CrossKV
from trireme.layers.attention import features_of
from trireme.layers.interfaces import CacheBinding
from trireme.layers.linear import ColumnParallelLinear, Projection, RowParallelLinear
from trireme.loader.planner import Planner

if TYPE_CHECKING:
    from torch import Tensor

    from trireme.kernels.interface import Batch


@dataclass(frozen=True, kw_only=True)
class CrossAttentionSpec:
    heads: int
    head_dim: int
    scale: float
    qkv_names: tuple[str, str, str]
    output_name: str
    overflows_float16: bool = False

    @property
    def cache_spec(self) -> CrossKV:
        return CrossKV(self.heads, self.head_dim)

    @property
    def rope(self) -> None:
        return None

    @property
    def shardable(self) -> tuple[int, str]:
        return self.heads, "attention heads"

    def build(self, planner: Planner, hidden_size: int) -> CrossAttention:
        return CrossAttention(self, planner, hidden_size)


class CrossAttention:
    def __init__(self, spec: CrossAttentionSpec, planner: Planner, hidden_size: int) -> None:
        self._spec = spec
        self._heads = planner.share(spec.heads)
        features = spec.heads * spec.head_dim
        own = features_of(self._heads, spec.head_dim)
        query, key, value = (Projection(name, features, own) for name in spec.qkv_names)
        self.query = ColumnParallelLinear(planner, [query], hidden_size)
        self.key_value = ColumnParallelLinear(planner, [key, value], hidden_size)
        self.output = RowParallelLinear(
            planner, Projection(spec.output_name, features, own), hidden_size, overflows_float16=spec.overflows_float16
        )

    def bind(self, binding: CacheBinding) -> None:
        heads = len(self._heads)
        dim = self._spec.head_dim
        writing = ops.AttentionSettings(ops.Heads(0, heads, dim), self._spec.scale)
        reading = ops.AttentionSettings(
            ops.Heads(heads, heads, dim), self._spec.scale, writes_cache=False, causal=False
        )
        self._write_cache = binding.kernels.prepare(ops.PagedAttention(writing, binding.cache))
        self._attend = binding.kernels.prepare(ops.PagedAttention(reading, binding.cache))

    def cache_encoder_output(self, encoded: Tensor, batch: Batch) -> None:
        """Runs once for each prompt."""
        self._write_cache(self.key_value(encoded), batch)

    def forward(self, hidden: Tensor, batch: Batch, residual: Tensor | None = None) -> Tensor:
        attended = self._attend(self.query(hidden), batch)
        return self.output(attended, residual)

    __call__ = forward
