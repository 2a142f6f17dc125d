import codecs
import json
import subprocess
import threading
import time
from collections import Counter
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.metadata import version
from pathlib import Path

import psutil
import pytest

from tests.support import tiny
from tests.support.server import TRIREME, alive, run, wait_for
from trireme.cli.batch.input_file import read_lines, read_requests
from trireme.cli.batch.output_file import Error, OutputFile, Result
from trireme.config.errors import LoadError


def line(custom_id, url="/v1/completions", **body):
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": url, "body": body}).encode()


def results(path):
    return [json.loads(text) for text in path.read_bytes().splitlines()]


@pytest.fixture
def files(tmp_path):
    return tmp_path / "in.jsonl", tmp_path / "out.jsonl"


def batch(files, *flags):
    return run("batch", "-i", files[0], "-o", files[1], *flags)


def test_version():
    assert run("--version").stdout == f"trireme {version('trireme-llm')}\n"


def test_each_line_gets_the_gateway_s_answer_or_an_error_of_its_own(agent, files):
    bodies = {
        "/v1/chat/completions": {"messages": [{"role": "user", "content": "@think"}]},
        "/v1/completions": {"prompt": ["Hi", "Ho"], "n": 2, "stream": False},
        "/v1/responses": {"input": "@rower"},
    }
    bad = [
        (b'{"custom_id": "cut", "body": {', None, "invalid_json_line"),
        (b"[1, 2]", None, "invalid_json_line"),
        (b'{"body": ' + b"[" * 100_000, None, "invalid_json_line"),
        (line("latin", prompt="cafe").replace(b"cafe", b"caf\xe9"), None, "invalid_utf8"),
        (line(None, prompt="Hi"), None, "missing_custom_id"),
        (line(7, prompt="Hi"), None, "missing_custom_id"),
        (line("/v1/responses", prompt="Hi"), None, "duplicate_custom_id"),
        (line("get", prompt="Hi").replace(b"POST", b"GET"), "get", "invalid_method"),
        (line("admin", "/v1/unload_lora_adapter", lora_name="a"), "admin", "invalid_url"),
        (line("listed", ["/v1/completions"]), "listed", "invalid_url"),
        (b'{"custom_id": "bare", "url": "/v1/completions"}', "bare", "invalid_body"),
        (line("stream", prompt="Hi", stream=True), "stream", "invalid_body"),
        (line("hot", prompt="Hi", temperature=-1), "hot", "validation"),
        (line("many", prompt="Hi", n=10**6), "many", "validation"),
        (line("long", prompt="a" * 9000), "long", "context_length_exceeded"),
        (line("other", prompt="Hi", model="gpt-4o"), "other", "not_found"),
    ]
    good = [line(url, url, **body) for url, body in bodies.items()]
    files[0].write_bytes(codecs.BOM_UTF8 + b"\r\n".join([*good, b"", b" \t", *(text for text, _, _ in bad)]))
    done = batch(files, "--url", agent.url + "/v1")
    assert done.returncode == 0 and "19 of 19 lines" in done.stderr and "16 of them" in done.stderr, done.stderr

    found = results(files[1])
    errors = sorted(
        (each["error"]["line"], each["custom_id"], each["error"]["code"]) for each in found if each["error"]
    )
    assert errors == [(number, custom_id, code) for number, (_, custom_id, code) in enumerate(bad, 6)]
    responses = {each["custom_id"]: each["response"] for each in found}
    assert (responses["hot"]["status_code"], responses["other"]["status_code"], responses["get"]) == (400, 404, None)
    assert responses["hot"]["body"] == agent.call("/v1/completions", {"prompt": "Hi", "temperature": -1})[1]
    for url in ("/v1/chat/completions", "/v1/completions"):
        assert responses[url]["body"]["choices"] == agent.call(url, bodies[url])[1]["choices"]
        assert responses[url]["status_code"] == 200 and responses[url]["request_id"]
    assert responses["/v1/responses"]["body"]["output"][0]["content"][0]["text"] == "🚣"


