"""The back end for NVIDIA GPUs: cuBLAS for dense products, and our kernels in the Triton language for the rest.

Each kernel here extends its reference, and an operation that has none here runs as the reference does.
"""

import logging

import torch
from torch import Tensor

from trireme.config.errors import LoadError
from trireme.kernels import latent as latent_ops
from trireme.kernels import operations as ops
from trireme.kernels import recurrent as recurrent_ops
from trireme.kernels import streams as stream_ops
from trireme.kernels.cuda import attention, experts, flash, latent, lora, matmul, recurrent, route, rows, sampling
from trireme.kernels.cuda.pending import PendingSum, computed
from trireme.kernels.cuda.qwen4 import ngrams, sparse, streams
from trireme.kernels.experts import Experts, Route
from trireme.kernels.interface import Batch, Stack
from trireme.kernels.ngrams import NGramEmbedding
from trireme.kernels.packed import Packed
from trireme.kernels.reference import attention as reference_attention
from trireme.kernels.reference import linear as reference_linear
from trireme.kernels.reference import rows as reference_rows
from trireme.kernels.reference.kernels import ReferenceKernels
from trireme.kernels.sampling import Penalize, Sample
from trireme.kernels.sparse import GroupIndexer

log = logging.getLogger(__name__)

_FLASH_CONTEXT = 8192
_FEW_TOKENS = 1024


class Linear(reference_linear.Linear):
    def _set_deltas(self, deltas: list[ops.LoraDelta]) -> None:
        super()._set_deltas(deltas)
        self._stacked = lora.StackedDeltas(deltas, self._kernels.device) if len(deltas) > 1 else None
        del self.deltas[1:]  # The first serves steps in which no row has another.

    def __call__(self, x: Tensor, residual: Tensor | None = None, /) -> Tensor:
        y = super().__call__(computed(x))
        return y if residual is None else PendingSum.of(y, residual)

    def _multiply(self, x: Tensor, weight: Tensor | Packed) -> Tensor:
        return matmul.multiply(x, weight) if isinstance(weight, Packed) else super()._multiply(x, weight)

    def _add_deltas(self, x: Tensor, sums: Tensor) -> Tensor:
        adapters = self._kernels.row_adapters
        if self._stacked and adapters is not None:
            return self._stacked.add(x, sums, adapters)
        return super()._add_deltas(x, sums)

    def _activate(self, y: Tensor) -> Tensor:
        if self.activation == "none" and not self.gated:
            return y
        return rows.activate(y, self.activation, self.gated)


class AllReduce(reference_rows.AllReduce):
    def __call__(self, x: Tensor, residual: Tensor | None = None, /) -> Tensor:
        y = super().__call__(computed(x))
        return y if residual is None else PendingSum.of(y, residual)


class Norm(reference_rows.Norm):
    def __call__(self, x: Tensor, residual: Tensor | None = None, /) -> Tensor:
        residual = None if residual is None else computed(residual)
        if not isinstance(x, PendingSum):
            return rows.add_and_norm(x, None, self, residual)[1]
        x.value, y = rows.add_and_norm(x.value, x.addend, self, residual)
        x.addend = None
        return y


class GroupedNorm(reference_rows.GroupedNorm):
    def __call__(self, x: Tensor, gate: Tensor | None = None, mean_squares: Tensor | None = None, /) -> Tensor:
        return rows.norm_groups(computed(x), self, gate, mean_squares)


class PagedAttention(reference_attention.PagedAttention):
    def __init__(self, operation: ops.PagedAttention, kernels: "CudaKernels") -> None:
        self._choice = kernels.attention_choice
        self._can_use_flash = kernels.choose_flash(operation.settings)
        super().__init__(operation, kernels)

    def _rotate_and_cache(self, qkv: Tensor, batch: Batch, mean_squares: Tensor | None) -> Tensor:
        return rows.rotate_and_cache(qkv, self, batch, mean_squares)

    def _attend(self, queries: Tensor, batch: Batch, chosen: Tensor | None) -> Tensor:
        if self._choice == "reference":
            return super()._attend(queries, batch, chosen)
        # While every group is chosen, attention is dense, and a prompt's tokens can share their keys.
        if chosen is not None and batch.max_length // self.settings.group_size > chosen.shape[1]:
            return attention.attend(queries, self, batch, chosen)
        # flash-attn cuts every sequence's keys at the same places, and in a mixed step not at all. So in a step of few
        # tokens, one long sequence would keep all the others waiting.
        uneven = self._choice == "auto" and batch.max_length > _FLASH_CONTEXT and len(queries) <= _FEW_TOKENS
        is_causal_throughout = batch.key_ends is None  # flash-attn has no mask for an image's tokens.
        attend = flash.attend if self._can_use_flash and is_causal_throughout and not uneven else attention.attend
        return attend(queries, self, batch)


class CudaKernels(ReferenceKernels):
    queued = True
    implementations = ReferenceKernels.implementations | {
        latent_ops.Indexer: latent.Indexer,
        latent_ops.LatentAttention: latent.LatentAttention,
        ops.AdaptedLinear: Linear,
        ops.AllReduce: AllReduce,
        ops.GroupedNorm: GroupedNorm,
        ops.Linear: Linear,
        ops.Norm: Norm,
        ops.PagedAttention: PagedAttention,
        recurrent_ops.CausalConv: recurrent.CausalConv,
        recurrent_ops.DeltaRule: recurrent.DeltaRule,
        recurrent_ops.Mamba2Scan: recurrent.Mamba2Scan,
        recurrent_ops.SelectiveScan: recurrent.SelectiveScan,
        stream_ops.SpreadOverStreams: streams.SpreadOverStreams,
        stream_ops.StreamGates: streams.StreamGates,
        stream_ops.SumStreams: streams.SumStreams,
        Experts: experts.Experts,
        GroupIndexer: sparse.GroupIndexer,
        NGramEmbedding: ngrams.NGramEmbedding,
        Penalize: sampling.Penalize,
        Route: route.Route,
        Sample: sampling.Sample,
    }

    def __init__(self, device: torch.device, dtype: torch.dtype, attention_choice: str = "auto") -> None:
        """`attention_choice` is the --attention flag."""
        super().__init__(device, dtype)
        self.description = "CUDA" if device.type == "cuda" else "CUDA, in the Triton language's interpreter"
        self.attention_choice = attention_choice
        self._logged: set[str] = set()
        wants_flash = attention_choice in ("auto", "flash-attn")
        self._flash_obstacle = flash.obstacle(dtype) if wants_flash else f"--attention is {attention_choice}"
        if not self._flash_obstacle:
            self.block_size = flash.PAGE

    def choose_flash(self, settings: ops.AttentionSettings) -> bool:
        """Whether flash-attn can serve this layer. Logs each different verdict once."""
        obstacle = self._flash_obstacle or flash.layer_obstacle(settings)
        if obstacle and self.attention_choice == "flash-attn":
            raise LoadError(f"Cannot use --attention flash-attn: {obstacle}. Drop the flag, or use --attention triton.")
        other = "plain torch" if self.attention_choice == "reference" else "Trireme's Triton-language kernel"
        verdict = f"{other}, as {obstacle}" if obstacle else "flash-attn, as it is installed and applies"
        if settings.heads.query and verdict not in self._logged:
            self._logged.add(verdict)
            log.info("Attention: %s", verdict)
        return not obstacle

    def record(self, stack: Stack, width: int, batches: int, layer_inputs: int = 0) -> Stack:
        return lambda hidden, batches: computed(stack(hidden, batches))
