"""How heads, MLP columns and the vocabulary are shared out among ranks. Nothing need divide evenly."""


def share(total: int, rank: int, ranks: int) -> range:
    return range(total * rank // ranks, total * (rank + 1) // ranks)


def share_heads(heads: int, kv_heads: int, rank: int, ranks: int) -> tuple[range, range]:
    """A rank's query heads and KV heads: whole groups, or part of one group with a copy of its KV head."""
    group = heads // kv_heads
    if ranks <= kv_heads:
        kv = share(kv_heads, rank, ranks)
        return range(kv.start * group, kv.stop * group), kv
    kv_head = next(head for head in range(kv_heads) if rank in share(ranks, head, kv_heads))
    peers = share(ranks, kv_head, kv_heads)
    part = share(group, rank - peers.start, len(peers))
    return range(kv_head * group + part.start, kv_head * group + part.stop), range(kv_head, kv_head + 1)
