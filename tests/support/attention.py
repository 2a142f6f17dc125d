"""Feeds sequences to a kernel's attention, in steps, through scattered cache blocks."""

import random
from dataclasses import replace

import torch

from trireme.kernels import operations as ops
from trireme.kernels.interface import Batch, Rotation


def qkv_width(heads):
    return (heads.query + heads.kv) * heads.dim + heads.kv * heads.value_dim


def random_qkv(heads, lengths):
    torch.manual_seed(1)
    return [torch.randn(length, qkv_width(heads)) for length in lengths]


def features(heads):
    """Attention's optional settings, for sequences of up to 600 tokens."""
    torch.manual_seed(2)
    slopes = torch.rand(heads.query) / 20
    weight = torch.rand(heads.query + heads.kv, heads.dim) + 0.5
    norms = ops.HeadNorms(len(weight), 0.1, [weight])
    layer_norms = replace(norms, biases=[torch.randn_like(weight) / 4], centered=True)
    return {
        "plain": {},
        "window": {"window": 37},
        "wide window": {"window": 150},
        "softcap": {"softcap": 1.5},
        "alibi": {"slopes": slopes, "bias": slopes[:, None] * torch.arange(600)},
        "norms": {"norms": norms},
        "layer norms, interleaved": {"norms": layer_norms, "interleaved_rope": True, "clip": 1.5},
        "norms after rope, of values too": {"norms": replace(norms, heads=norms.heads + heads.kv, after_rope=True)},
        "sinks": {"sinks": 2 + 2 * torch.randn(heads.query), "query_scaling": ops.QueryScaling(0.1, 20, offset=1)},
        "chunks": {"window": 43, "chunked": True},
        "relative": {"bias": torch.randn(heads.query, 1201), "bias_origin": 600},
        "encoder": {"bias": torch.randn(heads.query, 1201), "bias_origin": 600, "causal": False},
        "unmasked": {"causal": False},
        "images": {"run": 90},
        "images in a window": {"run": 90, "window": 37},
    }


def batches(kernels, lengths, steps, pairs=0, run=0):
    """Each step gives every sequence's number of new tokens. Yields its batch, and its sequences' positions.

    With `run`, each so many tokens see each other as an image's do, as far as they are there.
    """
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
        if run:
            ends = [((span // run + 1) * run).clamp(max=done[i]) for i, span in spans.items()]
            batch.key_ends = torch.cat(ends).int().to(device)
        yield batch, spans
    assert done == lengths


def feed(kernels, operation, sequences, steps, pairs=0, dtype=torch.float32, run=0):
    """Calls operation(rows, batch) for each step, and returns each sequence's outputs."""
    outputs = [[] for _ in sequences]
    for batch, spans in batches(kernels, [*map(len, sequences)], steps, pairs, run):
        rows = torch.cat([sequences[i][span] for i, span in spans.items()]).to(kernels.device, dtype)
        for i, part in zip(spans, operation(rows, batch).split([*map(len, spans.values())]), strict=True):
            outputs[i].append(part.float().cpu())
    return [torch.cat(parts) for parts in outputs]


def attend(kernels, heads, sequences, steps, pairs, dtype=torch.float32, run=0, **settings):
    blocks = len(sequences) * -(-max(map(len, sequences)) // kernels.block_size)
    cache = kernels.allocate_kv_cache(heads.kv, heads.dim, layers=2, blocks=blocks)[1]
    attention = kernels.prepare(ops.PagedAttention(ops.AttentionSettings(heads, heads.dim**-0.5, **settings), cache))
    return feed(kernels, attention, sequences, steps, pairs, dtype, run)


def attend_with_whole_norms_and_shared_kv(kernels, dtype=torch.float32):
    """One layer norms Q and K over all heads. A second norms and rotates its queries, and reads the first's cache."""
    heads, steps = ops.Heads(4, 2, 24), [(35, 2), (1, 1)]
    norms = features(heads)["norms"]["norms"]
    [cache] = kernels.allocate_kv_cache(heads.kv, heads.dim, layers=1, blocks=4)
    squares = kernels.prepare(ops.QKMeanSquares(96, 48, 50, 70))
    writing = ops.AttentionSettings(heads, 0.1, norms=norms)
    reading = ops.AttentionSettings(heads, 0.2, writes_cache=False, norms=ops.HeadNorms(heads.query, 0.1))
    first, second = (kernels.prepare(ops.PagedAttention(settings, cache)) for settings in (writing, reading))

    def both(qkv, batch):
        queries = qkv[:, 48:144].clone()
        return torch.cat([first(qkv, batch, squares(qkv)), second(queries, batch)], dim=1)

    return torch.cat(feed(kernels, both, random_qkv(heads, [36, 3]), steps, 8, dtype))


def attend_past_freed_blocks(kernels, heads, sequence, chunks, window, dtype=torch.float32):
    """Before each chunk, fills the blocks that lie wholly before its window with NaN, as their next owner might."""
    blocks = -(-len(sequence) // kernels.block_size)
    [cache] = kernels.allocate_kv_cache(heads.kv, heads.dim, layers=1, blocks=blocks)
    attention = kernels.prepare(ops.PagedAttention(ops.AttentionSettings(heads, heads.dim**-0.5, window=window), cache))
    by_block = cache if cache.dim() == 2 else cache.transpose(0, 1)

    def poisoned(qkv, batch):
        first_key = max(int(batch.lengths[0]) - len(qkv) - window + 1, 0)
        by_block[batch.block_tables[0, : first_key // kernels.block_size].long()] = torch.nan
        return attention(qkv, batch)

    [output] = feed(kernels, poisoned, [sequence], [[count] for count in chunks], 0, dtype)
    return output
