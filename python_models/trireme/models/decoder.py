"""The one decoder-only transformer, as one rank computes it."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from trireme.kernels.interface import Batch, Heads, Kernels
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


@dataclass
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
    _rotary: Rotary | None = field(init=False)

    def __post_init__(self) -> None:
        self._rotary = Rotary(self.spec.rope, self.kernels.device) if self.spec.rope else None

    def block_bytes(self) -> int:
        return self.kernels.block_bytes(len(self.layers), self.heads)

    def allocate_cache(self, blocks: int) -> list[Any]:
        return self.kernels.allocate_cache(len(self.layers), self.heads, blocks)

    def forward(self, tokens: Tokens, batch: Batch, caches: list[Any]) -> Tensor:
        """Returns hidden states, [tokens, hidden], the same on every rank."""
        k = self.kernels
        x = self._embed(tokens)
        rotation = self._rotary(tokens.positions, tokens.prompt_lengths) if self._rotary else None
        for layer, cache in zip(self.layers, caches, strict=True):
            qkv = k.linear(k.norm(x, layer.attention_norm), layer.qkv)
            attended = k.attention(qkv, rotation, cache, batch, layer.attention_scale)
            x = self._add(x, attended, layer.attention_output)
            x = self._add(x, k.linear(k.norm(x, layer.mlp_norm), layer.mlp_input), layer.mlp_output)
        return x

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

    def _add(self, residual: Tensor, x: Tensor, matrix: Any) -> Tensor:
        """residual + x @ matrix, where each rank has some of x's columns."""
        return self.group.sum(self.kernels.linear(x, matrix, residual if self.group.rank == 0 else None))
