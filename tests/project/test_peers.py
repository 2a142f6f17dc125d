"""benchmarks/peers.py, as far as it runs without the peers, which are not dependencies."""

import json
import subprocess
import sys
from importlib import import_module

import pytest

from tests.support import tiny
from tests.support.server import ROOT
from trireme.cli.bench.run import Figures
from trireme.cli.bench.workloads import WORKLOADS
from trireme.config.options import ModelOptions


@pytest.fixture
def load(monkeypatch):
    """Imports a module as the scripts in benchmarks/ do."""
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return import_module


def results(load, speeds):
    sides = {load("comparison.sides").Side.parse(name): speed for name, speed in speeds.items()}
    return {side: Figures("", side.name, speed, 1e4 / speed, 0, 10, 0, None) for side, speed in sides.items()}


def test_the_lead_is_over_the_best_peer_of_equal_precision(load):
    speeds = {"trireme": 100, "engine": 125, "llama.cpp": 40, "vllm:float32": 50, "trireme-gateway": 90}
    speeds |= {"trireme:int8": 150, "openvino:int8": 60, "ik_llama.cpp:int8": 120, "llama.cpp:int4": 500}
    report, measured = load("comparison.report"), results(load, speeds)
    assert report.leads(WORKLOADS["W2"], measured) == [
        "trireme over the best of 2 peers, vllm:float32: 2.00x (100.0 against 50.0 tokens/s)",
        "trireme:int8 over the best of 2 peers, ik_llama.cpp Q8_0: 1.25x (150.0 against 120.0 tokens/s)",
    ]
    assert report.leads(WORKLOADS["W3"], measured)[0].endswith("vllm:float32: 2.00x (100 against 200 ms)")
    assert [line.partition(" (")[0] for line in report.own_ratios(WORKLOADS["W2"], measured)] == [
        "trireme over engine: 0.80x",
        "trireme-gateway over trireme: 0.90x",
        "trireme:int8 over trireme: 1.50x",
    ]


def test_shares_of_the_limits(load):
    report, [figures] = load("comparison.report"), results(load, {"trireme": 10}).values()
    work = load("comparison.model_work").ModelWork(10**8, 10**6, 10**8, head_parameters=0, query_features=0)
    assert report.read_share(WORKLOADS["W1"], figures, work, 40e9).endswith(
        "292 MB a token in 10.00 ms: 29.2 of 40.0 GB/s, 73%"
    )
    assert report.product_share(WORKLOADS["W3"], figures, work, 410e9).endswith("205 of 410 GFLOP/s, 50%")


@pytest.mark.parametrize("tied", [True, False])
def test_a_token_reads_the_head_but_not_the_embedding(load, tmp_path, tied):
    tiny.llama(tmp_path, tie_word_embeddings=tied)
    model_work = load("comparison.model_work").model_work
    work = model_work(ModelOptions(str(tmp_path), dtype="bfloat16"))
    blocks, head = 2 * 96 * (96 + 32 + 32 + 96 + 3 * 139), 96 * tiny.VOCABULARY
    assert (work.weight_bytes, work.cache_bytes) == (2 * (blocks + head), 2 * 2 * (32 + 32))
    assert work.prefill_operations(3) == 2 * (3 * blocks + head) + 4 * 2 * 96 * (1 + 2 + 3)
    assert blocks + head < model_work(ModelOptions(str(tmp_path), quantize="int8")).weight_bytes < 1.5 * (blocks + head)


def test_a_mixture_of_experts_has_no_fixed_work(load, tmp_path):
    tiny.model(tmp_path, "mixtral")
    assert load("comparison.model_work").model_work(ModelOptions(str(tmp_path))) is None


@pytest.mark.parametrize("workload", WORKLOADS.values(), ids=WORKLOADS)
def test_llama_cpp_has_room_for_each_workload(load, workload):
    _, slots, _, context = load("comparison.llama_cpp_peer").slot_flags("llama.cpp", workload)
    assert int(context) // int(slots) > workload.total_tokens
    assert int(slots) == (2 if workload.shared_tokens else workload.clients)


def test_a_conversion_is_kept_unless_it_failed(load, tmp_path):
    convert_once, target = load("comparison.conversions").convert_once, tmp_path / "kept/model"
    with pytest.raises(SystemExit, match="no room"):
        convert_once(target, lambda output: ["sh", "-c", f"echo half > {output}; echo no room; exit 1"])
    assert not any(target.parent.iterdir())
    for text in ("first", "second"):
        made = convert_once(target, lambda output, text=text: ["sh", "-c", f"echo {text} > {output}"])
        assert made.read_text() == "first\n"


@pytest.mark.parametrize(
    ("run", "message"),
    [
        ("W9=trireme", "no workload 'W9'"),
        ("W1=trireme,tgi", "no side 'tgi'"),
        ("W1=openvino:float32", "openvino cannot be 'float32'"),
        ("W1=ik_llama.cpp:int8", "needs --ik-llama-cpp"),
        ("W1=trireme-other", "needs --other"),
        ("perplexity=engine", "not for engine"),
    ],
)
def test_mistakes_are_told_before_anything_starts(load, monkeypatch, capsys, run, message):
    monkeypatch.setattr(sys, "argv", ["peers.py", run])
    with pytest.raises(SystemExit):
        load("peers").parse_arguments()
    assert message in capsys.readouterr().err


def test_a_run_outlives_a_missing_peer_and_a_short_context(tmp_path):
    tiny.llama(tmp_path / "model")
    flags = ["--model-id", tmp_path / "model", "--repeats=1", "--output", tmp_path / "out", "--vllm", tmp_path]
    command = [sys.executable, ROOT / "benchmarks/peers.py", *flags, "W1=trireme,engine,vllm", "W5=trireme"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, "Some sides failed" in result.stderr) == (1, True), result.stderr
    assert "Skipping W5" in result.stderr
    assert [row["target"] for row in json.loads((tmp_path / "out.json").read_text())] == ["trireme", "engine"]
    findings = (tmp_path / "out.txt").read_text()
    for expected in ("Trireme's kernels", "W1: vllm FAILED", "W1: trireme over engine", "W1: trireme reads"):
        assert expected in findings and expected in result.stdout
