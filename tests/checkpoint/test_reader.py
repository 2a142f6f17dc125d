"""The reader opens a file once, and keeps mapped only the tensors that are in use."""

import ctypes
import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from trireme.checkpoint.headers import read_header
from trireme.checkpoint.reader import Reader

IN_OPEN, EVENT_BYTES = 0x20, 16


def save(path, tensors):
    save_file(tensors, path, metadata={"format": "pt"})
    return read_header(path)


def mapped_bytes(path):
    regions = [line.split()[0] for line in Path("/proc/self/maps").read_text().splitlines() if str(path) in line]
    return sum(int(end, 16) - int(start, 16) for start, end in (region.split("-") for region in regions))


@pytest.fixture
def events():
    """An inotify queue, which sees a file opened by any library."""
    with open(ctypes.CDLL(None).inotify_init1(os.O_NONBLOCK), "rb", buffering=0) as queue:
        yield queue


def test_each_file_is_opened_once(tmp_path, events):
    paths = [tmp_path / f"model-{number}.safetensors" for number in (1, 2)]
    files = [save(path, {f"w{n}": torch.full((3, 5), float(n)) for n in range(200)}) for path in paths]
    for path in paths:
        assert ctypes.CDLL(None).inotify_add_watch(events.fileno(), bytes(path), IN_OPEN) > 0
    reader, opens = Reader(), 0
    for pair in zip(*files, strict=True):  # A plan may go back and forth between files.
        for stored in pair:
            assert reader.view(stored).unique().item() == int(stored.name[1:])
            opens += len(events.read(4096) or b"") // EVENT_BYTES  # Read each time, as the kernel merges repeats.
    assert opens == 2


def test_only_tensors_in_use_stay_mapped(tmp_path):
    path, size = tmp_path / "model.safetensors", 1 << 20
    headers = save(path, {f"w{n}": torch.full((size,), n, dtype=torch.uint8) for n in range(8)})
    descriptors = len(os.listdir("/proc/self/fd"))
    reader = Reader()
    views = [reader.view(stored) for stored in headers]
    assert len(os.listdir("/proc/self/fd")) <= descriptors + 1
    kept = views[3][10:20]
    del views
    assert size <= mapped_bytes(path) < 2 * size
    del reader
    assert kept.tolist() == [3] * 10
    del kept
    assert mapped_bytes(path) == 0
    assert len(os.listdir("/proc/self/fd")) <= descriptors


def test_any_dtype_and_shape_is_read_and_writes_stay_private(tmp_path):
    dtypes = (torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.int32, torch.int16)
    dtypes += (torch.int8, torch.uint8, torch.bool)
    shapes = ((), (0, 4), (7,), (33, 65))
    tensors = {f"{dtype} {shape}": (torch.rand(shape) * 100).to(dtype) for dtype in dtypes for shape in shapes}
    reader = Reader()
    for stored in save(tmp_path / "model.safetensors", tensors):
        reader.view(stored).zero_()
        torch.testing.assert_close(reader.view(stored), tensors[stored.name], rtol=0, atol=0)
