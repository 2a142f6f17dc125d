"""GGUF files, written by the gguf library. Its dequantization and transformers' models are the oracles."""

import json
import re
import shutil
import subprocess
import sys

import gguf
import numpy as np
import pytest
import torch

from tests.support import gguf_files, tiny
from tests.support.adapters import adapt
from tests.support.engine import FIELDS, PROMPTS, LocalEngine, assert_agree, assert_serves, expected_of
from trireme.checkpoint.gguf.blocks import decode_rows
from trireme.checkpoint.gguf.choose import choose, models_among
from trireme.checkpoint.gguf.types import BLOCK_TYPES, TYPE_NAMES
from trireme.config.errors import LoadError
from trireme.config.options import ModelOptions
from trireme.preflight.check import check, fetch
from trireme.preflight.oracle import load_oracle
from trireme.preflight.setup import prepare

WIDE = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "num_key_value_heads": 2}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONGROPE = {
    "rope_type": "longrope",
    "partial_rotary_factor": 0.5,
    "short_factor": [1.0, 1.5, 2.0],
    "long_factor": [2.0, 4.0, 8.0],
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
GEMMA = {"query_pre_attn_scalar": 20}
EXPERTS = {"num_experts_per_tok": 2}
GROUPED = EXPERTS | {"n_routed_experts": 8, "n_group": 2, "topk_group": 1, "moe_intermediate_size": 64}
GROUPED |= {"first_k_dense_replace": 1, "n_shared_experts": 2, "routed_scaling_factor": 2.5, "hidden_size": 96}
# GGUF's architecture, transformers' family, and its settings.
MODELS = {
    "llama": ("llama", "llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 20}),
    "llama 3": ("llama", "llama", {"rope_parameters": LLAMA3 | {"original_max_position_embeddings": 8192}}),
    "other rope factors": ("llama", "llama", {"rope_parameters": LLAMA3 | {"original_max_position_embeddings": 64}}),
    "mistral": ("llama", "mistral", {"sliding_window": None}),
    "mixtral": ("llama", "mixtral", {"num_local_experts": 5, **EXPERTS}),
    "smollm3": ("smollm3", "smollm3", {"num_hidden_layers": 4}),
    "ministral3": (
        "mistral3",
        "ministral3",
        {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.5}, "head_dim": 20},
    ),
    "qwen2": ("qwen2", "qwen2", {"rope_parameters": YARN}),
    "qwen3": ("qwen3", "qwen3", {"tie_word_embeddings": True}),
    "qwen3moe": (
        "qwen3moe",
        "qwen3_moe",
        {"num_experts": 5, "moe_intermediate_size": 40, "norm_topk_prob": True, **EXPERTS},
    ),
    "qwen2moe": (
        "qwen2moe",
        "qwen2_moe",
        {"num_experts": 5, "moe_intermediate_size": 40, "shared_expert_intermediate_size": 50, **EXPERTS},
    ),
    "phi3": (
        "phi3",
        "phi3",
        {"rope_parameters": LONGROPE, "original_max_position_embeddings": 64, "sliding_window": 30},
    ),
    "llama4": (
        "llama4",
        "llama4_text",
        {"num_hidden_layers": 4, "head_dim": 20, "num_local_experts": 3, "interleave_moe_layer_step": 2}
        # As released, since a GGUF file does not hold these.
        | {"attention_chunk_size": 8192, "no_rope_layer_interval": 4, "floor_scale": 8192, "attn_scale": 0.1},
    ),
    "minimax": ("minimax-m2", "minimax_m2", {"head_dim": 20, "rotary_dim": 10, "num_local_experts": 5, **EXPERTS}),
    "gemma": ("gemma", "gemma", {}),
    "gemma2": ("gemma2", "gemma2", GEMMA),
    "gemma3": (
        "gemma3",
        "gemma3_text",
        GEMMA
        | {"num_hidden_layers": 6, "sliding_window_pattern": 6, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    ),
}


def report(model_id, **flags):
    return check(prepare(ModelOptions.parse({"model_id": model_id, **flags})))


def served(model_id, **flags):
    return LocalEngine(model_id, dtype="float32", **flags).generate(PROMPTS, **FIELDS)


@pytest.fixture(scope="module")
def q8(tmp_path_factory):
    """A Llama whose `.folder` and `.model` have the weights of its `.file`."""
    checkpoint = tiny.llama(tmp_path_factory.mktemp("q8"), intermediate_size=160)
    checkpoint.file = gguf_files.convert(
        checkpoint.model, tmp_path_factory.mktemp("gguf") / "m-Q8_0.gguf", types="Q8_0"
    )
    checkpoint.expected = expected_of(checkpoint.model)
    return checkpoint


def test_types_have_the_library_s_numbers_and_sizes():
    assert {kind.value: kind.name for kind in gguf.GGMLQuantizationType} == TYPE_NAMES
    for name, block in BLOCK_TYPES.items():
        assert (block.size, block.nbytes) == gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]


@pytest.mark.parametrize("kind", BLOCK_TYPES)
def test_each_type_has_the_library_s_values(kind):
    weights = np.random.default_rng(0).normal(size=(7, 768)).astype(np.float32)
    weights[0, :64], weights[1, :64] = 0, 3  # Blocks whose scale is zero.
    stored = gguf_files.quantized(weights, kind)
    codes = decode_rows(kind, torch.tensor(stored))
    assert codes.values.max() < 2**codes.bits or codes.bits == 8
    assert np.array_equal(codes.dequantized(), gguf.dequantize(stored, gguf.GGMLQuantizationType[kind]))


def test_a_file_that_mixes_every_type_is_served(tmp_path):
    model = tiny.llama(tmp_path, **WIDE).model
    kinds = iter(["Q6_K", "F16", "BF16", *BLOCK_TYPES])
    file = gguf_files.convert(model, tmp_path / "m.gguf", types=lambda _: next(kinds))
    assert not list(kinds)
    assert_serves(file, model)


@pytest.mark.parametrize("kind", ["Q8_0", "Q5_0", "Q4_K", "Q6_K"])
def test_weights_take_about_their_stored_size(tmp_path, kind):
    file = gguf_files.convert(tiny.llama(tmp_path, **WIDE).model, tmp_path / "m.gguf", types=kind)
    answer = report(file)
    assert answer.memory.weights == pytest.approx(file.stat().st_size, rel=0.1)
    assert answer.dtype == "bfloat16" and f"stored in GGUF's {kind}" in answer.notes


@pytest.mark.parametrize("name", MODELS)
def test_each_architecture_gives_transformers_tokens(tmp_path, name):
    architecture, family, settings = MODELS[name]
    model = tiny.model(tmp_path, family, **settings).model
    file = gguf_files.convert(model, tmp_path / "m.gguf", architecture)
    assert_agree(served(file), expected_of(model))
    if name == "llama 3":  # Not the longrope that stands for any factors.
        assert prepare(ModelOptions(str(file))).spec.blocks[0].mixer.rope.kind == "llama3"


def test_gemma_4_is_served_with_its_sizes_by_layer(tmp_path):
    settings = tiny.GEMMA4_EXPERTS | {"hidden_size": 96, "hidden_size_per_layer_input": 32}
    model = tiny.model(tmp_path, "gemma4_text", **settings).model
    keys = gguf.Keys
    metadata = {
        keys.Attention.SLIDING_WINDOW_PATTERN: [True, False, True, True, False],
        keys.Attention.HEAD_COUNT_KV: [3, 1, 3, 3, 1],
        keys.LLM.FEED_FORWARD_LENGTH: [99, 99, 99, 198, 198],
        keys.Attention.KEY_LENGTH: 24,
        keys.Attention.KEY_LENGTH_SWA: 12,
        keys.Rope.DIMENSION_COUNT: 24,
        keys.Attention.SHARED_KV_LAYERS: 2,
        keys.LLM.EMBD_LENGTH_PER_LAYER_INP: 32,
    }

    def types(name):
        return "F32" if re.search("down|attn_output", name) else "Q8_0"

    file = gguf_files.convert(model, tmp_path / "m.gguf", "gemma4", types, metadata)
    assert_agree(served(file), expected_of(model))


def test_gpt_oss_is_served_with_its_experts_in_mxfp4(tmp_path):
    sizes = {"hidden_size": 96, "intermediate_size": 96, "head_dim": 20, "num_local_experts": 5, "sliding_window": 9}
    model = tiny.model(tmp_path, "gpt_oss", **sizes, **EXPERTS).model
    file = gguf_files.convert(model, tmp_path / "m.gguf", "gpt-oss", lambda name: "MXFP4" if "exps" in name else "F32")
    assert_agree(served(file, num_shard=2), expected_of(model))


def test_glm_is_served_without_its_layer_that_drafts_tokens(tmp_path):
    model = tiny.model(tmp_path, "glm4_moe", use_qk_norm=True, attention_bias=True, head_dim=20, **GROUPED).model
    file = gguf_files.convert(
        model,
        tmp_path / "m.gguf",
        "glm4moe",
        lambda name: "Q5_1" if "exps" in name else "F32",
        metadata={"{arch}.block_count": 3, "{arch}.nextn_predict_layers": 1},
        change=replacing("blk.2.nextn.enorm.weight", np.float32([0]), "F32"),
    )
    assert_agree(served(file), expected_of(model))


@pytest.mark.parametrize(
    ("family", "settings", "expansions"),
    [
        ("deepseek_v3", {"q_lora_rank": 32, "norm_topk_prob": True}, "Q8_0"),
        ("deepseek_v2", {"q_lora_rank": None, "topk_method": "group_limited_greedy"}, "F32"),
    ],
)
def test_deepseek_is_served_with_its_keys_and_values_expansions_joined(tmp_path, family, settings, expansions):
    sizes = {"kv_lora_rank": 64, "qk_nope_head_dim": 32, "qk_rope_head_dim": 8, "v_head_dim": 12}
    rope = YARN | {"mscale": 0.7, "mscale_all_dim": 0.7}
    model = tiny.model(
        tmp_path, family, num_key_value_heads=6, rope_parameters=rope, **sizes, **GROUPED, **settings
    ).model
    file = gguf_files.convert(
        model, tmp_path / "m.gguf", "deepseek2", lambda name: expansions if "_b." in name else "F32"
    )
    assert_agree(served(file), expected_of(model))


def test_a_folder_a_type_in_it_and_any_part_of_a_split_model(q8, tmp_path):
    first = gguf_files.convert(q8.model, tmp_path / "m-Q8_0.gguf", types="Q8_0", split_max_tensors=8)
    last = tmp_path / "m-Q8_0-00003-of-00003.gguf"
    (tmp_path / "mmproj-F16.gguf").write_bytes(b"")
    assert_agree(served(tmp_path, num_shard=3), q8.expected)
    (tmp_path / "m-Q4_K_M.gguf").write_bytes(b"")
    for model_id in (f"{tmp_path}:q8_0", str(last)):
        assert prepare(ModelOptions(model_id)).bundle.base.name == str(first)
    with pytest.raises(LoadError, match=r"has 2 GGUF models.* It has: Q4_K_M, Q8_0\."):
        report(tmp_path)
    with pytest.raises(LoadError, match="a split GGUF file, so there is nothing to compare with"):
        load_oracle(prepare(ModelOptions(str(last))), "float32")
    last.unlink()
    with pytest.raises(LoadError, match=f"{last} does not exist"):
        report(first)
    with pytest.raises(LoadError, match="it is one of 3 files"):
        report(first.rename(tmp_path / "renamed.gguf"))


def test_a_file_is_known_by_its_first_bytes(q8, tmp_path):
    assert report(shutil.copy(q8.file, tmp_path / "sha256-0a1b")).memory.weights == report(q8.file).memory.weights
    with pytest.raises(LoadError, match=r"model\.safetensors is a file\. Give a checkpoint's folder"):
        report(q8.folder / "model.safetensors")


def test_mixtral_s_first_files_have_a_tensor_for_each_expert(tmp_path):
    def unstacked(tensors):
        for name, values, kind in tensors:
            if "_exps" in name:
                yield from ((name.replace("_exps", f".{number}"), own, kind) for number, own in enumerate(values))
            else:
                yield name, values, kind

    model = tiny.model(tmp_path, "mixtral", hidden_size=96, intermediate_size=64, num_local_experts=3).model
    file = gguf_files.convert(model, tmp_path / "m.gguf", types="Q8_0", change=lambda tensors: list(unstacked(tensors)))
    assert_agree(served(file), expected_of(model))


def test_other_weights_in_a_folder_are_preferred(q8, tmp_path):
    shutil.copytree(q8.folder, tmp_path, dirs_exist_ok=True)
    shutil.copy(q8.file, tmp_path)
    assert (report(tmp_path).dtype, report(f"{tmp_path}:Q8_0").dtype) == ("float32", "bfloat16")


def test_a_type_is_chosen_by_the_end_of_a_name():
    names = ["m.Q4_K.gguf", "m-Q4_K_M.gguf", "m-UD-Q4_K_XL.gguf", "m-IQ4_XS.gguf", "m-bf16.gguf", "m-f16.gguf"]
    split = [f"Q8_0/m-Q8_0-0000{number}-of-00002.gguf" for number in (1, 2)]
    models = models_among([*names, *split, "mmproj-f16.gguf", "a-Q6_K.gguf", "b-Q6_K.gguf", "README.md"])
    for selector, name in zip(["Q4_K", "q4_k_m", "Q4_K_XL", "m-IQ4_XS.gguf", "BF16", "F16"], names, strict=True):
        assert choose(models, selector, "org/m") == [name]
    assert choose(models, "Q8_0", "org/m") == split
    with pytest.raises(LoadError, match=r"2 GGUF models of type Q6_K. Choose one, as in org/m:a-Q6_K.gguf"):
        choose(models, "Q6_K", "org/m")
    with pytest.raises(LoadError, match=r"no GGUF models of type Q4_XS.* Q8_0, .*IQ4_XS, Q4_K_M, UD-Q4_K_XL, bf16"):
        choose(models, "Q4_XS", "org/m")


def test_a_changed_file_is_read_again(q8, tmp_path):
    for context in (200, 300):
        file = gguf_files.convert(q8.model, tmp_path / "m.gguf", metadata={"{arch}.context_length": context})
        assert report(file).max_total_tokens == context


def test_a_float_file_keeps_its_dtype_and_may_be_quantized(tmp_path):
    file = gguf_files.convert(tiny.llama(tmp_path).model, tmp_path / "m.gguf", types="F16")
    assert report(file).dtype == "float16"
    assert report(file, quantize="int8").memory.weights < 0.65 * report(file).memory.weights


def test_eos_ids_and_sampling_defaults_come_from_the_file(q8, tmp_path):
    tokens = gguf_files.byte_level_metadata(tiny.byte_level_tokenizer())["tokenizer.ggml.tokens"]
    metadata = {"tokenizer.ggml.tokens": ["<eos>", "<|im_end|>", *tokens[2:]], "tokenizer.ggml.eot_token_id": 7}
    metadata |= {"general.sampling.temp": 0.6, "general.sampling.top_k": 20}
    file = gguf_files.convert(q8.model, tmp_path / "m.gguf", metadata=metadata)
    setup = prepare(ModelOptions(str(file), generation_config="auto"))
    assert setup.bundle.eos_token_ids() == {0, 1, 7}
    assert setup.sampling_defaults.given() == {"temperature": 0.6, "top_k": 20}


def test_transformers_reads_the_same_weights_for_verify(q8):
    oracle = load_oracle(fetch(ModelOptions(str(q8.file))), "float32")
    torch.testing.assert_close(oracle.state_dict(), q8.model.state_dict(), rtol=0, atol=0)


def test_a_peft_adapter_is_served_on_it(tmp_path):
    base = tiny.llama(tmp_path / "base", intermediate_size=160)
    file = gguf_files.convert(base.model, tmp_path / "m.gguf", types="Q4_0")
    base.resave()
    adapter = adapt(base, tmp_path / "adapter")
    assert_agree(served(adapter.folder, base_model=file, num_shard=2), expected_of(adapter.model))


def test_check_imports_no_torch(q8):
    code = "import sys; from trireme.cli.main import main\ntry: main()\nfinally: assert 'torch' not in sys.modules"
    result = subprocess.run([sys.executable, "-c", code, "check", "--json", "--model-id", q8.file], capture_output=True)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["family"] == "llama"


def replacing(name, *tensor):
    return lambda tensors: [each for each in tensors if each[0] != name] + [(name, *tensor)] * bool(tensor)


UP = "blk.1.ffn_up.weight"
REFUSALS = {
    rf"{UP} in .* is of type IQ2_XS, .* such as Q4_K_M": {"change": replacing(UP, np.uint8([[0] * 74]), "IQ2_XS")},
    r"layers.1.mlp.up_proj.weight .* Q8_0 \[1, 32\], .* \[160, 96\]": {
        "change": replacing(UP, np.uint8([[0] * 34]), "Q8_0")
    },
    "no tensor layers.1.mlp.up_proj.weight, which its GGUF metadata .* Convert the model again": {
        "change": replacing(UP)
    },
    r"does not use \(blk.0.ssm_a\)": {"change": replacing("blk.0.ssm_a", np.float32([0]), "F32")},
    "architecture rwkv7 is not supported. These are: llama,": {"metadata": {"general.architecture": "rwkv7"}},
    "a LoRA adapter in llama.cpp's format": {"metadata": {"general.type": "adapter"}},
    "llama.block_count is missing": {"metadata": {"{arch}.block_count": None}},
    "llama.attention.head_count_kv cannot be": {"metadata": {"{arch}.attention.head_count_kv": [2, 3]}},
    "llama.rope.dimension_count is not a head's size": {"metadata": {"{arch}.rope.dimension_count": 8}},
    "llama.rope.scaling.type longrope is not supported": {"metadata": {"{arch}.rope.scaling.type": "longrope"}},
    "lacks the last of its 2000000000 layers": {"metadata": {"{arch}.block_count": 2_000_000_000}},
    "not causal": {"metadata": {"{arch}.attention.causal": False}},
    "tokenizer is damaged": {"metadata": {"tokenizer.ggml.merges": ["no such"]}},
}


@pytest.mark.parametrize("message", REFUSALS)
def test_what_cannot_be_served_is_refused_by_name(q8, tmp_path, message):
    file = gguf_files.convert(q8.model, tmp_path / "m.gguf", **REFUSALS[message])
    with pytest.raises(LoadError, match=message):
        report(file)


def test_a_damaged_file_is_refused(q8, tmp_path):
    data = q8.file.read_bytes()
    damages = {
        r"is truncated \(": data[:-100],
        "truncated or damaged, within its header": data[:1000],
        "is not a GGUF file": b"<html>" + data,
        "big-endian": data[:4] + b"\0\0\0\3" + data[8:],
        "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\n",
    }
    for message, damaged in damages.items():
        (tmp_path / "m.gguf").write_bytes(damaged)
        with pytest.raises(LoadError, match=message):
            report(tmp_path / "m.gguf")
    with pytest.raises(LoadError, match=r"it is quantized\. Drop the flag"):
        report(q8.file, quantize="int4")


def test_an_unknown_tokenizer_needs_the_flag(q8, tmp_path):
    file = gguf_files.convert(q8.model, tmp_path / "m.gguf", metadata={"tokenizer.ggml.pre": "viking"})
    with pytest.raises(LoadError, match=r"tokenizer.ggml.pre is viking.* Pass --tokenizer"):
        report(file)
    for tokenizer in (q8.folder, q8.file):
        assert prepare(ModelOptions(str(file), tokenizer=str(tokenizer))).options.tokenizer == str(tokenizer)
