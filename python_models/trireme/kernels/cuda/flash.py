"""Attention by flash-attn 2, over the paged cache."""

import torch
import torch.nn.functional as F
from torch import Tensor

from trireme.kernels.interface import Batch
from trireme.kernels.operations import AttentionSettings
from trireme.kernels.reference.attention import PagedAttention

PAGE = 256  # Tokens in a block: flash-attn takes no smaller page.


def obstacle(dtype: torch.dtype) -> str | None:
    """Why flash-attn cannot be used at all, or None."""
    if dtype == torch.float32:
        return "flash-attn does not compute in float32"
    try:
        from flash_attn import flash_attn_varlen_func, flash_attn_with_kvcache  # noqa: F401
    except ImportError as error:
        return f"flash-attn cannot be imported ({error})"
    return None


def layer_obstacle(attention: AttentionSettings) -> str | None:
    """Why flash-attn cannot serve this layer, or None."""
    if attention.heads.dim > 256 or attention.heads.dim % 8:
        return f"flash-attn needs a head size that is a multiple of 8 and at most 256, not {attention.heads.dim}"
    if attention.heads.value_dim != attention.heads.dim:
        return "flash-attn needs values as wide as the keys"
    if attention.bias is not None and attention.slopes is None:
        return "flash-attn takes no position bias but plain ALiBi"
    if attention.sinks is not None:
        return "flash-attn takes no attention sinks"
    if attention.chunked:
        return "flash-attn has no chunked attention"
    if attention.group_size:
        return "flash-attn has no sparse attention"
    if attention.query_scaling:
        return "flash-attn takes no scale that depends on the position"
    return None


def attend(q: Tensor, attention: PagedAttention, batch: Batch) -> Tensor:
    """Takes and returns [tokens, heads, head_dim]."""
    import flash_attn

    settings = attention.settings
    keys, values = attention.keys, attention.values
    options = {
        # It splits a decode step's keys by the table's width.
        "block_table": batch.block_tables[:, : -(-batch.max_length // PAGE)],
        "softmax_scale": settings.scale,
        "causal": settings.causal,  # Aligned bottom-right, which is where a later chunk of a prompt belongs.
        "window_size": (settings.window - 1, 0) if settings.window else (-1, -1),
        "softcap": settings.softcap,
        "alibi_slopes": settings.slopes,
    }
    output: Tensor
    if batch.max_query == 1:
        # Unlike the varlen call, this one splits long sequences over the GPU's multiprocessors.
        output = flash_attn.flash_attn_with_kvcache(q[:, None], keys, values, cache_seqlens=batch.lengths, **options)
        return output[:, 0]
    key_starts = F.pad(batch.lengths.cumsum(0, dtype=torch.int32), (1, 0))
    output = flash_attn.flash_attn_varlen_func(
        q, keys, values, batch.query_starts, key_starts, batch.max_query, batch.max_length, **options
    )
    return output
