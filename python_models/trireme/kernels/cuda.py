"""Attention by flash-attn 2 over the paged cache. Everything else is torch's own CUDA kernels."""

import flash_attn
import torch
import torch.nn.functional as F
from torch import Tensor

from trireme.kernels.interface import Batch
from trireme.kernels.reference import Cache, ReferenceKernels


class CudaKernels(ReferenceKernels):
    description = "CUDA (flash-attn)"
    block_size = 256  # flash-attn takes no smaller page.

    def _attend(self, q: Tensor, cache: Cache, batch: Batch, scale: float) -> Tensor:
        output: Tensor
        if batch.max_query == 1:
            # Unlike the varlen call, this one splits long sequences over the GPU's multiprocessors.
            output = flash_attn.flash_attn_with_kvcache(
                q.unsqueeze(1),
                cache.keys,
                cache.values,
                cache_seqlens=batch.lengths,
                block_table=batch.block_tables,
                softmax_scale=scale,
                causal=True,
            )
            return output.squeeze(1)
        # Its causal mask aligns bottom-right, which is where a later chunk of a prompt belongs.
        output = flash_attn.flash_attn_varlen_func(
            q,
            cache.keys,
            cache.values,
            cu_seqlens_q=batch.query_starts,
            cu_seqlens_k=F.pad(batch.lengths.cumsum(0, dtype=torch.int32), (1, 0)),
            max_seqlen_q=batch.max_query,
            max_seqlen_k=batch.max_length,
            softmax_scale=scale,
            causal=True,
            block_table=batch.block_tables,
        )
        return output
