"""Qwen4's residual streams. A branch reads a gated mean of them, and each stream gets its output through a gate.

No other family has them, so their names are fixed here. The gates are small, so no rank splits them.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from trireme.kernels.operations import Activation
from trireme.kernels.streams import SpreadOverStreams, SumStreams
from trireme.layers.block import BlockSpec, BlockWithMLP
from trireme.layers.linear import STEERING, ColumnParallelLinear, Projection
from trireme.layers.norm import NormSpec
from trireme.loader.planner import Planner

if TYPE_CHECKING:
    from torch import Tensor

    from trireme.kernels.interface import Batch


@dataclass(frozen=True, kw_only=True)
class StreamsSpec:
    count: int
    gate_rank: int  # The width of the bottleneck that makes the gates for reading.
    norm: NormSpec  # Of each stream by itself. It has no name.

    def build(self, planner: Planner, hidden_size: int) -> Streams:
        return Streams(self, planner, hidden_size)


class Streams:
    """The two ends of the streams: before the first block, and after the last."""

    def __init__(self, spec: StreamsSpec, planner: Planner, hidden_size: int) -> None:
        self._copy = planner.operation(lambda _: SpreadOverStreams(spec.count, hidden_size))
        self._reader = _Reader(spec, planner.within("hyper_connection_mixer."), hidden_size)

    def split(self, embedding: Tensor) -> Tensor:
        """[tokens, streams * hidden size]: each stream starts as the embedding."""
        return self._copy.kernel(embedding)

    def merge(self, streams: Tensor) -> Tensor:
        """[tokens, hidden size], for the head. It needs no further norm."""
        return self._reader.read(self._reader.norm(streams))


@dataclass(frozen=True, kw_only=True)
class GatedStreamsBlockSpec(BlockSpec):
    """Its only norms are those of the streams."""

    streams: StreamsSpec

    def build(self, planner: Planner, hidden_size: int) -> GatedStreamsBlock:
        return GatedStreamsBlock(self, planner.at(self.prefix), hidden_size)


class GatedStreamsBlock(BlockWithMLP):
    def __init__(self, spec: GatedStreamsBlockSpec, planner: Planner, hidden_size: int) -> None:
        super().__init__(spec, planner, hidden_size)
        self.mixer_gates = _Connection(spec.streams, planner.within("attn_hyper_connection."), hidden_size)
        self.mlp_gates = _Connection(spec.streams, planner.within("mlp_hyper_connection."), hidden_size)

    def forward(self, hidden: Tensor, batch: Batch) -> Tensor:
        normed = self.mixer_gates.norm(hidden)
        mixed = self.mixer(self.mixer_gates.read(normed), batch)
        hidden = self.mixer_gates.write(mixed, normed, residual=hidden)

        normed = self.mlp_gates.norm(hidden)
        transformed = self.mlp(self.mlp_gates.read(normed))
        return self.mlp_gates.write(transformed, normed, residual=hidden)


class _Reader:
    """The mean over the streams of sigmoid(up(silu(down(normed) / streams))) * normed.

    All that reads the normed streams divides by their number, so the norm's weight does that instead.
    """

    def __init__(self, spec: StreamsSpec, planner: Planner, hidden_size: int) -> None:
        width = spec.count * hidden_size
        share = 1 / spec.count
        self._norm = replace(spec.norm, name="hc_norm").build_grouped(planner, spec.count, hidden_size, scale=share)
        self.down = _gate(planner, "input_mix_weight_down", width, spec.gate_rank, "silu", share)
        self.up = _gate(planner, "input_mix_weight_up", spec.gate_rank, width, "sigmoid")
        self._sum = planner.operation(lambda _: SumStreams(spec.count, hidden_size))

    def norm(self, streams: Tensor) -> Tensor:
        return self._norm.kernel(streams)

    def read(self, normed: Tensor) -> Tensor:
        return self._sum.kernel(normed, self.up(self.down(normed)))


class _Connection(_Reader):
    """It also adds a branch's output to each stream, times 2 * sigmoid(inject(normed) / streams)."""

    def __init__(self, spec: StreamsSpec, planner: Planner, hidden_size: int) -> None:
        super().__init__(spec, planner, hidden_size)
        width = spec.count * hidden_size
        self.inject = _gate(planner, "block_inject_weight", width, spec.count, "sigmoid", 1 / spec.count)
        self._spread = planner.operation(lambda _: SpreadOverStreams(spec.count, hidden_size, scale=2.0))

    def write(self, output: Tensor, normed: Tensor, residual: Tensor) -> Tensor:
        return self._spread.kernel(output, self.inject(normed), residual)


def _gate(
    planner: Planner, module: str, inputs: int, outputs: int, activation: Activation, bias_scale: float = 1.0
) -> ColumnParallelLinear:
    whole = [Projection.whole(module, outputs)]
    return ColumnParallelLinear(
        planner, whole, inputs, activation=activation, spared_by=STEERING, bias_scale=bias_scale
    )
