"""What is said of a GPU that will not do, and how its cache is sized. torch's answers about the card are made up."""

import socket
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch

from tests.support import tiny
from tests.support.adapters import adapt
from tests.support.engine import LocalEngine
from tests.support.forms import FORMS
from trireme import LoadError, host
from trireme.config.options import ModelOptions
from trireme.models.cache import cache_bytes
from trireme.preflight.check import check
from trireme.preflight.setup import prepare
from trireme.preflight.sizing import CacheSize, gpu_room, largest_step, size_cache
from trireme.repository import server
from trireme.runtime.devices import explain, take_device
from trireme.runtime.messages import Channel, Failed
from trireme.runtime.worker import Worker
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


@pytest.mark.parametrize(("gpus", "flag", "expected"), [(0, None, 128), (1, None, 512), (1, 7, 7)])
def test_how_many_requests_are_taken_follows_the_machine_that_serves(llama, monkeypatch, gpus, flag, expected):
    monkeypatch.setattr(host, "visible_gpus", lambda: gpus)
    setup = prepare(ModelOptions(str(llama.folder), max_concurrent_requests=flag))
    assert setup.max_concurrent_requests == expected
    assert ("max_concurrent_requests" in setup.options.to_parameters()) == bool(flag), "a repository fixed the default"


def test_triton_gets_no_memory_pool_on_any_gpu(monkeypatch, tmp_path):
    monkeypatch.setattr(host, "visible_gpus", lambda: 2)
    monkeypatch.setattr(server, "tritonserver_command", command := MagicMock(side_effect=InterruptedError))
    with pytest.raises(InterruptedError):
        server.Server(tmp_path, "ensemble", MagicMock(), verbose=False)
    assert {"--cuda-memory-pool-byte-size=0:0", "--cuda-memory-pool-byte-size=1:0"} <= {*command.call_args.args[0]}


def failure_of(error):
    """What an engine process tells its supervisor when this is raised in it."""
    ours, theirs = socket.socketpair()
    Channel(ours.detach()).send(SimpleNamespace(ranks=1))
    return Worker(0, theirs.detach())._failure(error)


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
        raise failure_of(error).error()
    assert explain(KeyError("ours")) is None
    assert failure_of(KeyError("ours")) == Failed("Shard 0 failed: KeyError: 'ours'", "fault")


@pytest.mark.parametrize("form", ["opt", "flan", "mamba"])
def test_the_profiling_pass_stays_within_the_model_s_limits(cuda, tmp_path, form):
    tiny.model(tmp_path, "opt", max_position_embeddings=32) if form == "opt" else FORMS[form](tmp_path)
    cuda(is_available=False)
    # Plain torch raises on a position or a block that is out of range, where the C++ kernels would read on.
    rank = LocalEngine(tmp_path, kernels="reference", max_total_tokens=32).rank
    chunks = largest_step(rank.model, rank.limits, 100, 8)
    assert (len(chunks), sum(len(chunk.tokens) for chunk in chunks)) == (8, 100 + 31 * rank.limits.encoder)
    assert max(chunk.start + len(chunk.tokens) for chunk in chunks) == 32
    peaks, gigabyte = iter([11, 12]), 1 << 30
    cuda(reset_peak_memory_stats=None, memory_allocated=10 * gigabyte, mem_get_info=(69 * gigabyte, 80 * gigabyte))
    cuda(max_memory_allocated=lambda _: next(peaks) * gigabyte)
    room = gpu_room(rank.model, DeviceSampler(set(), [], rank.model.kernels), rank.limits, 100, 8, 0.5)
    assert room == (69 - 40 - 2 - 1 - 0.75) * gigabyte


def test_the_profiling_pass_computes_every_adapter(llama, tmp_path):
    adapters = {name: adapt(llama, tmp_path / name).folder for name in "ab"}
    rank = LocalEngine(llama.folder, lora_adapters=adapters, max_total_tokens=32).rank
    chunks = largest_step(rank.model, rank.limits, 40, 4)
    assert {chunk.adapter for chunk in chunks} == {0, 1, 2}
    assert largest_step(rank.model, rank.limits, 40, 1)[0].adapter


@pytest.mark.parametrize("form", ["mistral", "gemma2", "flan", "mamba"])
def test_no_real_step_is_larger_than_the_profiling_pass(tmp_path, form):
    limits = {"max_total_tokens": 64, "max_batch_prefill_tokens": 40, "max_concurrent_requests": 4}
    engine = LocalEngine(FORMS[form](tmp_path).folder, **limits)
    engine.generate(tiny.prompts(39, 63, 1, 2, 63, 30, 5, 5), ignore_eos=True)
    profiled = largest_step(engine.rank.model, engine.rank.limits, 40, 4)
    assert max(map(len, engine.steps)) == len(profiled)
    most_tokens = max(sum(count for _, count in step) for step in engine.steps)
    assert 40 <= most_tokens <= sum(len(chunk.tokens) for chunk in profiled)


@pytest.mark.parametrize(
    ("form", "room", "blocks"),
    [
        ("mistral", 80, [9]),  # Four windows of two blocks, and a chunk.
        ("gemma2", 80, [9, 32]),  # Full attention can fill eight blocks for each request.
        ("gemma2", 18, [9, 9]),
        ("gemma2", 11, [3, 8]),  # Even shares would not hold a request of full length.
    ],
)
def test_the_cache_takes_what_a_gpu_has_left_but_no_more_than_can_be_filled(tmp_path, monkeypatch, form, room, blocks):
    """`room` is in blocks of one layer. Both models have two layers, and a window of 9 tokens."""
    flags = {"max_concurrent_requests": 4, "max_batch_prefill_tokens": 32, "prefix_cache_tokens": 0}
    rank = LocalEngine(FORMS[form](tmp_path).folder, kernels="reference", **flags).rank
    model = rank.model
    block = cache_bytes(model.cache_layout, [1] * len(blocks), model.kernels, model.group) // 2
    monkeypatch.setattr(model.kernels, "device", torch.device("cuda"))
    monkeypatch.setattr("trireme.preflight.sizing.gpu_room", lambda *_: room * block + block // 2)
    assert size_cache(model, ModelOptions(**flags), rank.limits, 1) == CacheSize(blocks, rank.limits)
