"""Qwen4's per-layer embeddings: each token's last n-grams are hashed to rows of a table, and added to the streams.

No other family has them, so their names are fixed here. Ranks split the table's rows, and each has all the rest.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from trireme.kernels.operations import Multiply
from trireme.kernels.recurrent import CausalConv
from trireme.kernels.streams import SpreadOverStreams, StreamGates
from trireme.kvcache.specs import RecurrentState
from trireme.layers.interfaces import CacheBinding
from trireme.layers.linear import ColumnParallelLinear, Projection
from trireme.layers.norm import NormSpec
from trireme.layers.recurrent.convolution import Convolution
from trireme.loader.finder import PartFinder
from trireme.loader.plan import NGramPlan
from trireme.loader.planner import Planner

if TYPE_CHECKING:
    from torch import Tensor

    from trireme.kernels.interface import Batch

_SCORE_FLOOR = 1e-6


@dataclass(frozen=True)
class NGramInputsSpec:
    """Gives the blocks each token's id, as `layer_inputs`. It has no weights, so it is its own module."""

    length: int  # Of the longest n-gram.
    separator: int  # The token that no n-gram reaches back past.

    @property
    def total_width(self) -> int:
        return self.length

    def build(self, planner: Planner, hidden_size: int) -> NGramInputsSpec:
        return self

    def __call__(self, ids: Tensor, positions: Tensor, embedding: Tensor) -> Tensor:
        """[tokens, length] float32: copies of the id less the separator's. So a state of zeros reads as separators."""
        return (ids - self.separator).float()[:, None].repeat(1, self.length)


@dataclass(frozen=True, kw_only=True)
class NGramMixerSpec:
    """v + silu(conv(norm(v))). Each stream's v is the n-grams' value, gated by how well their key fits that stream."""

    inputs: NGramInputsSpec
    heads: int  # Rows that a token looks up: equally many for each length of n-gram from two on.
    head_dim: int
    rows: int  # Of the table.
    streams: int
    hidden_size: int
    conv_taps: int  # They lie one longest n-gram apart.
    norm: NormSpec  # Of each stream by itself. It has no name.

    @property
    def cache_spec(self) -> RecurrentState:
        """The last ids, and the convolution's last inputs. They count as one group, which every rank holds."""
        length = self.inputs.length
        floats = (length - 1) * length + (self.conv_taps - 1) * length * self.streams * self.hidden_size
        return RecurrentState(heads=1, floats_per_head=0, floats_per_group=floats)

    @property
    def rope(self) -> None:
        return None

    @property
    def shardable(self) -> tuple[int, str]:
        return self.rows, "rows of n-grams"

    def build(self, planner: Planner, hidden_size: int) -> NGramMixer:
        return NGramMixer(self, planner.within("ple."), hidden_size)


class NGramMixer:
    def __init__(self, spec: NGramMixerSpec, planner: Planner, hidden_size: int) -> None:
        width = spec.streams * hidden_size
        embedding_width = spec.heads * spec.head_dim
        self.embedding = _NGramEmbedding(spec, planner.within("ple_embedding."))
        self.key = ColumnParallelLinear(planner, [Projection.whole("key_proj", width)], embedding_width)
        self.value = ColumnParallelLinear(planner, [Projection.whole("value_proj", hidden_size)], embedding_width)
        self._query_norm, self._key_norm, self._conv_norm = (
            replace(spec.norm, name=name).build_grouped(planner, spec.streams, hidden_size)
            for name in ("norm_query", "norm_key", "norm_conv")
        )
        self._gates = planner.operation(lambda _: StreamGates(spec.streams, hidden_size, _SCORE_FLOOR))
        self._spread = planner.operation(lambda _: SpreadOverStreams(spec.streams, hidden_size))
        channels = [Projection.whole("conv1d", width)]
        self.convolution = Convolution(planner, channels, spec.conv_taps, dilation=spec.inputs.length)
        self.output = _Sum(planner)

    def bind(self, binding: CacheBinding) -> None:
        self.embedding.bind(binding, self.convolution.bind(binding))

    def forward(self, hidden: Tensor, batch: Batch, residual: Tensor | None = None) -> Tensor:
        embedded = self.embedding(batch)
        gates = self._gates.kernel(self._query_norm.kernel(hidden), self._key_norm.kernel(self.key(embedded)))
        values = self._spread.kernel(self.value(embedded), gates)
        convolved = self.convolution(self._conv_norm.kernel(values), batch)
        return self.output(convolved, values, residual)

    __call__ = forward


class _NGramEmbedding:
    def __init__(self, spec: NGramMixerSpec, planner: Planner) -> None:
        self._length = spec.inputs.length
        own = planner.share(spec.rows)

        def plan(find: PartFinder) -> NGramPlan:
            return NGramPlan(
                parts=find.sharded_table("ngram_embedding", spec.rows, spec.head_dim, own),
                first_row=own.start,
                all_rows=spec.rows,
                multipliers=find.integers("layer_multipliers", spec.inputs.length),
                sizes=find.integers("ngram_heads_vocab_sizes", spec.heads),
                offsets=find.integers("ngram_heads_offsets", spec.heads),
                separator=spec.inputs.separator,
            )

        self._look_up = planner.kernel(plan)
        self._all_reduce = planner.all_reduce if planner.ranks > 1 else None

    def bind(self, binding: CacheBinding, states: Tensor) -> None:
        """A convolution recalls the earlier ids: its channel i has one tap, which reaches back i tokens."""
        delays = states.new_ones(self._length).diag().flip(1)
        self._recall = binding.kernels.prepare(CausalConv(delays, delays.new_zeros(self._length), states, "none"))

    def forward(self, batch: Batch) -> Tensor:
        """[tokens, heads * head_dim]"""
        assert batch.layer_inputs is not None
        rows = self._look_up(self._recall(batch.layer_inputs, batch))
        return self._all_reduce.kernel(rows) if self._all_reduce else rows

    __call__ = forward


class _Sum:
    reduces = False  # Every rank has the whole result.

    def __init__(self, planner: Planner) -> None:
        self._add = planner.operation(lambda _: Multiply())

    def __call__(self, x: Tensor, other: Tensor, residual: Tensor | None) -> Tensor:
        return self._add.kernel(self._add.kernel(x, None, other), None, residual)
