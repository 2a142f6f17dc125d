"""LoRA adapters, against PEFT, in float32."""

import pytest

from tests.support import quantized, tiny
from tests.support.adapters import adapt
from tests.support.engine import FIELDS, PROMPTS, LocalEngine, assert_agree, assert_serves, expected_of
from tests.support.fallback import use_fallback
from tests.support.forms import FORMS, family
from trireme import LLM

BASES = {
    "llama": tiny.llama,
    "gpt2": tiny.gpt2,
    "bloom": family("bloom"),
    "falcon": family("falcon", new_decoder_architecture=True, num_kv_heads=2),
    "t5": FORMS["flan"],
}
OTHER_BASES = {
    "tied llama": lambda folder: tiny.llama(folder, tie_word_embeddings=True),
    **{name: family(name) for name in ("phi3", "gemma2", "gpt_neox", "opt", "qwen3", "mamba")},
    "tied t5": family("t5"),
}
EMBEDDED = {"target_modules": ["embed_tokens", "q_proj", "lm_head"]}
UNSAVED = {"saving": {"save_embedding_layers": False}}
OPTIONS = {
    "rslora": ("llama", {"use_rslora": True}),
    "patterns": (
        "llama",
        {"rank_pattern": {"k_proj": 2, r"^model\.layers\.1\.mlp.*": 7}, "alpha_pattern": {"v_proj": 20}},
    ),
    "some layers": ("llama", {"target_modules": ["up_proj"], "layers_to_transform": [1]}),
    "a regular expression": ("llama", {"target_modules": r".*\.[qo]_proj", "exclude_modules": ["0.self_attn.o_proj"]}),
    "dora": ("llama", {"use_dora": True}),
    "dora on Conv1D": ("gpt2", {"use_dora": True}),
    "dora on interleaved heads": ("bloom", {"use_dora": True}),
    "dora on the vocabulary": ("llama", {"use_dora": True, **EMBEDDED, **UNSAVED}),
    "all biases": ("gpt2", {"bias": "all"}),
    "its layers' biases": ("bloom", {"bias": "lora_only", "target_modules": ["dense", "query_key_value"]}),
    "lora_bias": ("gpt2", {"lora_bias": True}),
    "the vocabulary": ("llama", EMBEDDED),
    "a tied embedding alone": ("tied llama", {"target_modules": ["embed_tokens"]}),
    "a tied head alone": ("tied llama", {"target_modules": ["lm_head"], **UNSAVED}),
    "a tie that is kept": ("tied llama", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "positions": ("gpt2", {"target_modules": ["wpe", "wte"]}),
    "a scaled embedding": ("gemma2", {"target_modules": ["embed_tokens"], "modules_to_save": ["input_layernorm"]}),
    "T5's two embeddings": ("tied t5", {"target_modules": ["embed_tokens", "q"]}),
    "saved modules": ("llama", {"target_modules": ["q_proj"], "modules_to_save": ["lm_head", "norm", "k_proj", "mlp"]}),
    "a saved tied head": ("tied llama", {"modules_to_save": ["lm_head"]}),
    "a saved tied embedding": ("tied llama", {"modules_to_save": ["embed_tokens"]}),
    "a saved tie": ("tied llama", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "phi3": ("phi3", {}),
    "gpt_neox": ("gpt_neox", {}),
    "opt": ("opt", {}),
    "mamba": ("mamba", {"target_modules": ["in_proj", "x_proj", "embeddings"]}),
}
GROWN = {
    "saved copies": ("llama", {"modules_to_save": ["embed_tokens", "lm_head"]}),
    "only resized": ("tied llama", {}),
    "adapted": ("llama", EMBEDDED),
    "one copy of a tie": ("tied llama", {"modules_to_save": ["embed_tokens"]}),
    "t5": ("tied t5", {}),
}


def base_of(name, tmp_path):
    return (BASES | OTHER_BASES)[name](tmp_path / "base")


@pytest.mark.parametrize("name", BASES)
def test_each_family_in_both_forms_on_one_shard_and_two(tmp_path, name):
    base = base_of(name, tmp_path)
    new, old = adapt(base, tmp_path / "new"), adapt(base, tmp_path / "old", saving={"safe_serialization": False})
    assert (old.folder / "adapter_model.bin").exists()
    assert expected_of(new.model) != expected_of(base.model)
    assert_serves(new.folder, new.model)
    assert_serves(old.folder, old.model)


def test_an_adapter_on_two_processes(llama, tmp_path):
    adapter = adapt(llama, tmp_path, saving={"safe_serialization": False})
    with LLM(tmp_path, num_shard=2) as llm:
        assert_agree(llm.generate(PROMPTS, **FIELDS), expected_of(adapter.model))


@pytest.mark.parametrize("option", OPTIONS)
def test_options_merged_and_beside_the_base(tmp_path, option):
    name, settings = OPTIONS[option]
    base = base_of(name, tmp_path)
    adapter = adapt(base, tmp_path / "adapter", **settings)
    expected = assert_serves(adapter.folder, adapter.model) + expected_of(base.model)
    for kernels, shards in (("auto", 1), ("auto", 2), ("reference", 1)):
        engine = LocalEngine(base.folder, lora_adapters={"a": adapter.folder}, kernels=kernels, num_shard=shards)
        outputs = engine.generate(PROMPTS * 2, each=[{"adapter_id": "a"}] * 3 + [{}] * 3, **FIELDS)
        assert_agree(outputs, expected)


@pytest.mark.parametrize("how", GROWN)
def test_a_grown_vocabulary(tmp_path, how):
    name, settings = GROWN[how]
    adapter = adapt(base_of(name, tmp_path), tmp_path / "adapter", vocabulary=340, **settings)
    assert_serves(adapter.folder, adapter.model)
    [output] = LocalEngine(adapter.folder).generate([[339, 335, 4]], **FIELDS)
    assert_agree([output], [tiny.greedy(adapter.model, [339, 335, 4], 12, eos_token_id=None)])


@pytest.mark.parametrize("name", ["llama", "t5", "gptq"])
@pytest.mark.parametrize("shards", [1, 2])
def test_three_adapters_and_the_base_share_a_batch(tmp_path, name, shards):
    if name == "gptq":
        base = quantized.gptq(quantized.smaller(quantized.llama(tmp_path / "base")), desc_act=True)
    else:
        base = base_of(name, tmp_path)
    settings = {"a": {}, "b": {"r": 9, "use_dora": True}, "c": {"modules_to_save": ["lm_head"]}}
    models = {id: adapt(base, tmp_path / id, seed=ord(id), **own).model for id, own in settings.items()}
    models[""] = base.model
    flags = {"lora_adapters": ",".join(f"{id}={tmp_path / id}" for id in settings), "dtype": "float32"}
    engine = LocalEngine(base.folder, num_shard=shards, **flags)
    each = [{"adapter_id": id} for _ in PROMPTS for id in models]
    together = engine.generate([prompt for prompt in PROMPTS for _ in models], each=each, **FIELDS)
    assert max(map(len, engine.steps)) == 12
    for number, (id, model) in enumerate(models.items()):
        assert_agree(together[number::4], expected_of(model))
        alone = [engine.generate([prompt], adapter_id=id, **FIELDS)[0] for prompt in PROMPTS]
        assert together[number::4] == alone, "its neighbours changed its bits"
    if name == "llama":
        [scored] = engine.generate(PROMPTS[1:2], adapter_id="c", max_tokens=1, return_prompt_log_probs=True)
        assert scored.prompt_logprobs == pytest.approx(tiny.scores(models["c"], PROMPTS[1]).tolist(), abs=5e-4)


@pytest.mark.parametrize("stored", [False, True], ids=["quantized while loading", "stored"])
@pytest.mark.parametrize("settings", [{}, {"use_dora": True, "modules_to_save": ["lm_head"]}], ids=["plain", "dora"])
def test_qlora_stays_unmerged_over_nf4(tmp_path, stored, settings):
    base = quantized.smaller(quantized.llama(tmp_path / "base"))
    quantized.bitsandbytes(base, save=stored, load_in_4bit=True, bnb_4bit_quant_type="nf4")
    adapter = adapt(base, tmp_path / "adapter", **settings)
    assert_serves(adapter.folder, adapter.model, quantize=None if stored else "bitsandbytes-nf4")


def test_an_adapter_that_also_wraps_gemma_3_s_vision_tower(tmp_path):
    adapter = adapt(FORMS["multimodal gemma3"](tmp_path / "base"), tmp_path / "adapter", target_modules=["q_proj"])
    assert_serves(adapter.folder, adapter.model)


@pytest.mark.parametrize("quantize", [None, "bitsandbytes-nf4"])
def test_a_model_that_transformers_runs(tmp_path, monkeypatch, quantize):
    use_fallback(monkeypatch, "phi")
    base = tiny.model(tmp_path / "base", "phi", hidden_size=96)
    if quantize:
        quantized.bitsandbytes(base, save=False, load_in_4bit=True, bnb_4bit_quant_type="nf4")
    adapter = adapt(base, tmp_path / "adapter", vocabulary=340, bias="all", modules_to_save=["final_layernorm"])
    assert_agree(LocalEngine(adapter.folder, quantize=quantize).generate(PROMPTS, **FIELDS), expected_of(adapter.model))
