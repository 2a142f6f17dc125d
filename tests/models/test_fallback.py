import subprocess
import sys

import pytest

from tests.support import tiny
from tests.support.engine import LocalEngine
from tests.support.server import ROOT, run
from trireme import LoadError

CUSTOM = """
import pathlib
from transformers import LlamaConfig, LlamaForCausalLM
pathlib.Path({ran!r}).touch()

class CustomConfig(LlamaConfig):
    model_type = "custom"

class Custom(LlamaForCausalLM):
    config_class = CustomConfig

    def forward(self, input_ids=None, **options):
        return super().forward(input_ids={ids}, **options)
"""


def custom(folder, ids="input_ids"):
    classes = {"AutoConfig": "custom.CustomConfig", "AutoModelForCausalLM": "custom.Custom"}
    checkpoint = tiny.llama(folder / "model").edit(model_type="custom", auto_map=classes)
    (checkpoint.folder / "custom.py").write_text(CUSTOM.format(ran=str(folder / "ran"), ids=ids))
    return checkpoint


def test_the_survey_s_verdicts():
    expected = dict.fromkeys(["mixtral", "qwen3_moe", "olmo2", "starcoder2", "deepseek_v3", "cohere2"], "fallback")
    expected |= {"llama": "native"} | dict.fromkeys(["gpt_oss", "bart", "jamba", "llama4_text"], "refused")
    output = subprocess.check_output(
        [sys.executable, ROOT / "benchmarks/survey_architectures.py", *expected], text=True
    )
    assert dict(line.split()[:2] for line in output.splitlines()) == expected


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_model_that_mixes_tokens_outside_attention_is_refused(tmp_path, monkeypatch, dtype):
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder = custom(tmp_path, ids="input_ids.cummax(1).values").folder
    result = run("verify", "--model-id", folder, "--trust-remote-code", "--dtype", dtype)
    assert (result.returncode, "Cannot serve the custom model" in result.stderr) == (2, True), result
    assert "its logits differ from transformers'" in result.stderr


def test_a_checkpoint_s_code_runs_only_when_trusted(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder = custom(tmp_path).folder
    result = run("check", "--model-id", folder)
    assert (result.returncode, "pass --trust-remote-code" in result.stderr) == (2, True)
    assert not (tmp_path / "ran").exists()
    result = run("verify", "--model-id", folder, "--trust-remote-code", "--max-tokens", 5)
    assert (result.returncode, "20 of 20 tokens agree" in result.stdout) == (0, True), result


def test_missing_and_unused_tensors_and_a_second_shard_are_refused(tmp_path):
    checkpoint = tiny.model(tmp_path, "olmo2")
    with pytest.raises(LoadError, match="Use at most 1"):
        LocalEngine(tmp_path, num_shard=2)
    with pytest.raises(LoadError, match=r"lacks 1 tensors \(model.norm.weight\)"):
        LocalEngine(checkpoint.resave(drop=["model.norm.weight"]).folder)
    with pytest.raises(LoadError, match=r"has no use for 1 tensors \(stray\)"):
        LocalEngine(checkpoint.resave(lambda all: all | {"stray": all["model.norm.weight"]}).folder)


def test_the_index_decides_and_a_byte_order_mark_is_no_matter(tmp_path):
    checkpoint = tiny.model(tmp_path, "olmo2").resave(form="model.safetensors.index.json")
    (tmp_path / "model.safetensors").write_bytes(b"stale")
    (tmp_path / "config.json").write_text((tmp_path / "config.json").read_text(), encoding="utf-8-sig")
    [output] = LocalEngine(tmp_path).generate([[5, 6, 7]], max_tokens=8)
    assert output.token_ids == tiny.greedy(checkpoint.model, [5, 6, 7], 8)[0]
