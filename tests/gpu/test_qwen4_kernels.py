"""The GPU kernels that Qwen4 brings, against the reference, on ragged shapes."""

import sys
from dataclasses import replace

import pytest
import torch

from tests.support import fake_flash_attn
from tests.support.attention import batches
from tests.support.gpu import DEVICE, DTYPES, INTERPRETED, assert_close
from tests.support.qwen4 import FULL_SIZE, SparseLayer, run_ngrams, run_streams
from trireme import LoadError
from trireme.kernels.cuda.kernels import CudaKernels, PagedAttention
from trireme.kernels.cuda.qwen4 import sparse
from trireme.kernels.operations import Heads
from trireme.kernels.reference import attention as reference_attention
from trireme.kernels.reference import sparse as reference_sparse
from trireme.kernels.reference.kernels import ReferenceKernels

pytestmark = pytest.mark.cuda_kernels
EXACT = ReferenceKernels(DEVICE, torch.float32)
CASES = [
    (SparseLayer(Heads(18, 1, 20), top_k=40), DTYPES[0]),
    (SparseLayer(group_size=3, top_k=30, exact=False), torch.float32),
]
if not INTERPRETED:
    CASES += [(replace(FULL_SIZE, top_k=50), dtype) for dtype in DTYPES]


@pytest.mark.parametrize(("layer", "dtype"), CASES, ids=str)
def test_sparse_attention_far_into_a_sequence(layer, dtype, monkeypatch):
    """The reference fills the cache with the first 287 tokens, which would take the interpreter long."""
    monkeypatch.setattr(sparse, "_SCORES", 200)  # Two tokens at a time.
    lengths, steps = [291, 3], [(287, 0), (3, 2), (1, 1)]
    sequences = [sequence.to(dtype).float() for sequence in layer.inputs(lengths)]
    kernels = CudaKernels(DEVICE, dtype, "triton")
    exact, step = layer.prepare(ReferenceKernels(DEVICE, dtype), 20), layer.prepare(kernels, 20)
    for number, (batch, spans) in enumerate(batches(kernels, lengths, steps, layer.pairs)):
        rows = torch.cat([sequences[i][span] for i, span in spans.items()]).to(DEVICE, dtype)
        with monkeypatch.context() as patched:
            if INTERPRETED and number == 0:
                patched.setattr(sparse.GroupIndexer, "__call__", reference_sparse.GroupIndexer.__call__)
                for method in ("_rotate_and_cache", "_attend"):
                    patched.setattr(PagedAttention, method, getattr(reference_attention.PagedAttention, method))
            attended, chosen = layer.split(step(rows, batch))
        expected, expected_choice = layer.split(exact(rows, batch))
        assert torch.equal(chosen, expected_choice)
        assert_close(attended, expected, dtype)


def test_sparse_attention_from_a_sequence_s_start():
    """The first step is dense, and the indexer's own keys decide the second."""
    layer = SparseLayer(Heads(2, 1, 20), group_size=2, top_k=2, exact=False)
    sequences = layer.inputs([13])
    attended, chosen = layer.run(CudaKernels(DEVICE, torch.float32, "triton"), sequences, [(5,), (8,)])
    expected, expected_choice = layer.run(EXACT, sequences, [(5,), (8,)])
    assert torch.equal(chosen, expected_choice)
    assert_close(attended, expected, torch.float32)


def test_flash_attn_is_refused_for_sparse_attention(monkeypatch):
    monkeypatch.setitem(sys.modules, "flash_attn", fake_flash_attn)
    with pytest.raises(LoadError, match="flash-attn has no sparse attention"):
        FULL_SIZE.prepare(CudaKernels(DEVICE, torch.float16, "flash-attn"), blocks=1)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_streams(dtype):
    results = run_streams(CudaKernels(DEVICE, dtype, "triton"), tokens=3)
    for ours, expected in zip(results, run_streams(EXACT, tokens=3), strict=True):
        assert_close(ours, expected, dtype)


@pytest.mark.parametrize("quantized", [False, True])
def test_ngrams(quantized):
    ours = run_ngrams(CudaKernels(DEVICE, DTYPES[0], "triton"), quantized)
    assert torch.equal(ours, run_ngrams(EXACT, quantized).to(DTYPES[0]))
