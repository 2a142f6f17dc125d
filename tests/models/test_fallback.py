import subprocess
import sys

import pytest

from tests.support import tiny
from tests.support.engine import FIELDS, PROMPTS, LocalEngine, assert_agree, expected_of
from tests.support.fallback import use_fallback
from tests.support.server import ROOT, run
from trireme import LoadError
from trireme.config.options import ModelOptions
from trireme.models.fallback.model import FallbackModel
from trireme.preflight.setup import prepare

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
    expected = dict.fromkeys(["apertus", "jetmoe"], "fallback")
    expected |= dict.fromkeys(["llama", "dbrx", "qwen2_vl"], "native")
    expected |= dict.fromkeys(["bart", "recurrent_gemma", "xlm"], "refused")
    output = subprocess.check_output(
        [sys.executable, ROOT / "benchmarks/survey_architectures.py", *expected], text=True
    )
    assert dict(line.split()[:2] for line in output.splitlines()) == expected


KINDS = {
    "mixtral": {"num_local_experts": 3, "intermediate_size": 96},
    "deepseek_v3": {"num_key_value_heads": 6, "first_k_dense_replace": 2, "q_lora_rank": 16, "kv_lora_rank": 16}
    | {"qk_nope_head_dim": 8, "qk_rope_head_dim": 8, "v_head_dim": 12},
}


@pytest.mark.parametrize("family", KINDS)
def test_experts_and_latent_attention(tmp_path, monkeypatch, family):
    use_fallback(monkeypatch, family)
    checkpoint = tiny.model(tmp_path, family, **KINDS[family])
    engine = LocalEngine(tmp_path, max_batch_prefill_tokens=24)
    assert isinstance(engine.rank.model, FallbackModel)
    assert_agree(engine.generate(PROMPTS, **FIELDS), expected_of(checkpoint.model))


def test_attention_with_sinks_is_refused_from_the_config_alone(tmp_path, monkeypatch):
    use_fallback(monkeypatch, "gpt_oss")
    tiny.model(tmp_path, "gpt_oss", num_local_experts=4, intermediate_size=96, head_dim=12)
    with pytest.raises(LoadError, match="its attention takes s_aux"):
        prepare(ModelOptions.parse({"model_id": tmp_path}))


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


def test_missing_and_unused_tensors_and_a_second_shard_are_refused(tmp_path, monkeypatch):
    use_fallback(monkeypatch, "olmo2")
    checkpoint = tiny.model(tmp_path, "olmo2")
    with pytest.raises(LoadError, match=r"because of a test's setting.*Use at most 1"):
        LocalEngine(tmp_path, num_shard=2)
    with pytest.raises(LoadError, match=r"because of a test's setting: it lacks 1 tensors \(model.norm.weight\)"):
        LocalEngine(checkpoint.resave(drop=["model.norm.weight"]).folder)
    with pytest.raises(LoadError, match=r"has no use for 1 tensors \(stray\)"):
        LocalEngine(checkpoint.resave(lambda all: all | {"stray": all["model.norm.weight"]}).folder)


def test_the_index_decides_and_a_byte_order_mark_is_no_matter(tmp_path, monkeypatch):
    use_fallback(monkeypatch, "olmo2")
    checkpoint = tiny.model(tmp_path, "olmo2").resave(form="model.safetensors.index.json")
    (tmp_path / "model.safetensors").write_bytes(b"stale")
    (tmp_path / "config.json").write_text((tmp_path / "config.json").read_text(), encoding="utf-8-sig")
    [output] = LocalEngine(tmp_path).generate([[5, 6, 7]], max_tokens=8)
    assert output.token_ids == tiny.greedy(checkpoint.model, [5, 6, 7], 8)[0]
