"""Downloads, from a small stand-in for the Hub on loopback."""

import hashlib
import json
import os
import shutil
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack, contextmanager
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlparse

import pytest
import torch

from tests.support import gguf_files, tiny
from tests.support.adapters import adapt
from tests.support.server import obey_modes, run
from trireme.checkpoint.source import Source
from trireme.config.errors import LoadError

COMMIT = "a" * 40


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        parts = urlparse(self.path).path.strip("/").split("/")
        self.server.requests.append((self.command, parts[-1], self.headers.get("Range")))
        if "org" not in parts:  # The Hub's client has a query of its own.
            return self.reply(404, b"")
        self.server.tokens.add(self.headers.get("Authorization"))
        if trouble := self.server.trouble.get("api" if parts[0] == "api" else "files"):
            return self.server.closing.wait() if trouble == "hang" else self.reply(trouble, b"")
        folder = self.server.others.get(parts[parts.index("org") + 1], self.server.folder)
        commit = self.server.commit
        files = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
        if refused := {"gated": "GatedRepo", "unknown": "RepoNotFound", "v9": "RevisionNotFound"}.get(
            next((part for part in parts if part in ("gated", "unknown", "v9")), None)
        ):
            return self.reply(404 if "v9" in parts else 401, b"", {"X-Error-Code": refused})
        if parts[0] == "api" and COMMIT in parts:  # As a mirror does that lists only branches.
            return self.reply(404, b"")
        if "tree" in parts:
            listing = [
                {"type": "file", "path": name, "size": len(data), "oid": digest(data)} for name, data in files.items()
            ]
            return self.reply(200, json.dumps(listing).encode())
        if parts[0] == "api":
            siblings = [{"rfilename": name} for name in files]
            return self.reply(200, json.dumps({"id": "org/model", "sha": commit, "siblings": siblings}).encode())
        data = files["/".join(parts[parts.index("resolve") + 2 :])]
        headers = {"ETag": f'"{digest(data)}"', "X-Repo-Commit": commit}
        if self.server.serves_ranges and (wanted := self.headers.get("Range")):
            start, end = map(int, wanted.removeprefix("bytes=").split("-"))
            return self.reply(206, data[start : end + 1], headers)
        return self.reply(200, data, headers)

    do_HEAD = do_GET

    def reply(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    def log_message(self, *_):
        pass


def digest(data):
    return hashlib.sha1(data).hexdigest()


@contextmanager
def serve_hub(tmp_path):
    checkpoint = tiny.llama(tmp_path / "hub")
    torch.save(checkpoint.model.state_dict(), checkpoint.folder / "pytorch_model.bin")
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder, server.model, server.requests = checkpoint.folder, checkpoint.model, []
        server.serves_ranges, server.commit, server.tokens = True, COMMIT, set()
        server.others = {}  # Folders of further repositories, by name.
        server.trouble, server.closing = {}, threading.Event()  # A status or "hang", for the "api" or for "files".
        settings = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path / "home")}
        environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")} | settings
        server.environment = environment
        server.run = lambda *arguments, **more: run(*arguments, env=environment | more)
        server.downloaded = lambda: {path.name for path in tmp_path.glob("home/hub/*/snapshots/*/*")}
        server.home = tmp_path / "home"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.closing.set()
        server.shutdown()


@pytest.fixture
def hub(tmp_path):
    with serve_hub(tmp_path) as server:
        yield server


@pytest.fixture(scope="module")
def verified(tmp_path_factory):
    """Gives a Hub whose model `verify` has downloaded in this form, and that run. Each form is run once."""
    with ExitStack() as stack:

        @cache
        def verify(form):
            hub = stack.enter_context(serve_hub(tmp_path_factory.mktemp("verified")))
            if form.endswith(".bin"):
                (hub.folder / "model.safetensors").unlink()
            return hub, hub.run("verify", "--model-id", "org/model", "--max-tokens", 3)

        yield verify


