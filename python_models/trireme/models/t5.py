"""T5, as one rank computes it.

A sequence's first blocks hold the keys and values that cross-attention reads, one for each token of
the prompt, and its later blocks hold the decoder's own. While the encoder runs, those first blocks
are still free, so its attention uses them as scratch space.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate

from torch import Tensor

from trireme.kernels.interface import Attention, Batch, Heads, Operations, Prepared
from trireme.layers.biases import relative_bias
from trireme.models.chunk import Chunk
from trireme.models.families.t5 import Half, Sublayer, T5Spec, T5Weights
from trireme.models.model import Forward, Shard, lay_out, take


@dataclass(frozen=True)
class T5(Shard):
    spec: T5Spec
    weights: T5Weights

    def block_bytes(self) -> int:
        return self.kernels.block_bytes([self._heads()] * self.spec.decoder_layers)

    def with_cache(self, blocks: int, max_length: int) -> Forward:
        spec, kernels, heads = self.spec, self.kernels, self._heads()
        caches = kernels.allocate_cache([heads] * spec.decoder_layers, blocks)

        def on_each_cache(attention: Attention) -> list[Prepared]:
            return [kernels.prepare_attention(attention, cache) for cache in caches]

        encoder = kernels.prepare_attention(self._self_attention(self.weights.encoder, max_length, False), caches[0])
        writers = on_each_cache(Attention(replace(heads, query=0), 1.0))
        own = on_each_cache(self._self_attention(self.weights.decoder, max_length, True))
        cross = on_each_cache(Attention(heads, 1.0, caches=False, causal=False))
        encode = self.record(partial(self._encode, encoder, writers), spec.hidden_size)
        decode = self.record(partial(self._decode, own, cross), spec.hidden_size)

        def embed(ids: Tensor, batch: Batch, half: Half) -> Tensor:
            return self.on(batch.adapters).embed(ids, half.embedding, spec.vocab_size)

        def forward(chunks: Sequence[Chunk], rows: list[int]) -> Tensor:
            prompts = [
                Chunk(c.tokens[: c.prompt_length], 0, 0, c.blocks, adapter=c.adapter) for c in chunks if c.start == 0
            ]
            if prompts:
                tokens, batch = lay_out(prompts, kernels)
                encode(embed(tokens.ids, batch, self.weights.encoder), [batch])
            answers = [*map(self._answer, chunks)]
            tokens, batch = lay_out(answers, kernels)
            # The same queries, over the prompts' keys.
            sources = [
                Chunk(a.tokens, c.prompt_length - len(a.tokens), 0, c.blocks)
                for a, c in zip(answers, chunks, strict=True)
            ]
            batches = [batch, lay_out(sources, kernels, paged=False)[1]]
            hidden = decode(embed(tokens.ids, batch, self.weights.decoder), batches)
            # Only a chunk's last row is ever asked for, as a prompt cannot be scored.
            ends = (accumulate(len(chunk.tokens) for chunk in part) for part in (chunks, answers))
            last_rows = {whole - 1: answer - 1 for whole, answer in zip(*ends, strict=True)}
            return take(hidden, [last_rows[row] for row in rows])

        return forward

    def logits(self, hidden: Tensor) -> Tensor:
        hidden = self.kernels.norm(hidden, self.weights.decoder.final_norm) * self.spec.output_scale
        return self.project(hidden, self.weights.head, self.spec.vocab_size)

    def _heads(self) -> Heads:
        count = len(self.group.share(self.spec.heads))
        return Heads(count, count, self.spec.head_dim)

    def _self_attention(self, half: Half, max_length: int, causal: bool) -> Attention:
        own = self.group.share(self.spec.heads)
        bias = relative_bias(half.bias[:, own.start : own.stop], self.spec.max_distance, max_length, causal)
        return Attention(self._heads(), 1.0, causal=causal, bias=bias, bias_origin=max_length)

    def _answer(self, chunk: Chunk) -> Chunk:
        """The decoder's part of a chunk, as a sequence of its own."""
        skipped = chunk.prompt_length if chunk.start == 0 else 0
        blocks = chunk.blocks[-(-chunk.prompt_length // self.kernels.block_size) :]
        return Chunk(
            chunk.tokens[skipped:], chunk.start + skipped - chunk.prompt_length, 0, blocks, adapter=chunk.adapter
        )

    def _encode(
        self, attention: Prepared, writers: list[Prepared], k: Operations, x: Tensor, batches: Sequence[Batch]
    ) -> Tensor:
        for block in self.weights.encoder.blocks:
            x = self._sublayer(k, self._sublayer(k, x, block.attention, attention, batches[0]), block.mlp)
        x = k.norm(x, self.weights.encoder.final_norm)
        for block, writer in zip(self.weights.decoder.blocks, writers, strict=True):
            k.attention(k.linear(x, block.cross_kv), writer, batches[0])
        return x

    def _decode(
        self, own: list[Prepared], cross: list[Prepared], k: Operations, x: Tensor, batches: Sequence[Batch]
    ) -> Tensor:
        for block, own_attention, cross_attention in zip(self.weights.decoder.blocks, own, cross, strict=True):
            assert block.cross_attention
            x = self._sublayer(k, x, block.attention, own_attention, batches[0])
            x = self._sublayer(k, x, block.cross_attention, cross_attention, batches[1])
            x = self._sublayer(k, x, block.mlp)
        return x

    def _sublayer(
        self, k: Operations, x: Tensor, weights: Sublayer, attention: Prepared = None, batch: Batch | None = None
    ) -> Tensor:
        inner = k.linear(k.norm(x, weights.norm), weights.input)
        return self.add(k, x, (inner if batch is None else k.attention(inner, attention, batch), weights.output))
