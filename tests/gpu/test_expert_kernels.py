"""The GPU kernels of a mixture of experts, against the reference."""

import pytest
import torch

from tests.support import experts
from tests.support.gpu import DEVICE, DTYPES, INTERPRETED, assert_close
from trireme.kernels.cuda.kernels import CudaKernels
from trireme.kernels.reference.kernels import ReferenceKernels

pytestmark = pytest.mark.cuda_kernels
EXACT = ReferenceKernels(DEVICE, torch.float32)


@pytest.mark.parametrize("kind", experts.ROUTERS)
def test_routing(kind):
    operation = experts.route(kind)
    route = CudaKernels(DEVICE, torch.float16, "triton").prepare(operation)
    x = experts.whole_numbers(9 if INTERPRETED else 300, experts.WIDTH).to(DEVICE)
    torch.testing.assert_close(route(x.half()), EXACT.prepare(operation)(x))

    # A CUDA graph's padding may hold anything.
    chosen = route(torch.full_like(x[:1], torch.nan).half())[0, : operation.rule.top_k].tolist()
    assert len(set(chosen) & set(range(experts.EXPERTS))) == operation.rule.top_k


@pytest.mark.parametrize("dtype", DTYPES[:1] if INTERPRETED else DTYPES, ids=str)
@pytest.mark.parametrize("kind", experts.KINDS)
def test_experts(kind, dtype):
    """With 20 tokens the busy expert has two small tiles, and with 90 of the rank that has five, two large ones."""
    kernel = experts.experts(CudaKernels(DEVICE, dtype, "triton"), kind, dtype)
    exact = experts.experts(EXACT, kind, dtype)
    few_tokens = {"gated": (20,), "some of them": (1, 90)}.get(kind, (2,))
    for tokens in few_tokens if INTERPRETED else (1, 20, 90, 700):
        x, residual = torch.randn(2, tokens, experts.WIDTH).to(DEVICE, dtype)
        routing = experts.routing(tokens).to(DEVICE)
        assert_close(kernel(x, routing, residual), exact(x.float(), routing, residual.float()), dtype)