def test_check_reads_a_hub_model_s_headers_without_its_weights(hub):
    answer = json.loads(hub.run("check", "--json", "--model-id", "org/model").stdout)
    assert (answer["ok"], answer["dtype"], answer["memory"]["fits"]) == (True, "float32", True)
    assert not hub.downloaded() & {"model.safetensors", "pytorch_model.bin"}


def test_check_reads_the_headers_of_a_hub_model_in_several_files(hub):
    tiny.Checkpoint(hub.folder, hub.model).resave(form="model.safetensors.index.json")
    answer = json.loads(hub.run("check", "--json", "--model-id", "org/model").stdout)
    assert (answer["ok"], answer["dtype"], answer["memory"]["fits"]) == (True, "float32", True)
    assert not any(name.endswith(".safetensors") for name in hub.downloaded())


def test_a_bad_hub_model_is_refused_before_its_download(hub):
    tiny.Checkpoint(hub.folder, None).edit(mlp_bias=True)
    assert "no tensor layers.0.mlp.gate_proj.bias" in hub.run("verify", "--model-id", "org/model").stderr
    assert not hub.downloaded() & {"model.safetensors", "pytorch_model.bin"}


@pytest.mark.parametrize("form", ["model.safetensors", "pytorch_model.bin"])
def test_one_format_is_downloaded_and_then_works_offline(verified, form):
    hub, result = verified(form)
    assert (result.returncode, "12 of 12 tokens agree" in result.stdout) == (0, True), result
    assert hub.downloaded() & {"model.safetensors", "pytorch_model.bin"} == {form}
    hub.requests.clear()
    assert hub.run("check", "--model-id", "org/model", HF_HUB_OFFLINE="1").returncode == 0
    assert hub.run("check", "--model-id", hub.folder).returncode == 0
    assert hub.requests == []


def test_a_volume_that_cannot_be_written_is_still_read(verified, tmp_path):
    hub, download = verified("model.safetensors")

    def check(model_id, cache):
        return run(
            "check", "--model-id", model_id, env=hub.environment | {"HF_HUB_CACHE": cache}, preexec_fn=obey_modes
        )

    assert download.returncode == 0
    shutil.copytree(hub.home, tmp_path / "home", symlinks=True)
    for path in (tmp_path / "home", *(tmp_path / "home").rglob("*")):
        path.chmod(0o555)
    hub.requests.clear()
    for volume in ("home/hub", "home"):  # As TGI's older and newer images fill it.
        assert check("org/model", str(tmp_path / volume)).returncode == 0
    result = check("org/other", str(tmp_path / "home"))
    assert (result.returncode, "cannot write to" in result.stderr, "--user" in result.stderr) == (2, True, True)
    assert hub.requests == []


def test_a_cached_model_is_checked_while_the_hub_is_down(verified):
    hub, _ = verified("model.safetensors")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        down = f"http://127.0.0.1:{closed.getsockname()[1]}"
        assert hub.run("check", "--model-id", "org/model", HF_ENDPOINT=down).returncode == 0
        assert "cannot be fetched" in hub.run("check", "--model-id", "org/other", HF_ENDPOINT=down).stderr


def test_a_repository_may_hold_only_a_tokenizer_but_not_nothing(hub, llama):
    for path in hub.folder.iterdir():
        if not path.name.startswith("tokenizer"):
            path.unlink()
    for offline in ("0", "1"):
        result = hub.run("check", "--model-id", llama.folder, "--tokenizer", "org/model", HF_HUB_OFFLINE=offline)
        assert result.returncode == 0, result
    for path in hub.folder.iterdir():
        path.unlink()
    result = hub.run("check", "--model-id", "org/empty")
    assert (result.returncode, "org/empty has no config.json" in result.stderr) == (2, True), result


def test_templates_are_downloaded_wherever_they_lie(hub):
    (hub.folder / "chat_template.json").write_text('{"chat_template": "{{ messages }}"}')
    (hub.folder / "additional_chat_templates").mkdir()
    (hub.folder / "additional_chat_templates/tool_use.jinja").write_text("{{ tools }}{{ messages }}")
    result = hub.run("check", "--model-id", "org/model")
    assert result.returncode == 0, result
    assert {"chat_template.json", "additional_chat_templates"} <= hub.downloaded()


