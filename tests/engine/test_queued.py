"""What the engine does for a device that queues its work, on kernels that are quick on a CPU."""

import random
from unittest.mock import MagicMock

import pytest
import torch
from triton.runtime.interpreter import InterpretedFunction

from tests.support import tiny
from tests.support.adapters import adapt
from tests.support.engine import LocalEngine, assert_agree
from tests.support.forms import FORMS, family
from trireme.config.request import SamplingParams
from trireme.engine.cuda_graphs import Graph, batch_sizes, token_counts
from trireme.engine.messages import Submit
from trireme.kernels.cpu.kernels import CpuKernels

DYNAMIC = {"max_position_embeddings": 32, "rope_parameters": {"rope_type": "dynamic", "factor": 4.0}}
MODELS = {
    "llama": lambda folder: tiny.llama(folder, **DYNAMIC),
    "t5": FORMS["flan"],
    "mamba": family("mamba"),
    "qwen3_5": family("qwen3_5_text"),
    "granite 4": family("granitemoehybrid", num_local_experts=0),
    "qwen4": family("qwen4_text"),
    "bloom": family("bloom"),
    "gemma2": family("gemma2"),  # Two cache groups, of which one slides.
}
UNADAPTED = ("mamba", "granite 4")  # PEFT refuses all-linear on them.


