"""The GPU kernels of recurrent layers against the reference."""

import pytest
import torch

from tests.support import recurrent
from tests.support.gpu import DEVICE, DTYPES, assert_close
from trireme.kernels.cuda.kernels import CudaKernels
from trireme.kernels.operations import GroupedNorm
from trireme.kernels.reference.kernels import ReferenceKernels

pytestmark = pytest.mark.cuda_kernels
EXACT = ReferenceKernels(DEVICE, torch.float32)


@pytest.fixture(params=DTYPES, ids=str)
def kernels(request):
    torch.manual_seed(0)
    return CudaKernels(DEVICE, request.param, "triton")


@pytest.mark.parametrize("name", recurrent.CASES)
def test_chunks_with_rejected_drafts(kernels, name):
    case = recurrent.CASES[name]
    steps = [(1, 18 if "convolution" in name else 3), (1, 0), (2, 1), (1, 1)]  # The convolution takes 16 at a time.
    sequences = [rows.to(kernels.dtype) for rows in recurrent.inputs_of(case, steps)]
    actual = recurrent.run(kernels, case, sequences, steps, drafts=1, dtype=kernels.dtype)
    assert_close(actual, recurrent.run(EXACT, case, sequences, steps), kernels.dtype)


@pytest.mark.parametrize("spans_ranks", [False, True])
def test_grouped_norm(kernels, spans_ranks):
    x, gate = torch.randn(2, 3, 2 * 37).to(DEVICE, kernels.dtype)
    others = (None, torch.rand(3, 4, device=DEVICE)) if spans_ranks else (gate,)
    norm = GroupedNorm(torch.randn(2 * 37), 37, 0.1, first_group=1)
    assert_close(kernels.prepare(norm)(x, *others), EXACT.prepare(norm)(x.float(), *others), kernels.dtype)
