"""What cannot be served is refused with the cause and the fix."""

import json
import shutil

import pytest

from tests.support import tiny
from tests.support.engine import LocalEngine
from trireme import LoadError


@pytest.fixture
def copy(llama, tmp_path):
    return tiny.Checkpoint(shutil.copytree(llama.folder, tmp_path / "copy"), llama.model)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"model_type": "vit"}, "Cannot serve the vit model .* not a decoder-only language model"),
        ({"model_type": None}, "model_type is missing"),
        ({"hidden_size": "wide"}, "hidden_size cannot be 'wide'"),
        ({"num_attention_heads": 0}, "num_attention_heads cannot be 0"),
        ({"num_key_value_heads": 4}, "6 heads cannot share 4 KV heads"),
        ({"hidden_act": "spiral"}, "hidden_act spiral"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quant_method hqq"),
        ({"rope_scaling": {"type": "spiral"}}, "rope type spiral is not supported"),
        ({"rope_scaling": {"type": "linear"}}, "factor is missing"),
        ({"rope_scaling": {"type": "linear", "factor": 0}}, "factor cannot be 0"),
        (
            {"intermediate_size": 140},
            r"gate_proj.weight .* has shape \[139, 96\], but config.json calls for \[140, 96\]",
        ),
        ({"attention_bias": True}, r"no tensor layers.0.self_attn.q_proj.bias"),
    ],
)
def test_configs(copy, values, message):
    copy.edit(**values)
    with pytest.raises(LoadError, match=message):
        LocalEngine(copy.folder)


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("config.json", b'{\n"a": 1,,}', "not valid JSON: .*line 2"),
        ("generation_config.json", b"[", "generation_config.json is not valid JSON"),
        ("model.safetensors", b"cut", "Download or copy it again"),
        ("tokenizer.json", None, "has no tokenizer.*--tokenizer"),
        ("tokenizer.json", b"{}", "cannot load the tokenizer"),
    ],
)
def test_files(copy, file, content, message):
    (copy.folder / file).unlink()
    if content:
        (copy.folder / file).write_bytes(content)
    with pytest.raises(LoadError, match=message):
        LocalEngine(copy.folder)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"num_shards": 2}, "Did you mean num_shard"),
        ({"num_shard": 0}, "--num-shard must be above 0"),
        ({"num_shard": 6}, "only 5 attention heads"),
        ({"num_shard": 2, "sharded": False}, "--sharded false contradicts --num-shard 2"),
        ({"dtype": "int8"}, "--dtype cannot be 'int8'"),
        ({"max_total_tokens": 129}, "position table has room for 128 tokens"),
        ({"max_input_length": 128}, "--max-input-tokens 128 leaves no room"),
        ({"max_total_tokens": 100, "max_batch_total_tokens": 64}, "cannot hold one request"),
        ({"tokenizer": "./nowhere"}, "nowhere does not exist"),
    ],
)
def test_flags(tmp_path, flags, message):
    tiny.gpt2(tmp_path)
    with pytest.raises(LoadError, match=message):
        LocalEngine(tmp_path, **flags)


def test_a_hand_edited_config_and_a_borrowed_tokenizer_give_the_same_answer(llama, copy):
    config = json.loads((copy.folder / "config.json").read_text()) | {"hidden_size": "96"}
    (copy.folder / "config.json").write_text(json.dumps(config, indent=1), encoding="utf-8-sig", newline="\r\n")
    (copy.folder / "tokenizer.json").unlink()
    [output] = LocalEngine(copy.folder, tokenizer=llama.folder).generate([[5, 6]], max_tokens=8)
    assert output.token_ids == tiny.greedy(llama.model, [5, 6], 8)[0]
