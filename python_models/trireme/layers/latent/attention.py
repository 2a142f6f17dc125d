"""DeepSeek's multi-head latent attention (MLA).

A token's keys and values are linear in one small latent, and only that is cached. The matrix that would expand it to
keys is applied to the queries instead, and the one for values to each head's result: they are "absorbed".
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from trireme.checkpoint.quantized.settings import INT4, INT8
from trireme.config.errors import LoadError
from trireme.kernels import latent as ops
from trireme.kernels.operations import Concatenate, Multiply, QueryScaling
from trireme.kvcache.specs import LatentKV
from trireme.layers.attention import features_of
from trireme.layers.interfaces import CacheBinding
from trireme.layers.latent.indexer import Indexer, IndexerSpec
from trireme.layers.linear import ColumnParallelLinear, Projection, RowParallelLinear
from trireme.layers.norm import NormSpec
from trireme.layers.rope_config import Rope
from trireme.loader.finder import PartFinder
from trireme.loader.plan import HeadwisePlan
from trireme.loader.planner import PlannedKernel, Planner

if TYPE_CHECKING:
    from torch import Tensor

    from trireme.kernels.interface import Batch

_NORM_EPS = 1e-6  # Of the latents' norms, whatever the config says of the others.


@dataclass(frozen=True, kw_only=True)
class LatentAttentionSpec:
    """The modules have DeepSeek's names. A query or key head has `nope_dim` plain features, then `rope.dim` rotated."""

    heads: int
    query_rank: int | None  # Of the queries' own latent. None makes them in one projection.
    latent_size: int
    nope_dim: int
    value_dim: int
    scale: float  # Of the scores.
    rope: Rope
    bias: bool = False  # On the projections to the latents, and on the output.
    latent_scale: float = 1.0  # Multiplies the normed latent of the keys and values.
    query_scaling: QueryScaling = ops.NO_SCALING
    gated: bool = False  # See _GatedQueries. It needs a query_rank.
    head_gate_name: str | None = None  # A module whose sigmoid has a factor for each head's result.
    indexer: IndexerSpec | None = None
    reuses_indexer: bool = False  # It sees the keys that the last layer with an indexer chose.
    prefix: str = "self_attn."  # Of all its modules.

    @property
    def query_dim(self) -> int:
        return self.nope_dim + self.rope.dim

    @property
    def cache_spec(self) -> LatentKV:
        return LatentKV(self.latent_size + self.rope.dim, self.indexer.head_dim if self.indexer else 0)

    @property
    def shardable(self) -> tuple[int, str]:
        return self.heads, "attention heads"

    def build(self, planner: Planner, hidden_size: int) -> LatentAttention:
        return LatentAttention(self, planner.within(self.prefix), hidden_size)


class LatentAttention:
    """Ranks split the heads. Each computes and caches the whole latent."""

    def __init__(self, spec: LatentAttentionSpec, planner: Planner, hidden_size: int) -> None:
        self._spec = spec
        self._heads = planner.share(spec.heads)
        queries = _GatedQueries if spec.gated else _LowRankQueries if spec.query_rank else _PlainQueries
        self.queries = queries(spec, planner, hidden_size)
        kv = Projection.whole("kv_a_proj_with_mqa", spec.latent_size + spec.rope.dim)
        self.kv = ColumnParallelLinear(planner, [kv], hidden_size, bias=spec.bias)
        self._latent_norm = planner.tensor("kv_a_layernorm.weight", spec.latent_size)
        self.absorb_keys = self._expansion(planner, range(spec.nope_dim), transposed=True)
        self.values = self._expansion(planner, range(spec.nope_dim, spec.nope_dim + spec.value_dim), transposed=False)
        output = _own_heads("o_proj", spec, planner, spec.value_dim)
        self.output = RowParallelLinear(planner, output, hidden_size, bias=spec.bias)
        self.head_gate = None
        if spec.head_gate_name:
            gate = _own_heads(spec.head_gate_name, spec, planner, 1)
            self.head_gate = ColumnParallelLinear(planner, [gate], hidden_size, activation="sigmoid")
        if spec.gated or spec.head_gate_name:
            self._multiply = planner.operation(lambda _: Multiply())
        self._chosen_keys = planner.carried["chosen keys"]
        self.indexer = None
        if spec.indexer:
            self.indexer = Indexer(spec.indexer, planner, hidden_size, spec.query_rank or hidden_size)

    def bind(self, binding: CacheBinding) -> None:
        spec = self._spec
        block_size = binding.kernels.block_size
        latents, index_keys = binding.cache.tensor_split([block_size * spec.cache_spec.size], dim=1)
        settings = ops.LatentSettings(
            heads=len(self._heads),
            latent_size=spec.latent_size,
            rope_size=spec.rope.dim,
            scale=spec.scale,
            interleaved=spec.rope.interleaved,
            norm_eps=_NORM_EPS,
            query_scaling=spec.query_scaling,
        )
        norm = self._latent_norm.value * spec.latent_scale
        attention = ops.LatentAttention(settings, norm, latents.unflatten(1, (block_size, -1)))
        self._attend = binding.kernels.prepare(attention)
        if self.indexer:
            self.indexer.bind(replace(binding, cache=index_keys.unflatten(1, (block_size, -1))))

    def forward(self, hidden: Tensor, batch: Batch, residual: Tensor | None = None) -> Tensor:
        queries = self.queries(hidden)
        if self.indexer:
            self._chosen_keys.value = self.indexer(hidden, queries.latent, batch)
        chosen = self._chosen_keys.value if self.indexer or self._spec.reuses_indexer else None
        # Norms the latent, rotates the queries and the rope key, caches both, and attends.
        latents = self._attend(self.absorb_keys(queries.heads), queries.heads, self.kv(hidden), chosen, batch)
        attended = self.values(latents)
        gates = self.head_gate(hidden) if self.head_gate else queries.gates
        if gates is not None:
            attended = self._multiply.kernel(attended, gates)
        return self.output(attended, residual)

    __call__ = forward

    def _expansion(self, planner: Planner, rows: range, transposed: bool) -> PlannedKernel:
        """These rows of each head of kv_b_proj, which expands a latent to every head's key and value."""
        spec = self._spec
        stored = _own_heads("kv_b_proj", spec, planner, spec.nope_dim + spec.value_dim)

        def plan(find: PartFinder) -> HeadwisePlan:
            whole = find.projection(stored.module, stored.features, spec.latent_size, spared_by=(INT8, INT4))
            if whole.lora and whole.lora.bias:
                raise LoadError(
                    f"{whole.lora.bias.name} in {whole.lora.bias.file} is a bias, which kv_b_proj cannot take. "
                    "Train the adapter without lora_bias, or leave kv_b_proj out of its target_modules."
                )
            return HeadwisePlan(replace(whole, rows=stored.own), len(self._heads), rows, transposed)

        return planner.kernel(plan)


