"""Shards that die, freeze and hang under live streams, through a real tritonserver."""

import os
import re
import signal
import subprocess
import sys
import time

import pytest
from tritonclient.utils import InferenceServerException

from tests.support import tiny
from tests.support.server import ROOT, TRIREME, Faults, Server, alive, wait_for

GUIDE = {"guided_decoding_guide_type": "regex", "guided_decoding_guide": "[a-z ]{900}", "ignore_eos": False}
PROMPTS = tiny.prompts(20, 40, 3, 60, 31, 9, 33, 5)
REQUESTS = [
    {"input_ids": prompt, "max_tokens": 150, "ignore_eos": True, "stream": True}
    | ({"temperature": 1.0, "seed": n, "repetition_penalty": 1.2} if n % 2 else {})
    | (GUIDE if n == 7 else {})
    for n, prompt in enumerate(PROMPTS)
]


@pytest.fixture(scope="module")
def faults(tmp_path_factory):
    return Faults(tmp_path_factory.mktemp("faults"))


@pytest.fixture(scope="module")
def server(llama, faults):
    """Its cache cannot hold all eight, so they are preempted too."""
    flags = ["--num-shard", 2, "--dtype", "float32", "--max-batch-total-tokens", 768, "--shard-timeout", 4]
    with Server.serve("--model-id", llama.folder, *flags, env=os.environ | faults.environment) as server:
        yield server


@pytest.fixture(scope="module")
def undisturbed(llama, server):
    streams = [server.stream(**request) for request in REQUESTS]
    for prompt, stream in list(zip(PROMPTS, streams, strict=True))[::2]:
        assert stream.finish().joined("output_ids") == tiny.greedy(llama.model, prompt, 150, eos_token_id=None)[0]
    return [stream.finish().text for stream in streams]


def begun(server, requests):
    streams = [server.stream(**request) for request in requests]
    for stream in streams:
        stream.next()
    return streams


def test_streams_outlive_each_rank_s_death_and_a_freeze(server, faults, undisturbed):
    blows = [
        (0, signal.SIGKILL, "was ended by signal 9"),
        (1, signal.SIGKILL, "was ended by"),
        (1, signal.SIGSTOP, "froze"),
    ]
    for count, (rank, number, words) in enumerate(blows, 1):
        with faults("slow"):
            streams = begun(server, REQUESTS)
            victim = server.ranks()[rank]
            victim.send_signal(number)
        wait_for(lambda: server.call("/health")[0] == 503)
        assert [stream.finish().text for stream in streams] == undisturbed
        assert (server.metric("engine_restarts_total"), server.log.count("8 requests go on")) == (count, count)
        assert f"Shard {rank} {words}" in server.log and not alive(victim)
        assert server.call("/health")[0] == 200


