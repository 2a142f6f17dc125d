"""The one decoder-only transformer, as one rank computes it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from torch import Tensor

from trireme.kernels.interface import Attention, Batch, Heads, Operations, Prepared
from trireme.layers.biases import alibi
from trireme.layers.rotary import Rotary
from trireme.models.decoder_spec import DecoderSpec, DecoderWeights, Layer
from trireme.models.inputs import Inputs
from trireme.models.model import Forward, Shard, take


@dataclass(frozen=True)
class Decoder(Shard):
    spec: DecoderSpec
    weights: DecoderWeights

    def block_bytes(self) -> int:
        return self.kernels.block_bytes([self._heads()] * len(self.spec.layers))

    def with_cache(self, blocks: int, max_length: int) -> Forward:
        caches = self.kernels.allocate_cache([self._heads()] * len(self.spec.layers), blocks)
        attentions = [*map(self.kernels.prepare_attention, self._attentions(max_length), caches)]
        run = self.kernels.record(partial(self._stack, attentions), self.spec.hidden_size)
        rotaries = [Rotary(rope, self.kernels.device, max_length) for rope in self.spec.ropes]

        def compute(inputs: Sequence[Inputs], rows: Tensor | None) -> Tensor:
            tokens, batch = inputs[0], inputs[0].batch
            batches = [replace(batch, rotation=rotary(tokens.positions, tokens.prompt_lengths)) for rotary in rotaries]
            return take(run(self.on(batch.adapters)._embed(tokens), batches or [batch]), rows)

        return Forward(compute)

    def logits(self, hidden: Tensor) -> Tensor:
        weights, cap = self.weights, self.spec.logit_softcap
        if weights.final_norm:
            hidden = self.kernels.norm(hidden, weights.final_norm)
        if weights.projections:
            hidden = self.kernels.linear(hidden, weights.projections[1])
        logits = self.project(hidden, weights.head, self.spec.vocab_size)
        return logits.div_(cap).tanh_().mul_(cap) if cap else logits

    def _heads(self) -> Heads:
        query, kv = self.spec.own_heads(self.group.rank, self.group.size)
        return Heads(len(query), len(kv), self.spec.head_dim)

    def _attentions(self, max_length: int) -> list[Attention]:
        spec = self.spec
        shared = Attention(self._heads(), 1.0, softcap=spec.attention_softcap, norm_eps=spec.norm_eps)
        if spec.alibi:
            heads = list(spec.own_heads(self.group.rank, self.group.size)[0])
            bias, slopes = alibi(spec.alibi, spec.heads, spec.head_dim, max_length)
            shared = replace(shared, bias=bias[heads], slopes=None if slopes is None else slopes[heads])
        attentions = []
        for settings, layer in zip(spec.layers, self.weights.layers, strict=True):
            norms = layer.qk_norms and tuple(weight + spec.norm_offset for weight in layer.qk_norms)
            attentions.append(replace(shared, scale=settings.scale, window=settings.window, norms=norms))
        return attentions

    def _embed(self, tokens: Inputs) -> Tensor:
        spec, weights, k = self.spec, self.weights, self.kernels
        x = self.embed(tokens.ids, weights.embedding, spec.vocab_size)
        if spec.embedding_scale != 1:
            x *= spec.embedding_scale
        if weights.projections:
            x = k.linear(x, weights.projections[0])
        if weights.positions:
            x += self.look_up(tokens.positions + spec.position_offset, weights.positions)
        return k.norm(x, weights.embedding_norm) if weights.embedding_norm else x

    def _stack(self, attentions: list[Prepared], k: Operations, x: Tensor, batches: Sequence[Batch]) -> Tensor:
        for layer, settings, attention in zip(self.weights.layers, self.spec.layers, attentions, strict=True):
            x = self._layer(k, x, layer, attention, batches[settings.rope])
        return x

    def _layer(self, k: Operations, x: Tensor, layer: Layer, attention: Prepared, batch: Batch) -> Tensor:
        def attend(x: Tensor) -> tuple[Tensor, Prepared]:
            return k.attention(k.linear(x, layer.qkv), attention, batch), layer.attention_output

        def mlp(x: Tensor) -> tuple[Tensor, Prepared]:
            return k.linear(x, layer.mlp_input), layer.mlp_output

        style = self.spec.residual
        if style == "parallel":
            normed = k.norm(x, layer.attention_norm)
            return self.add(k, x, attend(normed), mlp(k.norm(x, layer.mlp_norm) if layer.mlp_norm else normed))
        for branch, norm, output_norm in zip(
            (attend, mlp), (layer.attention_norm, layer.mlp_norm), layer.output_norms, strict=True
        ):
            if style == "post":
                x = k.norm(self.add(k, x, branch(x)), norm)
            elif output_norm:
                x = k.norm(self.add(k, None, branch(k.norm(x, norm))), output_norm, x)
            else:
                normed = k.norm(x, norm)
                x = self.add(k, normed if style == "normed" else x, branch(normed))
        return x
