"""Self-attention over a paged KV cache: multi-head, grouped-query or multi-query."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal

from trireme.distributed.partition import share_heads
from trireme.kernels import operations as ops
from trireme.kvcache.specs import PagedKV
from trireme.layers.interfaces import CacheBinding
from trireme.layers.linear import ColumnParallelLinear, Projection, RowParallelLinear, locate
from trireme.layers.norm import NormSpec
from trireme.layers.rope_config import Rope
from trireme.loader.planner import Planner

if TYPE_CHECKING:
    from torch import Tensor

    from trireme.kernels.interface import Batch


@dataclass(frozen=True)
class RelativeBias:
    """T5's learnt bias, by how far a key is from its query."""

    name: str  # The tensor's whole name, as all layers share the first one's.
    buckets: int
    max_distance: int


@dataclass(frozen=True, kw_only=True)
class AttentionSpec:
    """The default names are Llama's."""

    heads: int
    kv_heads: int
    head_dim: int
    scale: float | None = None  # Of the scores. None is 1 / sqrt(head_dim).
    causal: bool = True
    window: int = 0  # A query sees so many keys, its own included. 0 is all of them.
    softcap: float = 0.0  # Scores become softcap * tanh(score / softcap).

    rope: Rope | None = None
    alibi: Literal["bloom", "falcon"] | None = None
    relative_bias: RelativeBias | None = None
    # RMSNorms of each query head and each key head, before the rotation. Both have the first one's eps.
    qk_norms: tuple[NormSpec, NormSpec] | None = None

    qkv_names: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")  # Or one fused module.
    output_name: str = "self_attn.o_proj"
    qkv_bias: bool = False
    output_bias: bool = False
    grouped_qkv: bool = False  # Fused as (its Qs, K, V) for each KV head, instead of all Qs, all Ks, all Vs.
    transposed: bool = False  # The weights are stored as [inputs, outputs].
    overflows_float16: bool = False

    @property
    def cache_spec(self) -> PagedKV:
        return PagedKV(self.kv_heads, self.head_dim, self.window)

    @property
    def shardable(self) -> tuple[int, str]:
        return self.heads, "attention heads"

    def build(self, planner: Planner, hidden_size: int) -> Attention:
        return Attention(self, planner, hidden_size)


class Attention:
    def __init__(self, spec: AttentionSpec, planner: Planner, hidden_size: int) -> None:
        self._spec = spec
        self._query_heads, self._kv_heads = share_heads(spec.heads, spec.kv_heads, planner.rank, planner.ranks)
        self.qkv = ColumnParallelLinear(
            planner, self._qkv_projections(), hidden_size, bias=spec.qkv_bias, transposed=spec.transposed
        )
        self._qk_norms = [planner.tensor(f"{norm.name}.weight", spec.head_dim) for norm in spec.qk_norms or ()]
        self.output = RowParallelLinear(
            planner,
            Projection(spec.output_name, spec.heads * spec.head_dim, features_of(self._query_heads, spec.head_dim)),
            hidden_size,
            bias=spec.output_bias,
            transposed=spec.transposed,
            overflows_float16=spec.overflows_float16,
        )
        if relative := spec.relative_bias:
            self._bias_table = planner.at("").tensor(relative.name, relative.buckets, spec.heads)

    def bind(self, binding: CacheBinding) -> None:
        spec = self._spec
        settings = ops.AttentionSettings(
            heads=ops.Heads(len(self._query_heads), len(self._kv_heads), spec.head_dim),
            scale=spec.head_dim**-0.5 if spec.scale is None else spec.scale,
            causal=spec.causal,
            window=spec.window,
            softcap=spec.softcap,
        )
        if spec.qk_norms:
            query, key = (own.value + norm.offset for own, norm in zip(self._qk_norms, spec.qk_norms, strict=True))
            settings = replace(settings, norms=(query, key), norm_eps=spec.qk_norms[0].eps)
        if spec.alibi:
            bias, slopes = binding.biases.alibi(spec.alibi, spec.heads, spec.head_dim, self._query_heads)
            settings = replace(settings, bias=bias, slopes=slopes)
        if spec.relative_bias:
            table = self._bias_table.value
            bias = binding.biases.relative(table, spec.relative_bias.max_distance, spec.causal, self._query_heads)
            settings = replace(settings, bias=bias, bias_origin=binding.biases.max_length)
        self._attend = binding.kernels.prepare(ops.PagedAttention(settings, binding.cache))

    def forward(self, hidden: Tensor, batch: Batch, residual: Tensor | None = None) -> Tensor:
        qkv = self.qkv(hidden)
        attended = self._attend(qkv, batch)  # Norms and rotates Q and K, caches K and V, and attends.
        return self.output(attended, residual)

    __call__ = forward

    def _qkv_projections(self) -> list[Projection]:
        """This rank's query heads, then its key heads, then its value heads."""
        spec = self._spec
        dim = spec.head_dim
        if not spec.grouped_qkv:
            queries = (spec.heads * dim, features_of(self._query_heads, dim))
            keys = (spec.kv_heads * dim, features_of(self._kv_heads, dim))
            return locate(spec.qkv_names, [queries, keys, keys])
        group = spec.heads // spec.kv_heads
        places = [head + 2 * (head // group) for head in self._query_heads]
        places += [head * (group + 2) + group for head in self._kv_heads]
        places += [head * (group + 2) + group + 1 for head in self._kv_heads]
        total = (spec.heads + 2 * spec.kv_heads) * dim
        return [Projection(spec.qkv_names[0], total, range(place * dim, (place + 1) * dim)) for place in places]


def features_of(heads: range, head_dim: int) -> range:
    return range(heads.start * head_dim, heads.stop * head_dim)
