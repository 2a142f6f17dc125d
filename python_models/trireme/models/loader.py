"""Reads one rank's slice of each weight and hands it to the kernels."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from trireme.checkpoint.weights import Weights
from trireme.kernels.interface import Heads, Kernels
from trireme.layers.group import Group
from trireme.layers.partition import share_heads
from trireme.models.decoder import Decoder, Layer
from trireme.models.spec import Spec


def load_decoder(
    spec: Spec,
    weights: Weights,
    kernels: Kernels[Any, Any, Any],
    group: Group,
    progress: Callable[[float], None] = lambda _: None,
) -> Decoder:
    loader, names = _Loader(spec, weights, kernels, group), spec.names
    # Of a tied pair, a checkpoint may hold either. If it holds both, transformers uses both.
    stored = [name for name in (names.embedding, names.head) if f"{name}.weight" in weights]
    shared = spec.tied and len(stored) < 2
    vocabulary = group.share(spec.vocab_size)
    embedding = loader.table(stored[0] if shared and stored else names.embedding, spec.vocab_size, vocabulary)
    layers = []
    for number in range(spec.layers):
        layers.append(loader.layer(number))
        progress((number + 1) / spec.layers)
    query_heads, kv_heads = loader.heads()
    return Decoder(
        spec=spec,
        kernels=kernels,
        group=group,
        heads=Heads(len(query_heads), len(kv_heads), spec.head_dim),
        embedding=embedding,
        positions=names.positions and loader.table(names.positions, spec.context, range(spec.context)),
        layers=layers,
        final_norm=loader.norm(names.final_norm),
        head=embedding if shared else loader.table(names.head, spec.vocab_size, vocabulary),
    )


@dataclass(frozen=True)
class _Outputs:
    """Some of the outputs of a stored projection."""

    module: str
    total: int
    wanted: slice


@dataclass(frozen=True)
class _Loader:
    spec: Spec
    weights: Weights
    kernels: Kernels[Any, Any, Any]
    group: Group

    def heads(self) -> tuple[range, range]:
        return share_heads(self.spec.heads, self.spec.kv_heads, self.group.rank, self.group.size)

    def layer(self, number: int) -> Layer:
        spec, names, dim = self.spec, self.spec.names, self.spec.head_dim
        prefix = names.layer.format(number)
        query, kv = (slice(heads.start * dim, heads.stop * dim) for heads in self.heads())
        columns = self.group.share(spec.mlp_size)
        mlp = slice(columns.start, columns.stop)
        query_size, kv_size = spec.heads * dim, spec.kv_heads * dim
        qkv = _locate(prefix, names.qkv, [(query_size, query), (kv_size, kv), (kv_size, kv)])
        mlp_input = _locate(prefix, names.mlp_input, [(spec.mlp_size, mlp)] * len(names.mlp_input))
        return Layer(
            attention_norm=self.norm(prefix + names.attention_norm),
            qkv=self.split_outputs(qkv, spec.attention_bias),
            attention_scale=spec.attention_scales[number],
            attention_output=self.split_inputs(prefix + names.attention_output, query_size, query, spec.attention_bias),
            mlp_norm=self.norm(prefix + names.mlp_norm),
            mlp_input=self.split_outputs(mlp_input, spec.mlp_bias, spec.activation, len(mlp_input) == 2),
            mlp_output=self.split_inputs(prefix + names.mlp_output, spec.mlp_size, mlp, spec.mlp_bias),
        )

    def table(self, module: str, total: int, rows: range) -> Any:
        shape = (total, self.spec.hidden_size)
        return self.kernels.prepare_matrix(self.weights.read(f"{module}.weight", shape, slice(rows.start, rows.stop)))

    def norm(self, module: str) -> Any:
        spec, shape = self.spec, (self.spec.hidden_size,)
        bias = self.weights.read(f"{module}.bias", shape) if spec.layer_norm else None
        weight = self.weights.read(f"{module}.weight", shape)
        return self.kernels.prepare_norm(weight, bias, spec.norm_eps, spec.layer_norm)

    def split_outputs(self, parts: list[_Outputs], biased: bool, activation: str = "none", gated: bool = False) -> Any:
        """One matrix from several projections of the hidden state."""
        hidden = self.spec.hidden_size
        weight = torch.cat([self.matrix(p.module, (p.total, hidden), p.wanted, slice(None)) for p in parts])
        bias = None
        if biased:
            bias = torch.cat([self.weights.read(f"{p.module}.bias", (p.total,), p.wanted) for p in parts])
        return self.kernels.prepare_matrix(weight, bias, activation, gated)

    def split_inputs(self, module: str, total: int, wanted: slice, biased: bool) -> Any:
        """A projection back to the hidden state. The ranks' results are summed, so one holds the bias."""
        hidden = self.spec.hidden_size
        bias = self.weights.read(f"{module}.bias", (hidden,)) if biased and self.group.rank == 0 else None
        return self.kernels.prepare_matrix(self.matrix(module, (hidden, total), slice(None), wanted), bias)

    def matrix(self, module: str, shape: tuple[int, int], outputs: slice, inputs: slice) -> Tensor:
        if self.spec.names.transposed:
            return self.weights.read(f"{module}.weight", shape[::-1], inputs, outputs).T
        return self.weights.read(f"{module}.weight", shape, outputs, inputs)


def _locate(prefix: str, modules: tuple[str, ...], parts: list[tuple[int, slice]]) -> list[_Outputs]:
    """Finds each (size, wanted outputs) in a module of its own, or end to end in a fused one."""
    if len(modules) == len(parts):
        return [_Outputs(prefix + module, *part) for module, part in zip(modules, parts, strict=True)]
    located, total, offset = [], sum(size for size, _ in parts), 0
    for size, wanted in parts:
        located.append(_Outputs(prefix + modules[0], total, slice(offset + wanted.start, offset + wanted.stop)))
        offset += size
    return located
