import sys

import pytest
import torch

from tests.support import fake_flash_attn
from trireme import LoadError
from trireme.kernels.choose import choose_kernels
from trireme.kernels.cpu import VARIANTS

CPU, GPU = torch.device("cpu"), torch.device("cuda")


def test_the_fastest_variant_is_the_default(caplog):
    assert choose_kernels("auto", CPU, torch.bfloat16, 2).description == f"CPU ({next(iter(VARIANTS))}, 2 threads)"
    assert not caplog.records


def test_a_variant_that_cannot_run_is_refused(monkeypatch):
    monkeypatch.setattr("trireme.kernels.cpu.VARIANTS", {"portable": VARIANTS["portable"]})
    with pytest.raises(LoadError, match=r"--kernels avx2.*only portable"):
        choose_kernels("avx2", CPU, torch.float32, 1)


@pytest.mark.parametrize(
    ("dtype", "capability", "module", "reason"),
    [
        (torch.bfloat16, (8, 0), fake_flash_attn, None),
        (torch.float32, (9, 0), fake_flash_attn, "--dtype bfloat16"),
        (torch.float16, (7, 5), fake_flash_attn, "Ampere"),
        (torch.float16, (9, 0), None, "pip install"),
    ],
)
def test_flash_attn_is_used_where_it_applies(monkeypatch, caplog, dtype, capability, module, reason):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setitem(sys.modules, "flash_attn", module)
    kernels = choose_kernels("auto", GPU, dtype, 1)
    assert ("flash-attn" in kernels.description) == (reason is None)
    assert ("SLOW PATH" in caplog.text and reason in caplog.text) if reason else not caplog.text
