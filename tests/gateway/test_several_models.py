"""One gateway before a Triton that someone else started, with two of our ensembles and a model that is not ours."""

from contextlib import contextmanager
from types import SimpleNamespace

import openai
import pytest
from tritonclient.grpc import InferenceServerClient

from tests.support import tiny
from tests.support.adapters import adapt
from tests.support.server import TRIREME, Server, wait_for
from trireme.config.options import ModelOptions
from trireme.gateway.catalog import Names, Served
from trireme.preflight.setup import prepare
from trireme.repository.configs import write_repository

PROMPT = [5, 6, 7]
STRANGER = """
class TritonPythonModel:
    def execute(self, requests):
        raise SystemExit("The gateway must not call another team's model.")
"""
STRANGER_CONFIG = 'backend: "python" input {name: "x" data_type: TYPE_FP32 dims: 1} instance_group {kind: KIND_CPU}'


@contextmanager
def gateway_before(triton, *flags):
    with Server.start([TRIREME, "gateway", "--triton", f"127.0.0.1:{triton.grpc_port}", *flags], "Ready:") as gateway:
        yield gateway


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    root = tmp_path_factory.mktemp("site")
    small, large = tiny.llama(root / "acme/small"), tiny.gpt2(root / "acme/large")
    sql = adapt(small, root / "sql")

    def build(name, checkpoint, **flags):
        options = ModelOptions.parse({"model_id": checkpoint.folder, **flags})
        write_repository(prepare(options), root / "repository", name)

    build("first", small, lora_adapters={"sql": sql.folder})
    build("second", large)
    (root / "repository/stranger_llm/1").mkdir(parents=True)
    (root / "repository/stranger/1").mkdir(parents=True)
    for name in ("stranger", "stranger_llm"):
        (root / "repository" / name / "1/model.py").write_text(STRANGER)
        (root / "repository" / name / "config.pbtxt").write_text(STRANGER_CONFIG)
    loaded = [f"--load-model={name}" for name in ("first", "second", "stranger", "stranger_llm")]
    flags = ["--model-control-mode=explicit", "--disable-auto-complete-config", *loaded]
    with Server.repository(root / "repository", *flags) as triton, gateway_before(triton) as gateway:
        yield SimpleNamespace(triton=triton, gateway=gateway, small=small, large=large, sql=sql, build=build)


def complete(gateway, model, path="/v1/completions"):
    body = {"model": model, "prompt": PROMPT, "max_tokens": 8, "temperature": 0}
    return gateway.call(path, body | {"ignore_eos": True, "return_token_ids": True})


def assert_answers(gateway, model, checkpoint, **options):
    status, body = complete(gateway, model, **options)
    assert status == 200, body
    assert body["choices"][0]["token_ids"] == tiny.greedy(checkpoint.model, PROMPT, 8, eos_token_id=None)[0]


def listed(gateway):
    return [model.id for model in openai.OpenAI(base_url=gateway.url + "/v1", api_key="-").models.list()]


def test_each_name_gets_its_own_model(site):
    assert listed(site.gateway) == [str(site.small.folder), "sql", str(site.large.folder)]
    for checkpoint, names in (
        (site.small, ["first", "small", "acme/small", str(site.small.folder)]),
        (site.large, ["second", "large"]),
        (site.sql, ["sql", "first:sql"]),
    ):
        for name in names:
            assert_answers(site.gateway, name, checkpoint)
    assert site.gateway.call("/v1/models/second")[1]["id"] == str(site.large.folder)


@pytest.mark.parametrize("name", ["other/small", "stranger", "second:sql", "all", "/", "."])
def test_no_other_name_gets_any(site, name):
    status, body = complete(site.gateway, name)
    assert (status, str(site.large.folder) in body["error"]["message"]) == (404, True)


def test_routes_without_a_model_take_it_from_the_query(site):
    status, body = site.gateway.call("/generate", {"inputs": "Hi"})
    assert (status, "?model=" in body["error"]) == (422, True)
    assert site.gateway.call("/info?model=large")[1]["max_total_tokens"] == 128
    assert site.gateway.call("/tokenize", {"model": "small", "prompt": "Hi"})[1]["max_model_len"] == 512
    request = {"inputs": "Hi", "parameters": {"max_new_tokens": 8}}
    with_adapter = {"inputs": "Hi", "parameters": {"max_new_tokens": 8, "adapter_id": "sql"}}
    answer = site.gateway.call("/generate?model=sql", request)
    assert answer == site.gateway.call("/generate?model=small", with_adapter)
    assert answer != site.gateway.call("/generate?model=small", request)


def test_named_ensembles_are_the_only_ones_and_the_first_is_the_default(site):
    with gateway_before(site.triton, "--name", "second") as gateway:
        assert listed(gateway) == [str(site.large.folder)]
        assert_answers(gateway, "tgi", site.large)
        assert complete(gateway, "small")[0] == 404
        assert gateway.call("/tokenize", {"model": "any", "prompt": "Hi"})[0] == 200


def test_models_come_and_go(site):
    gateway = site.gateway
    assert_answers(gateway, "large", site.large)
    with InferenceServerClient(f"127.0.0.1:{site.triton.grpc_port}") as triton:
        triton.unload_model("second", unload_dependents=True)
        wait_for(lambda: gateway.call("/health?model=second")[0] == 503)
        assert (gateway.call("/health")[0], listed(gateway)) == (200, [str(site.small.folder), "sql"])
        assert [complete(gateway, name)[0] for name in ("second", "large")] == [503, 503]
        assert_answers(gateway, "small", site.small)

        site.build("second", site.small)  # The same id twice, and none that is called large.
        triton.load_model("second")
    assert listed(gateway) == ["first", "sql", "second"]
    assert complete(gateway, "large")[0] == 404
    status, body = complete(gateway, "small")
    assert (status, "Use one of: first, second." in body["error"]["message"]) == (400, True)
    assert_answers(gateway, "second", site.small)


@pytest.mark.parametrize(
    ("name", "matches"),
    [("Llama-3-8B", True), ("meta-llama/Llama-3-8B", True), ("my-org/Llama-3-8B", False), ("8B", False)],
)
def test_an_organisation_may_be_left_out_but_not_exchanged(name, matches):
    status = SimpleNamespace(model_id="meta-llama/Llama-3-8B", limits=SimpleNamespace(adapters=()))
    assert Names({"ensemble": status}).shortened(name) == [Served("ensemble")] * matches
