"""The indexer of DeepSeek sparse attention: a small attention that chooses the keys which each token sees."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from trireme.checkpoint.quantized.settings import INT4, INT8
from trireme.kernels import latent as ops
from trireme.layers.interfaces import CacheBinding
from trireme.layers.linear import ColumnParallelLinear, Projection
from trireme.layers.norm import layer_norm
from trireme.loader.planner import Planner

if TYPE_CHECKING:
    from torch import Tensor

    from trireme.kernels.interface import Batch


@dataclass(frozen=True, kw_only=True)
class IndexerSpec:
    heads: int
    head_dim: int
    top_k: int
    interleaved: bool = False  # Its rotation pairs neighbouring dimensions.


class Indexer:
    """Every rank runs all of it. It leaves out the scales of its scores, as they change no choice."""

    def __init__(self, spec: IndexerSpec, planner: Planner, hidden_size: int, query_inputs: int) -> None:
        self._spec = spec
        query = Projection.whole("indexer.wq_b", spec.heads * spec.head_dim)
        self.query = ColumnParallelLinear(planner, [query], query_inputs)
        self.key = ColumnParallelLinear(planner, [Projection.whole("indexer.wk", spec.head_dim)], hidden_size)
        self.key_norm = layer_norm("indexer.k_norm", eps=1e-6).build(planner, spec.head_dim)
        weights = Projection.whole("indexer.weights_proj", spec.heads)
        self.head_weights = ColumnParallelLinear(planner, [weights], hidden_size, spared_by=(INT8, INT4))

    def bind(self, binding: CacheBinding) -> None:
        spec = self._spec
        self._choose = binding.kernels.prepare(ops.Indexer(spec.heads, spec.top_k, spec.interleaved, binding.cache))

    def forward(self, hidden: Tensor, query_input: Tensor, batch: Batch) -> Tensor:
        """The positions of each token's chosen keys."""
        keys = self.key_norm(self.key(hidden))
        return self._choose(self.query(query_input), keys, self.head_weights(hidden), batch)

    __call__ = forward
