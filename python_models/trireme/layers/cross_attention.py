"""T5, as one rank computes it.

A sequence's first blocks hold the keys and values that cross-attention reads, one for each token of
the prompt, and its later blocks hold the decoder's own. While the encoder runs, those first blocks
are still free, so its attention uses them as scratch space.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from torch import Tensor

from trireme.kernels.interface import Attention, Batch, Heads, Operations, Prepared
from trireme.layers.biases import relative_bias
from trireme.models.families.t5 import Half, Sublayer, T5Spec, T5Weights
from trireme.models.inputs import Inputs, View
from trireme.models.model import Forward, Shard, take
from trireme.scheduler.chunk import Chunk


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
        encode = self.kernels.record(partial(self._encode, encoder, writers), spec.hidden_size)
        decode = self.kernels.record(partial(self._decode, own, cross), spec.hidden_size)

        def embed(inputs: Inputs, half: Half) -> Tensor:
            return self.on(inputs.batch.adapters).embed(inputs.ids, half.embedding, spec.vocab_size)

        def compute(inputs: Sequence[Inputs], rows: Tensor | None) -> Tensor:
            answers, sources, *prompts = inputs
            for each in prompts:
                encode(embed(each, self.weights.encoder), [each.batch])
            return take(decode(embed(answers, self.weights.decoder), [answers.batch, sources.batch]), rows)

        return Forward(compute, self._views)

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

    def _views(self, chunks: Sequence[Chunk]) -> list[View]:
        """The answers; the same queries, over the prompts' keys; and any prompts that are new."""
        answers = [*map(self._answer, chunks)]
        pairs = zip(answers, chunks, strict=True)
        sources = [Chunk(a.tokens, c.prompt_length - len(a.tokens), 0, c.blocks) for a, c in pairs]
        prompts = [replace(chunk, tokens=chunk.tokens[: chunk.prompt_length]) for chunk in chunks if chunk.start == 0]
        return [View(answers), View(sources, paged=False), *([View(prompts)] if prompts else [])]

    def _answer(self, chunk: Chunk) -> Chunk:
        """The decoder's part of a chunk, as a sequence of its own."""
        skipped = chunk.prompt_length if chunk.start == 0 else 0
        blocks = chunk.blocks[-(-chunk.prompt_length // self.kernels.block_size) :]
        start = chunk.start + skipped - chunk.prompt_length
        return replace(chunk, tokens=chunk.tokens[skipped:], start=start, blocks=blocks)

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
