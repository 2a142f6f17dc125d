"""The whole engine on the GPU kernels: padded and replayed steps, overlap, and sampling on the device."""

import copy
import json
import sys
from importlib.util import find_spec

import pytest
import torch
from safetensors.torch import save_file

from tests.support import fake_flash_attn, tiny
from tests.support.engine import LocalEngine, assert_agree
from tests.support.gpu import INTERPRETED
from tests.support.live_engine import LiveEngine
from trireme import LLM
from trireme.engine.cuda_graphs import CudaGraphs, Graph
from trireme.kernels.cuda import attention as own_attention
from trireme.kernels.cuda import flash, matmul

SIZES = {"hidden_size": 96, "num_attention_heads": 6, "max_position_embeddings": 512}
FAMILIES = ["llama", "bloom", "t5", "mamba", "gemma2", "qwen3_5_text"]
if not INTERPRETED:
    FAMILIES += ["mistral", "qwen2", "qwen3", "phi3", "gemma", "gemma3_text", "gpt2", "gpt_bigcode", "gpt_neox", "opt"]
    FAMILIES += ["gemma4_text", "gpt_oss", "llama4_text", "minimax_m2", "mimo_v2_flash"]
    FAMILIES += ["qwen3_next", "lfm2", "granitemoehybrid", "nemotron_h"]
    FAMILIES += ["qwen4_moe_text"]
    FAMILIES += ["falcon", "deepseek_v32", "apertus"]  # transformers runs the last.
PROMPTS = tiny.prompts(1, 9, 20) if INTERPRETED else tiny.prompts(1, 70, 200)
FIELDS = {"max_tokens": 4 if INTERPRETED else 24, "ignore_eos": True}
FLAGS = {"kernels": "cuda", "max_batch_total_tokens": 1024, "max_total_tokens": 256, "num_shard": 1}
FLAGS |= {"max_batch_prefill_tokens": 16 if INTERPRETED else 128, "cuda_graphs": "4" if INTERPRETED else "1,2,4"}


def count_calls(monkeypatch, owner, name):
    """Returns a list that gains an entry at each call."""
    calls, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: calls.append(name) or function(*arguments))
    return calls


def assert_near_float32(checkpoint, outputs, dtype):
    """In 16 bits tokens may differ from float32's, so ours are scored by transformers in both."""
    models, errors = (checkpoint.model, copy.deepcopy(checkpoint.model).to(getattr(torch, dtype))), []
    for prompt, output in zip(PROMPTS, outputs, strict=True):
        exact, theirs = (tiny.scores(model, prompt + output.token_ids)[len(prompt) - 1 :] for model in models)
        errors.append(torch.stack([torch.tensor(output.logprobs) - exact, theirs - exact]))
    ours, theirs = torch.cat(errors, dim=1).abs().mean(1)
    assert ours <= 3 * theirs
    # A wrong token would pass the above with its own right log-probability. Each must be as good as float32's choice.
    for prompt, output in zip(PROMPTS, outputs, strict=True):
        assert len(output.token_ids) == FIELDS["max_tokens"]
        with torch.no_grad():
            logits = checkpoint.model(torch.tensor([prompt + output.token_ids[:-1]])).logits[0, len(prompt) - 1 :]
        shortfall = logits.amax(1) - logits[range(len(logits)), output.token_ids]
        assert shortfall.max() <= 20 * theirs


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_gives_transformers_tokens(tmp_path, family):
    settings = {"n_positions": 256} if "gpt" in family else {}
    if family == "qwen3_5_text" and INTERPRETED:  # The interpreter takes each head and each token in turn.
        settings = {"num_hidden_layers": 2, "linear_num_key_heads": 1, "linear_num_value_heads": 2}
    model = tiny.model(tmp_path, family, **settings).model
    expected = [tiny.greedy(model, prompt, FIELDS["max_tokens"], eos_token_id=None) for prompt in PROMPTS]
    assert_agree(LocalEngine(tmp_path, dtype="float32", **FLAGS).generate(PROMPTS, **FIELDS), expected)


