"""Self-attention over a paged KV cache: multi-head, grouped-query or multi-query."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal

from trireme.distributed.partition import share_heads
from trireme.kernels import operations as ops
from trireme.kvcache.specs import PagedKV
from trireme.layers.group_indexer import GroupIndexer, GroupIndexerSpec
from trireme.layers.interfaces import CacheBinding
from trireme.layers.linear import ColumnParallelLinear, Projection, RowParallelLinear, locate
from trireme.layers.norm import NormSpec
from trireme.layers.rope_config import Rope
from trireme.loader.planner import PlannedTensor, Planner

if TYPE_CHECKING:
    from torch import Tensor

    from trireme.kernels.interface import Batch

# "shared": each head is normed by itself, and all have the same weights.
# "per_head": the same, with weights for each head: one [heads, head_dim] tensor, or a name with {} for the head.
# "whole": one RMSNorm spans all heads.
NormStyle = Literal["shared", "per_head", "whole"]


@dataclass(frozen=True)
class RelativeBias:
    """T5's learnt bias, by how far a key is from its query."""

    name: str  # The tensor's whole name, as all layers share the first one's.
    buckets: int
    max_distance: int


@dataclass(frozen=True)
class OutputGate:
    """activation(gate(x)) multiplies the heads' results, before the output projection."""

    name: str | None = None  # None if the query projection holds it: for each head, its query and then its gate.
    per_head: bool = False  # One factor for each head, instead of one for each feature.
    activation: ops.Activation = "sigmoid"
    bias: bool = False


@dataclass(frozen=True, kw_only=True)
class AttentionSpec:
    """The default names are Llama's."""

    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int | None = (
        None  # If value heads are narrower. Not with a gate, a clip, a value norm or a fused module.
    )
    value_scale: float = 1.0
    input_size: int | None = None  # If its input is wider than the residual stream. Not with a gate.
    scale: float | None = None  # Of the scores. None is 1 / sqrt(head_dim).
    causal: bool = True
    window: int = 0  # A query sees so many keys, its own included. 0 is all of them.
    chunked: bool = False  # The window does not slide: it begins at the last multiple of its size.
    softcap: float = 0.0  # Scores become softcap * tanh(score / softcap).
    query_scaling: ops.QueryScaling | None = None
    sinks: str | None = None  # The name of a tensor with a logit for each head, which joins its softmax.
    gate: OutputGate | None = None
    kv_layer: int | None = None  # The earlier block whose cache it reads. It then has no keys or values of its own.
    indexer: GroupIndexerSpec | None = None  # Makes it sparse. Not with a window, a bias or a `kv_layer`.

    rope: Rope | None = None
    alibi: Literal["bloom", "falcon"] | None = None
    relative_bias: RelativeBias | None = None
    clip_qkv: float = 0.0  # Q, K and V are clamped to this size just before the rotation. 0 is no limit.

    qk_norms: tuple[NormSpec, NormSpec] | None = None  # Of Q and of K. They may differ only in their names.
    qk_norm_style: NormStyle = "shared"
    qk_norms_after_rope: bool = False
    value_norm: bool = False  # Each value head is normed as each key head is, but with no weight.

    qkv_names: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")  # Or one fused module.
    output_name: str = "self_attn.o_proj"
    qkv_bias: bool = False
    output_bias: bool = False
    grouped_qkv: bool = False  # Fused as (its Qs, K, V) for each KV head, instead of all Qs, all Ks, all Vs.
    fused_order: tuple[int, ...] = ()  # For any other order: the place of each Q head, then of each K, then of each V.
    transposed: bool = False  # The weights are stored as [inputs, outputs].
    overflows_float16: bool = False

    @property
    def cache_spec(self) -> PagedKV:
        return PagedKV(self.kv_heads, self.head_dim, self.window, self.indexer.cache if self.indexer else None)

    @property
    def shardable(self) -> tuple[int, str]:
        return self.heads, "attention heads"

    def build(self, planner: Planner, hidden_size: int) -> Attention:
        return Attention(self, planner, hidden_size)


