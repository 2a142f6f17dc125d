"""Request ids, the log's lines, traces and metrics."""

import json
import os
import secrets
import urllib.request

import anthropic
import openai
import pytest
import tritonclient.grpc
from prometheus_client.parser import text_string_to_metric_families

from tests.support import tiny
from tests.support.adapters import adapt
from tests.support.otlp import Receiver, attributes
from tests.support.server import TRIREME, Server, tensors, wait_for
from trireme.cli.gateway_flags import GatewayFlags
from trireme.config.errors import LoadError

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # OpenAI's client says so of /v1/completions.

# Spans are sent at once, by the gateway and by Triton.
ENVIRONMENT = os.environ | {"OTEL_BSP_SCHEDULE_DELAY": "50"}
SECRET = "my private prompt"
SHORT = {"model": "tgi", "prompt": SECRET, "max_tokens": 5, "extra_body": {"ignore_eos": True}}


@pytest.fixture(scope="module")
def receiver():
    with Receiver.running() as receiver:
        yield receiver


@pytest.fixture(scope="module")
def server(receiver, tmp_path_factory):
    base = tiny.llama(tmp_path_factory.mktemp("long"), max_position_embeddings=65536)
    adapter = adapt(base, tmp_path_factory.mktemp("adapter"))
    flags = ["--model-id", base.folder, "--lora-adapters", f"sql={adapter.folder}", "--speculate", 3]
    with Server.serve(*flags, "--otlp-endpoint", receiver.grpc_url, env=ENVIRONMENT) as server:
        yield server


def client_of(server):
    return openai.OpenAI(base_url=server.url + "/v1", api_key="-", max_retries=0)


def line_of(server, request_id):
    def lines():
        records = [line.removeprefix("Request ") for line in server.log.split("\n")[:-1] if line.startswith("Request ")]
        return [record for record in map(json.loads, records) if record["request_id"] == request_id]

    [line] = wait_for(lines)
    return line


def samples(server):
    families = text_string_to_metric_families(server.call("/metrics")[1])
    return {sample.name: sample for family in families for sample in family.samples}


@pytest.mark.parametrize("stream", [False, True])
def test_a_request_s_id_comes_back_and_names_its_line(server, stream):
    id = f'mine "{stream}" \\n'
    create = client_of(server).completions.with_raw_response.create
    response = create(**SHORT | {"model": "sql"}, stream=stream, extra_headers={"X-Request-Id": id})
    list(response.parse())
    line = line_of(server, response.headers["x-request-id"])
    expected = {"request_id": id, "route": "/v1/completions", "status": 200, "adapter": "sql", "generated_tokens": 5}
    assert line.items() >= (expected | {"finish_reason": "length"}).items()
    assert line["queue_ms"] <= line["first_token_ms"] <= line["total_ms"]
    assert ("failure" in line, SECRET in server.log) == (False, False)


@pytest.mark.parametrize("given", ["", "x" * 129, "é"])
def test_a_missing_or_unfit_id_is_replaced(server, given):
    request = urllib.request.Request(server.url + "/info", headers={"x-request-id": given})
    with urllib.request.urlopen(request) as response:
        assert len(id := response.headers["x-request-id"]) == 32
    assert line_of(server, id)["route"] == "/info"


def test_refusals_have_ids_and_lines(server):
    with pytest.raises(openai.BadRequestError) as caught:
        client_of(server).completions.create(**SHORT | {"max_tokens": 70000})
    assert line_of(server, caught.value.request_id).items() >= {"status": 400, "failure": "validation"}.items()
    with pytest.raises(anthropic.NotFoundError) as caught:
        anthropic.Anthropic(base_url=server.url, api_key="-").messages.create(
            model="absent", max_tokens=1, messages=[{"role": "user", "content": SECRET}]
        )
    assert line_of(server, caught.value.request_id)["failure"] == "not_found"
    server.call("/info", traceparent=f"00-{'a' * 32}-{'b' * 16}-00", tracestate="Error: forged")
    assert "forged" not in server.log
    server.call("/a%0AError:%20%1B%5B2J", **{"x-request-id": "path"})
    assert (line_of(server, "path")["route"], "\x1b" in server.log) == ("/a\nError: \x1b[2J", False)


def test_triton_s_own_clients_have_lines(server):
    good = tensors(tritonclient.grpc, {"text_input": SECRET, "max_tokens": 3, "ignore_eos": True})
    with tritonclient.grpc.InferenceServerClient(f"127.0.0.1:{server.grpc_port}") as client:
        assert client.infer("ensemble_unary", good, request_id="unary").get_response().id == "unary"
        client.start_stream(lambda result, error: None)
        client.async_stream_infer("ensemble", good, request_id="plain")
        client.async_stream_infer("ensemble", tensors(tritonclient.grpc, {"top_p": 7.0}), request_id="wrong")
    for id in ("unary", "plain"):
        assert line_of(server, id).items() >= {"route": "triton", "generated_tokens": 3}.items()
    assert (line_of(server, "wrong")["failure"], SECRET in server.log) == ("INVALID_ARG", False)