@pytest.mark.parametrize("family", ["qwen3_vl"] if INTERPRETED else ["qwen3_vl", "gemma3", "gemma4", "idefics3"])
def test_images_give_transformers_tokens(tmp_path, family):
    pytest.importorskip("PIL")
    from tests.support import vision

    checkpoint = vision.checkpoint(tmp_path, family)
    case = [vision.user(None, "Hi")], [vision.png(24, 16)]
    outputs = checkpoint.engine(**FLAGS).generate([vision.fields(*case)], **FIELDS)
    assert_agree(outputs, [checkpoint.greedy(*case, FIELDS["max_tokens"])])


@pytest.mark.parametrize("scheme", ["int4"] if INTERPRETED else ["int4", "int8", "bitsandbytes-nf4"])
def test_quantized_models_give_the_reference_s_tokens(llama, monkeypatch, scheme):
    products = count_calls(monkeypatch, matmul, "multiply")
    ours, theirs = (
        LocalEngine(llama.folder, dtype="float32", quantize=scheme, **FLAGS | own).generate(PROMPTS, **FIELDS)
        for own in ({}, {"kernels": "reference"})
    )
    assert_agree(ours, [(output.token_ids, output.logprobs) for output in theirs])
    assert products, "our kernel for quantized weights never ran"
    unquantized = [tiny.greedy(llama.model, prompt, 1)[1][0] for prompt in PROMPTS]
    assert [output.logprobs[0] for output in ours] != pytest.approx(unquantized, abs=5e-4), "nothing was quantized"


@pytest.mark.parametrize("attention", ["auto"] if INTERPRETED else ["auto", "triton"])
@pytest.mark.parametrize("dtype", ["float16"] if INTERPRETED else ["bfloat16", "float16"])
@pytest.mark.parametrize("family", ["llama", "bloom"])
def test_16_bits_are_as_near_float32_as_transformers(monkeypatch, tmp_path, family, dtype, attention):
    """With flash-attn where it is installed, and in the interpreter with its test double."""
    if INTERPRETED:
        monkeypatch.setitem(sys.modules, "flash_attn", fake_flash_attn)
    checkpoint = tiny.model(tmp_path, family, **SIZES)
    by_flash, by_ours = count_calls(monkeypatch, flash, "attend"), count_calls(monkeypatch, own_attention, "attend")
    engine = LocalEngine(tmp_path, dtype=dtype, attention=attention, **FLAGS)
    fake_flash_attn.calls.clear()
    assert_near_float32(checkpoint, engine.generate(PROMPTS, **FIELDS), dtype)
    assert set(fake_flash_attn.calls) == ({"varlen", "kvcache"} if INTERPRETED else set())
    wants_flash = attention == "auto" and (INTERPRETED or find_spec("flash_attn") is not None)
    assert (bool(by_flash), bool(by_ours)) == (wants_flash, not wants_flash)


def test_graphs_give_what_eager_steps_give(llama, monkeypatch):
    each = [{}, {"temperature": 0.8, "seed": 1, "top_p": 0.9}, {"repetition_penalty": 1.3}]
    replays = count_calls(monkeypatch, Graph, "replay")
    eager = LocalEngine(llama.folder, dtype="float32", **FLAGS | {"cuda_graphs": 0}).generate(PROMPTS, each, **FIELDS)
    assert not replays
    sizes = f"4,{FLAGS['max_batch_prefill_tokens'] // 2}"  # So that there is a graph for every step.
    engine = LocalEngine(llama.folder, dtype="float32", **FLAGS | {"cuda_graphs": sizes})
    replayed = engine.generate(PROMPTS, each, **FIELDS)
    assert_agree(replayed, [(output.token_ids, output.logprobs) for output in eager])
    assert len(replays) == len(engine.steps)


