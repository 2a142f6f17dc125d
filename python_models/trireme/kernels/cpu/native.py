"""A kernel of the CPU back end: it runs at once on tensors, and records its call on placeholders."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum

import torch
from torch import Tensor

from trireme.kernels import _native
from trireme.kernels.cpu.program import Argument, Placeholder, Runnable, run_now
from trireme.kernels.interface import Kernels


@dataclass(frozen=True, eq=False)
class CpuKernel:
    kernels: Kernels
    runnable: Runnable
    output_width: int | None  # None is the first input's.
    # A C++ kernel holds only addresses, so whatever lies at them is kept alive here.
    operands: Mapping[str, object] = field(default_factory=dict)

    def __call__(self, x: Tensor, /, *others: Argument) -> Tensor:
        if isinstance(x, Placeholder):
            width = x.width if self.output_width is None else self.output_width
            return x.recording.add(self.runnable, (x, *others), width)
        if not isinstance(self.runnable, _native.Kernel):
            return self.runnable(x, *others)
        width = x.shape[1] if self.output_width is None else self.output_width
        output = torch.empty((x.shape[0], width), dtype=torch.float32)
        run_now(self.runnable, (x.contiguous(), *others), output, self.kernels.row_adapters)
        return output


# What a field of a C++ struct can be given. Tensors and kernels become pointers, and None a null pointer.
Operand = Tensor | CpuKernel | list[CpuKernel] | Enum | int | float | None


def native_kernel(
    kernels: Kernels, variant: _native.Variant, struct: str, output_width: int | None, operands: Mapping[str, Operand]
) -> CpuKernel:
    """Fills the fields that the OPERANDS line of this struct in csrc/ lists."""
    kept: dict[str, object] = dict(operands)
    numbers: dict[str, int | float] = {}
    for name, operand in operands.items():
        if isinstance(operand, list):
            operand = torch.tensor([_number(kernel) for kernel in operand], dtype=torch.int64)
            kept[f"{name} as addresses"] = operand
        numbers[name] = _number(operand)
    return CpuKernel(kernels, _native.Kernel(variant, struct, numbers), output_width, kept)


def _number(operand: Tensor | CpuKernel | Enum | int | float | None) -> int | float:
    if isinstance(operand, Tensor):
        return operand.data_ptr()
    if isinstance(operand, CpuKernel):
        assert isinstance(operand.runnable, _native.Kernel), "a C++ kernel can only call C++ kernels"
        return operand.runnable.address
    if isinstance(operand, Enum):
        return int(operand.value)
    return operand if isinstance(operand, float) else int(operand or 0)


def native_dtype(dtype: torch.dtype) -> _native.Dtype:
    return _native.Dtype[str(dtype).removeprefix("torch.")]


def float32_copy(tensor: Tensor | None) -> Tensor | None:
    """For norms, biases and the like. They are small, so they keep the checkpoint's precision."""
    return None if tensor is None else tensor.to(torch.float32, copy=True).contiguous()