@pytest.mark.parametrize(("name", "shards"), [*((name, 1) for name in MODELS), ("llama", 2)])
def test_padded_replayed_and_overlapped_steps_change_no_token(tmp_path, monkeypatch, name, shards):
    """With preemption, stops that come while a step is queued, penalties and an adapter."""
    base = MODELS[name](tmp_path / "base")
    flags = {"num_shard": shards, "max_batch_total_tokens": 128, "max_batch_prefill_tokens": 24}
    if name not in UNADAPTED:
        flags["lora_adapters"] = {"a": adapt(base, tmp_path / "adapter").folder}
    generator, prompts = random.Random(0), tiny.prompts(1, 30, 31, 5, 60, 2, 17)
    plain = LocalEngine(base.folder, **flags)
    each = [
        {
            "max_tokens": generator.choice([1, 9, 40]),
            "repetition_penalty": generator.choice([1, 1.5]),
            "frequency_penalty": generator.choice([0, 0.5]),
            "adapter_id": generator.choice(["", "a" * (name not in UNADAPTED)]),
            "return_prompt_log_probs": name != "t5" and generator.random() < 0.5,
        }
        for _ in prompts
    ]
    for own, output in list(zip(each, plain.generate(prompts, each), strict=True))[::2]:
        own["end_id"] = output.token_ids[len(output.token_ids) // 2]
    expected = plain.generate(prompts, each)

    monkeypatch.setattr(CpuKernels, "queued", True)
    replayed, call = [], Graph.replay
    monkeypatch.setattr(Graph, "replay", lambda self: replayed.append(self.buffers.shape) or call(self))
    queued = LocalEngine(base.folder, cuda_graphs="2,4,12", **flags)
    for ours, theirs in zip(queued.generate(prompts, each), expected, strict=True):
        assert (ours.token_ids, ours.finish_reason) == (theirs.token_ids, theirs.finish_reason)
        assert ours.logprobs + ours.prompt_logprobs == pytest.approx(theirs.logprobs + theirs.prompt_logprobs, abs=1e-5)
    assert {shape.tokens for shape in replayed} <= {2, 4, 12, 8, 16, 24}
    assert {shape.tokens for shape in replayed} & {2, 4}, "no decode step was replayed"
    assert name == "t5" or {shape.tokens for shape in replayed} & {8, 16, 24}, "no mixed step was replayed"
    assert any(len(step) in (1, 3) and all(count == 1 for _, count in step) for step in queued.steps), "none was padded"
    assert queued.engine.load().cache_usage == 0


@pytest.mark.parametrize("name", ["llama", "t5", "qwen3_5", "gemma2"])
def test_steps_with_draft_tokens_are_replayed_and_change_no_token(tmp_path, monkeypatch, name):
    folder, prompts = MODELS[name](tmp_path).folder, tiny.prompts(4, 11, 30)
    fields = {"max_tokens": 30, "ignore_eos": True, "logit_bias": '{"5": 50, "6": 50}', "frequency_penalty": 0.5}
    expected = LocalEngine(folder).generate(prompts, **fields)
    monkeypatch.setattr(CpuKernels, "queued", True)
    replayed, call = [], Graph.replay
    monkeypatch.setattr(Graph, "replay", lambda self: replayed.append(self) or call(self))
    queued = LocalEngine(folder, speculate=3, cuda_graphs="4,32", max_total_tokens=80)
    assert_agree(queued.generate(prompts, **fields), [(output.token_ids, output.logprobs) for output in expected])
    assert any(count > 1 for step in queued.steps[1:] for _, count in step), "no draft was proposed"
    assert len(replayed) == len(queued.steps) - (name == "t5"), "only a step that runs an encoder is eager"


def submit(engine, id, prompt, **fields):
    request = engine.tokenizer.tokenize(SamplingParams.parse({"input_ids": prompt, **fields}), engine.rank.limits)
    engine.engine.submit(Submit(id, request.admit(engine.rank.limits)))


def test_the_next_step_is_queued_before_this_one_is_read(llama, monkeypatch):
    monkeypatch.setattr(CpuKernels, "queued", True)
    engine, [prompt] = LocalEngine(llama.folder), tiny.prompts(5)
    for id in ("kept", "cancelled"):
        submit(engine, id, prompt, max_tokens=3)
    assert engine.engine.step() == []
    engine.engine.remove("cancelled")
    updates = [engine.engine.step() for _ in range(3)]
    assert [[update.id for update in step] for step in updates] == [["kept"]] * 3
    assert [step[0].token.id for step in updates] == tiny.greedy(llama.model, prompt, 3)[0]
    assert engine.engine.idle and len(engine.steps) == 3


@pytest.mark.parametrize("name", MODELS)
def test_a_step_reads_no_value_on_the_host_but_in_its_one_copy(tmp_path, monkeypatch, name):
    """Tensors on the meta device have no values, so any read of one raises."""
    MODELS[name](tmp_path)
    monkeypatch.setattr("trireme.runtime.startup.take_device", lambda *_: torch.device("meta"))
    monkeypatch.setattr(InterpretedFunction, "run", MagicMock())
    download = MagicMock(side_effect=lambda tensor: lambda: [5.0] * len(tensor))
    monkeypatch.setattr("trireme.sampling.device_sampler.download", download)
    engine = LocalEngine(tmp_path, kernels="cuda", quantize="int4", cuda_graphs="4", max_batch_total_tokens=128)
    everything = {"temperature": 1, "top_k": 5, "top_p": 0.9, "min_p": 0.1, "typical_p": 0.9, "top_logprobs": 3}
    everything |= {"repetition_penalty": 1.2, "presence_penalty": 1, "min_tokens": 4, "bad_words": ["fox"]}
    outputs = engine.generate(tiny.prompts(3, 9, 1), [{}, everything, {"temperature": 2}], max_tokens=6)
    assert [output.token_ids for output in outputs] == [[5] * 6] * 3
    assert download.call_count == len(engine.steps)
    with pytest.raises(NotImplementedError):
        download.call_args.args[0].tolist()


def test_batch_sizes():
    assert batch_sizes(None, 20) == [1, 2, 4, 8, 16, 20]
    assert (batch_sizes("8, 1", 128), batch_sizes("0", 128)) == ([1, 8], [])


def test_token_counts():
    assert token_counts(None, 100) == [8, 16, 32, 64, 96, 100]
    assert (token_counts("1,10", 8192), token_counts("0", 8192)) == ([8, 16, 20], [])