def save_lora(model, folder, rank):
    """A LoRA on the last layer's q_proj and down_proj. Returns the model with it merged in."""
    merged, tensors = copy.deepcopy(model), {}
    for name in ("self_attn.q_proj", "mlp.down_proj"):
        module = f"model.layers.{model.config.num_hidden_layers - 1}.{name}"
        weight = merged.get_submodule(module).weight.data
        a, b = torch.randn(rank, weight.shape[1]) / 4, torch.randn(weight.shape[0], rank) / 4
        weight += b @ a
        tensors |= {f"base_model.model.{module}.lora_A.weight": a, f"base_model.model.{module}.lora_B.weight": b}
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"r": rank, "lora_alpha": rank}))
    return merged


def test_only_the_adapters_graphs_are_captured_again_when_they_change(llama, tmp_path, monkeypatch):
    torch.manual_seed(0)
    flags = FLAGS | {"cuda_graphs": "2", "max_batch_prefill_tokens": 4}
    engine, prompts = LiveEngine(llama.folder, dtype="float32", **flags), tiny.prompts(2, 2)
    captures, replays = count_calls(monkeypatch, CudaGraphs, "capture"), count_calls(monkeypatch, Graph, "replay")
    for name, rank in (("one", 2), ("two", 3)):  # The second takes the slot of the first.
        models = save_lora(llama.model, tmp_path / name, rank), llama.model
        engine.serve(**{name: tmp_path / name})
        expected = [tiny.greedy(*pair, 2, eos_token_id=None) for pair in zip(models, prompts, strict=True)]
        assert_agree(engine.generate(prompts, [{"adapter_id": name}, {}], max_tokens=2, ignore_eos=True), expected)
    assert_agree(engine.generate(prompts[1:], max_tokens=2, ignore_eos=True), expected[1:])
    assert (len(captures), len(replays)) == (4, len(engine.steps))


@pytest.mark.parametrize("family", ["deepseek_v32", "mamba"] + ["qwen3_5_text", "qwen4_moe_text"] * (not INTERPRETED))
def test_a_mixed_step_s_padding_and_empty_sequences_change_nothing(tmp_path, monkeypatch, family):
    model, prompts = tiny.model(tmp_path, family).model, tiny.prompts(2, 9)
    replays = count_calls(monkeypatch, Graph, "replay")
    engine = LocalEngine(tmp_path, dtype="float32", **FLAGS | {"cuda_graphs": "4", "max_batch_prefill_tokens": 8})
    expected = [tiny.greedy(model, prompt, 2, eos_token_id=None) for prompt in prompts]
    assert_agree(engine.generate(prompts, max_tokens=2, ignore_eos=True), expected)
    assert len(replays) == len(engine.steps) and [sum(count for _, count in step) for step in engine.steps] == [8, 4, 1]


def test_a_step_never_makes_the_host_wait(llama):
    if INTERPRETED:
        pytest.skip("needs a GPU; tests/engine/test_queued.py shows it on a device without values")
    engine = LocalEngine(llama.folder, prefix_cache_tokens=0, **FLAGS)
    fields = FIELDS | {"temperature": 1, "top_p": 0.9, "repetition_penalty": 1.2, "top_logprobs": 2, "seed": 0}
    expected = engine.generate(PROMPTS, **fields)
    torch.cuda.set_sync_debug_mode("error")  # Waiting on an event, as the one copy does, is allowed.
    try:
        assert engine.generate(PROMPTS, **fields) == expected
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_two_shards_in_processes(llama):
    if not INTERPRETED and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    expected = [tiny.greedy(llama.model, prompt, FIELDS["max_tokens"], eos_token_id=None) for prompt in PROMPTS]
    with LLM(llama.folder, dtype="float32", **FLAGS | {"num_shard": 2}) as llm:
        assert_agree(llm.generate(PROMPTS, **FIELDS), expected)
