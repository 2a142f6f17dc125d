"""Turns each operation into the operands of its C++ struct in csrc/."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, cast

from torch import Tensor

from trireme.kernels import _native
from trireme.kernels import latent as latent_ops
from trireme.kernels import operations as ops
from trireme.kernels import recurrent as recurrent_ops
from trireme.kernels import streams as stream_ops
from trireme.kernels.cpu import latent, recurrent, sparse, streams
from trireme.kernels.cpu.native import CpuKernel, float32_copy, native_dtype
from trireme.kernels.cpu.panels import Packer
from trireme.kernels.experts import ClampedGate, ClampedProduct, Experts, Route
from trireme.kernels.interface import Implementations
from trireme.kernels.ngrams import NGramEmbedding
from trireme.kernels.reference.attention import norm_tables
from trireme.kernels.sparse import GroupIndexer

if TYPE_CHECKING:
    from trireme.kernels.cpu.kernels import CpuKernels


def linear(operation: ops.Linear, cpu: CpuKernels, packer: Packer | None = None) -> CpuKernel:
    panels = (packer or cpu.packer).pack(operation.weight, operation.bias, operation.gated)
    return cpu.native(
        "Linear",
        operation.output_width,
        weight=panels.weight,
        bias=panels.bias,
        dtype=native_dtype(panels.dtype),
        inputs=panels.inputs,
        outputs=operation.output_width,
        activation=_native.Activation[operation.activation],
        gated=operation.gated,
        **vars(panels.quantization),
    )


def adapted_linear(operation: ops.AdaptedLinear, cpu: CpuKernels) -> CpuKernel:
    pieces = [linear(ops.Linear(piece), cpu) for piece in operation.pieces]
    activation = _native.Activation[operation.activation]
    deltas = [_delta(delta, operation.output_width, activation, operation.gated, cpu) for delta in operation.deltas]
    return _adapted(pieces, deltas, cpu)


def kept_delta(operation: ops.KeptDelta, cpu: CpuKernels) -> CpuKernel:
    _, own = _pieces_and_delta(operation.base, cpu)
    activation = cast(_native.Activation, own.operands["activation"])
    return _delta(operation.delta, own.output_width, activation, bool(own.operands["gated"]), cpu)


def with_deltas(operation: ops.WithDeltas, cpu: CpuKernels) -> CpuKernel:
    pieces, own = _pieces_and_delta(operation.base, cpu)
    return _adapted(pieces, _own([delta or own for delta in operation.deltas]), cpu)


def _pieces_and_delta(base: ops.RowKernel, cpu: CpuKernels) -> tuple[list[CpuKernel], CpuKernel]:
    """A plain Linear is its own only piece. An empty delta leaves its bits as they are."""
    [kernel] = _own([base])
    if "pieces" not in kernel.operands:
        return [kernel], _delta(ops.LoraDelta(), kernel.output_width, _native.Activation["none"], False, cpu)
    return cast(list[CpuKernel], kernel.operands["pieces"]), cast(list[CpuKernel], kernel.operands["deltas"])[0]


def _delta(
    delta: ops.LoraDelta, width: int | None, activation: _native.Activation, gated: bool, cpu: CpuKernels
) -> CpuKernel:
    def factor(weight: Tensor | None) -> CpuKernel | None:
        return None if weight is None else linear(ops.Linear(weight), cpu)

    return cpu.native(
        "LoraDelta",
        width,
        down=factor(delta.down),
        up=factor(delta.up),
        gain=float32_copy(delta.gain),
        bias=float32_copy(delta.bias),
        activation=activation,
        gated=gated,
    )


def _adapted(pieces: list[CpuKernel], deltas: list[CpuKernel], cpu: CpuKernels) -> CpuKernel:
    return cpu.native(
        "AdaptedLinear",
        deltas[0].output_width,
        pieces=pieces,
        piece_count=len(pieces),
        deltas=deltas,
        delta_count=len(deltas),
    )


def embedding(operation: ops.Embedding, cpu: CpuKernels) -> CpuKernel:
    tables = _own(operation.tables)
    width = tables[0].operands["inputs"]
    assert isinstance(width, int)
    return cpu.native("Embedding", width, tables=tables, table_count=len(tables))


def by_adapter(operation: ops.ByAdapter, cpu: CpuKernels) -> CpuKernel:
    kernels = _own(operation.kernels)
    return cpu.native("ByAdapter", kernels[0].output_width, kernels=kernels)


def norm(operation: ops.Norm, cpu: CpuKernels) -> CpuKernel:
    return cpu.native(
        "Norm",
        operation.output_width,
        weight=float32_copy(operation.weight),
        bias=float32_copy(operation.bias),
        size=len(operation.weight),
        eps=operation.eps,
        centered=operation.centered,
    )


def grouped_norm(operation: ops.GroupedNorm, cpu: CpuKernels) -> CpuKernel:
    return cpu.native(
        "GroupedNorm",
        operation.output_width,
        weight=float32_copy(operation.weight),
        group_size=operation.group_size,
        eps=operation.eps,
        first_group=operation.first_group,
    )


def group_mean_squares(operation: ops.GroupMeanSquares, cpu: CpuKernels) -> CpuKernel:
    return cpu.native("GroupMeanSquares", operation.output_width, **vars(operation))


def multiply(operation: ops.Multiply, cpu: CpuKernels) -> CpuKernel:
    columns = operation.factor_columns or range(0)
    return cpu.native("Multiply", None, scale=operation.scale, first_factor=columns.start, factor_count=len(columns))


def concatenate(operation: ops.Concatenate, cpu: CpuKernels) -> CpuKernel:
    return cpu.native("Concatenate", operation.output_width, width=operation.width)


def zero_experts(operation: ops.ZeroExperts, cpu: CpuKernels) -> CpuKernel:
    return cpu.native("ZeroExperts", operation.output_width, first=operation.first)


def all_reduce(operation: ops.AllReduce, cpu: CpuKernels) -> CpuKernel:
    if operation.ranks.exchange_address is None:  # Only torch reaches ranks on other hosts.
        return cpu.in_torch(operation)
    return cpu.native("AllReduce", operation.output_width, exchange=operation.ranks.exchange_address)


def paged_attention(operation: ops.PagedAttention, cpu: CpuKernels) -> CpuKernel:
    settings = operation.settings
    norms = settings.norms
    norm_weight, norm_bias = norm_tables(settings, cpu.device)
    scaling = settings.query_scaling
    return cpu.native(
        "PagedAttention",
        operation.output_width,
        cache=operation.cache,
        block_stride=operation.cache.stride(0),
        dtype=native_dtype(cpu.dtype),
        heads=settings.heads.query,
        kv_heads=settings.heads.kv,
        head_dim=settings.heads.dim,
        value_dim=settings.heads.value_dim,
        writes_cache=settings.writes_cache,
        causal=settings.causal,
        scale=settings.scale,
        softcap=settings.softcap,
        window=settings.window,
        chunked=settings.chunked,
        bias=None if settings.bias is None else settings.bias.contiguous(),  # No copy, as layers share it.
        bias_width=0 if settings.bias is None else settings.bias.shape[1],
        bias_origin=settings.bias_origin,
        sinks=float32_copy(settings.sinks),
        scaling_beta=scaling.beta if scaling else 0.0,
        scaling_period=scaling.period if scaling else 0,
        scaling_offset=scaling.offset if scaling else 0,
        normed_heads=norms.heads if norms else 0,
        norm_weight=norm_weight,
        norm_bias=norm_bias,
        norm_eps=norms.eps if norms else 0.0,
        norm_centered=bool(norms and norms.centered),
        norm_after_rope=bool(norms and norms.after_rope),
        clip=settings.clip,
        interleaved_rope=settings.interleaved_rope,
        group_size=settings.group_size,
    )


def qk_mean_squares(operation: ops.QKMeanSquares, cpu: CpuKernels) -> CpuKernel:
    return cpu.native("QKMeanSquares", operation.output_width, **vars(operation))


def route(operation: Route, cpu: CpuKernels) -> CpuKernel:
    rule = operation.rule
    return cpu.native(
        "Route",
        operation.output_width,
        projection=linear(ops.Linear(operation.weight, operation.bias), cpu, cpu.float32_packer),
        choice_bias=float32_copy(operation.choice_bias),
        expert_scales=float32_copy(operation.expert_scales),
        top_k=rule.top_k,
        softmax=rule.scoring == "softmax",
        renormalize=rule.renormalize,
        scale=float(rule.scale),
        groups=rule.groups,
        top_groups=rule.top_groups,
        best_of_group=rule.best_of_group,
        by_logits=operation.by_logits,
        has_margin=rule.margin is not None,
        margin=float(rule.margin or 0),
    )


def experts(operation: Experts, cpu: CpuKernels) -> CpuKernel:
    gate_up = _own(operation.gate_up)
    down = _own(operation.down)
    size = down[0].operands["inputs"]
    assert isinstance(size, int)
    return cpu.native(
        "Experts",
        operation.output_width,
        gate_up=gate_up,
        down=down,
        all_linear=not any("pieces" in kernel.operands for kernel in gate_up),
        first=operation.first,
        count=len(down),
        size=size,
        scales_input=operation.scales_input,
        **_clamp(operation.clamped or ClampedGate(limit=0.0)),
    )


def clamped_product(operation: ClampedProduct, cpu: CpuKernels) -> CpuKernel:
    return cpu.native("ClampedProduct", operation.output_width, size=operation.size, **_clamp(operation.clamped))


def _clamp(clamped: ClampedGate) -> dict[str, float]:
    return {"limit": float(clamped.limit), "alpha": float(clamped.alpha), "after_silu": clamped.after_silu}


def _own(kernels: Sequence[object]) -> list[CpuKernel]:
    own = [kernel for kernel in kernels if isinstance(kernel, CpuKernel)]
    assert len(own) == len(kernels), "a kernel is from another back end"
    return own


IMPLEMENTATIONS: Implementations = {
    latent_ops.HeadwiseLinear: latent.headwise_linear,
    latent_ops.Indexer: latent.indexer,
    latent_ops.LatentAttention: latent.latent_attention,
    ops.AdaptedLinear: adapted_linear,
    ops.AllReduce: all_reduce,
    ops.ByAdapter: by_adapter,
    ops.Concatenate: concatenate,
    ops.Embedding: embedding,
    ops.GroupedNorm: grouped_norm,
    ops.GroupMeanSquares: group_mean_squares,
    ops.KeptDelta: kept_delta,
    ops.Linear: linear,
    ops.Multiply: multiply,
    ops.Norm: norm,
    ops.PagedAttention: paged_attention,
    ops.QKMeanSquares: qk_mean_squares,
    ops.WithDeltas: with_deltas,
    ops.ZeroExperts: zero_experts,
    recurrent_ops.CausalConv: recurrent.causal_conv,
    recurrent_ops.DeltaRule: recurrent.delta_rule,
    recurrent_ops.Mamba2Scan: recurrent.mamba2_scan,
    recurrent_ops.SelectiveScan: recurrent.selective_scan,
    stream_ops.SpreadOverStreams: streams.spread_over_streams,
    stream_ops.StreamGates: streams.stream_gates,
    stream_ops.SumStreams: streams.sum_streams,
    ClampedProduct: clamped_product,
    Experts: experts,
    GroupIndexer: sparse.group_indexer,
    NGramEmbedding: streams.ngram_embedding,
    Route: route,
}
