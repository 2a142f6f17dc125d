"""The API key, the log, the page in a real browser, and TGI's own command lines."""

import json
import os
import re
import stat
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.support import quantized, tiny
from tests.support.adapters import adapt
from tests.support.forms import FORMS
from tests.support.server import Server, port_flags, run, wait_for
from trireme.backend.request_log import RequestRecord
from trireme.cli.launcher import NO_EFFECT, REFUSED
from trireme.config.options import flag_name

KEY, TOKEN = "key-6f1c2a", "hf_abcdefghijklmnopqrstuvwxyz01234567"
RECORD_KEYS = set(RequestRecord.__annotations__)
BEARER = {"Authorization": f"Bearer {KEY}"}
BODY = {"inputs": "A private prompt", "parameters": {"max_new_tokens": 2}}


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    """Its model has no chat template."""
    folder = tiny.llama(tmp_path_factory.mktemp("plain")).folder
    (folder / "chat_template.jinja").unlink()
    flags = [
        "--hostname",
        "127.0.0.2",
        "--json-output",
        "--payload-limit",
        5000,
        "--cors-allow-origin",
        "http://a.test",
    ]
    with Server.serve("--model-id", folder, *flags, env=os.environ | {"API_KEY": KEY, "HF_TOKEN": TOKEN}) as server:
        server.url = server.url.replace("127.0.0.1", "127.0.0.2")
        yield server


def test_the_key_guards_every_route_but_health(guarded):
    routes = dict.fromkeys(["/info", "/metrics", "/playground", "/v1/models"]) | dict.fromkeys(["/", "/tokenize"], BODY)
    for path, body in routes.items():
        for wrong in ({}, {"Authorization": f"Bearer {KEY}x"}, {"Authorization": KEY}, {"Authorization": "Basic é"}):
            assert guarded.call(path, body, **wrong)[0] == 401
        assert guarded.call(path, body, **BEARER)[0] == 200
    assert [guarded.call(path)[0] for path in ("/health", "/ping", "/", "/elsewhere")] == [200, 200, 200, 401]
    assert guarded.call("/generate", **BEARER)[0] == 405


def test_with_a_key_triton_stays_on_loopback_and_files_are_private(guarded):
    sockets = [s for process in guarded.descendants() for s in process.net_connections() if s.status == "LISTEN"]
    assert {s.laddr.ip.removeprefix("::ffff:") for s in sockets} == {"127.0.0.1"}
    [triton] = [process for process in guarded.descendants() if process.name() == "tritonserver"]
    repository = re.search(r"--model-repository=(\S+)", " ".join(triton.cmdline()))[1]
    assert stat.S_IMODE(os.stat(repository).st_mode) == 0o700
    assert not list(Path("/dev/shm").glob(f"trireme_{guarded.process.pid}_*")), "another user could open it"


def test_sizes_sites_and_a_missing_template(guarded):
    status, body = guarded.call("/generate", {"inputs": "a" * 5000}, **BEARER)
    assert (status, "--payload-limit" in body["error"]) == (413, True)
    assert guarded.call("/generate", BODY, Origin="http://b.test", **BEARER)[0] == 422, "another site's form"
    status, body = guarded.call("/v1/chat/completions", {"messages": [{"role": "user", "content": "Hi"}]}, **BEARER)
    assert (status, "--chat-template" in body["error"]["message"]) == (400, True)


def test_the_log_is_json_and_holds_no_secret(guarded):
    guarded.call("/generate", BODY | {"parameters": {"top_p": 7}}, **BEARER)
    assert guarded.call("/generate", BODY, **BEARER)[0] == 200
    wait_for(lambda: '"message": "Request"' in guarded.log)
    for line in map(json.loads, guarded.log.splitlines()):
        further = line.keys() ^ {"timestamp", "level", "message"}
        assert further <= RECORD_KEYS if line["message"] == "Request" else not further, line
    assert not any(secret in guarded.log for secret in (KEY, TOKEN, "private"))