@pytest.fixture
def gguf_hub(hub):
    """It has the model in one file as F16, and in a folder of two as BF16."""
    shutil.rmtree(hub.folder)
    (hub.folder / "BF16").mkdir(parents=True)
    gguf_files.convert(hub.model, hub.folder / "m-F16.gguf", types="F16")
    gguf_files.convert(hub.model, hub.folder / "BF16/m-BF16.gguf", types="BF16", split_max_tensors=11)
    hub.ggufs = lambda: {path.name: path.read_bytes() for path in hub.home.glob("hub/*/snapshots/**/*.gguf")}
    return hub


def test_a_gguf_type_is_checked_without_a_download_and_then_fetched_alone(gguf_hub):
    hub = gguf_hub
    answer = json.loads(hub.run("check", "--json", "--model-id", "org/model:bf16").stdout)
    assert (answer["ok"], answer["dtype"], answer["memory"]["fits"], hub.ggufs()) == (True, "bfloat16", True, {})

    code = "from trireme.preflight.check import *; print(fetch(ModelOptions('org/model:BF16')).bundle.base.folder.name)"
    assert subprocess.check_output([sys.executable, "-c", code], env=hub.environment, text=True).strip() == COMMIT
    assert hub.ggufs() == {path.name: path.read_bytes() for path in hub.folder.glob("BF16/*")}
    assert len(hub.ggufs()) == 2

    hub.requests.clear()
    assert hub.run("check", "--model-id", "org/model:BF16", HF_HUB_OFFLINE="1").returncode == 0
    assert hub.requests == []
    result = hub.run("check", "--model-id", "org/model:Q4_K_M")
    assert (result.returncode, "It has: BF16, F16." in " ".join(result.stderr.split())) == (2, True), result


def test_a_gguf_file_is_downloaded_whole_from_a_mirror_that_serves_no_parts(gguf_hub):
    gguf_hub.serves_ranges = False
    answer = json.loads(gguf_hub.run("check", "--json", "--model-id", "org/model:F16").stdout)
    assert (answer["dtype"], list(gguf_hub.ggufs())) == ("float16", ["m-F16.gguf"])


@pytest.mark.parametrize(
    ("name", "hub_id"),
    [
        ("hf.co/org/model-GGUF:Q4_K_M", "org/model-GGUF:Q4_K_M"),
        ("https://huggingface.co/org/model-1.5B/tree/main", "org/model-1.5B"),
        ("https://huggingface.co/org/model/resolve/main/Q8_0/m.gguf?download=true", "org/model:Q8_0/m.gguf"),
        ("org/model/m-Q8_0.gguf", "org/model:m-Q8_0.gguf"),
    ],
)
def test_a_hub_address_is_answered_with_the_id_to_give(name, hub_id):
    with pytest.raises(LoadError) as refusal:
        Source.find(name)
    assert str(refusal.value).endswith(f"For the model on the Hub, give {hub_id}.")


def test_a_mistyped_path_within_a_folder_here_is_not_taken_for_a_hub_address(tmp_path, monkeypatch):
    (tmp_path / "models").mkdir()
    monkeypatch.chdir(tmp_path)
    with pytest.raises(LoadError, match="does not exist"):
        Source.find("models/smol/m.gguf")


def test_a_folder_that_cannot_be_read(tmp_path):
    (tmp_path / "private").mkdir(0o000)
    for place in ("private/model", "private", "x" * 300):
        result = run("check", "--model-id", tmp_path / place, preexec_fn=obey_modes)
        assert (result.returncode, "Traceback" in result.stderr) == (2, False), result.stderr


