"""How heads, MLP columns and the vocabulary are split among ranks. Nothing need divide evenly. No torch here."""


def share(total: int, rank: int, ranks: int) -> range:
    """A rank's part of range(total)."""
    return range(total * rank // ranks, total * (rank + 1) // ranks)


def share_kv_heads(kv_heads: int, rank: int, ranks: int) -> range:
    """A rank's KV heads. With more ranks than KV heads, several ranks each hold a copy of one."""
    if ranks <= kv_heads:
        return share(kv_heads, rank, ranks)
    kv_head = next(head for head in range(kv_heads) if rank in share(ranks, head, kv_heads))
    return range(kv_head, kv_head + 1)


def share_heads(heads: int, kv_heads: int, rank: int, ranks: int) -> tuple[range, range]:
    """A rank's query heads and KV heads. The query heads are whole groups, or part of one group."""
    group = heads // kv_heads
    kv = share_kv_heads(kv_heads, rank, ranks)
    if ranks <= kv_heads:
        return range(kv.start * group, kv.stop * group), kv
    peers = share(ranks, kv.start, kv_heads)  # The ranks that hold this KV head.
    part = share(group, rank - peers.start, len(peers))
    return range(kv.start * group + part.start, kv.start * group + part.stop), kv