def test_a_killed_batch_leaves_no_process_and_resumes_with_each_answer_once(llama, files):
    count, prompts = 300, [f"The fox {number}" for number in range(7)]
    body = {"max_tokens": 4, "temperature": 0, "return_token_ids": True}
    files[0].write_bytes(b"\n".join(line(str(n), prompt=prompts[n % 7], n=1 + n % 2, **body) for n in range(count)))
    flags = ["--model-id", llama.folder, "--max-concurrent-requests=16"]
    with subprocess.Popen([TRIREME, "batch", "-i", files[0], "-o", files[1], *flags]) as first:
        try:
            wait_for(lambda: first.poll() is not None or (files[1].exists() and files[1].stat().st_size > 50_000))
            psutil.Process(first.pid).suspend()
            descendants = psutil.Process(first.pid).children(recursive=True)
        finally:
            first.kill()
    assert any("tritonserver" in process.name() for process in descendants)
    wait_for(lambda: not any(map(alive, descendants)), seconds=30)
    assert not list(Path("/dev/shm").glob(f"trireme_{first.pid}_*"))
    kept = files[1].read_bytes()[:-20]
    assert 0 < kept.count(b"\n") < count - 1
    files[1].write_bytes(kept)

    resumed = batch(files, *flags)
    assert resumed.returncode == 0, resumed.stderr
    assert files[1].read_bytes().startswith(kept[: kept.rindex(b"\n")])
    found = results(files[1])
    assert sorted(int(each["custom_id"]) for each in found) == list(range(count))
    expected = [tiny.greedy(llama.model, tiny.byte_level_tokenizer().encode(prompt), 4)[0] for prompt in prompts]
    for each in found:
        number = int(each["custom_id"])
        tokens = [choice["token_ids"] for choice in each["response"]["body"]["choices"]]
        assert tokens == [expected[number % 7]] * (1 + number % 2)
    assert "Starting tritonserver" not in batch(files, *flags).stderr and results(files[1]) == found


class Scripted(BaseHTTPRequestHandler):
    """A server of 6 places. A request's `script` says what happens at each attempt, and after that it is answered."""

    def do_GET(self):
        pages = {"/v1/models": {"data": [{"id": self.server.model}]}, "/info": {"max_concurrent_requests": 6}}
        pages |= {"/health": {}} if self.server.is_healthy else {}
        page = pages.get(self.path.partition("?")[0])
        self.reply(404 if page is None else 200, json.dumps(page))

    def do_POST(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers["content-length"])))
        name, script = str(body["prompt"]), body.get("script", [])
        size = body.get("n", 1) * (len(body["prompt"]) if isinstance(body["prompt"], list) else 1)
        with server.lock:
            attempt = server.attempts[name]
            server.attempts[name] += 1
            server.live += size
            server.peak = max(server.peak, server.live)
        if body.get("waits"):
            wait_for(lambda: server.peak >= 6, 20)
            time.sleep(0.02)
        with server.lock:
            server.live -= size
        step = script[attempt] if attempt < len(script) else 200
        if step == 200:
            self.reply(200, json.dumps({"model": server.model, "echo": name}, indent=2))
        elif isinstance(step, list):
            self.reply(*step)
        elif step != "hang up":
            self.reply(step, json.dumps({"error": {"message": "No.", "code": "scripted"}}))

    def reply(self, status, text):
        self.send_response(status)
        self.send_header("content-length", len(text))
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


@contextmanager
def scripted_server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Scripted) as server:
        vars(server).update(model="tiny", is_healthy=True, attempts=Counter(), live=0, peak=0)
        server.lock, server.url = threading.Lock(), f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_the_server_is_kept_full_and_never_overfilled_and_passing_failures_are_retried(files):
    passing = [[429] * 2, [503, 502], ["hang up"], [500], [[404, "<html>"]], [[200, "<html>"]]]
    lines = [line(f"w{n}", prompt=[f"w{n}", "b"][: 1 + n % 2], n=1 + n % 2, waits=True) for n in range(20)]
    lines += [line(f"p{n}", prompt=f"p{n}", script=script) for n, script in enumerate(passing)]
    files[0].write_bytes(b"\n".join([*lines, line("poison", prompt="poison", script=[500] * 9)]))
    with scripted_server() as server:
        assert batch(files, "--url", server.url).returncode == 0
    assert server.peak == 6
    statuses = {each["custom_id"]: each["response"]["status_code"] for each in results(files[1])}
    assert statuses.pop("poison") == 500 and list(statuses.values()) == [200] * 26


