"""Stands in for flash-attn 2.8.3 where there is no GPU.

The signatures are the real ones, and so are the checks, less those on the device. The arithmetic
is written out here, apart from the reference kernels. Features that Trireme does not use are
refused rather than ignored.
"""

from collections import Counter

import torch

calls = Counter()


def flash_attn_varlen_func(
    q,
    k,
    v,
    cu_seqlens_q,
    cu_seqlens_k,
    max_seqlen_q,
    max_seqlen_k,
    dropout_p=0.0,
    softmax_scale=None,
    causal=False,
    window_size=(-1, -1),
    softcap=0.0,
    alibi_slopes=None,
    deterministic=False,
    return_attn_probs=False,
    block_table=None,
):
    calls["varlen"] += 1
    assert (dropout_p, return_attn_probs) == (0, False)
    assert q.dim() == 3
    _check(q, k, v, block_table)
    for offsets, longest in ((cu_seqlens_q, max_seqlen_q), (cu_seqlens_k, max_seqlen_k)):
        _check_int32(offsets, len(block_table) + 1)
        assert offsets[0] == 0
        assert isinstance(longest, int) and longest >= offsets.diff().max()
    assert cu_seqlens_q[-1] == len(q)
    sequences = zip(q.split(cu_seqlens_q.diff().tolist()), block_table, cu_seqlens_k.diff().tolist(), strict=True)
    return torch.cat(
        [_attend(k, v, *sequence, softmax_scale, causal, window_size, softcap, alibi_slopes) for sequence in sequences]
    )


def flash_attn_with_kvcache(
    q,
    k_cache,
    v_cache,
    k=None,
    v=None,
    rotary_cos=None,
    rotary_sin=None,
    cache_seqlens=None,
    cache_batch_idx=None,
    cache_leftpad=None,
    block_table=None,
    softmax_scale=None,
    causal=False,
    window_size=(-1, -1),
    softcap=0.0,
    rotary_interleaved=True,
    alibi_slopes=None,
    num_splits=0,
    return_softmax_lse=False,
):
    calls["kvcache"] += 1
    assert all(unused is None for unused in (k, v, rotary_cos, rotary_sin, cache_batch_idx, cache_leftpad))
    assert not return_softmax_lse
    assert q.dim() == 4 and len(q) == len(block_table)
    _check(q, k_cache, v_cache, block_table)
    _check_int32(cache_seqlens, len(q))
    sequences = zip(q, block_table, cache_seqlens.tolist(), strict=True)
    return torch.stack(
        [
            _attend(k_cache, v_cache, *sequence, softmax_scale, causal, window_size, softcap, alibi_slopes)
            for sequence in sequences
        ]
    )


def _check(q, k, v, block_table):
    assert q.dtype in (torch.float16, torch.bfloat16), "only fp16 and bf16"
    assert k.dtype == v.dtype == q.dtype
    assert k.dim() == 4 and k.shape == v.shape and k.shape[3] == q.shape[-1]
    assert k.stride(-1) == v.stride(-1) == 1
    assert k.shape[1] % 256 == 0, "the page size must be a multiple of 256"
    assert q.shape[-1] <= 256 and q.shape[-1] % 8 == 0, "the head size must be a multiple of 8, at most 256"
    assert q.shape[-2] % k.shape[2] == 0, "KV heads must divide query heads"
    assert block_table.dtype == torch.int32 and block_table.dim() == 2 and block_table.stride(-1) == 1
    assert len(block_table) > 0 and block_table.min() >= 0 and block_table.max() < len(k)


def _check_int32(tensor, length):
    assert tensor.dtype == torch.int32 and tensor.is_contiguous() and tensor.shape == (length,)


def _attend(k, v, q, table, length, scale, causal, window, softcap, slopes):
    places = torch.arange(length)
    blocks, offsets = table[places // k.shape[1]], places % k.shape[1]
    keys, values = (x[blocks, offsets].float().repeat_interleave(q.shape[1] // k.shape[2], 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q.float(), keys) * (q.shape[-1] ** -0.5 if scale is None else scale)
    ahead = places - torch.arange(length - len(q), length)[:, None]  # Aligned bottom-right.
    if softcap > 0:
        scores = (scores / softcap).tanh() * softcap
    if slopes is not None:
        assert slopes.dtype == torch.float32 and slopes.stride(-1) == 1 and slopes.shape == (q.shape[1],)
        scores -= slopes[:, None, None] * ahead.abs()
    left, right = window[0], 0 if causal else window[1]
    scores.masked_fill_((ahead < -left) & (left >= 0) | (ahead > right) & (right >= 0), -torch.inf)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), values).to(q.dtype)
