"""A tower's layers on our kernels. The costly ones report their work, so that the tower can be paused."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import AttentionInterface

from trireme.kernels import operations as ops
from trireme.kernels.interface import Batch, Kernels
from trireme.kvcache.specs import blocks_for

IMPLEMENTATION = "trireme_tower"
_PIECE = 1 << 32  # Multiplications. A larger operation is cut into pieces of about so many.
_LEAST_ROWS = 128  # In a piece.
_ELEMENT_COST = 200  # Multiplications that our kernels make while torch, on one thread, writes one number.
_MLP_ROWS = 1024
_GPU_MLP_ROWS = 16384

# Is told of each piece of work, as a number of multiplications. It may block, or raise to end the pass.
Spend = Callable[[int], None]


@dataclass(frozen=True)
class TowerPass:
    spend: Spend
    attention: "TowerAttention"


CURRENT_PASS: ContextVar[TowerPass] = ContextVar("tower_pass")


class CountingTorch(TorchFunctionMode):
    """Reports the work that stays with torch, such as a rope. For a large image that takes seconds in each layer."""

    def __torch_function__(
        self, function: Callable[..., object], types: object, args: Sequence[object] = (), kwargs: Any = None
    ) -> object:
        result = function(*args, **kwargs or {})
        if isinstance(result, Tensor) and result.is_cpu and function is not torch.empty and not _is_view(result, args):
            CURRENT_PASS.get().spend(result.numel() * _ELEMENT_COST)
        return result


def _is_view(result: Tensor, args: Sequence[object]) -> bool:
    first = args[0] if args else None
    return isinstance(first, Tensor) and first.untyped_storage().data_ptr() == result.untyped_storage().data_ptr()


class TowerLinear(nn.Module):
    def __init__(self, kernels: Kernels, product: ops.RowKernel, row_cost: int) -> None:
        super().__init__()
        self._product = product
        self._row_cost = row_cost
        # Models ask a module's weight for its dtype and its device.
        self.weight = torch.empty(0, dtype=kernels.activations, device=kernels.device)

    def forward(self, x: Tensor) -> Tensor:
        rows = x.flatten(0, -2).to(self.weight.dtype).contiguous()
        return _in_pieces(self._product, rows, self._row_cost).view(*x.shape[:-1], -1)


class TowerPatches(nn.Module):
    """A convolution whose patches do not overlap, which is a linear layer on each of them."""

    def __init__(self, linear: TowerLinear, patch: Sequence[int]) -> None:
        super().__init__()
        self.weight = nn.Parameter(linear.weight, requires_grad=False)  # A model's dtype is its first parameter's.
        self._linear = linear
        self._patch = patch

    def forward(self, x: Tensor) -> Tensor:
        """Takes and returns [batch, channels, *sides]."""
        for side, size in enumerate(self._patch, 2):
            x = x.unfold(side, size, size)
        first_within = 1 + len(self._patch)
        patches = x.movedim(1, first_within).flatten(first_within)  # [batch, *sides, channels * a patch's pixels]
        return self._linear.forward(patches).movedim(-1, 1)


class TowerNorm(nn.Module):
    def __init__(self, norm: ops.RowKernel) -> None:
        super().__init__()
        self._norm = norm

    def forward(self, x: Tensor) -> Tensor:
        return self._norm(x.flatten(0, -2).contiguous()).view(x.shape)


class TowerAttention:
    """Every query sees every key, as a pass holds one image or tile and no padding.

    On a CPU it is our kernel, over a cache that only this call reads. That is three times as fast as torch's.
    """

    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels
        self._caches: dict[tuple[int, int], Tensor] = {}  # By the heads' number and size.
        self._blocks = 0  # In each of them.

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """Takes and returns [tokens, heads, head_dim]."""
        if self._kernels.device.type == "cpu":
            attend = self._on_our_kernel(query.shape[1], key, value, scale)
        else:
            attend = _on_torch(key, value, scale)
        row_cost = 2 * len(key) * query.shape[1] * query.shape[2]
        return _in_pieces(attend, query.flatten(1).contiguous(), row_cost).view(query.shape)

    def _on_our_kernel(self, heads: int, key: Tensor, value: Tensor, scale: float) -> Callable[[Tensor], Tensor]:
        length, kv_heads, dim = key.shape
        cache = self._cache(kv_heads, dim, length)
        slots = torch.arange(length)
        lengths = torch.tensor([length], dtype=torch.int32)
        table = torch.arange(self._blocks, dtype=torch.int32)[None]

        def run(settings: ops.AttentionSettings, rows: Tensor) -> Tensor:
            batch = Batch(slots, torch.tensor([0, len(rows)], dtype=torch.int32), lengths, table, len(rows), length)
            return self._kernels.prepare(ops.PagedAttention(settings, cache))(rows, batch)

        run(ops.AttentionSettings(ops.Heads(0, kv_heads, dim), scale), torch.cat([key, value], dim=1).flatten(1))
        reading = ops.AttentionSettings(ops.Heads(heads, kv_heads, dim), scale, writes_cache=False, causal=False)
        return lambda queries: run(reading, queries)

    def _cache(self, kv_heads: int, dim: int, length: int) -> Tensor:
        if (blocks := blocks_for(length, self._kernels.block_size)) > self._blocks:
            self._blocks = blocks
            self._caches.clear()
        if (kv_heads, dim) not in self._caches:
            [self._caches[kv_heads, dim]] = self._kernels.allocate_kv_cache(kv_heads, dim, 1, self._blocks)
        return self._caches[kv_heads, dim]


def by_rows(forward: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Runs an MLP on some rows at a time. For a large image its inner activations would take gigabytes."""
    pieces = x.split(_MLP_ROWS if x.is_cpu else _GPU_MLP_ROWS, dim=-2)
    return forward(x) if len(pieces) == 1 else torch.cat([*map(forward, pieces)], dim=-2)


def _on_torch(key: Tensor, value: Tensor, scale: float) -> Callable[[Tensor], Tensor]:
    keys, values = (x.transpose(0, 1)[None] for x in (key, value))

    def attend(rows: Tensor) -> Tensor:
        queries = rows.unflatten(1, (-1, key.shape[2])).transpose(0, 1)[None]
        is_grouped = queries.shape[1] != keys.shape[1]
        attended = F.scaled_dot_product_attention(queries, keys, values, scale=scale, enable_gqa=is_grouped)
        return attended[0].transpose(0, 1).flatten(1)

    return attend


def _in_pieces(function: Callable[[Tensor], Tensor], rows: Tensor, row_cost: int) -> Tensor:
    """A GPU takes all rows at once: its prefill chunk is far more work than that, and small calls would idle it."""
    count = max(_PIECE // row_cost, _LEAST_ROWS) if rows.is_cpu else len(rows)
    results = []
    for piece in rows.split(count):
        CURRENT_PASS.get().spend(len(piece) * row_cost)
        results.append(function(piece))
    return results[0] if len(results) == 1 else torch.cat(results)


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *_: object, scaling: float | None = None, **__: object
) -> tuple[Tensor, None]:
    """Takes [1, heads, tokens, head_dim] tensors, and returns [1, tokens, heads, head_dim]."""
    [queries], [keys], [values] = (x.transpose(1, 2) for x in (query, key, value))
    return CURRENT_PASS.get().attention(queries, keys, values, scaling or query.shape[3] ** -0.5)[None], None


AttentionInterface.register(IMPLEMENTATION, _attention)
