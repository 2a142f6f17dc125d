"""The C++ kernels of csrc/. Weights and the KV cache have the model's dtype; activations are float32."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from trireme.kernels import _native
from trireme.kernels.cpu.panels import Packer, native_dtype, round_up, widen
from trireme.kernels.cpu.program import Handle, Immediate, Recording, address
from trireme.kernels.interface import Attention, Change, Heads, Mixer, Recorded, Stack
from trireme.kernels.memory import lazy_zeros
from trireme.kernels.packed import Packed

VARIANTS = {variant.name: variant for variant in _native.variants()}  # Fastest first.


class CpuKernels(Immediate):
    device = torch.device("cpu")
    activations = torch.float32
    queued = False
    block_size = _native.BLOCK

    def __init__(self, variant: str, dtype: torch.dtype, threads: int) -> None:
        super().__init__(VARIANTS[variant])
        self.description = f"CPU ({variant}, {threads} thread{'s' * (threads > 1)})"
        self.dtype = dtype
        self._dtype = native_dtype(dtype)
        self._packer = Packer(self._variant, dtype)
        _native.set_threads(threads)

    def prepare_matrix(
        self,
        weight: Tensor | Packed,
        bias: Tensor | None = None,
        activation: str = "none",
        gated: bool = False,
        large: bool = False,
    ) -> Handle:
        return self._packer.pack(weight, bias, activation, gated)

    def prepare_composite(
        self, pieces: Sequence[Tensor | Packed], changes: Sequence[Change], activation: str, gated: bool, large: bool
    ) -> Handle:
        handles, natives, kept = [*map(self.prepare_matrix, pieces)], [], []
        outputs, function = sum(map(len, pieces)) // (2 if gated else 1), _native.Activation[activation]
        for change in changes:
            factors = [None if x is None else self.prepare_matrix(x) for x in (change.down, change.up)]
            vectors = [None if x is None else widen(x) for x in (change.gain, change.bias)]
            down, up = (factor.native if factor else None for factor in factors)
            gain, bias = map(address, vectors)
            natives.append(_native.Change(down, up, gain, bias, outputs, function, gated))
            kept += [*factors, *vectors]
        return Handle(_native.Composite([handle.native for handle in handles], natives), outputs, (handles, kept))

    def prepare_norm(self, weight: Tensor, bias: Tensor | None, eps: float, centered: bool) -> Handle:
        weight, bias = widen(weight), None if bias is None else widen(bias)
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
        norms = [*map(widen, a.norms)] if a.norms else [None, None]
        bias = None if a.bias is None else a.bias.contiguous()
        shape = (heads.query, heads.kv, heads.dim, a.caches, a.causal, a.scale, a.softcap, a.window)
        extras = (address(bias), 0 if bias is None else bias.shape[1], a.bias_origin, *map(address, norms), a.norm_eps)
        native = _native.Attention(cache.data_ptr(), cache.stride(0), self._dtype, *shape, *extras)
        return Handle(native, heads.query * heads.dim, (cache, bias, *norms))

    def prepare_mixers(self, layers: Sequence[Mixer], blocks: int) -> list[Handle]:
        (channels, taps), states = layers[0].filter.shape, layers[0].a.shape[1]
        width = round_up(channels, _native.CHUNK)
        data = lazy_zeros((blocks, len(layers), taps - 1 + states, width), torch.float32, self.device)
        handles = []
        for mixer, state in zip(layers, data.unbind(1), strict=True):
            rows = torch.cat([mixer.filter.T, mixer.bias[None], mixer.d[None], mixer.a.T])
            rows = F.pad(rows, (0, width - channels)).contiguous()
            native = _native.Mixer(state.data_ptr(), state.stride(0), channels, taps, states, rows.data_ptr())
            handles.append(Handle(native, channels, (state, rows)))
        return handles

    def embed(self, ids: Tensor, table: Handle) -> Tensor:
        ids, rows = ids.contiguous(), torch.empty((ids.shape[0], table.native.inputs))
        self._variant.embed(table.native, ids.data_ptr(), rows.data_ptr(), ids.shape[0])
        return rows

    def record(self, stack: Stack, width: int) -> Recorded:
        return Recording(self._variant, stack, width)

    def _block_elements(self, heads: Heads) -> int:
        return self.block_size * heads.kv * (heads.dim + round_up(heads.dim, _native.CHUNK))
