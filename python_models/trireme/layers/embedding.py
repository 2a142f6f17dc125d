"""The two ends of a model: from token ids to hidden states, and from hidden states to logits.

Ranks split the vocabulary. A tied head and embedding have equal plans, so they are loaded once.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from trireme.checkpoint.quantized.settings import INT4, INT8
from trireme.layers.linear import ColumnParallelLinear, Projection
from trireme.layers.norm import NormSpec
from trireme.loader.finder import Vocabulary
from trireme.loader.plan import MatrixPlan
from trireme.loader.planner import Planner

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class LearntPositions:
    name: str
    count: int
    offset: int = 0  # Unused rows at the start of the table.


@dataclass(frozen=True, kw_only=True)
class EmbeddingSpec:
    """norm(project(embed(ids) * scale) + positions). The default name is Llama's."""

    names: tuple[str, ...] = ("embed_tokens",)  # The module goes by any one of these.
    own_name: str | None = None  # Where an encoder and a decoder share the table: the name that is this one's.
    width: int | None = None  # If it is not the hidden size. The embedding and the head then need a `projection`.
    scale: float = 1.0
    projection: str | None = None
    positions: LearntPositions | None = None
    norm: NormSpec | None = None


@dataclass(frozen=True, kw_only=True)
class HeadSpec:
    """softcap(head(project(norm(hidden) * scale))). The default name is Llama's."""

    names: tuple[str, ...] = ("lm_head",)
    tied: bool  # To the embedding.
    norm: NormSpec | None  # The model's final norm.
    scale: float = 1.0
    projection: str | None = None
    softcap: float = 0.0  # Logits become softcap * tanh(logit / softcap).


class Embedding:
    def __init__(
        self, spec: EmbeddingSpec, planner: Planner, vocabulary: Vocabulary, vocab_size: int, hidden_size: int
    ) -> None:
        self._spec = spec
        self._own_ids = own = planner.share(vocab_size)
        self._all_reduce = planner.all_reduce if planner.ranks > 1 else None
        self._table = planner.embedding(lambda find: replace(find.embedding(vocabulary, spec.own_name), rows=own))
        self._project = _projection(planner, spec.projection, hidden_size, vocabulary.width)
        if positions := spec.positions:
            rows = positions.count + positions.offset
            self._positions = planner.embedding(lambda find: find.position_table(positions.name, rows, hidden_size))
        self._norm = spec.norm.build(planner, hidden_size) if spec.norm else None

    def forward(self, ids: Tensor, positions: Tensor) -> Tensor:
        hidden = self._look_up(ids)
        if self._spec.scale != 1:
            hidden *= self._spec.scale
        if self._project:
            hidden = self._project(hidden)
        if self._spec.positions:
            hidden += self._positions(positions + self._spec.positions.offset)
        return self._norm(hidden) if self._norm else hidden

    __call__ = forward

    def _look_up(self, ids: Tensor) -> Tensor:
        if not self._all_reduce:
            return self._table(ids)
        # Each rank gives the rows that it has, and zeros for the others.
        held = ids.clamp(self._own_ids.start, self._own_ids.stop - 1)
        rows = self._table(held - self._own_ids.start)
        return self._all_reduce.kernel(rows.masked_fill_((held != ids)[:, None], 0))


class Head:
    def __init__(
        self, spec: HeadSpec, planner: Planner, vocabulary: Vocabulary, vocab_size: int, hidden_size: int
    ) -> None:
        self._spec = spec
        own = planner.share(vocab_size)
        self._product = planner.kernel(lambda find: MatrixPlan((replace(find.head(vocabulary), rows=own),)))
        self._norm = spec.norm.build(planner, hidden_size) if spec.norm else None
        self._project = _projection(planner, spec.projection, vocabulary.width, hidden_size)

    def forward(self, hidden: Tensor) -> Tensor:
        """This rank's columns of the logits, before any soft cap."""
        if self._norm:
            hidden = self._norm(hidden)
        if self._spec.scale != 1:
            hidden = hidden * self._spec.scale
        if self._project:
            hidden = self._project(hidden)
        return self._product(hidden)

    __call__ = forward


def _projection(planner: Planner, name: str | None, outputs: int, inputs: int) -> ColumnParallelLinear | None:
    """Every rank has all of it."""
    if name is None:
        return None
    return ColumnParallelLinear(planner, [Projection.whole(name, outputs)], inputs, spared_by=(INT8, INT4))
