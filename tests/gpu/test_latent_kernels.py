"""The GPU kernels of latent attention against the reference, on ragged shapes."""

import pytest
import torch

from tests.support.attention import batches
from tests.support.gpu import DEVICE, DTYPES, INTERPRETED, assert_close
from tests.support.latent import Layer
from trireme.kernels.cuda import latent
from trireme.kernels.cuda.kernels import CudaKernels
from trireme.kernels.reference import latent as reference
from trireme.kernels.reference.kernels import ReferenceKernels

pytestmark = pytest.mark.cuda_kernels
EXACT = ReferenceKernels(DEVICE, torch.float32)
CASES = [
    (Layer(heads=18, growth=0.3), DTYPES[0]),
    (Layer(interleaved=False, top_k=4), DTYPES[1]),
    (Layer(top_k=140), DTYPES[0]),
]
if not INTERPRETED:
    PUBLISHED = {"heads": 32, "latent": 512, "nope": 128, "rope": 64, "index_heads": 64, "index_size": 128}
    CASES += [(Layer(**PUBLISHED, top_k=top_k), dtype) for top_k in (0, 200) for dtype in DTYPES]


@pytest.mark.parametrize(("layer", "dtype"), CASES, ids=str)
def test_latent_attention(layer, dtype, monkeypatch):
    """The reference fills the cache with the first 290 tokens, which would take the interpreter long."""
    monkeypatch.setattr(latent, "_INDEX_SCORES", 900)  # Three tokens at a time.
    sequences = [sequence.to(dtype).float() for sequence in layer.inputs([293, 3])]
    for sequence in sequences:  # So that the rotation matters to the indexer, and ties are still exact.
        sequence.split(layer.widths, dim=1)[4][::7, : layer.rope] = 1 if dtype == torch.float32 else 0
    steps = [(290, 0), (2, 2), (1, 1)]
    kernels = CudaKernels(DEVICE, dtype, "triton")
    blocks = 2 * -(-293 // kernels.block_size)
    exact = layer.prepare(EXACT, 20)
    step = layer.prepare(kernels, blocks)
    both = (batches(each, [293, 3], steps, layer.rope // 2) for each in (EXACT, kernels))
    for number, ((exact_batch, spans), (batch, _)) in enumerate(zip(*both, strict=True)):
        rows = torch.cat([sequences[i][span] for i, span in spans.items()]).to(DEVICE)
        with monkeypatch.context() as patched:
            if INTERPRETED and number == 0:
                patched.setattr(latent.LatentAttention, "__call__", reference.LatentAttention.__call__)
                patched.setattr(latent.Indexer, "__call__", reference.Indexer.__call__)
            attended, chosen = step(rows.to(dtype), batch).tensor_split([layer.widths[0]], dim=1)
        expected, expected_choice = exact(rows, exact_batch).tensor_split([layer.widths[0]], dim=1)
        assert torch.equal(chosen, expected_choice)
        assert_close(attended, expected, dtype)


@pytest.mark.parametrize("layer", [Layer(growth=0.3), Layer(heads=35), Layer(heads=18, top_k=4)], ids=str)
def test_a_prompt_s_tokens_share_tiles(layer):
    """Its chunks begin and end within a tile's worth of tokens."""
    sequences = [sequence.to(DTYPES[0]).float() for sequence in layer.inputs([11, 2])]
    steps = [(5, 1), (6, 1)]
    attended, chosen = layer.run(CudaKernels(DEVICE, DTYPES[0], "triton"), sequences, steps)
    expected, expected_choice = layer.run(EXACT, sequences, steps)
    assert torch.equal(chosen, expected_choice)
    assert_close(attended, expected, DTYPES[0])
