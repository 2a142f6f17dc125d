"""What the engine offers any model holds for those with recurrent layers too."""

import json
import re
from types import SimpleNamespace

import pytest
import torch

from tests.support import tiny
from tests.support.adapters import adapt
from tests.support.engine import FIELDS, PROMPTS, LocalEngine, assert_agree, assert_serves, expected_of
from tests.support.quantized import bitsandbytes, float8, gptq, projections, smaller
from tests.support.same_bits import computed, draft_from
from tests.support.server import run
from trireme.checkpoint.quantized.rounding import quantize
from trireme.checkpoint.quantized.settings import INT4, INT8
from trireme.config.options import ModelOptions
from trireme.config.request import Request, SamplingParams
from trireme.engine.messages import Submit
from trireme.models.cache import cache_bytes
from trireme.preflight.sizing import size_cache

# One for each kind of mixer.
FAMILIES = ["qwen3_5_text", "granitemoehybrid", "lfm2", "mamba"]
LONG = {"max_position_embeddings": 2048}
SAMPLED = {"max_tokens": 40, "ignore_eos": True, "temperature": 0.8, "seed": 1}


@pytest.fixture(scope="module", params=FAMILIES)
def folder(request, tmp_path_factory):
    return tiny.model(tmp_path_factory.mktemp("model"), request.param, **LONG).folder


def test_each_turn_of_a_chat_computes_little_but_its_new_tokens_and_gets_the_same_bits(folder):
    cached, plain = (LocalEngine(folder, dtype="bfloat16", prefix_cache_tokens=tokens) for tokens in (None, 0))
    history = []
    for message in tiny.prompts(90, 7, 31, 64, 1, 20, 33, 5, 50, 12):
        before = computed(cached)
        [output] = cached.generate([history + message], **SAMPLED)
        assert computed(cached) - before - (len(output.token_ids) - 1) <= len(message) + 32
        assert [output] == plain.generate([history + message], **SAMPLED)
        history += message + output.token_ids


@pytest.mark.parametrize("shards", [1, 2])
def test_a_shared_prefix_any_chunks_preemption_and_drafts_change_no_bit(folder, monkeypatch, shards):
    def engine(**flags):
        return LocalEngine(folder, dtype="bfloat16", num_shard=shards, **flags)

    prefix, *endings = tiny.prompts(100, 60, 70, 45, 3)
    prompts = [prefix + ending for ending in endings]
    plain, sharing = engine(prefix_cache_tokens=0), engine()
    alone = [plain.generate([prompt], **SAMPLED)[0] for prompt in prompts]
    one_by_one = [sharing.generate([prompt], **SAMPLED)[0] for prompt in prompts]
    assert (one_by_one, [output.cached_tokens for output in one_by_one]) == (alone, [0, 0, 96, 96])

    for chunk in (5, 33) if shards == 1 else (33,):
        tight = engine(max_batch_prefill_tokens=chunk, max_batch_total_tokens=320, prefix_cache_snapshots=2)
        assert tight.generate(prompts, **SAMPLED) == alone
    if tight.rank.model.cache_layout.holds_tokens:
        unpreempted = sum(map(len, prompts)) - 3 * 96 + 39 * len(prompts)
        assert computed(tight) > unpreempted, "nothing was computed again"

    draft_from(monkeypatch, prompts, alone)
    drafting = engine(speculate=5)
    assert drafting.generate(prompts, **SAMPLED) == alone
    assert len(drafting.steps) < 40 and drafting.engine.load().cache_usage == 0
    # The snapshots at the answers' ends were taken among draft tokens.
    later = [prompt + output.token_ids + [9] for prompt, output in zip(prompts, alone, strict=True)]
    resumed = drafting.generate(later, **SAMPLED)
    assert resumed == plain.generate(later, **SAMPLED)
    assert [output.cached_tokens for output in resumed] == [192, 192, 160, 128]


