"""The CPU kernels that Qwen4 brings, against the reference. The family's tests hold that to transformers."""

import pytest
import torch

from tests.support.qwen4 import SparseLayer, run_ngrams, run_streams
from trireme.kernels.cpu.kernels import VARIANTS, CpuKernels
from trireme.kernels.operations import Heads
from trireme.kernels.reference.kernels import ReferenceKernels

EXACT = ReferenceKernels(torch.device("cpu"), torch.float32)
TOLERANCES = {torch.float32: 2e-5, torch.float16: 1e-2, torch.bfloat16: 8e-2}
LAYERS = {
    "float32": (SparseLayer(exact=False), torch.float32),
    "groups that straddle blocks": (SparseLayer(group_size=5, top_k=30, exact=False), torch.float32),
    "groups longer than a block": (SparseLayer(group_size=40, top_k=2, exact=False), torch.float32),
    "single keys and many heads": (SparseLayer(Heads(19, 1, 40), group_size=1, top_k=7), torch.float16),
    "bfloat16": (SparseLayer(top_k=40), torch.bfloat16),
}


@pytest.mark.parametrize("name", LAYERS)
def test_sparse_attention_is_the_reference_s_with_the_same_bits_in_any_steps(name):
    layer, dtype = LAYERS[name]
    sequences = layer.inputs([210, 3, 97])
    expected, chosen = layer.run(ReferenceKernels(EXACT.device, dtype), sequences, [(210, 3, 97)])
    for variant in VARIANTS:
        whole = layer.run(CpuKernels(variant, dtype, 1), sequences, [(210, 3, 97)])
        assert torch.equal(whole[1], chosen)
        torch.testing.assert_close(whole[0], expected, rtol=0, atol=TOLERANCES[dtype])
        steps = [(95, 1, 0), (2, 1, 96), (111, 0, 0), (1, 1, 1), (1, 0, 0)]
        assert all(map(torch.equal, layer.run(CpuKernels(variant, dtype, 2), sequences, steps), whole))


def test_threads_share_a_long_sequence_s_groups_without_changing_a_bit():
    variant = next(iter(VARIANTS))
    layer = SparseLayer(Heads(1, 1, 8), group_size=2, top_k=400)
    sequences = layer.inputs([1301])
    whole = layer.run(CpuKernels(variant, torch.float32, 1), sequences, [(1301,)])
    shared = layer.run(CpuKernels(variant, torch.float32, 2), sequences, [(1300,), (1,)])
    assert all(map(torch.equal, shared, whole))
    assert torch.equal(whole[1], layer.run(EXACT, sequences, [(1301,)])[1])


def test_the_indexer_chooses_among_complete_groups_and_gives_a_tie_to_the_earlier():
    layer = SparseLayer(group_size=2, top_k=2)
    [sequence] = layer.inputs([8])
    _, queries, keys = sequence.split(layer.widths, dim=1)
    queries[:], keys[:] = 1, 0
    keys[:, -1] = torch.tensor([-1, -1, -1, -1, 1, 1, 1, 1])
    expected = [[-1, -1], [0, -1], [0, -1], [0, 1], [0, 1], [0, 2], [0, 2], [2, 3]]
    for kernels in (EXACT, *(CpuKernels(variant, torch.float32, 1) for variant in VARIANTS)):
        assert layer.run(kernels, [sequence], [(8,)])[1].tolist() == expected


@pytest.mark.parametrize("variant", VARIANTS)
def test_streams_are_the_reference_s_with_the_same_bits_in_any_batch(variant):
    kernels = CpuKernels(variant, torch.float32, 2)
    for ours, few, expected in zip(run_streams(kernels), run_streams(kernels, 2), run_streams(EXACT), strict=True):
        torch.testing.assert_close(ours, expected, rtol=0, atol=TOLERANCES[torch.float32])
        assert torch.equal(few, ours[:2])


@pytest.mark.parametrize("quantized", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_ngrams_find_the_reference_s_rows(dtype, quantized):
    for variant in VARIANTS:
        assert torch.equal(run_ngrams(CpuKernels(variant, dtype, 2), quantized), run_ngrams(EXACT, quantized))
