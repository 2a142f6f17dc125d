"""Feeds sequences to a kernel's attention, in steps, through scattered cache blocks."""

import random

import torch

from trireme.kernels.interface import Attention, Batch, Rotation


def random_qkv(heads, lengths):
    torch.manual_seed(1)
    return [torch.randn(length, (heads.query + 2 * heads.kv) * heads.dim) for length in lengths]


def features(heads):
    """Attention's optional settings, for sequences of up to 600 tokens."""
    torch.manual_seed(2)
    slopes = torch.rand(heads.query) / 20
    return {
        "plain": {},
        "window": {"window": 37},
        "wide window": {"window": 150},
        "softcap": {"softcap": 1.5},
        "alibi": {"slopes": slopes, "bias": slopes[:, None] * torch.arange(600)},
        "norms": {"norms": (torch.rand(heads.dim) + 0.5, torch.rand(heads.dim) + 0.5), "norm_eps": 0.1},
        "relative": {"bias": torch.randn(heads.query, 1201), "bias_origin": 600},
        "encoder": {"bias": torch.randn(heads.query, 1201), "bias_origin": 600, "causal": False},
        "unmasked": {"causal": False},
    }


def batches(kernels, lengths, steps, pairs=0):
    """Each step gives every sequence's number of new tokens. Yields its batch, and its sequences' positions."""
    size, device = kernels.block_size, kernels.device
    width = -(-max(lengths) // size)
    blocks = random.Random(0).sample(range(width * len(lengths)), width * len(lengths))
    tables, done = torch.tensor(blocks, dtype=torch.int32).view(-1, width), [0] * len(lengths)
    for counts in steps:
        spans = {i: torch.arange(done[i], done[i] + count) for i, count in enumerate(counts) if count}
        done = [before + count for before, count in zip(done, counts, strict=True)]
        sizes = [len(span) for span in spans.values()]
        angles = (torch.cat(list(spans.values()))[:, None] * 0.7 ** torch.arange(pairs)).double().to(device)
        batch = Batch(
            slots=torch.cat([tables[i, span // size] * size + span % size for i, span in spans.items()]).to(device),
            query_starts=torch.tensor([0, *sizes]).cumsum(0).int().to(device),
            lengths=torch.tensor([done[i] for i in spans]).int().to(device),
            block_tables=tables[list(spans)].to(device),
            max_query=max(sizes),
            max_length=max(done[i] for i in spans),
            rotation=Rotation(angles.cos().float(), angles.sin().float()) if pairs else None,
        )
        yield batch, spans
    assert done == lengths


def feed(kernels, operation, sequences, steps, pairs=0, dtype=torch.float32):
    """Calls operation(rows, batch) for each step, and returns each sequence's outputs."""
    outputs = [[] for _ in sequences]
    for batch, spans in batches(kernels, [*map(len, sequences)], steps, pairs):
        rows = torch.cat([sequences[i][span] for i, span in spans.items()]).to(kernels.device, dtype)
        for i, part in zip(spans, operation(rows, batch).split([*map(len, spans.values())]), strict=True):
            outputs[i].append(part.float().cpu())
    return [torch.cat(parts) for parts in outputs]


def attend(kernels, heads, sequences, steps, pairs, dtype=torch.float32, **settings):
    blocks = len(sequences) * -(-max(map(len, sequences)) // kernels.block_size)
    cache = kernels.allocate_cache([heads] * 2, blocks)[1]
    attention = kernels.prepare_attention(Attention(heads, heads.dim**-0.5, **settings), cache)
    return feed(kernels, lambda qkv, batch: kernels.attention(qkv, attention, batch), sequences, steps, pairs, dtype)
