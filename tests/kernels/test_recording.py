"""Recording a stack of kernels and replaying it, and operations that only some back ends have."""

from dataclasses import dataclass

import pytest
import torch

from trireme.kernels import operations as ops
from trireme.kernels.cpu.kernels import VARIANTS, CpuKernels
from trireme.kernels.cuda.kernels import CudaKernels
from trireme.kernels.reference.kernels import ReferenceKernels

CPU = torch.device("cpu")


@dataclass(frozen=True)
class Halve(ops.Operation[ops.RowKernel]):
    """A new operation, which has only a reference kernel. It keeps the first half of the features."""

    width: int

    @property
    def output_width(self):
        return self.width // 2


def halve(operation, kernels):
    return lambda x, residual=None: x[:, : operation.output_width] + (0 if residual is None else residual)


@pytest.fixture
def cpu():
    return CpuKernels(next(iter(VARIANTS)), torch.float32, threads=1)


def test_every_back_end_has_every_operation_or_falls_back_on_the_reference():
    declared = {kind for kind in ops.Operation.__subclasses__() if kind.__module__.startswith("trireme.")}
    assert set(ReferenceKernels.implementations) == set(CudaKernels.implementations) == declared
    assert set(CpuKernels.implementations) <= declared


@pytest.mark.parametrize("back_end", ["cpu", "cuda"])
def test_a_replay_equals_the_same_calls_in_torch_with_a_reference_kernel_among_them(monkeypatch, cpu, back_end):
    for table in (ReferenceKernels.implementations, CudaKernels.implementations):
        monkeypatch.setitem(table, Halve, halve)
    kernels = cpu if back_end == "cpu" else CudaKernels(CPU, torch.float32, "triton")
    torch.manual_seed(0)
    up, down, gain = torch.randn(20, 10), torch.randn(10, 10), torch.randn(10)
    widen, mix = kernels.prepare(ops.Linear(up)), kernels.prepare(ops.Linear(down))
    norm, narrow = kernels.prepare(ops.Norm(gain, None, 1e-5, False)), kernels.prepare(Halve(20))

    def stack(hidden, batches):
        hidden = mix(hidden, hidden)
        hidden = narrow(widen(norm(hidden)), mix(hidden, hidden))
        return mix(norm(hidden), hidden)

    replay = kernels.record(stack, 10, batches=0)
    for rows in (1, 7, 3):
        x = torch.randn(rows, 10)
        y = x @ down.T + x
        y = (torch.rms_norm(y, [10], gain, 1e-5) @ up.T)[:, :10] + y @ down.T + y
        expected = torch.rms_norm(y, [10], gain, 1e-5) @ down.T + y
        torch.testing.assert_close(replay(x, []), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("slip", [lambda x: x * 2, lambda x: x.mul_(2), torch.tanh])
def test_a_torch_call_that_a_replay_would_skip_is_refused(cpu, slip):
    with pytest.raises(RuntimeError, match="A block may only call kernels"):
        cpu.record(lambda hidden, batches: slip(hidden), 4, batches=0)


def test_a_misspelt_struct_or_operand_is_named(cpu):
    operands = {"weight": torch.ones(2), "bias": None, "size": 2, "eps": 0.1, "centered": False}
    with pytest.raises(ValueError, match=r"Nrom is not listed in variant\.cpp"):
        cpu.native("Nrom", None, **operands)
    with pytest.raises(TypeError, match="gain is not among the OPERANDS of Norm"):
        cpu.native("Norm", None, **operands, gain=1)
    del operands["eps"]
    with pytest.raises(TypeError, match="missing operand eps"):
        cpu.native("Norm", None, **operands)
