"""Quantized weights, against transformers running the same weights dequantized."""

import pytest
import torch

from tests.support import tiny
from tests.support.engine import FIELDS, PROMPTS, LocalEngine, assert_agree, assert_serves, expected_of
from tests.support.fallback import use_fallback
from tests.support.forms import FORMS
from tests.support.quantized import awq, bitsandbytes, compressed, float8, gptq, llama, projections, smaller
from trireme import LLM
from trireme.checkpoint.quantized.rounding import quantize
from trireme.checkpoint.quantized.settings import INT4, INT8

NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
GROUPED = {"num_bits": 4, "strategy": "group", "group_size": 64}
STORED = {
    "gptq": (gptq, {}),
    "gptq, symmetric and by channel": (gptq, {"sym": True, "group_size": -1}),
    "gptq, 8 bits": (gptq, {"bits": 8, "group_size": 128}),
    "gptq, v2": (gptq, {"v2": True}),
    "gptq, v2 and 8 bits": (gptq, {"v2": True, "bits": 8}),
    "gptq, act-order": (gptq, {"desc_act": True}),
    "gptq, short groups": (gptq, {"group_size": 16}),
    "gptq, some layers left alone": (gptq, {"skip": ("lm_head", "k_proj", "up_proj")}),
    "gptq, as AutoGPTQ names its files": (gptq, {"file": "gptq_model-4bit-64g.safetensors"}),
    "awq": (awq, {}),
    "awq, with quant_config.json": (awq, {"own_file": True}),
    "nf4": (bitsandbytes, NF4),
    "nf4, quantized twice": (bitsandbytes, NF4 | {"bnb_4bit_use_double_quant": True}),
    "nf4, stored as bfloat16": (bitsandbytes, NF4 | {"bnb_4bit_quant_storage": "bfloat16"}),
    "fp4": (bitsandbytes, {"load_in_4bit": True}),
    "bitsandbytes, 8 bits": (bitsandbytes, {"load_in_8bit": True}),
    "compressed": (compressed, GROUPED),
    "compressed, asymmetric": (compressed, GROUPED | {"symmetric": False}),
    "compressed, 8 bits by channel": (compressed, {"num_bits": 8, "strategy": "channel"}),
    "compressed, unpacked": (compressed, {"layout": "naive-quantized", "strategy": "tensor", "symmetric": False}),
    "fp8": (float8, {"block": [128, 128]}),
}


@pytest.mark.parametrize("form", STORED)
def test_stored_formats(tmp_path, form):
    write, settings = STORED[form]
    checkpoint = write(smaller(llama(tmp_path)), **settings)
    assert_serves(tmp_path, checkpoint.model)
    # In 16 bits the activations are rounded too.
    [output] = LocalEngine(tmp_path, dtype="float16").generate(PROMPTS[2:], max_tokens=1, return_prompt_log_probs=True)
    assert (torch.tensor(output.prompt_logprobs) - tiny.scores(checkpoint.model, PROMPTS[2])).abs().mean() < 0.06


@pytest.mark.parametrize("form", ["gptq, act-order"])
def test_stored_formats_on_two_processes(tmp_path, form):
    write, settings = STORED[form]
    checkpoint = write(smaller(llama(tmp_path)), **settings)
    with LLM(tmp_path, num_shard=2, dtype="float32") as llm:
        assert_agree(llm.generate(PROMPTS, **FIELDS), expected_of(checkpoint.model))


@pytest.mark.parametrize("family", ["gpt2", "bloom", "gpt_bigcode"])
@pytest.mark.parametrize("form", ["gptq, act-order", "nf4"])
def test_fused_and_transposed_projections(tmp_path, family, form):
    write, settings = STORED[form]
    checkpoint = write(smaller(tiny.model(tmp_path, family, hidden_size=96, num_attention_heads=6)), **settings)
    assert_serves(tmp_path, checkpoint.model)


@pytest.mark.parametrize(("family", "activation"), [("gpt_bigcode", "act"), ("bloom", "gelu_impl")])
def test_awq_s_scaled_activations(tmp_path, family, activation):
    checkpoint = awq(
        smaller(tiny.model(tmp_path, family, hidden_size=128, num_attention_heads=4)), activation=activation
    )
    assert_serves(tmp_path, checkpoint.model)


@pytest.mark.parametrize("book", ["nf4", "fp4"])
@pytest.mark.parametrize("save", [tiny.llama, tiny.gpt2, FORMS["opt-350m"]])
def test_code_books_while_loading_are_bitsandbytes_own(tmp_path, save, book):
    checkpoint = bitsandbytes(save(tmp_path), save=False, load_in_4bit=True, bnb_4bit_quant_type=book)
    assert_serves(tmp_path, checkpoint.model, quantize=f"bitsandbytes-{book}")


@pytest.mark.parametrize("scheme", [INT8, INT4], ids=["int8", "int4"])
@pytest.mark.parametrize("family", ["llama", "gpt2", "bloom", "gemma2", "t5", "mamba", "starcoder2"])
def test_integers_while_loading(tmp_path, monkeypatch, family, scheme):
    model = tiny.model(tmp_path, family).model
    weights = [(weight, scheme) for _, _, weight in projections(model, ("lm_head", "x_proj", "dt_proj"))]
    weights += [(table.weight.data, INT8) for table in {model.get_input_embeddings(), model.get_output_embeddings()}]
    for weight, own in {weight.data_ptr(): (weight, own) for weight, own in weights}.values():
        rounded = quantize(weight, range(len(weight)), range(weight.shape[1]), own).dequantized()
        assert 0 < (rounded - weight).std() / weight.std() < (0.008 if own == INT8 else 0.08)
        weight.copy_(rounded)
    if family == "starcoder2":  # transformers runs it, on one shard.
        use_fallback(monkeypatch, family)
        assert_agree(LocalEngine(tmp_path, quantize=scheme.name).generate(PROMPTS, **FIELDS), expected_of(model))
    else:
        assert_serves(tmp_path, model, quantize=scheme.name)


@pytest.mark.parametrize("flag", ["eetq", "bitsandbytes"])
def test_tgis_names_serve_a_legacy_falcon_in_int8(tmp_path, flag, caplog):
    checkpoint = FORMS["falcon 7B"](tmp_path)
    with caplog.at_level("INFO", "trireme"):
        engine = LocalEngine(tmp_path, quantize=flag)
    assert "quantized while loading to int8" in caplog.text
    [output] = engine.generate(PROMPTS[2:], max_tokens=1, return_prompt_log_probs=True)
    assert 0 < (torch.tensor(output.prompt_logprobs) - tiny.scores(checkpoint.model, PROMPTS[2])).abs().mean() < 0.05


@pytest.mark.parametrize("scheme", ["int8", "int4", "bitsandbytes-nf4"])
def test_the_same_bits_under_any_load(llama, scheme):
    flags = {"quantize": scheme, "dtype": "bfloat16"}
    together = LocalEngine(llama.folder, **flags).generate(PROMPTS * 4, **FIELDS)
    tight = LocalEngine(llama.folder, max_batch_prefill_tokens=7, **flags)
    assert together == [tight.generate([prompt], **FIELDS)[0] for prompt in PROMPTS] * 4
