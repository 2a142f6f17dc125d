"""The quantized layout and its CPU kernels, against the dequantized weights in plain torch."""

import pytest
import torch

from tests.support.codes import KINDS, random_codes
from trireme.checkpoint.quantized.rounding import quantize
from trireme.checkpoint.quantized.settings import FP4, INT4, INT8, NF4
from trireme.kernels.cpu.kernels import VARIANTS, CpuKernels
from trireme.kernels.operations import Embedding, Linear
from trireme.kernels.packed import Packed


@pytest.mark.parametrize("scattered", [False, True])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("variant", VARIANTS)
def test_products_and_rows(variant, dtype, kind, scattered):
    kernels = CpuKernels(variant, dtype, threads=3)
    for outputs, inputs in ((2, 1), (74, 139), (200, 576)):
        codes = random_codes(kind, outputs, inputs, scattered)
        weight, packed, bias = codes.dequantized(), Packed.of(codes), torch.randn(outputs)
        ids = torch.tensor([0, outputs - 1, 1])
        assert torch.equal(packed.rows(ids), weight[ids])
        assert torch.equal(kernels.prepare(Embedding([kernels.prepare(Linear(packed))]))(ids), weight[ids])
        # Inputs that 8 bits hold exactly, in whatever runs they fall, so that only the arithmetic is compared.
        x = (
            torch.randint(-1, 2, (41, inputs)) * torch.rand(41, 1)
            if dtype != torch.float32
            else torch.randn(41, inputs)
        )
        gate, up = (x.double() @ weight.double().T + bias).chunk(2, dim=1)
        matrix = kernels.prepare(Linear(packed, bias, "relu", gated=True))
        whole = matrix(x)
        torch.testing.assert_close(whole, (gate.relu() * up).float(), rtol=1e-4, atol=1e-3)
        for rows in range(1, 15):
            assert torch.equal(matrix(x[-rows:]), whole[-rows:])


@pytest.mark.parametrize("kind", ["8 bits", "4 bits with zeros"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_an_outlier_costs_only_its_run_and_a_nan_only_its_row(variant, kind):
    kernels, codes = CpuKernels(variant, torch.bfloat16, threads=1), random_codes(kind, 40, 2048, False)
    weight, x = codes.dequantized(), torch.randn(4, 2048)
    x[1, 7], x[2, 100], x[3] = 50, torch.nan, 0
    y, expected = kernels.prepare(Linear(Packed.of(codes)))(x), x @ weight.T
    assert (y[:2] - expected[:2]).std() < 0.015 * expected[:2].std()
    assert y[2].isnan().all() and not y[3].any()


@pytest.mark.parametrize("scheme", [INT8, INT4, NF4, FP4], ids=str)
def test_rounding_is_the_same_for_any_share_and_survives_flat_groups(scheme):
    torch.manual_seed(0)
    weight = torch.randn(9, 300)
    weight[0], weight[1], weight[2] = 0, 3, weight[2] * 1e-9
    whole = quantize(weight, range(9), range(300), scheme).dequantized()
    assert (whole - weight).abs().max() < 0.6 and not whole[0].any()
    assert torch.equal(quantize(weight, range(3, 7), range(150, 290), scheme).dequantized(), whole[3:7, 150:290])
