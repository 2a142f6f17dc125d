"""Attention by flash-attn 2 over the paged cache. Everything else is torch's own CUDA kernels."""

import functools
import logging

import flash_attn
import torch
import torch.nn.functional as F
from torch import Tensor

from trireme.kernels.interface import Attention, Batch
from trireme.kernels.reference import PagedAttention, ReferenceKernels

log = logging.getLogger(__name__)


class CudaKernels(ReferenceKernels):
    description = "CUDA (flash-attn)"
    block_size = 256  # flash-attn takes no smaller page.

    def prepare_attention(self, attention: Attention, cache: Tensor) -> PagedAttention:
        if obstacle := _obstacle(attention):
            _warn_once(obstacle)
        return super().prepare_attention(attention, cache)

    def _attend(self, q: Tensor, attention: PagedAttention, batch: Batch) -> Tensor:
        settings = attention.settings
        if _obstacle(settings):
            return super()._attend(q, attention, batch)
        options = {
            "block_table": batch.block_tables,
            "softmax_scale": settings.scale,
            "causal": settings.causal,  # Aligned bottom-right, which is where a later chunk of a prompt belongs.
            "window_size": (settings.window - 1, 0) if settings.window else (-1, -1),
            "softcap": settings.softcap,
            "alibi_slopes": settings.slopes,
        }
        keys, values = attention.keys, attention.values
        output: Tensor
        if batch.max_query == 1:
            # Unlike the varlen call, this one splits long sequences over the GPU's multiprocessors.
            output = flash_attn.flash_attn_with_kvcache(
                q[:, None], keys, values, cache_seqlens=batch.lengths, **options
            )
            return output[:, 0]
        key_starts = F.pad(batch.lengths.cumsum(0, dtype=torch.int32), (1, 0))
        output = flash_attn.flash_attn_varlen_func(
            q, keys, values, batch.query_starts, key_starts, batch.max_query, batch.max_length, **options
        )
        return output


def _obstacle(attention: Attention) -> str | None:
    if attention.heads.dim > 256 or attention.heads.dim % 8:
        return f"needs a head size that is a multiple of 8 and at most 256, not {attention.heads.dim}"
    if attention.bias is not None and attention.slopes is None:
        return "takes no position bias but plain ALiBi"
    return None


@functools.cache
def _warn_once(obstacle: str) -> None:
    log.warning("SLOW PATH: attention runs on plain torch, because flash-attn %s.", obstacle)