def test_a_request_that_computes_a_shared_block_again_and_leaves_changes_no_bit_of_its_owner(folder):
    def answer(with_visitor):
        local = LocalEngine(folder, dtype="bfloat16", max_batch_prefill_tokens=32)

        def submit(id, tokens):
            params = SamplingParams(return_log_probs=True, **FIELDS)
            local.engine.submit(Submit(id, Request(tokens, params, [])))

        prompt, ending = tiny.prompts(200, 20)
        submit("owner", prompt)
        tokens = []
        while not local.engine.idle:
            if with_visitor and len(tokens) == 3:  # Its one chunk has an odd length, beside the owner's token.
                submit("visitor", prompt[:130] + ending)
            tokens += [update.token for update in local.engine.step() if update.id == "owner"]
            local.engine.remove("visitor")
        return tokens

    assert answer(with_visitor=True) == answer(with_visitor=False)


def test_a_grammar_holds_with_speculation(folder):
    guide = {"guided_decoding_guide_type": "regex", "guided_decoding_guide": "(ab ){12}[0-9]{3}"}
    engine = LocalEngine(folder, speculate=4)
    outputs = engine.generate(PROMPTS, max_tokens=60, **guide)
    assert outputs == LocalEngine(folder).generate(PROMPTS, max_tokens=60, **guide)
    for output in outputs:
        text = tiny.byte_level_tokenizer().decode(output.token_ids, skip_special_tokens=True)
        assert re.fullmatch(guide["guided_decoding_guide"], text)


def test_ten_times_the_context_holds_no_more_state(folder):
    engine = LocalEngine(folder, prefix_cache_tokens=0)
    pool = engine.engine.scheduler.cache.pools[0]
    for length in (200, 2000):
        engine.generate(tiny.prompts(length), max_tokens=3)
        assert pool._touched == 1


@pytest.mark.parametrize(
    ("family", "modules"),
    [
        ("qwen3_5_text", "all-linear"),
        ("qwen3_next", ["in_proj_qkvz", "in_proj_ba", "out_proj", "q_proj"]),
        ("nemotron_h", ["in_proj", "q_proj", "o_proj"]),
        ("lfm2", "all-linear"),
    ],
)
def test_a_lora_merged_and_beside_the_base_which_shares_no_snapshot_with_it(tmp_path, family, modules):
    base = tiny.model(tmp_path / "base", family)
    adapter = adapt(base, tmp_path / "adapter", target_modules=modules)
    adapted, unadapted = expected_of(adapter.model), expected_of(base.model)
    assert adapted != unadapted
    assert_agree(LocalEngine(adapter.folder).generate(PROMPTS, **FIELDS), adapted)
    engine = LocalEngine(base.folder, lora_adapters={"a": adapter.folder}, num_shard=2)
    for cached_tokens in (0, 64):
        outputs = engine.generate(PROMPTS * 2, each=[{"adapter_id": "a"}] * 3 + [{}] * 3, **FIELDS)
        assert_agree(outputs, adapted + unadapted)
        assert outputs[2].cached_tokens == outputs[5].cached_tokens == cached_tokens


@pytest.mark.parametrize(("family", "scheme"), [("qwen3_5_text", INT4), ("lfm2", INT8), ("nemotron_h", INT8)])
def test_integers_while_loading_spare_what_steers_the_recurrence(tmp_path, family, scheme):
    settings = {"hybrid_override_pattern": "M-*M"} if family == "nemotron_h" else {}
    model = tiny.model(tmp_path, family, **settings).model
    weights = [(model.get_input_embeddings().weight.data, INT8)]
    weights += [(model.lm_head.weight.data, INT8)] * (not model.config.tie_word_embeddings)
    for name, _, weight in projections(model, ("lm_head", "in_proj_a", "in_proj_b")):
        steps = model.config.mamba_num_heads if name.endswith("mixer.in_proj") else 0
        weights.append((weight[: len(weight) - steps], scheme))
    for weight, own in weights:
        weight.copy_(quantize(weight, range(len(weight)), range(weight.shape[1]), own).dequantized())
    assert_serves(tmp_path, model, quantize=scheme.name)


ROUND = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
ROUND_DELTA = ROUND | {"head_dim": 32, "linear_key_head_dim": 16, "linear_value_head_dim": 32}


