"""Multimodal models, given only text, against transformers."""

import json
import math

import pytest
import torch

from tests.support import tiny
from tests.support.adapters import adapt
from tests.support.engine import FIELDS, PROMPTS, LocalEngine, assert_agree, expected_of
from tests.support.native import assert_agrees, assert_keeps_every_promise
from tests.support.wrappers import LAYOUTS, in_layout, rewritten, wrapper
from trireme import LLM, LoadError
from trireme.checkpoint.config import Config, eos_token_ids
from trireme.config.options import ModelOptions
from trireme.models.families.registry import FAMILIES, NotNative, with_defaults
from trireme.preflight import verify
from trireme.preflight.check import check
from trireme.preflight.oracle import load_oracle
from trireme.preflight.setup import prepare

YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 16, "rope_theta": 900.0}
MINISTRAL3 = {"head_dim": 20, "rope_parameters": YARN | {"mscale": 1, "mscale_all_dim": 1, "llama_4_scaling_beta": 0.4}}
MROPE = {"rope_type": "default", "rope_theta": 900.0, "mrope_section": [2, 2, 2]}
QWEN3_VL = {"head_dim": 12, "rope_parameters": MROPE | {"mrope_interleaved": True}}
QWEN3_VL_MOE = QWEN3_VL | {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 36}
NAMED = {
    "mistral3": {"text_type": "ministral3", **MINISTRAL3},
    "gemma3": {"own": {"mm_tokens_per_image": 4}, "final_logit_softcapping": 2.0},
    "qwen3_vl": QWEN3_VL,
    "qwen3_vl_moe": QWEN3_VL_MOE | {"num_hidden_layers": 3, "mlp_only_layers": [1]},
    "llama4": {},
    "gemma4": tiny.GEMMA4_EXPERTS | {"use_bidirectional_attention": "vision"},
}
GLM4V = {"rope_parameters": MROPE | {"mrope_section": [1, 1, 1], "partial_rotary_factor": 0.5}}
PLAIN = """llava vipllava internvl got_ocr2 llava_next_video llava_onevision video_llava
llava_onevision1_5 idefics2 idefics3 smolvlm deepseek_vl deepseek_vl_hybrid janus video_llama_3 ovis2 lighton_ocr
fuyu exaone4_5 qwen2_audio moss_transcribe_diarize voxtral gemma4_unified"""
OTHERS = {
    "mistral3": {"own": {"tie_word_embeddings": False}, "head_dim": 20, "sliding_window": 9},
    "qwen2_vl": {"rope_parameters": MROPE},
    "qwen2_5_vl": {"rope_parameters": MROPE, "use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1},
    "aya_vision": {"logit_scale": 0.5},
    "cohere2_vision": {"logit_scale": 0.5},
    "llava_next": {"text_type": "granite", "logits_scaling": 2.0, "embedding_multiplier": 3.0},
    "granite_speech": {"logits_scaling": 2.0, "own": {"has_lora_adapter": False}},
    "hyperclovax_vision_v2": {"logits_scaling": 2.0},
    "cohere_compass": {"logit_scale": 0.5, "rope_parameters": {"full_attention": MROPE}},
    "aria": {"moe_num_experts": 3},
    "glm4v": GLM4V,
    "glm46v": GLM4V,
    "glm_ocr": GLM4V,
    "glm4v_moe": GLM4V | {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 37},
    **{family: {} for family in PLAIN.split()},
}


def report(folder, **flags):
    return check(prepare(ModelOptions.parse({"model_id": folder, **flags})))


def text_config(checkpoint, drop=(), **values):
    text = json.loads((checkpoint.folder / "config.json").read_text())["text_config"] | values
    return {key: value for key, value in text.items() if key not in drop}


@pytest.mark.parametrize("family", NAMED)
def test_every_promise_and_both_layouts(tmp_path, monkeypatch, family):
    checkpoint = wrapper(tmp_path, family, **NAMED[family])
    assert_keeps_every_promise(checkpoint, monkeypatch)
    saved = LocalEngine(tmp_path).generate(PROMPTS, **FIELDS)
    for layout in LAYOUTS:
        assert LocalEngine(in_layout(checkpoint, layout).folder).generate(PROMPTS, **FIELDS) == saved


@pytest.mark.parametrize("family", OTHERS)
def test_the_others_score_a_prompt_as_transformers_does(tmp_path, family):
    checkpoint = wrapper(tmp_path, family, **OTHERS[family])
    [output] = LocalEngine(tmp_path).generate(PROMPTS[1:2], max_tokens=1, return_prompt_log_probs=True)
    assert output.prompt_logprobs == pytest.approx(tiny.scores(checkpoint.model, PROMPTS[1]).tolist(), abs=5e-4)
    assert (report(tmp_path).family, report(tmp_path).served_by) == (family, "trireme")


def test_gemma_3_as_published_leaves_most_of_its_text_config_to_defaults(tmp_path):
    ropes = {"full_attention": {"rope_type": "linear", "factor": 8.0}, "sliding_attention": {"rope_type": "default"}}
    sizes = {"hidden_size": 24, "intermediate_size": 19, "num_hidden_layers": 6, "sliding_window": 9}
    sizes["vocab_size"] = tiny.VOCABULARY
    defaults = {"head_dim": 256, "num_attention_heads": 8, "num_key_value_heads": 4, "sliding_window_pattern": 6}
    checkpoint = wrapper(tmp_path, "gemma3", **NAMED["gemma3"], **sizes, **defaults, rope_parameters=ropes)
    published = sizes | {"model_type": "gemma3_text", "rope_scaling": ropes["full_attention"]}
    assert_agrees(checkpoint.edit(drop=["tie_word_embeddings"], text_config=published), shards=(), max_total_tokens=128)


def test_qwen2_vl_as_published_has_no_text_config(tmp_path):
    checkpoint = wrapper(tmp_path, "qwen2_vl", own={"tie_word_embeddings": True}, rope_parameters=MROPE)
    flat = text_config(checkpoint, drop=["model_type", "rope_parameters", "layer_types"], rope_theta=900.0)
    checkpoint.edit(drop=["text_config"], **flat, rope_scaling={"type": "mrope", "mrope_section": [2, 2, 2]})
    assert_agrees(checkpoint, shards=())


@pytest.mark.parametrize("transposed", [False, True])
def test_qwen3_vl_moe_with_old_keys_and_a_square_stack_of_experts(tmp_path, transposed):
    """It is published transposed."""
    checkpoint = wrapper(tmp_path, "qwen3_vl_moe", **QWEN3_VL_MOE)
    checkpoint.resave(
        lambda tensors: {n: t.mT.contiguous() if transposed and "experts" in n else t for n, t in tensors.items()}
    )
    old = {"rope_theta": 900, "rope_scaling": {"rope_type": "default", "mrope_section": [2, 2, 2]}, "num_experts": 7}
    text = text_config(checkpoint, drop=["rope_parameters", "num_local_experts"], **old)
    assert_agrees(checkpoint.edit(text_config=text), shards=())


def test_a_head_that_only_the_text_config_ties(tmp_path):
    checkpoint = wrapper(tmp_path, "qwen3_vl", own={"tie_word_embeddings": True}, **QWEN3_VL)
    checkpoint.edit(drop=["tie_word_embeddings"], text_config=text_config(checkpoint, drop=["tie_word_embeddings"]))
    with pytest.raises(LoadError, match="does not tie the head"):
        report(tmp_path)
    assert_agrees(checkpoint.edit(text_config=text_config(checkpoint, tie_word_embeddings=True)), shards=())


def test_towers_decide_neither_dtype_nor_memory(tmp_path):
    checkpoint = wrapper(tmp_path, "qwen3_vl", **QWEN3_VL)
    tower = {f"model.visual.blocks.{number}.fc.weight": torch.ones(64, 64) for number in range(1, 40)}
    rewritten(checkpoint, lambda tensors: {name: tensor.bfloat16() for name, tensor in tensors.items()} | tower)
    text = [tensor for name, tensor in checkpoint.model.state_dict().items() if "visual" not in name]
    matrices = sum(2 * math.prod(tensor.shape) for tensor in text if tensor.dim() == 2)
    for shards in (1, 3):
        found = report(tmp_path, num_shard=shards)
        assert found.dtype == "bfloat16"
        assert found.memory.weights == pytest.approx(matrices / shards, rel=0.03)
        assert any("visual" in note and "only text is served" in note for note in found.notes)


def test_a_tensor_outside_the_towers_is_still_refused(tmp_path):
    rewritten(wrapper(tmp_path, "qwen3_vl", **QWEN3_VL), lambda tensors: tensors | {"model.visuals.w": torch.ones(2)})
    with pytest.raises(LoadError, match=r"does not use \(model.visuals.w\)"):
        report(tmp_path)


def test_a_text_model_that_is_not_native_is_named(tmp_path):
    config = Config({"model_type": "mistral3", "text_config": {"model_type": "apertus"}}, tmp_path)
    with pytest.raises(NotNative, match="its text model, apertus"):
        FAMILIES["mistral3"].read(with_defaults(config, "mistral3"))


def test_the_text_config_s_eos_counts_only_if_there_is_no_other(tmp_path):
    (tmp_path / "config.json").write_text('{"text_config": {"eos_token_id": 2}}')
    assert eos_token_ids(tmp_path) == {2}
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [5, 6]}')
    assert eos_token_ids(tmp_path) == {5, 6}


