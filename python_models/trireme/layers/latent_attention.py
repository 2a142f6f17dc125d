"""DeepSeek's multi-head latent attention (MLA), and the indexer that makes it sparse.

A token's keys and values are linear in one small latent, and only that is cached. The matrix that would expand it to
keys is applied to the queries instead, and the one for values to each head's result: they are "absorbed".
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from trireme.checkpoint.quantized.settings import INT4, INT8
from trireme.config.errors import LoadError
from trireme.kernels import latent as ops
from trireme.kernels.operations import QueryScaling
from trireme.kvcache.specs import LatentKV
from trireme.layers.attention import features_of
from trireme.layers.interfaces import CacheBinding
from trireme.layers.linear import ColumnParallelLinear, Projection, RowParallelLinear
from trireme.layers.norm import NormSpec, layer_norm
from trireme.layers.rope_config import Rope
from trireme.loader.finder import PartFinder
from trireme.loader.plan import HeadwisePlan
from trireme.loader.planner import PlannedKernel, Planner

if TYPE_CHECKING:
    from torch import Tensor

    from trireme.kernels.interface import Batch

_NORM_EPS = 1e-6  # Of every norm in this layer, whatever the config says of the others.


@dataclass(frozen=True, kw_only=True)
class IndexerSpec:
    """DeepSeek sparse attention: a small attention of its own chooses the keys that each token sees."""

    heads: int
    head_dim: int
    top_k: int
    interleaved: bool = False  # Its rotation pairs neighbouring dimensions.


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
    query_scaling: QueryScaling = ops.NO_SCALING
    prefix: str = "self_attn."  # Of all its modules.

    indexer: IndexerSpec | None = None
    reuses_indexer: bool = False  # It sees the keys that the last layer with an indexer chose.

    @property
    def cache_spec(self) -> LatentKV:
        return LatentKV(self.latent_size + self.rope.dim, self.indexer.head_dim if self.indexer else 0)

    @property
    def shardable(self) -> tuple[int, str]:
        return self.heads, "attention heads"

    def build(self, planner: Planner, hidden_size: int) -> LatentAttention:
        return LatentAttention(self, planner.within(self.prefix), hidden_size)


class LatentAttention:
    """Ranks split the heads. Each computes and caches the whole latent, and runs the whole indexer."""

    def __init__(self, spec: LatentAttentionSpec, planner: Planner, hidden_size: int) -> None:
        self._spec = spec
        self._heads = planner.share(spec.heads)
        self.query_latent = _QueryLatent(planner, hidden_size, spec.query_rank, spec.bias) if spec.query_rank else None
        query = self._by_head("q_b_proj" if spec.query_rank else "q_proj", spec.nope_dim + spec.rope.dim)
        self.query = ColumnParallelLinear(planner, [query], spec.query_rank or hidden_size)
        kv = Projection.whole("kv_a_proj_with_mqa", spec.latent_size + spec.rope.dim)
        self.kv = ColumnParallelLinear(planner, [kv], hidden_size, bias=spec.bias)
        self._latent_norm = planner.tensor("kv_a_layernorm.weight", spec.latent_size)
        self.absorb_keys = self._expansion(planner, range(spec.nope_dim), transposed=True)
        self.values = self._expansion(planner, range(spec.nope_dim, spec.nope_dim + spec.value_dim), transposed=False)
        self.output = RowParallelLinear(planner, self._by_head("o_proj", spec.value_dim), hidden_size, bias=spec.bias)
        self._chosen_keys = planner.carried["chosen keys"]
        self.indexer = None
        if spec.indexer:
            self.indexer = _Indexer(spec.indexer, planner, hidden_size, spec.query_rank or hidden_size)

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
        attention = ops.LatentAttention(settings, self._latent_norm.value, latents.unflatten(1, (block_size, -1)))
        self._attend = binding.kernels.prepare(attention)
        if self.indexer:
            self.indexer.bind(replace(binding, cache=index_keys.unflatten(1, (block_size, -1))))

    def forward(self, hidden: Tensor, batch: Batch, residual: Tensor | None = None) -> Tensor:
        query_input = self.query_latent(hidden) if self.query_latent else hidden
        queries = self.query(query_input)
        if self.indexer:
            self._chosen_keys.value = self.indexer(hidden, query_input, batch)
        chosen = self._chosen_keys.value if self.indexer or self._spec.reuses_indexer else None
        # Norms the latent, rotates the queries and the rope key, caches both, and attends.
        latents = self._attend(self.absorb_keys(queries), queries, self.kv(hidden), chosen, batch)
        return self.output(self.values(latents), residual)

    __call__ = forward

    def _by_head(self, module: str, head_dim: int) -> Projection:
        return Projection(module, self._spec.heads * head_dim, features_of(self._heads, head_dim))

    def _expansion(self, planner: Planner, rows: range, transposed: bool) -> PlannedKernel:
        """These rows of each head of kv_b_proj, which expands a latent to every head's key and value."""
        spec = self._spec
        stored = self._by_head("kv_b_proj", spec.nope_dim + spec.value_dim)

        def plan(find: PartFinder) -> HeadwisePlan:
            whole = find.projection(stored.module, stored.features, spec.latent_size, spared_by=(INT8, INT4))
            if whole.lora and whole.lora.bias:
                raise LoadError(
                    f"{whole.lora.bias.name} in {whole.lora.bias.file} is a bias, which kv_b_proj cannot take. "
                    "Train the adapter without lora_bias, or leave kv_b_proj out of its target_modules."
                )
            return HeadwisePlan(replace(whole, rows=stored.own), len(self._heads), rows, transposed)

        return planner.kernel(plan)


class _QueryLatent:
    def __init__(self, planner: Planner, hidden_size: int, size: int, bias: bool) -> None:
        self.down = ColumnParallelLinear(planner, [Projection.whole("q_a_proj", size)], hidden_size, bias=bias)
        self.norm = NormSpec("q_a_layernorm", _NORM_EPS).build(planner, size)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.norm(self.down(hidden))

    __call__ = forward


class _Indexer:
    """It leaves out the scales of its scores, as they change no choice."""

    def __init__(self, spec: IndexerSpec, planner: Planner, hidden_size: int, query_inputs: int) -> None:
        self._spec = spec
        query = Projection.whole("indexer.wq_b", spec.heads * spec.head_dim)
        self.query = ColumnParallelLinear(planner, [query], query_inputs)
        self.key = ColumnParallelLinear(planner, [Projection.whole("indexer.wk", spec.head_dim)], hidden_size)
        self.key_norm = layer_norm("indexer.k_norm", _NORM_EPS).build(planner, spec.head_dim)
        weights = Projection.whole("indexer.weights_proj", spec.heads)
        self.head_weights = ColumnParallelLinear(planner, [weights], hidden_size, spared_by=(INT8, INT4))

    def bind(self, binding: CacheBinding) -> None:
        spec = self._spec
        self._choose = binding.kernels.prepare(ops.Indexer(spec.heads, spec.top_k, spec.interleaved, binding.cache))

    def forward(self, hidden: Tensor, query_input: Tensor, batch: Batch) -> Tensor:
        keys = self.key_norm(self.key(hidden))
        return self._choose(self.query(query_input), keys, self.head_weights(hidden), batch)

    __call__ = forward
