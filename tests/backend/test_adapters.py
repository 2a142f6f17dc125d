"""Adapters through a real tritonserver."""

from tests.support import tiny
from tests.support.adapters import adapt
from tests.support.server import Server, obey_modes

PROMPTS = tiny.prompts(3, 40)


def tokens(model, prompt):
    return tiny.greedy(model, prompt, 12, eos_token_id=None)[0]


def test_an_adapter_in_a_read_only_folder(tmp_path):
    adapter = adapt(tiny.model(tmp_path / "base", "bloom"), tmp_path / "adapter")
    before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    for path in before:
        path.chmod(0o555)
    with Server.serve("--model-id", "adapter", cwd=tmp_path, preexec_fn=obey_modes) as server:
        answer = server.generate(input_ids=PROMPTS[1], max_tokens=12, ignore_eos=True)
        assert answer["output_ids"] == tokens(adapter.model, PROMPTS[1])
        status, body = server.post("ensemble/generate", {"text_input": "Hi", "adapter_id": "x"})
        assert (status, "none. Give it some with --lora-adapters" in body["error"]) == (400, True)
        for route in ("load", "unload"):
            status, body = server.call(f"/v1/{route}_lora_adapter", {"lora_name": "x", "lora_path": str(tmp_path)})
            assert (status, "--allow-adapter-updates" in str(body)) == (404, True)
        assert server.post("ensemble_adapters/generate", {"action": "unload", "lora_name": "x"})[0] == 404
    assert before == {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}


def test_requests_choose_their_adapters_on_two_shards(llama, tmp_path):
    models = {id: adapt(llama, tmp_path / id, seed=len(id)).model for id in ("sql", "chat", "legal")}
    flags = ["--model-id", llama.folder, "--num-shard", 2, "--lora-adapters", ",".join(f"{id}={id}" for id in models)]
    with Server.serve(*flags, cwd=tmp_path) as server:
        fields = {"max_tokens": 12, "ignore_eos": True, "stream": True}
        streams = [
            (server.stream(input_ids=prompt, adapter_id=id, **fields), tokens(model, prompt))
            for prompt in PROMPTS
            for id, model in (models | {"": llama.model}).items()
        ]
        assert [stream.finish().joined("output_ids") for stream, _ in streams] == [expected for _, expected in streams]
        status, body = server.post("ensemble/generate", {"text_input": "Hi", "adapter_id": "sq"})
        assert (status, "'sq' is unknown. The server has: sql, chat, legal." in body["error"]) == (400, True)
