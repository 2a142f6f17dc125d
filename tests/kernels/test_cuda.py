"""The CUDA path: on a test double of flash-attn, or with `--device cuda` (scripts/gpu-check) on the real one."""

import copy
import sys

import pytest
import torch

from tests.support import fake_flash_attn, tiny
from tests.support.attention import attend, features, random_qkv
from tests.support.engine import LocalEngine
from trireme import LLM
from trireme.kernels.interface import Heads
from trireme.kernels.reference import ReferenceKernels


@pytest.fixture
def device(request):
    return torch.device(request.config.getoption("--device"))


@pytest.fixture
def cuda_kernels(device, monkeypatch):
    if device.type == "cpu":
        monkeypatch.setitem(sys.modules, "flash_attn", fake_flash_attn)
    from trireme.kernels.cuda import CudaKernels

    if device.type == "cpu":
        monkeypatch.setattr("trireme.engine.startup.choose_kernels", lambda _, *where: CudaKernels(*where[:2]))
    return CudaKernels


def assert_near_float32(checkpoint, prompts, outputs, dtype):
    """In 16 bits tokens may differ from float32's, so ours are scored by transformers in both."""
    narrow = copy.deepcopy(checkpoint.model).to(getattr(torch, dtype))
    for prompt, output in zip(prompts, outputs, strict=True):
        ids = prompt + output.token_ids
        exact, theirs = (tiny.scores(model, ids)[len(prompt) - 1 :] for model in (checkpoint.model, narrow))
        assert (torch.tensor(output.logprobs) - exact).abs().mean() <= 2 * (theirs - exact).abs().mean()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("heads", [Heads(9, 3, 64), Heads(4, 4, 128), Heads(7, 1, 24), Heads(2, 1, 10)])
@pytest.mark.parametrize("feature", features(Heads(1, 1, 1)))
def test_attention_agrees_with_the_reference(cuda_kernels, device, dtype, heads, feature):
    settings = features(heads)[feature]
    steps = [(1, 255, 0), (1, 1, 1), (1, 300, 31), (1, 1, 1), (0, 1, 0), (40, 1, 297)]
    sequences = random_qkv(heads, [sum(counts) for counts in zip(*steps, strict=True)])
    expected = attend(ReferenceKernels(device, torch.float32), heads, sequences, steps, heads.dim // 2, **settings)
    actual = attend(cuda_kernels(device, dtype), heads, sequences, steps, heads.dim // 2, dtype, **settings)
    torch.testing.assert_close(torch.cat(actual), torch.cat(expected), rtol=0, atol=6 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("family", ["llama", "gpt2", "bloom", "gemma2"])
def test_the_engine_agrees_with_transformers(cuda_kernels, device, tmp_path, family, dtype):
    sizes = {"hidden_size": 96, "num_attention_heads": 6, "max_position_embeddings": 512}
    checkpoint = tiny.model(tmp_path, family, **sizes, **{"head_dim": 16} if family == "gemma2" else {})
    engine = LocalEngine(tmp_path, dtype=dtype, max_batch_prefill_tokens=200, max_batch_total_tokens=2048)
    assert isinstance(engine.rank.model.kernels, cuda_kernels)
    fake_flash_attn.calls.clear()
    prompts = tiny.prompts(3, 250, 300)
    assert_near_float32(checkpoint, prompts, engine.generate(prompts, max_tokens=40, ignore_eos=True), dtype)
    assert set(fake_flash_attn.calls) == ({"varlen", "kvcache"} if device.type == "cpu" else set())


def test_two_gpus_agree_with_transformers(device, llama):
    if device.type == "cpu" or torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    prompts = tiny.prompts(3, 300)
    with LLM(llama.folder, dtype="float16", num_shard=2) as llm:
        assert_near_float32(llama, prompts, llm.generate(prompts, max_tokens=40, ignore_eos=True), "float16")
