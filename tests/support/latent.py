"""Feeds sequences to a back end's latent attention and indexer, in steps, through scattered cache blocks."""

from dataclasses import dataclass

import torch

from tests.support.attention import feed
from trireme.kernels import latent as ops
from trireme.kernels.operations import QueryScaling


@dataclass(frozen=True)
class Layer:
    heads: int = 5
    latent: int = 40
    nope: int = 3
    rope: int = 6
    interleaved: bool = True
    growth: float = 0.0
    top_k: int = 0  # 0 is no indexer.
    index_heads: int = 3
    index_size: int = 10

    @property
    def widths(self):
        """Of the attention's three inputs, and of the indexer's."""
        attention = [self.heads * self.latent, self.heads * (self.nope + self.rope), self.latent + self.rope]
        return [*attention, self.index_heads * self.index_size, self.index_size, self.index_heads]

    def inputs(self, lengths):
        """The indexer's scores are small integers: exact in any dtype and order, and often tied."""
        torch.manual_seed(1)
        sequences = [torch.randn(length, sum(self.widths)).half().float() for length in lengths]
        for sequence in sequences:
            queries, keys, weights = sequence.split(self.widths, dim=1)[3:]
            for tensor in (queries, keys, weights):
                tensor.round_()
            keys[:, : self.rope] = 0
        return sequences

    def prepare(self, kernels, blocks):
        """Returns a function of a step's rows and batch. Its caches are as an earlier request might leave them."""
        sizes = [self.latent + self.rope, self.index_size]
        shape = (blocks, 2, kernels.block_size * sum(sizes))
        layer = torch.full(shape, torch.nan, dtype=kernels.dtype, device=kernels.device)[:, 1]
        parts = layer.split([kernels.block_size * size for size in sizes], dim=1)
        latents, index_keys = (part.unflatten(1, (kernels.block_size, -1)) for part in parts)
        scale = self.latent**-0.5
        scaling = QueryScaling(self.growth, period=9, offset=1)
        settings = ops.LatentSettings(self.heads, self.latent, self.rope, scale, self.interleaved, 0.1, scaling)
        attend = kernels.prepare(ops.LatentAttention(settings, torch.linspace(0.5, 1.5, self.latent), latents))
        choose = self.top_k and kernels.prepare(ops.Indexer(self.index_heads, self.top_k, self.interleaved, index_keys))

        def step(rows, batch):
            inputs = [part.contiguous() for part in rows.split(self.widths, dim=1)]
            chosen = choose(*inputs[3:], batch) if choose else None
            attended = attend(*inputs[:3], chosen, batch).float()
            return attended if chosen is None else torch.cat([attended, chosen.float()], dim=1)

        return step

    def run(self, kernels, sequences, steps):
        """All tokens' results, and the positions that the indexer chose for them."""
        step = self.prepare(kernels, len(sequences) * -(-max(map(len, sequences)) // kernels.block_size))
        outputs = feed(kernels, step, sequences, steps, self.rope // 2, kernels.activations)
        return torch.cat(outputs).tensor_split([self.heads * self.latent], dim=1)
