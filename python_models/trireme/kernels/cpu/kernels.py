"""The back end for CPUs. Weights and the KV cache have the model's dtype, and activations are float32."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import cast

import torch
from torch import Tensor

from trireme.kernels import _native
from trireme.kernels.cpu.bindings import IMPLEMENTATIONS
from trireme.kernels.cpu.native import CpuKernel, Operand, native_kernel
from trireme.kernels.cpu.panels import Packer, round_up
from trireme.kernels.cpu.program import Recording
from trireme.kernels.interface import Kernel, Kernels, Stack
from trireme.kernels.memory import lazy_zeros
from trireme.kernels.operations import Operation
from trireme.kernels.reference.kernels import ReferenceKernels

VARIANTS = {variant.name: variant for variant in _native.variants()}  # Instruction sets, fastest first.


class CpuKernels(Kernels):
    implementations = IMPLEMENTATIONS
    device = torch.device("cpu")
    activations = torch.float32
    block_size = _native.BLOCK
    queued = False

    def __init__(self, variant: str, dtype: torch.dtype, threads: int) -> None:
        self.description = f"CPU ({variant}, {threads} thread{'s' * (threads > 1)})"
        self.dtype = dtype
        self._variant = VARIANTS[variant]
        self.packer = Packer(self._variant, dtype)
        self.float32_packer = Packer(self._variant, torch.float32)  # For routers.
        _native.set_threads(threads)

    def prepare(self, operation: Operation[Kernel]) -> Kernel:
        if type(operation) in self.implementations:
            return super().prepare(operation)
        return cast(Kernel, self.in_torch(operation))

    def native(self, struct: str, output_width: int | None, /, **operands: Operand) -> CpuKernel:
        """The kernel of this struct in csrc/, with these values for its fields."""
        return native_kernel(self, self._variant, struct, output_width, operands)

    def in_torch(self, operation: Operation[object]) -> CpuKernel:
        """The reference kernel, for an operation that has none in C++. It can be recorded like any other."""
        reference = ReferenceKernels.implementations[type(operation)](operation, self)
        assert callable(reference)
        return CpuKernel(self, reference, operation.output_width)

    @contextmanager
    def allocating_apart(self) -> Iterator[None]:
        usual, self.packer = self.packer, Packer(self._variant, self.dtype)
        try:
            yield
        finally:
            self.packer = usual

    def kv_block_bytes(self, kv_heads: int, head_dim: int) -> int:
        return self._kv_block_elements(kv_heads, head_dim) * self.dtype.itemsize

    def allocate_kv_cache(self, kv_heads: int, head_dim: int, layers: int, blocks: int) -> list[Tensor]:
        # A block's layers lie together, so that a lightly used cache touches few huge pages.
        shape = (blocks, layers, self._kv_block_elements(kv_heads, head_dim))
        return list(lazy_zeros(shape, self.dtype, self.device).unbind(1))

    def record(self, stack: Stack, width: int, batches: int, layer_inputs: int = 0) -> Stack:
        return Recording(self, stack, width, batches, layer_inputs)

    def _kv_block_elements(self, kv_heads: int, head_dim: int) -> int:
        """Each value is padded to whole vectors. Keys are stored transposed, and need no padding."""
        return self.block_size * kv_heads * (head_dim + round_up(head_dim, _native.CHUNK))
