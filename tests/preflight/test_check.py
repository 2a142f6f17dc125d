"""`trireme check`, and each failure that it must name before any weight is read."""

import json
import math
import os
import shutil
import struct
import subprocess
import sys

import pytest
import torch
import transformers

from tests.support import tiny
from tests.support.forms import FORMS
from tests.support.server import free_ports
from trireme import LoadError, host
from trireme.config.options import ModelOptions
from trireme.preflight.check import check
from trireme.preflight.setup import prepare

# Runs the command line, and fails if it so much as imported torch, without which no weight can be read.
WITHOUT_TORCH = """
import atexit, os, sys
atexit.register(lambda: "torch" in sys.modules and os._exit(99))
from trireme.cli.main import main
main(sys.argv[1:])
"""


def command(*arguments, **options):
    words = [sys.executable, "-c", WITHOUT_TORCH, *map(str, arguments)]
    return subprocess.run(words, capture_output=True, text=True, timeout=120, **options)


def report(folder, **flags):
    return check(prepare(ModelOptions.parse({"model_id": folder, **flags})))


def write(name, content):
    return lambda checkpoint: (checkpoint.folder / name).write_bytes(content)


def truncate(form, **saving):
    def spoil(checkpoint):
        path = checkpoint.resave(form=form, **saving).folder / form
        os.truncate(path, path.stat().st_size - 10)

    return spoil


def dangle(name):
    return lambda checkpoint: (
        (checkpoint.folder / name).unlink(),
        (checkpoint.folder / name).symlink_to("../../blobs/1"),
    )


def rename(old, new):
    return lambda checkpoint: checkpoint.resave(lambda all: {k.replace(old, new): v for k, v in all.items()})


def add(name, value):
    return lambda checkpoint: checkpoint.resave(lambda all: all | {name: value}, form="pytorch_model.bin")


LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n"
FAILURES = {
    "no folder": (lambda checkpoint: shutil.rmtree(checkpoint.folder), "check that the volume is mounted"),
    "no config": (lambda checkpoint: (checkpoint.folder / "config.json").unlink(), "config.json does not exist"),
    "no weights": (lambda checkpoint: (checkpoint.folder / "model.safetensors").unlink(), "has no weights"),
    "LFS weights": (write("model.safetensors", LFS), "git lfs pull"),
    "LFS tokenizer": (write("tokenizer.json", LFS), "git lfs pull"),
    "truncated safetensors": (truncate("model.safetensors"), "truncated or damaged"),
    "truncated bin": (truncate("pytorch_model.bin"), "truncated or damaged"),
    "truncated old bin": (truncate("pytorch_model.bin", _use_new_zipfile_serialization=False), "truncated or damaged"),
    "missing part": (
        lambda checkpoint: (
            checkpoint.resave(form="model.safetensors.index.json").folder / "model-1.safetensors"
        ).unlink(),
        "model-1.safetensors does not exist",
    ),
    "dangling weights": (dangle("model.safetensors"), "cp -rL"),
    "dangling config": (dangle("config.json"), "cp -rL"),
    "missing tensor": (rename("1.mlp.up_proj", "1.mlp.up"), "The nearest names are: model.layers.1.mlp.up.weight"),
    "tensor renamed in every layer": (rename("o_proj", "dense"), "model.layers.0.self_attn.dense.weight"),
    "untied head": (lambda checkpoint: checkpoint.resave(drop=["lm_head.weight"]), "does not tie the head"),
    "unused tensor": (add("model.layers.0.self_attn.q_proj.bias", torch.ones(96)), "does not use (model.layers.0.self"),
    "two of a name": (add("norm.weight", torch.ones(96)), "has both model.norm.weight and norm.weight"),
    "code in a pickle": (add("extra", range(3)), "could run code"),
    "broken tokenizer config": (write("tokenizer_config.json", b'{"a'), "tokenizer_config.json is not valid JSON"),
    "a template that is no text": (
        lambda checkpoint: (
            (checkpoint.folder / "chat_template.jinja").unlink(),
            checkpoint.edit("tokenizer_config.json", chat_template=[{"name": "default", "template": 5}]),
        ),
        "Fix them in tokenizer_config.json",
    ),
    "broken generation config": (write("generation_config.json", b"[" * 9999), "is not valid JSON"),
    "bad value": (write("config.json", b'{\r\n"model_type": "llama",\r\n"hidden_size": "4k"}'), "line 3: hidden_size"),
}


@pytest.mark.parametrize("failure", FAILURES)
def test_failures_exit_2_with_the_fix(llama, tmp_path, failure):
    spoil, words = FAILURES[failure]
    spoil(tiny.Checkpoint(shutil.copytree(llama.folder, tmp_path / "model"), llama.model))
    ports = [f"--{name}-port={port}" for name, port in zip(("http", "grpc", "metrics"), free_ports(3), strict=True)]
    for arguments in (["check"], ["serve", *ports]):
        result = command(*arguments, "--model-id", tmp_path / "model")
        assert (result.returncode, words in result.stderr, "Traceback" in result.stderr) == (2, True, False), result


def test_a_limit_beyond_the_position_table(tmp_path):
    tiny.model(tmp_path, "opt", max_position_embeddings=32)
    for flag in ("--max-total-tokens", "--max-input-length"):
        result = command("check", "--json", "--model-id", tmp_path, flag, 4096)
        answer = json.loads(result.stdout)
        assert (result.returncode, answer["ok"]) == (2, False)
        assert "position table has room for 32 tokens" in answer["error"]


