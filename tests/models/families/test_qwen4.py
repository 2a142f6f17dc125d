"""Qwen4, with its sparse attention, its residual streams and its n-grams, against transformers."""

import shutil

import pytest
import torch

from tests.support import tiny
from tests.support.adapters import adapt
from tests.support.engine import FIELDS, PROMPTS, LocalEngine, assert_agree, assert_serves, expected_of
from tests.support.native import assert_agrees, assert_keeps_every_promise, assert_same_bits
from tests.support.quantized import float8, projections
from tests.support.wrappers import rewritten, wrapper
from trireme import LoadError
from trireme.checkpoint.quantized.rounding import quantize
from trireme.checkpoint.quantized.settings import INT8

NGRAMS = "layers.0.ple.ple_embedding."
TABLE = f"model.{NGRAMS}ngram_embedding"
# Groups of three straddle the cache's blocks.
OTHER_SETTINGS = {"indexer_compress_ratio": 3, "indexer_budget": 9, "indexer_head_dim": 12}
OTHER_SETTINGS |= {"hc_count": 2, "output_gate_type": "sigmoid"}
OTHER_SETTINGS |= {"ngram_size": 4, "ple_embed_dim": 30, "ple_conv_kernel_size": 2, "ple_layer_ids": [1, 3]}
OTHER_SETTINGS |= {"norm_topk_prob": False, "attention_bias": True, "tie_word_embeddings": True, "seed": 5}
OTHER_SETTINGS |= {"rope_parameters": {"rope_type": "yarn", "factor": 2.0, "partial_rotary_factor": 0.5}}


def small(folder, **settings):
    """One layer of each kind."""
    return tiny.model(folder, "qwen4_moe_text", **{"num_hidden_layers": 2} | settings)


def test_as_published_with_its_tower_its_drafting_layer_and_its_table_in_shards(tmp_path, monkeypatch):
    checkpoint = wrapper(tmp_path, "qwen4_moe")

    def published(tensors):
        table = f"model.language_model.{NGRAMS}ngram_embedding"
        shards = enumerate(tensors.pop(f"{table}.weight").chunk(12))
        tensors |= {f"{table}.shard_{number}.weight": shard for number, shard in shards}
        return tensors | {"mtp.fc.weight": torch.zeros(72, 144)}

    assert_keeps_every_promise(checkpoint.resave(published), monkeypatch)


@pytest.mark.parametrize("family", ["qwen4", "qwen4_exp"])
def test_its_relatives_as_transformers_saves_them(tmp_path, family):
    assert_agrees(wrapper(tmp_path, family, num_hidden_layers=2))


def test_other_settings_and_older_spellings(tmp_path, monkeypatch):
    checkpoint = tiny.model(tmp_path, "qwen4_exp_text", **OTHER_SETTINGS)
    assert_agrees(checkpoint.edit(layer_types=["linear_attention", "full_attention", "linear_attention"]), shards=())
    assert_same_bits(tmp_path, monkeypatch)


def test_the_tests_budget_drops_keys(tmp_path):
    checkpoint = small(tmp_path).edit(indexer_budget=256)
    with pytest.raises(AssertionError):
        assert_agrees(checkpoint, shards=())


def test_ngrams_end_at_the_first_eos_and_are_hashed_with_the_stored_integers(tmp_path):
    checkpoint = small(tmp_path, eos_token_id=[7, 9])
    ngrams = checkpoint.model.model.get_submodule(NGRAMS[:-1])
    ngrams.layer_multipliers *= 1001  # Some products now overflow.
    ngrams.ngram_heads_vocab_sizes -= 3
    ngrams.ngram_heads_offsets += 2
    checkpoint.resave()
    prompt = [7, 20, 21, 7, 22, 7, 7, 23, 24, 9, 25, 0, 26, 27]
    expected = tiny.scores(checkpoint.model, prompt).tolist()
    for kernels in ("auto", "reference"):
        engine = LocalEngine(tmp_path, kernels=kernels, max_batch_prefill_tokens=4)
        [output] = engine.generate([prompt], max_tokens=1, return_prompt_log_probs=True)
        assert output.prompt_logprobs == pytest.approx(expected, abs=5e-4)


