"""The CPU kernels of a mixture of experts, against the reference."""

import pytest
import torch

from tests.support import experts
from trireme.kernels.cpu.kernels import VARIANTS, CpuKernels
from trireme.kernels.reference.kernels import ReferenceKernels

EXACT = ReferenceKernels(torch.device("cpu"), torch.float64)


@pytest.mark.parametrize("kind", experts.ROUTERS)
@pytest.mark.parametrize("variant", VARIANTS)
def test_routing(variant, kind):
    operation = experts.route(kind)
    route = CpuKernels(variant, torch.bfloat16, threads=3).prepare(operation)
    x = experts.whole_numbers(50, experts.WIDTH)
    torch.testing.assert_close(route(x), EXACT.prepare(operation)(x.double()).float())

    chosen = route(torch.full((1, experts.WIDTH), torch.nan))[0, : operation.rule.top_k].tolist()
    assert len(set(chosen) & set(range(experts.EXPERTS))) == operation.rule.top_k


@pytest.mark.parametrize("kind", experts.KINDS)
@pytest.mark.parametrize("variant", VARIANTS)
def test_experts(variant, kind):
    kernel = experts.experts(CpuKernels(variant, torch.float32, threads=3), kind, torch.float32)
    exact = experts.experts(EXACT, kind, torch.float32)
    for tokens in (1, 5, 70):
        x, residual = torch.randn(2, tokens, experts.WIDTH)
        routing = experts.routing(tokens)
        expected = exact(x.double(), routing.double(), residual.double()).float()
        torch.testing.assert_close(kernel(x, routing, residual), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("kind", experts.KINDS)
@pytest.mark.parametrize("variant", VARIANTS)
def test_a_token_s_bits_owe_nothing_to_its_batch_or_the_threads(variant, kind):
    kernel = experts.experts(CpuKernels(variant, torch.bfloat16, threads=3), kind, torch.bfloat16)
    x, routing = torch.randn(70, experts.WIDTH), experts.routing(70)
    x[3] = torch.nan
    together = kernel(x, routing)
    CpuKernels(variant, torch.bfloat16, threads=1)
    alone = torch.cat([kernel(x[row : row + 1], routing[row : row + 1]) for row in range(4, 70)])
    assert torch.equal(alone, together[4:])