def test_a_server_that_is_down_ends_the_run_and_is_no_line_s_answer(files):
    files[0].write_bytes(line("a", prompt="a") + b"\n" + line("b", prompt="b", script=[500] * 99))
    with scripted_server() as server:
        server.is_healthy = False
        flags = ["--url", server.url, "--max-concurrent-requests=1", "--retry-timeout=0.4"]
        down = batch(files, *flags)
        assert down.returncode == 1 and "--retry-timeout" in down.stderr and "again" in down.stderr, down.stderr
        assert [each["custom_id"] for each in results(files[1])] == ["a"]

        files[0].write_bytes(line("a", prompt="a") + b"\n" + line("b", prompt="new", script=[401]))
        refused = batch(files, *flags)
        assert refused.returncode == 2 and "--api-key" in refused.stderr, refused.stderr

        server.model = "another"
        mixed = batch(files, *flags)
        assert mixed.returncode == 2 and "has answers of tiny" in mixed.stderr, mixed.stderr

        server.model = "tiny"
        assert batch(files, *flags).returncode == 0
    assert [(each["custom_id"], each["error"]) for each in results(files[1])] == [("a", None), ("b", None)]
    assert server.attempts["a"] == 1


def test_a_corrected_line_cannot_take_the_id_of_a_later_one_that_has_its_answer(files):
    files[0].write_bytes(line("a") + b"\n" + line("a"))
    corrected, answered = read_requests(files[0], {"a": 2})
    assert (corrected.code, answered.custom_id) == ("duplicate_custom_id", "a")


def open_output(files):
    return OutputFile(files[1], {each.number: each.digest for each in read_lines(files[0])})


@pytest.fixture
def finished(files):
    """The output of a batch of three lines."""
    files[0].write_bytes(b"\n".join(line(name) for name in "abc"))
    output = open_output(files)
    for each in read_lines(files[0]):
        output.write(each.number, Result.of(each, "é", None, Error("code", "No.", each.number)))
    output.close()
    return files[1].read_bytes()


def test_an_output_that_is_cut_at_any_byte_keeps_its_whole_results(files, finished):
    for text in [*(finished[:end] for end in range(len(finished) + 1)), finished + b"\0\0", finished[:-9] + b"\0"]:
        files[1].write_bytes(text)
        output = open_output(files)
        output.close()
        whole = [each for each in finished.splitlines(keepends=True) if each.strip() in text]
        assert files[1].read_bytes() == b"".join(whole) and len(output.done) == len(whole)


def test_an_output_that_is_not_this_input_s_is_refused_and_left_alone(files, finished):
    foreign = {
        b"my notes": "not a result",
        line("a"): "not a result",
        b'{"id": "batch_req_123", "custom_id": "a", "response": null, "error": null}\n': "not a result",
        finished + finished[:-9]: "a second result",
    }
    for text, cause in foreign.items():
        files[1].write_bytes(text)
        with pytest.raises(LoadError, match=cause):
            open_output(files)
        assert files[1].read_bytes() == text
    files[1].write_bytes(finished)
    for lines in ([line("a"), line("b", prompt="edited"), line("c")], [line("a")]):
        files[0].write_bytes(b"\n".join(lines))
        with pytest.raises(LoadError, match=r"Line 2 .* another input"):
            open_output(files)
    files[0].write_bytes(codecs.BOM_UTF8 + b"\r\n".join(line(name) for name in "abcd"))
    output = open_output(files)
    assert output.done == {1, 2, 3}, "a longer input, saved in another editor, is the same batch"
    second = batch(files, "--model-id", files[0].parent)
    output.close()
    assert second.returncode == 2 and "Another run is writing" in second.stderr


def test_files_that_cannot_be_a_batch_are_refused(files, tmp_path):
    files[0].write_text(line("a").decode(), "utf-16")
    for path, cause in ((files[0], "UTF-16"), (tmp_path, "not a regular file"), (files[1], "No such file")):
        with pytest.raises(LoadError, match=cause):
            list(read_lines(path))
    for path, cause in ((tmp_path, "not a regular file"), (tmp_path / "no/folder", "No such file")):
        with pytest.raises(LoadError, match=cause):
            OutputFile(path, {})
