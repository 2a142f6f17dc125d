"""The C++ kernels of csrc/. Weights and the KV cache have the model's dtype; activations are float32."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from trireme.kernels import _native
from trireme.kernels.interface import Attention, Heads, Mixer, Recorded, Stack
from trireme.kernels.memory import lazy_zeros
from trireme.kernels.program import Handle, Immediate, Recording, address

VARIANTS = {variant.name: variant for variant in _native.variants()}  # Fastest first.
_ARENA_BYTES = 64 << 20
_PACKING_ROWS = 1024  # A matrix is converted this many rows at a time, to bound the copies' memory.


class CpuKernels(Immediate):
    device = torch.device("cpu")
    block_size = _native.BLOCK

    def __init__(self, variant: str, dtype: torch.dtype, threads: int) -> None:
        super().__init__(VARIANTS[variant])
        self.description = f"CPU ({variant}, {threads} thread{'s' * (threads > 1)})"
        self.dtype = dtype
        self._dtype = _native.Dtype[str(dtype).removeprefix("torch.")]
        self._arena = torch.empty(0, dtype=dtype)
        _native.set_threads(threads)

    def prepare_matrix(
        self,
        weight: Tensor,
        bias: Tensor | None = None,
        activation: str = "none",
        gated: bool = False,
        large: bool = False,
    ) -> Handle:
        """The panels are [panels, inputs / step, panel width, step]; step is 2 in bfloat16, else 1."""
        outputs, inputs = len(weight) // (2 if gated else 1), weight.shape[1]
        width, depth = 2 * self._variant.lanes, _round_up(inputs, _native.CHUNK)
        step = 2 if self.dtype == torch.bfloat16 else 1
        order = self._panel_order(outputs, gated)
        panels = self._allocate(len(order) * depth).view(-1, depth // step, width, step)
        for rows, target in zip(order.split(_PACKING_ROWS), panels.split(_PACKING_ROWS // width), strict=True):
            part = weight.index_select(0, rows).to(self.dtype)
            part = (F.pad(part, (0, depth - inputs)) if depth > inputs else part).contiguous()
            if step == 2:
                part, target = part.view(torch.int32), target.view(torch.int32)
            target.squeeze(3).copy_(part.unflatten(0, (-1, width)).transpose(1, 2))
        bias = None if bias is None else _widen(bias)[order]
        function = _native.Activation[activation]
        native = _native.Linear(panels.data_ptr(), address(bias), self._dtype, inputs, outputs, function, gated)
        return Handle(native, outputs, (panels, bias))

    def prepare_norm(self, weight: Tensor, bias: Tensor | None, eps: float, centered: bool) -> Handle:
        weight, bias = _widen(weight), None if bias is None else _widen(bias)
        native = _native.Norm(weight.data_ptr(), address(bias), len(weight), eps, centered)
        return Handle(native, len(weight), (weight, bias))

    def block_bytes(self, layers: Sequence[Heads]) -> int:
        return sum(map(self._block_elements, layers)) * self.dtype.itemsize

    def allocate_cache(self, layers: Sequence[Heads], blocks: int) -> list[Tensor]:
        # A block's layers lie together, so that a lightly used cache touches few huge pages.
        sizes = [*map(self._block_elements, layers)]
        return list(lazy_zeros((blocks, sum(sizes)), self.dtype, self.device).split(sizes, dim=1))

    def prepare_attention(self, attention: Attention, cache: Tensor) -> Handle:
        a, heads = attention, attention.heads
        norms = [*map(_widen, a.norms)] if a.norms else [None, None]
        bias = None if a.bias is None else a.bias.contiguous()
        shape = (heads.query, heads.kv, heads.dim, a.caches, a.causal, a.scale, a.softcap, a.window)
        extras = (address(bias), 0 if bias is None else bias.shape[1], a.bias_origin, *map(address, norms), a.norm_eps)
        native = _native.Attention(cache.data_ptr(), cache.stride(0), self._dtype, *shape, *extras)
        return Handle(native, heads.query * heads.dim, (cache, bias, *norms))

    def prepare_mixers(self, layers: Sequence[Mixer], blocks: int) -> list[Handle]:
        (channels, taps), states = layers[0].filter.shape, layers[0].a.shape[1]
        width = _round_up(channels, _native.CHUNK)
        data = lazy_zeros((blocks, len(layers), taps - 1 + states, width), torch.float32, self.device)
        handles = []
        for mixer, state in zip(layers, data.unbind(1), strict=True):
            rows = torch.cat([mixer.filter.T, mixer.bias[None], mixer.d[None], mixer.a.T])
            rows = F.pad(rows, (0, width - channels)).contiguous()
            native = _native.Mixer(state.data_ptr(), state.stride(0), channels, taps, states, rows.data_ptr())
            handles.append(Handle(native, channels, (state, rows)))
        return handles

    def embed(self, ids: Tensor, table: Any) -> Tensor:
        panels, _ = table.tensors
        rows: Tensor = panels[ids // panels.shape[2], :, ids % panels.shape[2]]
        return rows.flatten(1)[:, : table.native.inputs].float().contiguous()

    def record(self, stack: Stack, width: int) -> Recorded:
        return Recording(self._variant, stack, width)

    def _block_elements(self, heads: Heads) -> int:
        return self.block_size * heads.kv * (heads.dim + _round_up(heads.dim, _native.CHUNK))

    def _panel_order(self, outputs: int, gated: bool) -> Tensor:
        """The row of the weight for each column of the panels. The last output also fills the padding."""
        lanes = self._variant.lanes
        order = torch.arange(_round_up(outputs, lanes if gated else 2 * lanes)).clamp(max=outputs - 1).view(-1, lanes)
        return (torch.stack([order, order + outputs], dim=1) if gated else order).flatten()

    def _allocate(self, count: int) -> Tensor:
        """Weights are laid end to end in large mappings, which the kernel can back with huge pages."""
        if count > len(self._arena):
            self._arena = lazy_zeros((max(_ARENA_BYTES // self.dtype.itemsize, count),), self.dtype, self.device)
        taken, self._arena = self._arena[:count], self._arena[count:]
        return taken


def _widen(tensor: Tensor) -> Tensor:
    """Norms and biases are small, so they keep the checkpoint's precision."""
    return tensor.to(torch.float32, copy=True).contiguous()


def _round_up(count: int, multiple: int) -> int:
    return count + -count % multiple