def test_streams_of_a_mixture_with_latent_attention_outlive_a_shard(tmp_path):
    sizes = {"n_routed_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 37, "first_k_dense_replace": 1}
    checkpoint = tiny.model(tmp_path / "model", "deepseek_v32", **sizes, n_group=3, topk_group=2)
    faults = Faults(tmp_path)
    flags = ["--model-id", checkpoint.folder, "--num-shard", 2, "--enable-expert-parallel"]
    with Server.serve(*flags, env=os.environ | faults.environment) as server:
        undisturbed = [stream.finish() for stream in begun(server, REQUESTS)]
        assert undisturbed[0].joined("output_ids")[:12] == tiny.greedy(checkpoint.model, PROMPTS[0], 12)[0]
        assert re.fullmatch("[a-z ]+", undisturbed[7].text)
        with faults("slow"):
            streams = begun(server, REQUESTS)
            server.ranks()[1].kill()
        assert [stream.finish().text for stream in streams] == [stream.text for stream in undisturbed]
        assert "8 requests go on" in server.log


def test_streams_of_a_hybrid_outlive_a_shard_and_resume_from_snapshots(tmp_path):
    checkpoint = tiny.model(tmp_path / "model", "qwen4_moe_text")  # It has two pools of states, and an indexer.
    faults = Faults(tmp_path)
    flags = ["--model-id", checkpoint.folder, "--num-shard", 2, "--speculate", 3]
    with Server.serve(*flags, env=os.environ | faults.environment) as server:
        undisturbed = [stream.finish() for stream in begun(server, REQUESTS)]
        assert undisturbed[0].joined("output_ids")[:12] == tiny.greedy(checkpoint.model, PROMPTS[0], 12)[0]
        wait_for(lambda: 0 < server.metric("state_snapshots") <= 16)
        next_turn = [*PROMPTS[0], *undisturbed[0].joined("output_ids"), 5]
        _, answer = server.call("/v1/completions", {"prompt": next_turn, "max_tokens": 1})
        assert answer["usage"]["prompt_tokens_details"]["cached_tokens"] == 160
        with faults("slow"):
            streams = begun(server, REQUESTS)
            server.ranks()[1].kill()
        assert [stream.finish().text for stream in streams] == [stream.text for stream in undisturbed]
        assert "8 requests go on" in server.log


def test_after_failed_restarts_streams_are_told_why_and_the_command_ends(server, faults):
    with faults("slow"), faults("exit"):
        streams, processes = begun(server, REQUESTS[:2]), server.descendants()
        server.ranks()[0].kill()
        for stream in streams:
            with pytest.raises(
                InferenceServerException, match=r"failed to restart 3 times\. Shard . exited with code 3"
            ):
                stream.finish()
        assert server.process.wait(60) == 1
    assert not any(map(alive, processes))
    assert "Its own last words" in server.log


def test_a_request_that_keeps_killing_the_engine_fails_alone_and_a_hang_is_ended(llama, faults):
    environment = os.environ | faults.environment
    with Server.serve("--model-id", llama.folder, "--step-timeout", 4, env=environment) as server:
        expected = [server.stream(**request).finish().text for request in REQUESTS[:3]]
        with faults("slow"):
            streams = begun(server, REQUESTS[:3])
            with pytest.raises(InferenceServerException, match=r"keeps killing the engine\. Shard 0 .* signal 6"):
                server.stream(input_ids=[77] * 3, max_tokens=50, ignore_eos=True, stream=True).finish()
        assert [stream.finish().text for stream in streams] == expected
        assert server.metric("engine_restarts_total") == 3
        with faults("stall"):
            answer = server.generate(input_ids=[88] * 3, max_tokens=5, ignore_eos=True)["output_ids"]
        assert answer == tiny.greedy(llama.model, [88] * 3, 5, eos_token_id=None)[0]
        assert "in one step for over 4 s" in server.log

        [stub] = [process for process in server.descendants() if "/detokenizer/" in " ".join(process.cmdline())]
        stub.kill()
        assert server.process.wait(60) == 1
        assert "Error: The Python process of Triton's model detokenizer died." in server.log


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("raise-1", "Shard 1 failed: KeyError: 'the true cause'"),
        ("linger-1", "Shard 1 was ended by signal 9 (Killed)."),
    ],
)
def test_a_failed_start_gives_the_rank_and_its_own_cause(llama, tmp_path, fault, words):
    faults = Faults(tmp_path)
    with faults(fault):
        command = [TRIREME, "serve", "--model-id", llama.folder, "--num-shard", 2]
        server = Server(command, env=os.environ | faults.environment)
        wait_for(lambda: "KeyError" in server.log or (tmp_path / "loading").exists() or server.process.poll())
        began = time.monotonic()
        if fault == "linger-1":
            server.ranks()[1].kill()
        assert server.process.wait(60) == 1
    print(f"It ended {time.monotonic() - began:.1f} s after the fault.")
    assert server.log.splitlines()[-1].startswith(f"Error: {words}"), server.log


def test_the_soak(llama):
    flags = ["--requests", "500", "--kills", "2", "--num-shard", "1", "--model-id", llama.folder]
    result = subprocess.run([sys.executable, ROOT / "benchmarks/soak.py", *flags], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert all(words in result.stdout for words in ("answered as when", "cancelled", "malformed", "2 restarts"))
    assert "by an adapter" in result.stdout and re.search(r"^[1-9]\d* adapters were unloaded", result.stdout, re.M)
    assert " 0 refusals" not in result.stdout