@pytest.mark.parametrize(
    ("family", "sizes", "write", "settings"),
    [
        ("qwen3_5_text", ROUND_DELTA, gptq, {"skip": ("lm_head", "in_proj_a", "in_proj_b")}),
        ("qwen3_next", ROUND_DELTA | {"mlp_only_layers": [0, 1, 2]}, float8, {"block": [128, 128]}),
        ("granitemoehybrid", ROUND | {"num_local_experts": 0}, bitsandbytes, {"load_in_4bit": True}),
    ],
)
def test_stored_quantized_formats(tmp_path, family, sizes, write, settings):
    checkpoint = write(smaller(tiny.model(tmp_path, family, **sizes)), **settings)
    assert_serves(tmp_path, checkpoint.model)


def test_check_counts_the_snapshots_as_the_engine_allocates_them(tmp_path):
    tiny.model(tmp_path, "qwen3_5_text")
    state = 2 * (6 * 10 * 13 + 3 * (2 * 2 * 10 + 6 * 13)) * 4  # Two layers, each with its rule's and its convolution's.
    report = run("check", "--json", "--model-id", tmp_path, "--prefix-cache-snapshots", 5)
    memory = json.loads(report.stdout)["memory"]
    assert (memory["snapshots"], memory["cache_for_one_snapshot"]) == (5, state)
    assert "0.15 MB a shard for up to 16 snapshots" in run("check", "--model-id", tmp_path).stdout
    rank = LocalEngine(tmp_path, prefix_cache_snapshots=5, max_concurrent_requests=3).rank
    model = rank.model
    assert cache_bytes(model.cache_layout, [rank.blocks[0], 0], model.kernels, model.group) == (3 + 5) * state


@pytest.mark.parametrize(("room", "blocks"), [(40, [20, 4]), (20, [15, 4]), (6, [3, 2])])
def test_in_short_memory_the_states_take_half_or_what_keys_and_values_leave(tmp_path, monkeypatch, room, blocks):
    """`room` is in states. A block of keys and values takes a little over one, and four requests can fill four."""
    flags = {"max_concurrent_requests": 4, "max_total_tokens": 32, "prefix_cache_snapshots": 16}
    rank = LocalEngine(tiny.model(tmp_path, "qwen3_5_text").folder, kernels="reference", dtype="bfloat16", **flags).rank
    state = rank.model.cache_layout.state_bytes(0, 1)
    monkeypatch.setattr(rank.model.kernels, "device", torch.device("cuda"))
    monkeypatch.setattr("trireme.preflight.sizing.gpu_room", lambda *_: room * state)
    assert size_cache(rank.model, ModelOptions(**flags), rank.limits, 1).blocks == blocks


def sized(folder, monkeypatch, free, **flags):
    """The engine's rank and its cache's bytes, on a host with so many bytes free."""
    monkeypatch.setattr("trireme.preflight.sizing.host", SimpleNamespace(available_memory=lambda: free))
    rank = LocalEngine(folder, **flags).rank
    return rank, cache_bytes(rank.model.cache_layout, rank.blocks, rank.model.kernels, rank.model.group)


def test_a_small_kv_cache_does_not_let_the_states_take_all_of_the_host_s_memory(tmp_path, monkeypatch):
    free = 1_000_000  # A hundred states.
    _, size = sized(tiny.model(tmp_path, "qwen3_5_text").folder, monkeypatch, free, max_batch_total_tokens=256)
    assert 0.45 * free < size <= 0.5 * free


@pytest.mark.parametrize(("flag", "times"), [("max_total_tokens", 2.8), ("max_batch_total_tokens", 1.4)])
def test_tokens_that_a_flag_asks_for_come_before_the_states(tmp_path, monkeypatch, caplog, flag, times):
    model = LocalEngine(tiny.model(tmp_path, "qwen3_5_text", **LONG).folder).rank.model
    one_request = cache_bytes(model.cache_layout, [0, 2048 // 32], model.kernels, model.group)
    rank, _ = sized(tmp_path, monkeypatch, int(one_request * times), **{flag: 2048})
    assert rank.limits.max_total_tokens == 2048
    assert f"recurrent states fit for {rank.blocks[0]} requests at once" in caplog.text
