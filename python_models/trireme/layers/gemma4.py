"""Gemma 4's block and its per-layer embeddings. No other family has them, so their names are fixed here."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from trireme.kernels.operations import Activation, Multiply, Norm
from trireme.layers.block import BlockSpec, SandwichBlock
from trireme.layers.embedding import Embedding, EmbeddingSpec
from trireme.layers.linear import ColumnParallelLinear, Projection
from trireme.layers.moe import MoESpec
from trireme.layers.norm import NormSpec
from trireme.loader.finder import Vocabulary
from trireme.loader.planner import Planner

if TYPE_CHECKING:
    from torch import Tensor

    from trireme.kernels.interface import Batch


@dataclass(frozen=True, kw_only=True)
class PerLayerEmbeddingSpec:
    """Beside its embedding, a token has a small input for each layer."""

    layers: int
    width: int  # Of one layer's input.
    vocab_size: int
    eps: float
    activation: Activation  # Of the gate through which a layer reads its input.

    @property
    def total_width(self) -> int:
        return self.layers * self.width

    def build(self, planner: Planner, hidden_size: int) -> PerLayerEmbedding:
        return PerLayerEmbedding(self, planner, hidden_size)


class PerLayerEmbedding:
    """(lookup(ids) * sqrt(width) + norm(project(embedding) / sqrt(hidden size))) / sqrt(2), normed layer by layer."""

    def __init__(self, spec: PerLayerEmbeddingSpec, planner: Planner, hidden_size: int) -> None:
        self._spec = spec
        total = spec.total_width
        table = EmbeddingSpec(names=("embed_tokens_per_layer",), scale=(spec.width / 2) ** 0.5)
        vocabulary = Vocabulary(table.names, table.names, spec.vocab_size, total, tied=True)
        self._look_up = Embedding(table, planner, vocabulary, spec.vocab_size, total)
        self._project = ColumnParallelLinear(
            planner, [Projection.whole("per_layer_model_projection", total)], hidden_size
        )
        weight = planner.tensor("per_layer_projection_norm.weight", spec.width)
        # To divide a norm's input by sqrt(hidden size) is to multiply its eps by the hidden size.
        self._norm = planner.operation(lambda _: Norm(weight.value / 2**0.5, None, spec.eps * hidden_size, False))

    def forward(self, ids: Tensor, positions: Tensor, embedding: Tensor) -> Tensor:
        """[tokens, layers * width]"""
        projected = self._project(embedding).reshape(-1, self._spec.width)
        looked_up = self._look_up(ids, positions).reshape(-1, self._spec.width)
        return self._norm.kernel(projected, looked_up).view(len(ids), -1)

    __call__ = forward


@dataclass(frozen=True, kw_only=True)
class Gemma4BlockSpec(BlockSpec):
    """A sandwich block, whose whole output is then multiplied by a learnt scalar."""

    number: int
    eps: float  # Of the norms that a sandwich block lacks.
    experts: MoESpec | None = None  # Beside the MLP.
    per_layer_embedding: PerLayerEmbeddingSpec | None = None

    def build(self, planner: Planner, hidden_size: int) -> Gemma4Block:
        return Gemma4Block(self, planner.at(self.prefix), hidden_size)


class Gemma4Block(SandwichBlock):
    def __init__(self, spec: Gemma4BlockSpec, planner: Planner, hidden_size: int) -> None:
        super().__init__(spec, planner, hidden_size)
        self._add_experts = _ExpertsBesideMLP(spec.experts, spec.eps, planner, hidden_size) if spec.experts else None
        self._add_layer_input = None
        if spec.per_layer_embedding:
            self._add_layer_input = _LayerInput(spec.per_layer_embedding, spec.number, planner, hidden_size)
        scalar = planner.tensor("layer_scalar", 1)
        self._scale = planner.operation(lambda _: Multiply(scalar.value.item()))

    def forward(self, hidden: Tensor, batch: Batch) -> Tensor:
        mixed = self.mixer(self.mixer_norm(hidden), batch)
        hidden = self.mixer_output_norm(mixed, residual=hidden)
        transformed = self.mlp(self.mlp_norm(hidden))
        if self._add_experts:
            transformed = self._add_experts(transformed, hidden)
        hidden = self.mlp_output_norm(transformed, residual=hidden)
        if self._add_layer_input:
            hidden = self._add_layer_input(hidden, batch)
        return self._scale.kernel(hidden)


class _ExpertsBesideMLP:
    """The experts and their router read the residual stream, each through a norm of its own."""

    def __init__(self, spec: MoESpec, eps: float, planner: Planner, hidden_size: int) -> None:
        self._router_norm = NormSpec("router.norm", eps, learnt=False).build(planner, hidden_size)
        self._input_norm = NormSpec("pre_feedforward_layernorm_2", eps).build(planner, hidden_size)
        self._experts = spec.build(planner, hidden_size)
        self._mlp_output_norm = NormSpec("post_feedforward_layernorm_1", eps).build(planner, hidden_size)
        self._output_norm = NormSpec("post_feedforward_layernorm_2", eps).build(planner, hidden_size)

    def forward(self, mlp_output: Tensor, hidden: Tensor) -> Tensor:
        routed = self._experts(self._input_norm(hidden), router_input=self._router_norm(hidden))
        return self._output_norm(routed, residual=self._mlp_output_norm(mlp_output))

    __call__ = forward


class _LayerInput:
    """hidden + norm(project(activation(gate(hidden)) * this layer's input)). It is small, so no rank splits it."""

    def __init__(self, spec: PerLayerEmbeddingSpec, number: int, planner: Planner, hidden_size: int) -> None:
        gate = [Projection.whole("per_layer_input_gate", spec.width)]
        self._gate = ColumnParallelLinear(planner, gate, hidden_size, activation=spec.activation)
        own_columns = range(number * spec.width, (number + 1) * spec.width)
        self._multiply = planner.operation(lambda _: Multiply(factor_columns=own_columns))
        self._project = ColumnParallelLinear(
            planner, [Projection.whole("per_layer_projection", hidden_size)], spec.width
        )
        self._norm = NormSpec("post_per_layer_input_norm", spec.eps).build(planner, hidden_size)

    def forward(self, hidden: Tensor, batch: Batch) -> Tensor:
        gated = self._multiply.kernel(self._gate(hidden), batch.layer_inputs)
        return self._norm(self._project(gated), residual=hidden)

    __call__ = forward
