"""The CPU kernels of latent attention, against the reference. The families' tests hold that to transformers."""

import pytest
import torch

from tests.support.latent import Layer
from trireme.kernels.cpu.kernels import VARIANTS, CpuKernels
from trireme.kernels.latent import HeadwiseLinear
from trireme.kernels.reference.kernels import ReferenceKernels

EXACT = ReferenceKernels(torch.device("cpu"), torch.float32)
LAYERS = {
    "dense": Layer(),
    "halves that grow": Layer(heads=35, latent=19, interleaved=False, growth=0.3),
    "sparse": Layer(top_k=7),
    "sparse over two spans": Layer(top_k=100, index_heads=35, interleaved=False),
}
TOLERANCES = {torch.float32: 2e-5, torch.float16: 1e-2, torch.bfloat16: 8e-2}


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("name", LAYERS)
def test_latent_attention_is_the_reference_s_with_the_same_bits_in_any_steps(name, dtype):
    layer = LAYERS[name]
    sequences = layer.inputs([210, 3, 97])
    expected, chosen = layer.run(EXACT, sequences, [(210, 3, 97)])
    for variant in VARIANTS:
        whole = layer.run(CpuKernels(variant, dtype, 1), sequences, [(210, 3, 97)])
        torch.testing.assert_close(whole[0], expected, rtol=0, atol=TOLERANCES[dtype])
        assert torch.equal(whole[1], chosen)
        steps = [(95, 1, 0), (2, 1, 96), (111, 0, 0), (1, 1, 1), (1, 0, 0)]
        assert all(map(torch.equal, layer.run(CpuKernels(variant, dtype, 2), sequences, steps), whole))


def test_threads_share_a_long_sequence_s_keys_without_changing_a_bit():
    variant = next(iter(VARIANTS))
    for layer in (Layer(heads=1, latent=8), Layer(heads=1, latent=8, top_k=5)):
        sequences = layer.inputs([1700])
        whole = layer.run(CpuKernels(variant, torch.float32, 1), sequences, [(1700,)])
        shared = layer.run(CpuKernels(variant, torch.float32, 2), sequences, [(1699,), (1,)])
        assert all(map(torch.equal, shared, whole))
    assert torch.equal(whole[1], layer.run(EXACT, sequences, [(1700,)])[1])


def test_the_indexer_gives_a_tie_to_the_earlier_key():
    layer = Layer(top_k=3)
    [sequence] = layer.inputs([6])
    queries, keys, weights = sequence.split(layer.widths, dim=1)[3:]
    queries[:], weights[:], keys[:] = 1, 1, 0
    keys[:, -1] = torch.tensor([-5, 1, -1, 1, 2, 1])
    expected = [[0, -1, -1], [0, 1, -1], [0, 1, 2], [0, 1, 3], [1, 3, 4], [1, 3, 4]]
    for kernels in (EXACT, *(CpuKernels(variant, torch.float32, 1) for variant in VARIANTS)):
        assert layer.run(kernels, [sequence], [(6,)])[1].tolist() == expected


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("variant", VARIANTS)
def test_each_head_has_its_own_matrix(variant, dtype):
    torch.manual_seed(0)
    weight, x, residual = torch.randn(3, 165, 21) / 5, torch.randn(29, 3, 25), torch.randn(29, 3 * 165)
    expected = torch.einsum("hoi,thi->tho", weight, x[:, :, :21]).flatten(1) + residual
    kernel = CpuKernels(variant, dtype, 2).prepare(HeadwiseLinear(weight))
    together = kernel(x.flatten(1), residual)
    torch.testing.assert_close(together, expected, rtol=0, atol=TOLERANCES[dtype])
    for rows in (1, 2, 5):
        assert torch.equal(kernel(x[:rows].flatten(1), residual[:rows]), together[:rows])