def test_a_lora_with_biases_merged_and_beside_the_base(tmp_path):
    base = tiny.model(tmp_path / "base", "qwen4_moe_text", num_hidden_layers=2)
    modules = ["index_qk_proj", "input_mix_weight_down", "input_mix_weight_up", "block_inject_weight"]
    modules += ["key_proj", "value_proj", "q_proj", "out_proj"]
    adapter = adapt(base, tmp_path / "adapter", target_modules=modules, lora_bias=True)
    adapted, unadapted = expected_of(adapter.model), expected_of(base.model)
    assert adapted != unadapted
    assert_agree(LocalEngine(adapter.folder).generate(PROMPTS, **FIELDS), adapted)
    engine = LocalEngine(base.folder, lora_adapters={"a": adapter.folder}, num_shard=2)
    assert_agree(engine.generate(PROMPTS * 2, each=[{"adapter_id": "a"}] * 3 + [{}] * 3, **FIELDS), adapted + unadapted)


def test_a_lora_of_the_ngrams_table_is_refused(tmp_path):
    adapter = adapt(small(tmp_path / "base"), tmp_path / "adapter", target_modules=["ngram_embedding"])
    with pytest.raises(LoadError, match="ngram_embedding, and that table cannot take a LoRA"):
        LocalEngine(adapter.folder)


def test_integers_while_loading_cover_the_table_and_spare_the_streams_gates(tmp_path):
    model = small(tmp_path).model
    spared = ("in_proj_a", "in_proj_b", "input_mix_weight_down", "input_mix_weight_up", "block_inject_weight")
    weights = [weight for _, _, weight in projections(model, (*spared, "shared_expert_gate"))]
    weights += [model.get_input_embeddings().weight.data, model.get_submodule(TABLE).weight.data]
    weights += [matrix for name, stack in model.named_parameters() if ".experts." in name for matrix in stack.data]
    for weight in weights:
        weight.copy_(quantize(weight, range(len(weight)), range(weight.shape[1]), INT8).dequantized())
    assert_serves(tmp_path, model, quantize="int8")


def test_fp8_with_one_scale_for_all_shards_of_the_table(tmp_path):
    checkpoint = float8(small(tmp_path), block=[128, 128])
    table = checkpoint.model.get_submodule(TABLE).weight.data
    scale = torch.tensor([0.003])
    codes = (table / scale).to(torch.float8_e4m3fn)
    table.copy_(codes.float() * scale)

    def with_table(tensors):
        del tensors[f"{TABLE}.weight"]
        shards = {f"{TABLE}.shard_{number}.weight": shard.clone() for number, shard in enumerate(codes.chunk(3))}
        return tensors | shards | {f"{TABLE}.weight_scale": scale}

    assert_serves(rewritten(checkpoint, with_table).folder, checkpoint.model)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return small(tmp_path_factory.mktemp("qwen4"))


@pytest.fixture
def copy(saved, tmp_path):
    return tiny.Checkpoint(shutil.copytree(saved.folder, tmp_path / "copy"), saved.model)


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"indexer_kv_heads": 2}, "Set indexer_kv_heads to 1"),
        ({"indexer_budget": 10}, "10 tokens is no whole number of groups of 4"),
        ({"indexer_head_dim": 4}, "cannot turn 6 of the indexer's 4 dimensions"),
        ({"output_gate_type": "relu"}, "output_gate_type"),
        ({"ple_layer_ids": [0]}, "must be from 1 to 2"),
        ({"ple_embed_dim": 30}, "4 heads of n-grams cannot share 30 features"),
        ({"eos_token_id": None}, "Add the one that it was trained with"),
        ({"ngram_vocab_size_base": 500}, "shards of .* rows, but config.json calls for"),
    ],
)
def test_a_wrong_config_is_refused_with_its_cause(copy, wrong, message):
    with pytest.raises(LoadError, match=message):
        LocalEngine(copy.edit(**wrong).folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [(lambda offsets: offsets + 1000, "do not fit their table"), (torch.Tensor.float, "calls for I64")],
)
def test_wrong_integers_of_the_hash_are_refused(copy, change, message):
    name = f"model.{NGRAMS}ngram_heads_offsets"
    with pytest.raises(LoadError, match=message):
        LocalEngine(rewritten(copy, lambda tensors: tensors | {name: change(tensors[name])}).folder)


def test_a_table_that_is_only_partly_quantized_is_refused(copy):
    shard = f"{TABLE}.shard_1.weight"

    def quantized(tensors):
        return tensors | {shard: tensors[shard].to(torch.float8_e4m3fn), f"{shard}_scale": torch.ones(1)}

    with pytest.raises(LoadError, match="all floats or all FP8"):
        LocalEngine(rewritten(copy, quantized).edit(quantization_config={"quant_method": "fp8"}).folder)
