"""The kernels that Qwen4 brings, each as a function of a back end."""

from dataclasses import dataclass

import torch

from tests.support.attention import feed, qkv_width
from trireme.kernels.ngrams import NGramEmbedding, Table
from trireme.kernels.operations import AttentionSettings, Heads, PagedAttention
from trireme.kernels.sparse import GroupCache, GroupIndexer
from trireme.kernels.streams import SpreadOverStreams, StreamGates, SumStreams
from trireme.kvcache.specs import GroupKeys

_HEADS = Heads(6, 2, 20)


@dataclass(frozen=True)
class SparseLayer:
    """An indexer, and the attention that reads its choice."""

    heads: Heads = _HEADS
    group_size: int = 4
    top_k: int = 3
    index_heads: int = 5
    index_size: int = 18
    pairs: int = 3
    exact: bool = True  # Its scores are then exact in any dtype and order, and often tied. But no key is rotated.

    @property
    def widths(self):
        return [qkv_width(self.heads), self.index_heads * self.index_size, self.index_size]

    def inputs(self, lengths):
        torch.manual_seed(1)
        sequences = [torch.randn(length, sum(self.widths)).half().float() for length in lengths]
        for sequence in sequences if self.exact else ():
            _, queries, keys = sequence.split(self.widths, dim=1)
            queries.round_()
            # A group's keys are equal. Those that are not rotated are 1 or -1, so all groups have one norm.
            keys[:] = keys[torch.arange(len(keys)) // self.group_size * self.group_size].sign()
            keys[:, : 2 * self.pairs] = 0
        return sequences

    def prepare(self, kernels, blocks):
        """Returns a function of a step's rows and batch. An earlier request left NaN in the indexer's cache."""
        shapes = GroupKeys(self.index_size, 2 * self.pairs, self.group_size).shapes(kernels.block_size)
        sizes = [rows * width for rows, width in shapes]
        parts = torch.full((blocks, sum(sizes)), torch.nan, dtype=kernels.dtype, device=kernels.device).split(sizes, 1)
        index_cache = GroupCache(*(part.unflatten(1, shape) for part, shape in zip(parts, shapes, strict=True)))
        # With this eps, exact keys have a mean square of 1.
        eps = 2 * self.pairs / self.index_size
        norm = 1.0 + torch.arange(self.index_size) % 3
        choose = kernels.prepare(GroupIndexer(self.index_heads, self.top_k, self.group_size, norm, eps, index_cache))
        [cache] = kernels.allocate_kv_cache(self.heads.kv, self.heads.dim, layers=1, blocks=blocks)
        settings = AttentionSettings(self.heads, self.heads.dim**-0.5, group_size=self.group_size)
        attend = kernels.prepare(PagedAttention(settings, cache))

        def step(rows, batch):
            qkv, queries, keys = (part.contiguous() for part in rows.split(self.widths, dim=1))
            chosen = choose(queries, keys, batch)
            return torch.cat([attend(qkv, batch, None, chosen).float(), chosen.float()], dim=1)

        return step

    def split(self, results):
        """What was attended, and the groups that were chosen."""
        return results.tensor_split([-self.top_k], dim=1)

    def run(self, kernels, sequences, steps):
        step = self.prepare(kernels, len(sequences) * -(-max(map(len, sequences)) // kernels.block_size))
        return self.split(torch.cat(feed(kernels, step, sequences, steps, self.pairs, kernels.activations)))


FULL_SIZE = SparseLayer(Heads(16, 2, 256), top_k=512, index_heads=4, index_size=256, pairs=32)


def run_streams(kernels, tokens=11, streams=3, size=1030):
    """The results of each operation on residual streams. A row's inputs do not depend on the number of rows."""
    torch.manual_seed(2)
    rows = torch.randn(11, (2 * streams + 1) * size + streams).bfloat16()[:tokens]
    rows[0, : streams * size] = 0  # Scores without a sign.
    parts = rows.to(kernels.device, kernels.activations).split([streams * size, streams * size, size, streams], dim=1)
    wide, other, narrow, weights = (part.contiguous() for part in parts)
    spread = kernels.prepare(SpreadOverStreams(streams, size, scale=2.0))
    return [
        kernels.prepare(SumStreams(streams, size))(wide, other),
        spread(narrow),
        spread(narrow, weights),
        spread(narrow, weights, wide),
        kernels.prepare(StreamGates(streams, size, floor=0.1))(wide, other),
    ]


def run_ngrams(kernels, quantized, tokens=12, width=21):
    """Up to 4-grams, with separators among them and hashes that overflow. The rank holds only the middle rows."""
    torch.manual_seed(3)
    sizes = torch.tensor([11, 13, 17, 19, 23, 29])
    rows, separator, device = 90, 2, kernels.device
    table = Table(torch.randn(rows, width).bfloat16().to(device, kernels.dtype))
    if quantized:
        codes = torch.randint(256, (rows, width), dtype=torch.uint8)
        scales = 2.0 ** torch.randint(-2, 2, (rows, -(-width // 8)))
        table = Table(codes.to(device), torch.linspace(-32, 31.75, 256).to(device), scales.to(device), group_size=8)
    multipliers = torch.randint(1 << 62, (4,))
    context = torch.randint(250_000, (tokens, 4)).where(torch.rand(tokens, 4) < 0.7, separator) - separator
    embed = kernels.prepare(NGramEmbedding(table, 7, multipliers, sizes, sizes.cumsum(0) - sizes, separator))
    return embed(context.float().to(device))