def traced(server, receiver, names, sampled="01"):
    """Sends a request as part of a trace, and waits for spans of these names."""
    trace_id, parent = secrets.token_hex(16), secrets.token_hex(8)
    headers = {"traceparent": f"00-{trace_id}-{parent}-{sampled}", "x-request-id": trace_id}
    list(client_of(server).completions.create(**SHORT, stream=True, extra_headers=headers))
    wait_for(lambda: names <= {span.name for _, span in receiver.trace(trace_id)}, 30)
    assert line_of(server, trace_id)["trace_id"] == trace_id
    return trace_id, parent


def test_one_trace_spans_the_gateway_triton_and_the_engine(server, receiver):
    unsampled, _ = traced(server, receiver, set(), sampled="00")
    ours = {"POST /v1/completions", "generate", "queue", "prefill", "decode"}
    trace_id, parent = traced(server, receiver, {*ours, "InferRequest", "ensemble", "tokenizer", "llm"})
    spans = {span.name: span for _, span in receiver.trace(trace_id)}
    request, generate = spans["POST /v1/completions"], spans["generate"]
    assert (request.parent_span_id.hex(), generate.parent_span_id) == (parent, request.span_id)
    phases = [spans[name] for name in ("queue", "prefill", "decode")]
    assert {span.parent_span_id for span in (*phases, spans["InferRequest"])} == {generate.span_id}
    times = [time for span in phases for time in (span.start_time_unix_nano, span.end_time_unix_nano)]
    times = [generate.start_time_unix_nano, *times, generate.end_time_unix_nano]
    assert times == sorted(times)
    assert attributes(generate)["gen_ai.usage.output_tokens"] == 5
    assert {service for service, _ in receiver.trace(trace_id)} == {"trireme", "trireme.triton"}
    assert SECRET not in str(receiver.trace(trace_id))
    assert receiver.trace(unsampled) == []


def test_a_gateway_alone_traces_over_http_and_logs_prompts_if_asked(server, receiver):
    flags = ["--triton", f"127.0.0.1:{server.grpc_port}", "--otlp-endpoint", receiver.http_url, "--max-log-len", 10]
    with Server.start([TRIREME, "gateway", *flags], "Ready:", env=ENVIRONMENT) as gateway:
        trace_id, _ = traced(gateway, receiver, {"POST /v1/completions", "decode"})
        assert line_of(gateway, trace_id)["prompt"] == SECRET[:10]


@pytest.mark.parametrize(
    ("given", "url", "is_grpc"),
    [
        ("collector:4317", "http://collector:4317", True),
        ("https://collector/", "https://collector", True),
        ("http://collector:4318", "http://collector:4318/v1/traces", False),
        ("https://collector/otlp/v1/traces", "https://collector/otlp/v1/traces", False),
    ],
)
def test_the_endpoint_chooses_the_protocol(given, url, is_grpc):
    otlp = GatewayFlags(otlp_endpoint=given).otlp()
    assert (otlp.url, otlp.is_grpc) == (url, is_grpc)


@pytest.mark.parametrize("given", ["ftp://collector", "http://", "collector:port"])
def test_an_endpoint_that_is_no_address_is_refused(given):
    with pytest.raises(LoadError, match="http://collector:4317"):
        GatewayFlags(otlp_endpoint=given).otlp()


def test_metrics_count_prefix_hits_drafts_and_adapters(server):
    body = {"model": "sql", "prompt": [5, 6, 7, 8] * 25, "max_tokens": 40, "ignore_eos": True, "temperature": 0}
    body["logit_bias"] = {"5": 100}  # It says one token over and over, so that drafts are right.
    server.call("/v1/completions", body)
    before = samples(server)
    cached = server.call("/v1/completions", body)[1]["usage"]["prompt_tokens_details"]["cached_tokens"]
    after = samples(server)

    def gain(name):
        return after[f"trireme_{name}_total"].value - before[f"trireme_{name}_total"].value

    assert (gain("prompt_tokens"), gain("cached_prompt_tokens"), cached > 0) == (100, cached, True)
    assert (gain("adapter_requests"), gain("adapter_generated_tokens")) == (1, 40)
    assert after["trireme_adapter_requests_total"].labels["adapter"] == "sql"
    # Three wrong drafts continue the prompt. From the fifth token on, each step has one right draft and two tokens.
    assert (gain("accepted_draft_tokens"), gain("draft_tokens")) == (18, 3 + 18)


def test_routers_see_the_load_and_a_client_that_leaves_is_logged(server):
    request = SHORT | {"model": "sql", "max_tokens": 60000, "extra_headers": {"x-request-id": "left"}}
    with client_of(server).completions.create(**request, stream=True) as stream:
        next(stream)
        wait_for(lambda: samples(server)["vllm:kv_cache_usage_perc"].value > 0)
        busy = samples(server)
    assert (busy["vllm:num_requests_running"].value, busy["vllm:num_requests_waiting"].value) == (1, 0)
    assert busy["vllm:lora_requests_info"].labels.items() >= {"max_lora": "1", "running_lora_adapters": "sql"}.items()
    cache = busy["vllm:cache_config_info"].labels
    assert f"Cache: {int(cache['block_size']) * int(cache['num_gpu_blocks'])} tokens" in server.log
    assert line_of(server, "left")["failure"] == "cancelled"
    wait_for(lambda: samples(server)["vllm:num_requests_running"].value == 0)
