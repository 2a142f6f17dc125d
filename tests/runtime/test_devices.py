"""What is said of a GPU that will not do, and how its cache is sized. torch's answers about the card are made up."""

import pytest
import torch

from tests.support import tiny
from tests.support.engine import LocalEngine
from tests.support.forms import FORMS
from trireme import LoadError, host
from trireme.config.options import ModelOptions
from trireme.preflight.check import check
from trireme.preflight.setup import prepare
from trireme.preflight.sizing import gpu_room, largest_step
from trireme.runtime.devices import explain, take_device
from trireme.sampling.device_sampler import DeviceSampler


@pytest.fixture
def cuda(monkeypatch):
    def answer(**values):
        for name, value in values.items():
            monkeypatch.setattr(torch.cuda, name, value if callable(value) else lambda *_, value=value: value)

    answer(is_available=True, device_count=2, get_device_capability=(8, 6), get_device_name="A10", set_device=None)
    answer(get_arch_list=["sm_75", "sm_90", "sm_100", "compute_120"])
    return answer


def test_each_rank_takes_its_own_gpu(cuda, monkeypatch):
    chosen = []
    cuda(set_device=chosen.append)
    assert (
        [take_device(ModelOptions(), rank, 2).index for rank in (0, 1)] == [device.index for device in chosen] == [0, 1]
    )
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    with pytest.raises(LoadError, match=r"only 2 GPUs are visible\. Use at most 2, or add to CUDA_VISIBLE_DEVICES"):
        take_device(ModelOptions(), 0, 3)


@pytest.mark.parametrize(
    ("capability", "dtype", "words"),
    [((7, 0), "auto", r"capability 7\.0, and torch .* needs 7\.5\. Install"), ((7, 5), "bfloat16", "--dtype float16")],
)
def test_too_old_a_card(cuda, capability, dtype, words):
    cuda(get_device_capability=capability)
    with pytest.raises(LoadError, match=words):
        take_device(ModelOptions(dtype=dtype), 0, 1)


@pytest.mark.parametrize(("version", "words"), [(None, "built without CUDA"), ("13.0", "shows CUDA 13.0 or newer")])
def test_a_gpu_that_torch_cannot_use(cuda, monkeypatch, caplog, tmp_path, version, words):
    (tmp_path / "dev").mkdir()
    (tmp_path / "dev/nvidia0").touch()
    assert not host.has_gpu(tmp_path), "the user hid it"
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    assert host.has_gpu(tmp_path)
    cuda(is_available=False)
    monkeypatch.setattr(host, "has_gpu", lambda: True)
    monkeypatch.setattr(torch.version, "cuda", version)
    assert take_device(ModelOptions(), 0, 1).type == "cpu"
    assert "SLOW PATH: serving from the CPU" in caplog.text and words in caplog.text


def test_too_little_shared_memory(llama, monkeypatch):
    monkeypatch.setattr(host, "visible_gpus", lambda: 2)
    monkeypatch.setattr("shutil.disk_usage", lambda _: type("Usage", (), {"free": 64 << 20}))
    with pytest.raises(LoadError, match=r"NCCL on 2 GPUs needs 96 MB .* has 64 MB\. In Docker pass --shm-size 1g"):
        check(prepare(ModelOptions(str(llama.folder))))


@pytest.mark.parametrize(
    ("error", "words"),
    [
        (torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB."), "2 GiB.*--cuda-memory-fraction"),
        (RuntimeError("Error while creating shared memory segment /dev/shm/nccl-x"), "--shm-size"),
        (RuntimeError("Failed to find C compiler. Please specify via CC"), "apt-get install gcc"),
    ],
)
def test_failures_get_their_fix(error, words):
    with pytest.raises(LoadError, match=words):
        raise LoadError(explain(error))
    assert explain(KeyError("ours")) is None


@pytest.mark.parametrize("form", ["opt", "flan", "mamba"])
def test_the_profiling_pass_stays_within_the_model_s_limits(cuda, tmp_path, form):
    tiny.model(tmp_path, "opt", max_position_embeddings=32) if form == "opt" else FORMS[form](tmp_path)
    rank = LocalEngine(tmp_path, kernels="portable", max_total_tokens=32).rank
    chunks = largest_step(rank.model, rank.limits, 100, 8)
    assert (len(chunks), sum(len(chunk.tokens) for chunk in chunks)) == (8, 100 + 31 * rank.limits.encoder)
    assert max(chunk.start + len(chunk.tokens) for chunk in chunks) == 32
    peaks, gigabyte = iter([11, 12]), 1 << 30
    cuda(reset_peak_memory_stats=None, memory_allocated=10 * gigabyte, mem_get_info=(69 * gigabyte, 80 * gigabyte))
    cuda(max_memory_allocated=lambda _: next(peaks) * gigabyte)
    room = gpu_room(rank.model, DeviceSampler(set(), [], torch.device("cpu")), rank.limits, 100, 8, 0.5)
    assert room == (69 - 40 - 2 - 1 - 0.75) * gigabyte