def test_the_playground_streams_a_chat_and_keeps_markup_as_text(smollm2, browser):
    page, addresses = browser.new_page(), []
    page.on("request", lambda request: addresses.append(request.url))
    page.goto(smollm2.url + "/playground")
    expect(page.locator("#model")).to_have_value(tiny.SMOLLM2)

    def ask(text, tokens):
        page.fill("#temperature", "0")
        page.fill("#tokens", str(tokens))
        page.fill("#prompt", text)
        page.press("#prompt", "Enter")
        expect(page.locator("#send")).to_have_text("Send", timeout=120_000)
        return page.locator(".assistant").last.text_content()

    chat = [{"role": "user", "content": "What is a trireme?"}]
    assert ask(chat[0]["content"], 12) == smollm2.generate(messages=json.dumps(chat), max_tokens=12)["text_output"]
    expect(page.locator("#speed")).to_have_text(re.compile(r"[\d.]+ tokens/s · 12 tokens"))
    page.select_option("#mode", "completion")
    assert "<img src=x>" in ask("<img src=x>\n" * 4, 12)
    assert not page.locator("#log img").count()
    assert all(address.startswith(smollm2.url) for address in addresses)


def test_the_playground_shows_reasoning_apart(agent, browser):
    page = browser.new_page()
    page.goto(agent.url + "/playground")
    page.fill("#prompt", "@think")
    page.click("#send")
    expect(page.locator(".assistant")).to_have_text("It has 170.", timeout=120_000)
    expect(page.locator(".reasoning")).to_have_text("Three banks of oars.")


def test_the_playground_takes_the_key_as_a_password_and_shows_errors(guarded, browser):
    page = browser.new_context(http_credentials={"username": "", "password": KEY}).new_page()
    page.goto(guarded.url + "/playground")
    page.fill("#prompt", "Hi")
    page.click("#send")
    expect(page.locator(".error")).to_contain_text("--chat-template", timeout=120_000)


def scores(server, prompt):
    body = {"prompt": prompt, "max_tokens": 0, "echo": True, "logprobs": 0}
    return server.call("/v1/completions", body)[1]["choices"][0]["logprobs"]["token_logprobs"][1:]


[PROMPT] = tiny.prompts(30)


def test_tgi_s_line_for_a_gptq_starcoder(tmp_path):
    checkpoint = quantized.smaller(tiny.model(tmp_path, "gpt_bigcode", hidden_size=96))
    flags = ["--model-id", tmp_path, "--sharded", "false", "--quantize", "gptq"]
    refused = run("serve", *flags, *port_flags())
    assert (refused.returncode, "--quantize int4" in refused.stderr) == (2, True), refused.stderr
    checkpoint = quantized.gptq(checkpoint)
    with Server.serve(*flags) as server:
        assert scores(server, PROMPT) == pytest.approx(tiny.scores(checkpoint.model, PROMPT).tolist(), abs=1e-3)


def test_tgi_s_environment_for_an_offline_falcon(tmp_path):
    checkpoint = FORMS["falcon 40B"](snapshot := tmp_path / "models--tiiuae--falcon-40b/snapshots" / ("ab" * 20))
    variables = {"MODEL_ID": f"{snapshot}/", "QUANTIZE": "bitsandbytes", "DISABLE_CUSTOM_KERNELS": "true"}
    with Server.serve(env=os.environ | variables | {"NUM_SHARD": "2", "HF_HUB_OFFLINE": "1"}) as server:
        assert scores(server, PROMPT) == pytest.approx(tiny.scores(checkpoint.model, PROMPT).tolist(), abs=0.2)
        assert (
            len(server.ranks()) == 2 and "--disable-custom-kernels (DISABLE_CUSTOM_KERNELS) has no effect" in server.log
        )


def test_tgi_s_line_for_a_llama_adapter_on_eight_shards(tmp_path):
    adapter = adapt(tiny.llama(tmp_path / "base", num_attention_heads=8), tmp_path / "adapter")
    flags = ["--model-id", f"{adapter.folder}/", "--sharded", "true", "--num-shard", 8, "--max-total-tokens", 5120]
    with Server.serve(*flags, "--trust-remote-code") as server:
        assert scores(server, PROMPT) == pytest.approx(tiny.scores(adapter.model, PROMPT).tolist(), abs=1e-3)
        assert (len(server.ranks()), server.call("/info")[1]["max_total_tokens"]) == (8, 5120)


def test_flags_that_would_change_results_are_refused_by_name():
    result = run("serve", "--waiting-served-ratio", "1.2", env=os.environ | {"ROPE_FACTOR": "2"})
    assert (result.returncode, "--rope-factor (ROPE_FACTOR) is not supported" in result.stderr) == (2, True)
    page = (Path(__file__).parents[2] / "docs/from-tgi.md").read_text()
    assert [name for name in (*NO_EFFECT, *REFUSED) if f"`{flag_name(name)}`" not in page] == []