def test_an_adapter_on_the_hub(hub, llama):
    shutil.rmtree(hub.folder)
    adapt(llama, hub.folder)
    assert "Pass --base-model" in hub.run("check", "--model-id", "org/model").stderr
    result = hub.run("verify", "--model-id", "org/model", "--base-model", llama.folder, "--max-tokens", 3)
    assert (result.returncode, "12 of 12 tokens agree" in result.stdout) == (0, True), result
    result = hub.run("check", "--model-id", llama.folder, "--lora-adapters", "org/model@main", HF_HUB_OFFLINE="1")
    assert "adapter_id org/model is org/model" in result.stdout, result


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["org/gated"], "Accept its terms"),
        (["org/unknown"], "Check the spelling"),
        (["org/model", "--revision=v9"], "--revision"),
    ],
)
def test_the_hub_s_refusals(hub, flags, words):
    result = hub.run("check", "--model-id", *flags)
    assert (result.returncode, words in result.stderr, "Traceback" in result.stderr) == (2, True, False), result


# What `serve` and LLM do first. Without a refresh, it is what the models of a bare tritonserver do.
FETCH = """
import json, sys
from trireme.preflight.check import ModelOptions, fetch
for flags in json.loads(sys.argv[1]):
    for refresh in (True, False):
        print(fetch(ModelOptions.parse(flags), refresh=refresh).bundle.base.snapshot.name)
"""


def fetched(hub, *models, **variables):
    """The commits that these models are served from."""
    command = [sys.executable, "-c", FETCH, json.dumps(models)]
    result = subprocess.run(command, env=hub.environment | variables, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    return set(result.stdout.split())


EVERY_KIND = (
    {"model_id": "org/model", "tokenizer": "org/tokenizer", "lora_adapters": "org/adapter", "trust_remote_code": True},
    {"model_id": "org/adapter"},
    {"model_id": "org/gguf:F16"},
)


@pytest.fixture(scope="module")
def cached(tmp_path_factory):
    """A Hub from which a repository of every kind has been downloaded, with TGI's variable for the token."""
    root = tmp_path_factory.mktemp("cached")
    with serve_hub(root) as hub:
        hub.others = {name: root / name for name in ("adapter", "tokenizer", "gguf")}
        adapter = adapt(tiny.Checkpoint(hub.folder, hub.model), root / "adapter")
        adapter.edit("adapter_config.json", base_model_name_or_path="org/model")
        shutil.copy(hub.folder / "config.json", adapter.folder)  # Then only the Hub can say that it has no weights.
        tiny.byte_level_tokenizer().save_pretrained(root / "tokenizer")
        (root / "gguf").mkdir()
        gguf_files.convert(hub.model, root / "gguf/m-F16.gguf", types="F16")
        assert fetched(hub, *EVERY_KIND, HF_API_TOKEN="hf_of_tgi") == {COMMIT}
        assert hub.tokens == {"Bearer hf_of_tgi"}
        yield hub


@pytest.mark.parametrize("trouble", [{"api": "hang"}, {"api": 503}, {"api": 429}, {"files": "hang"}], ids=str)
def test_what_is_cached_starts_whatever_the_hub_s_trouble(cached, trouble):
    cached.trouble = {"files": "hang"} | trouble
    cached.requests.clear()
    assert fetched(cached, *EVERY_KIND) == {COMMIT}
    if trouble.get("api") == "hang":
        assert [name for _, name, _ in cached.requests].count("main") <= 1, "each repository waited by itself"


def test_a_newer_commit_that_was_only_checked_does_not_hide_the_cached_one(hub):
    model = {"model_id": "org/model"}
    assert fetched(hub, model, HF_API_TOKEN="hf_of_tgi", HF_TOKEN="hf_own") == {COMMIT}
    assert hub.tokens == {"Bearer hf_own"}
    hub.commit = "b" * 40
    assert hub.run("check", "--model-id", "org/model").returncode == 0
    hub.trouble = {"api": 503, "files": 503}
    result = hub.run("check", "--model-id", "org/model")
    assert (result.returncode, "Using the cached commit aaaaaaa" in result.stderr) == (0, True), result
    assert [ref.read_text() for ref in hub.home.glob("hub/*/refs/main")] == [COMMIT]
    hub.trouble = {}
    assert fetched(hub, model) == {hub.commit}
