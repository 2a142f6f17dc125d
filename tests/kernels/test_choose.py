import sys

import pytest
import torch

from tests.support import fake_flash_attn
from trireme import LoadError
from trireme.config.options import ModelOptions
from trireme.kernels.choose import choose_kernels
from trireme.kernels.cpu.kernels import VARIANTS
from trireme.kernels.operations import AttentionSettings, Heads, PagedAttention, QueryScaling

CPU, GPU = torch.device("cpu"), torch.device("cuda")


def test_the_fastest_variant_is_the_default(caplog):
    assert (
        choose_kernels(ModelOptions(), CPU, torch.bfloat16, 2).description == f"CPU ({next(iter(VARIANTS))}, 2 threads)"
    )
    assert not caplog.records


def test_a_variant_that_cannot_run_is_refused(monkeypatch):
    monkeypatch.setattr("trireme.kernels.cpu.kernels.VARIANTS", {"portable": VARIANTS["portable"]})
    with pytest.raises(LoadError, match=r"--kernels avx2.*only portable"):
        choose_kernels(ModelOptions(kernels="avx2"), CPU, torch.float32, 1)


@pytest.fixture
def card(monkeypatch):
    card = {"capability": (8, 0)}
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: card["capability"])
    return card


@pytest.mark.parametrize(
    ("flag", "dtype", "module", "layer", "words"),
    [
        ("auto", torch.bfloat16, fake_flash_attn, {}, "flash-attn, as it is installed and applies"),
        ("auto", torch.float32, fake_flash_attn, {}, "kernel, as flash-attn does not compute in float32"),
        ("auto", torch.float16, None, {}, "kernel, as flash-attn cannot be imported"),
        ("auto", torch.float16, fake_flash_attn, {"bias": torch.ones(1, 1)}, "kernel, as flash-attn takes no position"),
        ("auto", torch.float16, fake_flash_attn, {"heads": Heads(1, 1, 20)}, "kernel, as flash-attn needs a head size"),
        ("auto", torch.float16, fake_flash_attn, {"sinks": torch.ones(1)}, "kernel, as flash-attn takes no attention"),
        ("auto", torch.float16, fake_flash_attn, {"window": 4, "chunked": True}, "kernel, as flash-attn has no chunk"),
        ("auto", torch.float16, fake_flash_attn, {"query_scaling": QueryScaling(1, 4)}, "as flash-attn takes no scale"),
        ("triton", torch.float16, fake_flash_attn, {}, "kernel, as --attention is triton"),
        ("reference", torch.float16, fake_flash_attn, {}, "plain torch, as --attention is reference"),
    ],
)
def test_the_log_says_which_attention_and_why(monkeypatch, caplog, flag, dtype, module, layer, words):
    monkeypatch.setitem(sys.modules, "flash_attn", module)
    kernels = choose_kernels(ModelOptions(kernels="cuda", attention=flag), CPU, dtype, 1)
    with caplog.at_level("INFO", "trireme"):
        for _ in range(2):
            settings = AttentionSettings(**{"heads": Heads(1, 1, 64), "scale": 1} | layer)
            kernels.prepare(PagedAttention(settings, torch.empty(2)))
    assert [words in message for message in caplog.messages] == [True]


def test_an_attention_that_cannot_be_had_is_refused(monkeypatch, card):
    monkeypatch.setitem(sys.modules, "flash_attn", None)
    kernels = choose_kernels(ModelOptions(attention="flash-attn"), GPU, torch.float16, 1)
    with pytest.raises(LoadError, match=r"--attention flash-attn: flash-attn cannot be imported.*Drop the flag"):
        kernels.prepare(PagedAttention(AttentionSettings(Heads(1, 1, 64), 1), torch.empty(2)))
    with pytest.raises(LoadError, match="is for the GPU kernels"):
        choose_kernels(ModelOptions(attention="triton"), CPU, torch.float16, 1)


def test_an_old_card_gets_plain_torch_and_a_warning(card, caplog):
    card["capability"] = (7, 5)
    assert "reference" in choose_kernels(ModelOptions(), GPU, torch.float16, 1).description
    assert "SLOW PATH" in caplog.text and "Ampere" in caplog.text
