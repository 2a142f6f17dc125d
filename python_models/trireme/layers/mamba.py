"""Mamba, as one rank computes it. Ranks share out the channels, whose recurrences are independent."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from trireme.kernels.interface import Batch, Mixer, Operations, Prepared
from trireme.models.families.mamba import Layer, MambaSpec, MambaWeights
from trireme.models.inputs import Inputs, View
from trireme.models.model import Forward, Shard, take


@dataclass(frozen=True)
class Mamba(Shard):
    spec: MambaSpec
    weights: MambaWeights

    def block_bytes(self) -> int:
        return self.spec.cache_bytes(self.group.rank, self.group.size, self.kernels.dtype.itemsize)

    def with_cache(self, blocks: int, max_length: int) -> Forward:
        mixers = self.kernels.prepare_mixers([*map(_mixer, self.weights.layers)], blocks)
        run = self.kernels.record(partial(self._stack, mixers), self.spec.hidden_size)

        def compute(inputs: Sequence[Inputs], rows: Tensor | None) -> Tensor:
            x = self.on(inputs[0].batch.adapters).embed(inputs[0].ids, self.weights.embedding, self.spec.vocab_size)
            return take(run(x, [inputs[0].batch]), rows)

        return Forward(compute, lambda chunks: [View(chunks, paged=False)])

    def logits(self, hidden: Tensor) -> Tensor:
        return self.project(self.kernels.norm(hidden, self.weights.final_norm), self.weights.head, self.spec.vocab_size)

    def _stack(self, mixers: list[Prepared], k: Operations, x: Tensor, batches: Sequence[Batch]) -> Tensor:
        for layer, mixer in zip(self.weights.layers, mixers, strict=True):
            normed = k.norm(x, layer.norm)
            inner = k.convolve(k.linear(normed, layer.input), mixer, batches[0])
            selection = self.add(k, None, (inner, layer.selection))
            step, gate = k.linear(selection, layer.step), k.linear(normed, layer.gate)
            x = self.add(k, x, (k.scan(inner, step, selection, gate, mixer, batches[0]), layer.output))
        return x


def _mixer(layer: Layer) -> Mixer:
    bias = torch.zeros_like(layer.d) if layer.filter_bias is None else layer.filter_bias
    return Mixer(layer.filter[:, 0], bias, -layer.a_log.exp(), layer.d)
