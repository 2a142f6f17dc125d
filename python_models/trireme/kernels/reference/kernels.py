"""The back end in plain torch. It runs on any device, and the others are tested against it."""

import torch
from torch import Tensor

from trireme.kernels import latent as latent_ops
from trireme.kernels import operations as ops
from trireme.kernels import recurrent as recurrent_ops
from trireme.kernels import streams as stream_ops
from trireme.kernels.experts import ClampedProduct, Experts, Route
from trireme.kernels.interface import Implementations, Kernels, Stack
from trireme.kernels.memory import lazy_zeros
from trireme.kernels.ngrams import NGramEmbedding
from trireme.kernels.reference import (
    attention,
    experts,
    latent,
    linear,
    ngrams,
    recurrent,
    rows,
    sampling,
    sparse,
    streams,
)
from trireme.kernels.sampling import Penalize, Sample
from trireme.kernels.sparse import GroupIndexer

IMPLEMENTATIONS: Implementations = {
    latent_ops.HeadwiseLinear: latent.HeadwiseLinear,
    latent_ops.Indexer: latent.Indexer,
    latent_ops.LatentAttention: latent.LatentAttention,
    ops.AdaptedLinear: linear.Linear,
    ops.AllReduce: rows.AllReduce,
    ops.ByAdapter: rows.ByAdapter,
    ops.Concatenate: rows.Concatenate,
    ops.Embedding: linear.Embedding,
    ops.GroupedNorm: rows.GroupedNorm,
    ops.GroupMeanSquares: rows.GroupMeanSquares,
    ops.KeptDelta: linear.kept_delta,
    ops.Linear: linear.Linear,
    ops.Multiply: rows.Multiply,
    ops.Norm: rows.Norm,
    ops.PagedAttention: attention.PagedAttention,
    ops.QKMeanSquares: attention.QKMeanSquares,
    ops.WithDeltas: linear.with_deltas,
    ops.ZeroExperts: rows.ZeroExperts,
    recurrent_ops.CausalConv: recurrent.CausalConv,
    recurrent_ops.DeltaRule: recurrent.DeltaRule,
    recurrent_ops.Mamba2Scan: recurrent.Mamba2Scan,
    recurrent_ops.SelectiveScan: recurrent.SelectiveScan,
    stream_ops.SpreadOverStreams: streams.SpreadOverStreams,
    stream_ops.StreamGates: streams.StreamGates,
    stream_ops.SumStreams: streams.SumStreams,
    ClampedProduct: experts.ClampedProduct,
    Experts: experts.Experts,
    GroupIndexer: sparse.GroupIndexer,
    NGramEmbedding: ngrams.NGramEmbedding,
    Penalize: sampling.Penalize,
    Route: experts.Route,
    Sample: sampling.Sample,
}


class ReferenceKernels(Kernels):
    description = "reference (plain torch)"
    implementations = IMPLEMENTATIONS
    block_size = 32
    queued = False

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype
        self.activations = dtype

    def kv_block_bytes(self, kv_heads: int, head_dim: int) -> int:
        return 2 * self.block_size * kv_heads * head_dim * self.dtype.itemsize

    def allocate_kv_cache(self, kv_heads: int, head_dim: int, layers: int, blocks: int) -> list[Tensor]:
        shape = (2, blocks, self.block_size, kv_heads, head_dim)  # The keys, then the values.
        return [lazy_zeros(shape, self.dtype, self.device) for _ in range(layers)]

    def record(self, stack: Stack, width: int, batches: int, layer_inputs: int = 0) -> Stack:
        return stack
