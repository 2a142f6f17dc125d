"""Finding an adapter's base, and what is refused about adapters and quantized checkpoints."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support import quantized, tiny
from tests.support.adapters import adapt
from tests.support.engine import FIELDS, PROMPTS, LocalEngine, assert_agree, expected_of
from tests.support.server import run
from trireme import LoadError
from trireme.config.options import ModelOptions
from trireme.preflight.check import check
from trireme.preflight.setup import prepare

CONFIG = "adapter_config.json"
Q = "base_model.model.model.layers.0.self_attn.q_proj"


def report(folder, **flags):
    return check(prepare(ModelOptions.parse({"model_id": folder, **flags})))


def rewrite(path, change):
    save_file({name: tensor.clone() for name, tensor in change(load_file(path)).items()}, path)


@pytest.fixture
def adapter(llama, tmp_path):
    return adapt(llama, tmp_path / "adapter")


def assert_is(folder, model, **flags):
    assert_agree(LocalEngine(folder, **flags).generate(PROMPTS, **FIELDS), expected_of(model))


def test_a_base_on_the_trainer_s_machine(llama, adapter):
    adapter.edit(CONFIG, base_model_name_or_path="/mnt/training/llama")
    with pytest.raises(LoadError, match=r"Cannot find /mnt/training/llama, the base .* Pass --base-model"):
        report(adapter.folder)
    assert_is(adapter.folder, adapter.model, base_model=llama.folder)
    with pytest.raises(LoadError, match="--base-model is for adapters"):
        report(llama.folder, base_model=llama.folder)


def test_an_old_config_and_a_raw_state_dict(adapter):
    kept = ("base_model_name_or_path", "peft_type", "r", "lora_alpha", "target_modules")
    old = {key: json.loads((adapter.folder / CONFIG).read_text())[key] for key in kept}
    (adapter.folder / CONFIG).write_text(json.dumps(old | {"enable_lora": None, "merge_weights": True, "new": False}))
    named = lambda tensors: {name.replace(".weight", ".default.weight"): t for name, t in tensors.items()}  # noqa: E731
    rewrite(adapter.folder / "adapter_model.safetensors", named)
    assert_is(adapter.folder, adapter.model)


def test_the_adapter_s_tokenizer_wins(llama, adapter):
    assert prepare(ModelOptions(str(adapter.folder))).tokenizer_files[0].parent == llama.folder
    tiny.byte_level_tokenizer().save_pretrained(adapter.folder)
    assert prepare(ModelOptions(str(adapter.folder))).tokenizer_files[0].parent == adapter.folder


def test_a_folder_with_both_is_not_merged_twice(llama, adapter):
    merged = adapter.model.merge_and_unload()
    merged.save_pretrained(adapter.folder)
    tiny.byte_level_tokenizer().save_pretrained(adapter.folder)
    assert "the full weights are served" in report(adapter.folder).notes[0]
    assert_is(adapter.folder, merged)
    llama.model.save_pretrained(adapter.folder)  # As a trainer leaves it that saved the base there.
    assert_is(adapter.folder, merged, base_model=adapter.folder)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"peft_type": "IA3"}, "peft_type IA3 is not supported"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights pissa changes the base"),
        ({"layer_replication": [[0, 2], [1, 2]]}, r"line \d+: layer_replication is set"),
        ({"trainable_token_indices": [0]}, "trainable_token_indices is set"),
        ({"enable_lora": [True, False, True]}, "enable_lora is set"),
        ({"from_the_future": 3}, "from_the_future is set"),
        ({"r": 8}, r"lora_A.weight .* has shape \[4, 96\], but .* call for \[8, 96\]"),
        ({"use_dora": True}, "lacks lora_magnitude_vector"),
        ({"target_modules": ["q_proj"]}, "24 tensors that reach no module"),
        ({"rank_pattern": {"(": 2}}, "rank_pattern is no regular expression"),
        ({"base_model_name_or_path": None}, "does not name its base. Pass --base-model"),
    ],
)
def test_adapter_configs(adapter, values, message):
    (adapter.folder / CONFIG).write_text(
        json.dumps(json.loads((adapter.folder / CONFIG).read_text()) | values, indent=2)
    )
    with pytest.raises(LoadError, match=message):
        report(adapter.folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda all: {}, "saved empty"),
        (lambda all: all | {Q.replace("0", "7") + ".lora_A.weight": torch.ones(4, 96)}, r"reach no module.*layers\.7"),
        (lambda all: all | {"base_model.model.score.weight": torch.ones(2, 96)}, r"reach no module.*score"),
        (lambda all: {k: v for k, v in all.items() if k != Q + ".lora_B.weight"}, "lacks lora_B for model.layers.0"),
        (lambda all: all | {"base_model.model.lm_head.weight": torch.ones(340, 96)}, "save_embedding_layers=True"),
    ],
)
def test_adapter_tensors(adapter, change, message):
    rewrite(adapter.folder / "adapter_model.safetensors", change)
    with pytest.raises(LoadError, match=message):
        report(adapter.folder)


def test_targeted_modules_without_tensors_get_a_warning(adapter, caplog):
    report(adapter.folder)
    assert not caplog.text
    rewrite(adapter.folder / "adapter_model.safetensors", lambda all: {k: v for k, v in all.items() if ".1." not in k})
    report(adapter.folder)
    assert "no tensors for 7 modules that its config targets, such as layers.1." in caplog.text


def test_a_merge_saved_over_a_sharded_checkpoint(tmp_path):
    checkpoint = tiny.llama(tmp_path, saving={"max_shard_size": "300KB"})
    checkpoint.model.save_pretrained(tmp_path)
    assert (tmp_path / "model.safetensors.index.json").exists()
    assert_is(tmp_path, checkpoint.model)


def test_lists_of_adapters(llama, adapter, tmp_path):
    grown = adapt(llama, tmp_path / "grown", vocabulary=340).folder
    qwen = tiny.model(tmp_path / "qwen", "qwen3")
    normed = adapt(qwen, tmp_path / "normed", modules_to_save=["q_norm"]).folder
    for model, listed, message in [
        (llama.folder, f"a={adapter.folder},a={grown}", "has a name that another has too"),
        (llama.folder, "a=", "is not name=path"),
        (llama.folder, f"a={llama.folder}", "has no adapter_config.json"),
        (llama.folder, f"a={grown}", "a vocabulary of 340 tokens .* Serve it alone"),
        (qwen.folder, f"a={normed}", "q_norm.weight .* Serve that adapter alone"),
        (qwen.folder, f"a={adapter.folder}", "Check that it was trained on this base"),
        (adapter.folder, f"a={adapter.folder}", "is itself an adapter"),
    ]:
        with pytest.raises(LoadError, match=message):
            report(model, lora_adapters=listed)


def test_gptq_on_a_plain_checkpoint_is_refused_with_the_fix(tmp_path):
    result = run("check", "--model-id", tiny.model(tmp_path, "gpt_bigcode").folder, "--quantize", "gptq")
    assert result.returncode == 2
    assert "not GPTQ-quantized (transformer.h.0.attn.c_attn.weight is float32)" in result.stderr
    assert "Drop the flag, or use --quantize int4" in result.stderr


@pytest.fixture(scope="module")
def gptq(tmp_path_factory):
    return quantized.gptq(quantized.llama(tmp_path_factory.mktemp("gptq")))


def test_flags_on_a_quantized_checkpoint(gptq, tmp_path):
    found = report(gptq.folder, quantize="gptq")
    assert "stored as gptq (4 bits, groups of 64)" in found.notes
    assert found.memory.weights < 0.35 * 4 * gptq.model.num_parameters()
    for flag in ("awq", "int4", "eetq"):
        with pytest.raises(LoadError, match=r"already quantized, as gptq\. Drop the flag, or use --quantize gptq"):
            report(gptq.folder, quantize=flag)
    with pytest.raises(LoadError, match=r"--quantize exl2 is not supported\. Use one of: int8, int4"):
        report(gptq.folder, quantize="exl2")
    bare = tiny.Checkpoint(shutil.copytree(gptq.folder, tmp_path / "bare"), None).edit(drop=["quantization_config"])
    with pytest.raises(LoadError, match="no config beside it says how"):
        report(bare.folder)
    assert report(bare.folder, quantize="gptq").memory.weights == found.memory.weights


def test_gptq_has_its_other_tensors_dtype_and_no_hidden_bias(gptq, tmp_path):
    copy = shutil.copytree(gptq.folder, tmp_path / "copy")
    rewrite(
        copy / "model.safetensors", lambda all: {k: v.half() if v.is_floating_point() else v for k, v in all.items()}
    )
    assert report(copy).dtype == "float16"
    rewrite(copy / "model.safetensors", lambda all: {k: v + 1 if k.endswith("bias") else v for k, v in all.items()})
    with pytest.raises(LoadError, match=r"bias in .* is not zero"):
        LocalEngine(copy)


def compressed(**scheme):
    return {"quant_method": "compressed-tensors", "config_groups": {"all": scheme}}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_method": "eetq"}, "permuted for one GPU kernel.* --quantize int8"),
        ({"quant_method": "hqq"}, "quant_method hqq is not supported"),
        ({"quant_method": "gptq", "bits": 3}, "of 3 bits cannot be read"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "marlin layout"),
        ({"quant_method": "awq", "version": "GEMV"}, "gemv layout"),
        ({"quant_method": "awq"}, r"qweight .* is I32 \[24, 192\], but as awq config.json calls for I32 \[192, 24\]"),
        (compressed(weights={"strategy": "block"}), "8-bit int weights scaled by block"),
        (compressed(weights={"type": "float", "num_bits": 6}), "6-bit float weights"),
        (compressed(weights={"type": "float", "symmetric": False}), "float weights with zero points"),
    ],
)
def test_formats_that_cannot_be_read(gptq, tmp_path, settings, message):
    copy = tiny.Checkpoint(shutil.copytree(gptq.folder, tmp_path / "copy"), None).edit(quantization_config=settings)
    with pytest.raises(LoadError, match=message):
        report(copy.folder)


def test_a_merged_qlora_model_that_kept_its_quantization_config(llama, tmp_path):
    copy = tiny.Checkpoint(shutil.copytree(llama.folder, tmp_path / "copy"), None)
    copy.edit(quantization_config={"quant_method": "bitsandbytes", "load_in_4bit": True})
    assert "the config says bitsandbytes, but the weights are not quantized" in report(copy.folder).notes
    assert_is(copy.folder, llama.model)
