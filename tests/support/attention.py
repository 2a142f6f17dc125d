"""Feeds sequences to a kernel's attention, in steps, through scattered cache blocks."""

import random

import torch

from trireme.kernels.interface import Batch, Rotation


def random_qkv(heads, lengths):
    torch.manual_seed(1)
    return [torch.randn(length, (heads.query + 2 * heads.kv) * heads.dim) for length in lengths]


def attend(kernels, heads, sequences, steps, pairs, dtype=torch.float32):
    """Each step gives every sequence's number of new tokens. Returns each sequence's outputs."""
    size, device = kernels.block_size, kernels.device
    width = -(-max(map(len, sequences)) // size)
    blocks = random.Random(0).sample(range(width * len(sequences)), width * len(sequences))
    tables = torch.tensor(blocks, dtype=torch.int32).view(-1, width)
    cache = kernels.allocate_cache(2, heads, len(blocks))[1]
    done, outputs = [0] * len(sequences), [[] for _ in sequences]
    for counts in steps:
        spans = {i: torch.arange(done[i], done[i] + count) for i, count in enumerate(counts) if count}
        for i, span in spans.items():
            done[i] += len(span)
        sizes = [len(span) for span in spans.values()]
        batch = Batch(
            slots=torch.cat([tables[i, span // size] * size + span % size for i, span in spans.items()]).to(device),
            query_starts=torch.tensor([0, *sizes]).cumsum(0).int().to(device),
            lengths=torch.tensor([done[i] for i in spans]).int().to(device),
            block_tables=tables[list(spans)].to(device),
            max_query=max(sizes),
            max_length=max(done[i] for i in spans),
        )
        angles = (torch.cat(list(spans.values()))[:, None] * 0.7 ** torch.arange(pairs)).double().to(device)
        rotation = Rotation(angles.cos().float(), angles.sin().float()) if pairs else None
        qkv = torch.cat([sequences[i][span] for i, span in spans.items()]).to(device, dtype)
        attended = kernels.attention(qkv, rotation, cache, batch, heads.dim**-0.5)
        for i, part in zip(spans, attended.split(sizes), strict=True):
            outputs[i].append(part.float().cpu())
    assert done == [len(sequence) for sequence in sequences]
    return [torch.cat(parts) for parts in outputs]