class Attention:
    def __init__(self, spec: AttentionSpec, planner: Planner, hidden_size: int) -> None:
        self._spec = spec
        self._query_heads, self._kv_heads = share_heads(spec.heads, spec.kv_heads, planner.rank, planner.ranks)
        input_size = spec.input_size or hidden_size
        self.qkv = ColumnParallelLinear(
            planner, self._qkv_projections(), input_size, bias=spec.qkv_bias, transposed=spec.transposed
        )
        self._norms = QKNorms(spec, planner, self._query_heads, self._kv_heads) if spec.qk_norms else None
        self._gate = self._gate_projection(spec.gate, planner, hidden_size) if spec.gate else None
        self._indexer = GroupIndexer(spec.indexer, planner, hidden_size) if spec.indexer else None
        is_multiplied = spec.gate or spec.value_scale != 1
        self._multiply = planner.operation(lambda _: ops.Multiply(spec.value_scale)) if is_multiplied else None
        if spec.sinks:
            self._sinks = planner.tensor(spec.sinks, spec.heads, rows=self._query_heads)
        value_dim = spec.value_dim or spec.head_dim
        self.output = RowParallelLinear(
            planner,
            Projection(spec.output_name, spec.heads * value_dim, features_of(self._query_heads, value_dim)),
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
            heads=ops.Heads(len(self._query_heads), len(self._kv_heads), spec.head_dim, spec.value_dim),
            scale=spec.head_dim**-0.5 if spec.scale is None else spec.scale,
            writes_cache=spec.kv_layer is None,
            causal=spec.causal,
            window=spec.window,
            chunked=spec.chunked,
            softcap=spec.softcap,
            sinks=self._sinks.value if spec.sinks else None,
            query_scaling=spec.query_scaling,
            norms=self._norms.operand() if self._norms else None,
            clip=spec.clip_qkv,
            interleaved_rope=bool(spec.rope and spec.rope.interleaved),
            group_size=spec.indexer.group_size if spec.indexer else 0,
        )
        if self._indexer:
            self._indexer.bind(binding)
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
        mean_squares = self._norms.mean_squares(qkv) if self._norms else None
        chosen = self._indexer(hidden, batch) if self._indexer else None
        # Norms and rotates Q and K, caches K and V, and attends.
        attended = self._attend(qkv, batch, mean_squares, chosen)
        if self._multiply:
            attended = self._multiply.kernel(attended, self._gate(hidden) if self._gate else None)
        return self.output(attended, residual)

    __call__ = forward

    def _qkv_projections(self) -> list[Projection]:
        """This rank's query heads, then its key heads, then its value heads."""
        spec = self._spec
        dim = spec.head_dim
        queries = (spec.heads * dim, features_of(self._query_heads, dim))
        keys = (spec.kv_heads * dim, features_of(self._kv_heads, dim))
        if spec.gate and not spec.gate.name:
            return self._halves_of_query_heads(0) + locate(spec.qkv_names[1:], [keys, keys])
        if spec.kv_layer is not None:
            return locate(spec.qkv_names[:1], [queries])
        order = _grouped_order(spec.heads, spec.kv_heads) if spec.grouped_qkv else spec.fused_order
        if not order:
            value_dim = spec.value_dim or dim
            values = (spec.kv_heads * value_dim, features_of(self._kv_heads, value_dim))
            return locate(spec.qkv_names, [queries, keys, values])
        places = [order[head] for head in self._query_heads]
        places += [order[spec.heads + head] for head in self._kv_heads]
        places += [order[spec.heads + spec.kv_heads + head] for head in self._kv_heads]
        total = (spec.heads + 2 * spec.kv_heads) * dim
        return [Projection(spec.qkv_names[0], total, range(place * dim, (place + 1) * dim)) for place in places]

    def _gate_projection(self, gate: OutputGate, planner: Planner, hidden_size: int) -> ColumnParallelLinear:
        spec = self._spec
        if gate.name:
            width = 1 if gate.per_head else spec.head_dim
            projections = [Projection(gate.name, spec.heads * width, features_of(self._query_heads, width))]
        else:
            projections = self._halves_of_query_heads(1)
        bias = gate.bias if gate.name else spec.qkv_bias
        return ColumnParallelLinear(planner, projections, hidden_size, bias=bias, activation=gate.activation)

    def _halves_of_query_heads(self, half: int) -> list[Projection]:
        """Where the query projection holds the gate: this rank's queries (half 0), or their gates (half 1)."""
        spec = self._spec
        dim = spec.head_dim
        starts = [(2 * head + half) * dim for head in self._query_heads]
        return [Projection(spec.qkv_names[0], 2 * spec.heads * dim, range(start, start + dim)) for start in starts]