@pytest.mark.parametrize(
    ("form", "change", "words"),
    [
        ("flan", lambda c: c.resave(drop=["lm_head.weight"]), "does not tie the head"),
        ("original mamba", lambda c: c.edit(ssm_cfg={"layer": "Mamba3"}), "layer Mamba3 is not supported"),
        ("original mamba", lambda c: c.edit(ssm_cfg={"novelty": 3}), "novelty is set"),
        ("gemma3", lambda c: c.edit(use_bidirectional_attention=True), "use_bidirectional_attention is set"),
        ("qwen2", lambda c: c.edit(layer_types=["linear_attention"] * 2), "layer_types must say"),
    ],
)
def test_settings_that_would_change_the_output(tmp_path, form, change, words):
    with pytest.raises(LoadError, match=words):
        report(change(FORMS[form](tmp_path)).folder)


def test_the_report_says_what_was_done(tmp_path):
    checkpoint = FORMS["only the head of a tied pair"](tmp_path)
    text = command("check", "--model-id", tmp_path).stdout
    assert all(
        words in text for words in ("bloom", "prefix transformer. removed", "lm_head.weight stands for word_embeddings")
    )
    answer = json.loads(command("check", "--json", "--model-id", tmp_path).stdout)
    assert (answer["ok"], answer["family"], answer["max_total_tokens"]) == (True, "bloom", 2048)
    assert answer["memory"]["weights"] == pytest.approx(4 * checkpoint.model.num_parameters(), rel=0.02)
    assert answer["memory"]["cache_for_one_request"] == 2048 * 2 * 2 * 72 * 4


def test_the_largest_shard_is_sized_where_heads_split_unevenly(tmp_path):
    """Of 12 shards, 4 hold a whole group of 8 query heads. The last is one of those that hold half a group."""
    hidden, head_dim, layers = 24, 16, 2
    sizes = {"hidden_size": hidden, "head_dim": head_dim, "intermediate_size": 120, "vocab_size": 360}
    tiny.model(tmp_path, "mistral", num_attention_heads=64, num_key_value_heads=8, sliding_window=None, **sizes)
    attention = (8 + 1 + 1 + 8) * head_dim * hidden
    mlp, norms, vocabulary = 3 * 10 * hidden, (2 * layers + 1) * hidden, 2 * 30 * hidden
    assert report(tmp_path, num_shard=12).memory.weights == 4 * (layers * (attention + mlp) + norms + vocabulary)


def test_t5_s_stray_embeddings_get_a_warning(tmp_path, caplog):
    report(FORMS["t5 from FSDP"](tmp_path).folder)
    assert "Using shared.weight and ignoring encoder.embed_tokens.weight" in caplog.text


@pytest.fixture(scope="module")
def falcon_40b(tmp_path_factory):
    """Falcon-40B's config and 84 GB of weights, all holes."""
    folder = tmp_path_factory.mktemp("falcon")
    sizes = {"hidden_size": 8192, "num_attention_heads": 128, "num_hidden_layers": 60, "num_kv_heads": 8}
    with torch.device("meta"):
        model = transformers.FalconForCausalLM(transformers.FalconConfig(new_decoder_architecture=True, **sizes))
    header, end = {}, 0
    for name, parameter in model.named_parameters():
        start, end = end, end + 2 * math.prod(parameter.shape)
        header[name] = {"dtype": "BF16", "shape": list(parameter.shape), "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    (folder / "model.safetensors").write_bytes(struct.pack("<Q", len(text)) + text)
    os.truncate(folder / "model.safetensors", 8 + len(text) + end)
    config = {"model_type": "RefinedWeb", "hidden_size": 8192, "n_head": 128, "n_layer": 60, "n_head_kv": 8}
    (folder / "config.json").write_text(json.dumps(config))
    tiny.byte_level_tokenizer().save_pretrained(folder)
    return folder, end


@pytest.mark.parametrize(
    ("memory", "gpus", "flags", "fix"),
    [
        (24e9, [], {}, "No --num-shard, --dtype or --quantize fits"),
        (24e9, [], {"num_shard": 8}, "No --num-shard, --dtype or --quantize fits"),
        (100e9, [], {}, None),
        (100e9, [], {"dtype": "float32"}, "It fits with --dtype bfloat16, or with --quantize int8."),
        (60e9, [], {}, "It fits with --quantize int8."),
        (32e9, [], {}, "It fits with --quantize int4."),
        (24e9, [80e9], {}, "It fits with --num-shard 2, on 2 such GPUs, or with --quantize int8."),
        (24e9, [80e9] * 2, {}, None),
        (24e9, [24e9] * 8, {"num_shard": 2}, "It fits with --num-shard 4, or with --quantize int8."),
    ],
)
def test_the_memory_verdict(falcon_40b, monkeypatch, memory, gpus, flags, fix):
    folder, size = falcon_40b
    monkeypatch.setattr(host, "available_memory", lambda: int(memory))
    monkeypatch.setattr(host, "visible_gpus", lambda: len(gpus))
    monkeypatch.setattr(host, "free_gpu_memory", lambda gpu: int(gpus[gpu]))
    verdict = report(folder, **flags)
    assert verdict.memory.weights == pytest.approx(size * (2 if "dtype" in flags else 1) / verdict.shards, rel=0.001)
    assert verdict.memory.fits == (fix is None)
    assert verdict.memory.fix.startswith(fix or "")


@pytest.mark.skipif(host.available_memory() > 160e9, reason="it fits on this machine")
def test_too_little_memory_exits_2(falcon_40b):
    result = command("check", "--model-id", falcon_40b[0], "--dtype", "float32")
    assert (result.returncode, "Too little memory" in result.stderr, "Weights" in result.stdout) == (2, True, True)