@dataclass(frozen=True)
class _Queries:
    heads: Tensor
    latent: Tensor  # What the indexer makes its own queries from.
    gates: Tensor | None = None  # They multiply the heads' results.


class _PlainQueries:
    def __init__(self, spec: LatentAttentionSpec, planner: Planner, hidden_size: int) -> None:
        self.project = ColumnParallelLinear(planner, [_own_heads("q_proj", spec, planner, spec.query_dim)], hidden_size)

    def __call__(self, hidden: Tensor) -> _Queries:
        return _Queries(self.project(hidden), hidden)


class _LowRankQueries:
    """up(norm(down(x)))"""

    def __init__(self, spec: LatentAttentionSpec, planner: Planner, hidden_size: int) -> None:
        assert spec.query_rank
        self.down, self.norm = _query_latent(planner, hidden_size, spec.query_rank, spec.bias)
        up = _own_heads("q_b_proj", spec, planner, spec.query_dim)
        self.up = ColumnParallelLinear(planner, [up], spec.query_rank)

    def __call__(self, hidden: Tensor) -> _Queries:
        latent = self.norm(self.down(hidden))
        return _Queries(self.up(latent), latent)


class _GatedQueries:
    """A.X-K2's. One matrix reads the latent after and before its norm, and gives each head's query, then its gate."""

    def __init__(self, spec: LatentAttentionSpec, planner: Planner, hidden_size: int) -> None:
        assert spec.query_rank
        self.down, self.norm = _query_latent(planner, hidden_size, spec.query_rank, spec.bias)
        inputs = 2 * spec.query_rank
        self._concatenate = planner.operation(lambda _: Concatenate(inputs))
        head_rows = spec.query_dim + spec.value_dim

        def of_each_head(first: int, count: int) -> list[Projection]:
            starts = [head * head_rows + first for head in planner.share(spec.heads)]
            return [Projection("q_b_proj", spec.heads * head_rows, range(start, start + count)) for start in starts]

        self.up = ColumnParallelLinear(planner, of_each_head(0, spec.query_dim), inputs)
        gates = of_each_head(spec.query_dim, spec.value_dim)
        self.gate = ColumnParallelLinear(planner, gates, inputs, activation="sigmoid")

    def __call__(self, hidden: Tensor) -> _Queries:
        unnormed = self.down(hidden)
        latent = self.norm(unnormed)
        both = self._concatenate.kernel(latent, unnormed)
        return _Queries(self.up(both), latent, self.gate(both))


def _query_latent(
    planner: Planner, hidden_size: int, size: int, bias: bool
) -> tuple[ColumnParallelLinear, PlannedKernel]:
    """Its projection and its norm."""
    down = ColumnParallelLinear(planner, [Projection.whole("q_a_proj", size)], hidden_size, bias=bias)
    return down, NormSpec("q_a_layernorm", _NORM_EPS).build(planner, size)


def _own_heads(module: str, spec: LatentAttentionSpec, planner: Planner, head_dim: int) -> Projection:
    return Projection(module, spec.heads * head_dim, features_of(planner.share(spec.heads), head_dim))
