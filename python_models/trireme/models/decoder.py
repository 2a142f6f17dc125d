"""The one decoder-only transformer, as one rank computes it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from trireme.kernels.interface import Batch, Heads, Kernels, Rotation
from trireme.layers.group import Group
from trireme.layers.rotary import Rotary
from trireme.models.spec import Spec


@dataclass(frozen=True)
class Tokens:
    """A step's new tokens, laid end to end. All are [tokens] int64."""

    ids: Tensor
    positions: Tensor
    prompt_lengths: Tensor


@dataclass(frozen=True)
class Layer:
    """Matrices and norms are in the form that the kernels prepared."""

    attention_norm: Any
    qkv: Any
    attention_scale: float
    attention_output: Any
    mlp_norm: Any
    mlp_input: Any  # With the activation, and the gate if there is one.
    mlp_output: Any


@dataclass(frozen=True)
class Decoder:
    spec: Spec
    kernels: Kernels[Any, Any, Any]
    group: Group
    heads: Heads
    embedding: Any
    positions: Any | None
    layers: list[Layer]
    final_norm: Any
    head: Any

    def block_bytes(self) -> int:
        return self.kernels.block_bytes(len(self.layers), self.heads)

    def with_cache(self, blocks: int) -> Callable[[Tokens, Batch], Tensor]:
        """Allocates a cache, and returns the forward pass over it: [tokens, hidden], alike on every rank."""
        stack = partial(self._stack, self.kernels.allocate_cache(len(self.layers), self.heads, blocks))
        # The collectives between ranks are no kernel calls, and cannot be recorded.
        run = (
            self.kernels.record(stack, self.spec.hidden_size) if self.group.size == 1 else partial(stack, self.kernels)
        )
        rotary = Rotary(self.spec.rope, self.kernels.device) if self.spec.rope else None

        def forward(tokens: Tokens, batch: Batch) -> Tensor:
            rotation = rotary(tokens.positions, tokens.prompt_lengths) if rotary else None
            return run(self._embed(tokens), rotation, batch)

        return forward

    def logits(self, hidden: Tensor) -> Tensor:
        """[rows, vocabulary] in float32."""
        own = self.kernels.linear(self.kernels.norm(hidden, self.final_norm), self.head)
        return self.group.join_columns(own, self.spec.vocab_size).float()

    def _embed(self, tokens: Tokens) -> Tensor:
        if self.group.size == 1:
            x = self.kernels.embed(tokens.ids, self.embedding)
        else:
            own = self.group.share(self.spec.vocab_size)
            ids = tokens.ids.clamp(own.start, own.stop - 1)
            rows = self.kernels.embed(ids - own.start, self.embedding)
            x = self.group.sum(rows.masked_fill_((ids != tokens.ids)[:, None], 0))
        return x if self.positions is None else x + self.kernels.embed(tokens.positions, self.positions)

    def _stack(
        self, caches: list[Any], k: Kernels[Any, Any, Any], x: Tensor, rotation: Rotation | None, batch: Batch
    ) -> Tensor:
        def add(residual: Tensor, inputs: Tensor, matrix: Any) -> Tensor:
            """residual + inputs @ matrix, where each rank has some of the inputs' columns."""
            return self.group.sum(k.linear(inputs, matrix, residual if self.group.rank == 0 else None))

        for layer, cache in zip(self.layers, caches, strict=True):
            qkv = k.linear(k.norm(x, layer.attention_norm), layer.qkv)
            x = add(x, k.attention(qkv, rotation, cache, batch, layer.attention_scale), layer.attention_output)
            x = add(x, k.linear(k.norm(x, layer.mlp_norm), layer.mlp_input), layer.mlp_output)
        return x