class QKNorms:
    """One rank's weights for the norms of Q and K. The attention kernel applies them."""

    def __init__(self, spec: AttentionSpec, planner: Planner, query_heads: range, kv_heads: range) -> None:
        assert spec.qk_norms
        self._spec = spec
        self._norm = spec.qk_norms[0]
        normed = [(spec.qk_norms[0].name, spec.heads, query_heads)]
        if spec.kv_layer is None:
            normed.append((spec.qk_norms[1].name, spec.kv_heads, kv_heads))
        self._normed_heads = sum(len(own) for _, _, own in normed)
        if spec.value_norm and spec.kv_layer is None:
            self._normed_heads += len(kv_heads)

        self._weights: list[PlannedTensor] = []
        self._biases: list[PlannedTensor] = []
        for name, heads, own in normed if self._norm.learnt else ():
            self._weights += self._plan(planner, f"{name}.weight", heads, own)
            if self._norm.bias:
                self._biases += self._plan(planner, f"{name}.bias", heads, own)

        if spec.qk_norm_style == "whole":
            dim = spec.head_dim
            # Of the ranks that hold copies of one KV head, the first counts it.
            counts_keys = query_heads.start % (spec.heads // spec.kv_heads) == 0
            key_width = len(kv_heads) * dim if counts_keys else 0
            squares = ops.QKMeanSquares(len(query_heads) * dim, key_width, spec.heads * dim, spec.kv_heads * dim)
            self._own_squares = planner.operation(lambda _: squares)
            self._all_reduce = planner.all_reduce if planner.ranks > 1 else None

    def mean_squares(self, qkv: Tensor) -> Tensor | None:
        """Of all ranks' queries and of all their keys, if the norms span them."""
        if self._spec.qk_norm_style != "whole":
            return None
        own = self._own_squares.kernel(qkv)
        return self._all_reduce.kernel(own) if self._all_reduce else own

    def operand(self) -> ops.HeadNorms:
        spec = self._spec
        norm = self._norm
        weights = [own.value + norm.offset for own in self._weights]
        biases = [own.value for own in self._biases]
        return ops.HeadNorms(self._normed_heads, norm.eps, weights, biases, norm.centered, spec.qk_norms_after_rope)

    def _plan(self, planner: Planner, name: str, heads: int, own: range) -> list[PlannedTensor]:
        """Tensors that, laid end to end, have head_dim numbers for each of this rank's heads."""
        dim = self._spec.head_dim
        if self._spec.qk_norm_style == "shared":
            return [planner.tensor(name, dim)] * len(own)
        if self._spec.qk_norm_style == "whole":
            return [planner.tensor(name, heads * dim, rows=features_of(own, dim))]
        if "{}" in name:  # All are asked for, so that no rank finds the others' unused.
            return [planner.tensor(name.format(head), dim) for head in range(heads)][own.start : own.stop]
        return [planner.tensor(name, heads, dim, rows=own)]


def _grouped_order(heads: int, kv_heads: int) -> tuple[int, ...]:
    """The `fused_order` that `grouped_qkv` stands for."""
    group = heads // kv_heads
    queries = [head + 2 * (head // group) for head in range(heads)]
    keys = [head * (group + 2) + group for head in range(kv_heads)]
    return (*queries, *keys, *(place + 1 for place in keys))


def features_of(heads: range, head_dim: int) -> range:
    return range(heads.start * head_dim, heads.stop * head_dim)
