"""The two ends of a model: from token ids to hidden states, and from hidden states to logits.

Ranks split the vocabulary. A tied head and embedding have equal plans, so they are loaded once.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from trireme.checkpoint.headers import Stored
from trireme.checkpoint.quantized.settings import INT4, INT8
from trireme.config.errors import LoadError
from trireme.kernels.operations import Activation
from trireme.layers.linear import ColumnParallelLinear, Projection
from trireme.layers.norm import NormSpec
from trireme.loader.finder import PartFinder, Vocabulary
from trireme.loader.plan import MatrixPlan, Part
from trireme.loader.planner import Planner

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class LearntPositions:
    name: str
    count: int
    offset: int = 0  # Unused rows at the start of the table.


@dataclass(frozen=True)
class SinusoidalPositions:
    """Sines in the first half of the features, and cosines in the second."""

    count: int
    steps: int  # The frequency falls from 1 to 1 / 10000 over so many features.
    offset: int = 0  # Added to each position.

    def table(self, like: Tensor) -> Tensor:
        """[offset + count, features], with the features, dtype and device of `like`."""
        half = like.shape[1] // 2
        frequencies = like.float().new_tensor([10000 ** (-feature / self.steps) for feature in range(half)] * 2)
        table = frequencies.new_tensor(range(self.offset + self.count)).outer(frequencies)
        table[:, :half].sin_()
        table[:, half:].cos_()
        return table.to(like)


@dataclass(frozen=True, kw_only=True)
class EmbeddingSpec:
    """norm(project(embed(ids) * scale) + positions). The default name is Llama's."""

    names: tuple[str, ...] = ("embed_tokens",)  # The module goes by any one of these.
    own_name: str | None = None  # Where an encoder and a decoder share the table: the name that is this one's.
    width: int | None = None  # If it is not the hidden size. The embedding and the head then need a `projection`.
    scale: float = 1.0
    projection: str | None = None
    positions: LearntPositions | SinusoidalPositions | None = None
    norm: NormSpec | None = None


@dataclass(frozen=True, kw_only=True)
class HeadTransform:
    """norm(activation(dense(x))), which BERT's descendants have before their head."""

    name: str
    activation: Activation
    bias: bool
    norm: NormSpec


@dataclass(frozen=True, kw_only=True)
class HeadSpec:
    """softcap(head(project(transform(norm(hidden) * scale)))). The default name is Llama's."""

    names: tuple[str, ...] = ("lm_head",)
    tied: bool  # To the embedding.
    norm: NormSpec | None  # The model's final norm.
    scale: float = 1.0  # Without a bias, it is also a scale on the logits.
    transform: HeadTransform | None = None
    projection: str | None = None
    bias: bool = False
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
        self._sinusoids: Tensor | None = None  # Made by the first step, which tells the dtype and the device.
        if isinstance(positions := spec.positions, LearntPositions):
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
            hidden += self._embed_positions(positions + self._spec.positions.offset, hidden)
        return self._norm(hidden) if self._norm else hidden

    __call__ = forward

    def _embed_positions(self, rows: Tensor, hidden: Tensor) -> Tensor:
        if not isinstance(self._spec.positions, SinusoidalPositions):
            return self._positions(rows)
        if self._sinusoids is None:
            self._sinusoids = self._spec.positions.table(like=hidden)
        return self._sinusoids[rows]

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

        def plan(find: PartFinder) -> MatrixPlan:
            biases = (Part(_head_bias(find, vocabulary, vocab_size), own),) if spec.bias else ()
            return MatrixPlan((replace(find.head(vocabulary), rows=own),), biases)

        self._product = planner.kernel(plan)
        self._norm = spec.norm.build(planner, hidden_size) if spec.norm else None
        if transform := spec.transform:
            dense = [Projection.whole(transform.name, hidden_size)]
            self._dense = ColumnParallelLinear(
                planner,
                dense,
                hidden_size,
                bias=transform.bias,
                activation=transform.activation,
                spared_by=(INT8, INT4),
            )
            self._dense_norm = transform.norm.build(planner, hidden_size)
        self._project = _projection(planner, spec.projection, vocabulary.width, hidden_size)

    def forward(self, hidden: Tensor) -> Tensor:
        """This rank's columns of the logits, before any soft cap."""
        if self._norm:
            hidden = self._norm(hidden)
        if self._spec.scale != 1:
            hidden = hidden * self._spec.scale
        if self._spec.transform:
            hidden = self._dense_norm(self._dense(hidden))
        if self._project:
            hidden = self._project(hidden)
        return self._product(hidden)

    __call__ = forward


def _head_bias(find: PartFinder, vocabulary: Vocabulary, vocab_size: int) -> Stored:
    """An adapter that has resized the vocabulary brings its own."""
    name = f"{vocabulary.head[0]}.bias"
    stored = find.weights.find(name, (vocabulary.size,))
    if find.adapter:
        stored = find.adapter.saved([name], (vocab_size,)) or stored
    if stored.shape != (vocab_size,):
        raise LoadError(
            f"An adapter has a vocabulary of {vocab_size} tokens, but {name} only in the base, for {vocabulary.size}. "
            "Save it with save_embedding_layers=True."
        )
    return stored


def _projection(planner: Planner, name: str | None, outputs: int, inputs: int) -> ColumnParallelLinear | None:
    """Every rank has all of it."""
    if name is None:
        return None
    return ColumnParallelLinear(planner, [Projection.whole(name, outputs)], inputs, spared_by=(INT8, INT4))
