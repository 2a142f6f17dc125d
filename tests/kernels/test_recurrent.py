"""The C++ kernels of recurrent layers against the reference, in every instruction set."""

import pytest
import torch

from tests.support import recurrent
from trireme.kernels.cpu.kernels import VARIANTS, CpuKernels
from trireme.kernels.operations import GroupedNorm, GroupMeanSquares
from trireme.kernels.reference.kernels import ReferenceKernels

REFERENCE = ReferenceKernels(torch.device("cpu"), torch.float32)
CASES = recurrent.CASES | {"wide convolution": recurrent.convolution(600, 4)}
CHUNKED = [(1, 0), (2, 8), (16, 0), (1, 1)]


@pytest.fixture(params=VARIANTS)
def kernels(request):
    return CpuKernels(request.param, torch.float32, threads=3)


@pytest.mark.parametrize("name", CASES)
def test_any_chunks_and_rejected_drafts_give_the_same_bits_as_one_pass(kernels, name):
    case = CASES[name]
    sequences = recurrent.inputs_of(case, CHUNKED)
    whole = recurrent.run(kernels, case, sequences, [(20, 9)])
    torch.testing.assert_close(
        whole, recurrent.run(REFERENCE, case, sequences, CHUNKED, drafts=2), rtol=1e-4, atol=1e-4
    )
    assert torch.equal(recurrent.run(kernels, case, sequences, CHUNKED), whole)
    assert torch.equal(recurrent.run(kernels, case, sequences, CHUNKED, drafts=2), whole)


def test_a_norm_of_groups_that_span_ranks_is_that_of_the_whole(kernels):
    x, gate, weight = torch.randn(11, 3 * 37), torch.randn(11, 3 * 37), torch.randn(3 * 37)
    expected = torch.nn.functional.rms_norm(x.view(11, 3, 37), [37], eps=0.1).flatten(1) * weight
    for own in (kernels, REFERENCE):
        torch.testing.assert_close(own.prepare(GroupedNorm(weight, 37, 0.1))(x, gate), expected * gate)
        parts = x[:, 37:57].contiguous(), x[:, 57:74].contiguous()
        mean_squares = sum(own.prepare(GroupMeanSquares(1, 3, 37))(part) for part in parts)
        normed = own.prepare(GroupedNorm(weight[37:57], 20, 0.1, first_group=1))(parts[0], None, mean_squares)
        torch.testing.assert_close(normed, expected[:, 37:57])
