from pathlib import Path

import pytest
import torch

from trireme.checkpoint.adapter import Lora
from trireme.checkpoint.headers import Stored
from trireme.checkpoint.quantized.settings import INT8
from trireme.kernels.reference.kernels import ReferenceKernels
from trireme.loader.matrices import MatrixMaker
from trireme.loader.plan import MatrixPlan, Part


@pytest.mark.parametrize("scheme", [None, INT8], ids=str)
@pytest.mark.parametrize("adapted", [False, True])
def test_a_part_s_rows_and_columns_may_have_a_step(monkeypatch, scheme, adapted):
    """As where a checkpoint interleaves its gate and up projections."""
    monkeypatch.setattr("trireme.loader.matrices._BAND_ELEMENTS", 100)
    torch.manual_seed(0)
    tensors = {"weight": torch.randn(20, 64), "bias": torch.randn(20), "a": torch.randn(2, 64), "b": torch.randn(20, 2)}
    stored = {name: Stored(Path(), name, tuple(tensor.shape), "F32") for name, tensor in tensors.items()}
    lora = Lora(stored["a"], stored["b"], scale=0.5, magnitude=None, bias=None, embedding=False) if adapted else None
    part = Part(stored["weight"], range(1, 20, 2), range(0, 64, 2), scheme=scheme, lora=lora)
    plan = MatrixPlan((part,), (Part(stored["bias"], part.rows),))

    maker = MatrixMaker(lambda each: tensors[each.name], ReferenceKernels(torch.device("cpu"), torch.float32))
    x = torch.randn(3, 32)
    weight = tensors["weight"] + adapted * 0.5 * tensors["b"] @ tensors["a"]
    expected = x @ weight[1::2, ::2].T + tensors["bias"][1::2]
    torch.testing.assert_close(maker.make(plan)(x), expected, rtol=0, atol=0.2 if scheme else 1e-5)