def test_an_adapter_trained_on_a_wrapper_agrees_with_peft_and_verifies(tmp_path):
    base = wrapper(tmp_path / "base", "mistral3", **NAMED["mistral3"])
    adapter = adapt(base, tmp_path / "adapter")
    named = LocalEngine(base.folder, lora_adapters=f"own={adapter.folder}", num_shard=2)
    assert_agree(named.generate(PROMPTS, **FIELDS, adapter_id="own"), expected_of(adapter.model))
    _, [result] = verify.compare(LLM, ModelOptions.parse({"model_id": adapter.folder}), verify.PROMPTS[:1], 6)
    assert result.passed and result.error < 5e-4


def test_verify_s_oracle_loads_a_wrapper_whose_towers_were_stripped(tmp_path):
    checkpoint = wrapper(tmp_path, "qwen3_vl_moe", **QWEN3_VL_MOE | {"moe_intermediate_size": 37})
    rewritten(checkpoint, lambda tensors: {name: tensor for name, tensor in tensors.items() if "visual" not in name})
    oracle = load_oracle(prepare(ModelOptions.parse({"model_id": tmp_path})), "float32")
    torch.testing.assert_close(tiny.scores(oracle, PROMPTS[1]), tiny.scores(checkpoint.model, PROMPTS[1]))
