"""The names that the docs of release 5c96d4a gave. Users' programs are written against them.

They are written out here, and not read from the code or the docs, so that a rename fails. Add names; remove none.
"""

import ast
import dataclasses
import inspect
import json
import os
import re
import shutil
import subprocess
import sys
import urllib.request
from importlib.util import find_spec

import pytest
import typer

import trireme
from tests.support.server import ROOT, run
from trireme.cli.main import app
from trireme.config.options import ModelOptions
from trireme.config.request import SamplingParams

# Each flag, with its environment twin.
MODEL_FLAGS = {
    "--model-id": "MODEL_ID",
    "--revision": "REVISION",
    "--tokenizer": "TRIREME_TOKENIZER",
    "--chat-template": "CHAT_TEMPLATE",
    "--tokenizer-config-path": "TOKENIZER_CONFIG_PATH",
    "--base-model": "BASE_MODEL",
    "--lora-adapters": "LORA_ADAPTERS",
    "--quantize": "QUANTIZE",
    "--dtype": "DTYPE",
    "--num-shard": "NUM_SHARD",
    "--sharded": "SHARDED",
    "--nnodes": "NNODES",
    "--master-addr": "MASTER_ADDR",
    "--master-port": "MASTER_PORT",
    "--shard-timeout": "TRIREME_SHARD_TIMEOUT",
    "--step-timeout": "TRIREME_STEP_TIMEOUT",
    "--max-input-tokens": "MAX_INPUT_TOKENS",
    "--max-input-length": "MAX_INPUT_LENGTH",
    "--max-total-tokens": "MAX_TOTAL_TOKENS",
    "--max-batch-prefill-tokens": "MAX_BATCH_PREFILL_TOKENS",
    "--max-batch-total-tokens": "MAX_BATCH_TOTAL_TOKENS",
    "--prefix-cache-tokens": "TRIREME_PREFIX_CACHE_TOKENS",
    "--speculate": "SPECULATE",
    "--max-concurrent-requests": "MAX_CONCURRENT_REQUESTS",
    "--cuda-memory-fraction": "CUDA_MEMORY_FRACTION",
    "--cuda-graphs": "CUDA_GRAPHS",
    "--attention": "TRIREME_ATTENTION",
    "--trust-remote-code": "TRUST_REMOTE_CODE",
    "--kernels": "TRIREME_KERNELS",
}
GATEWAY_FLAGS = {
    "--hostname": "TRIREME_HOSTNAME",
    "--port": "PORT",
    "--api-key": "API_KEY",
    "--payload-limit": "PAYLOAD_LIMIT",
    "--allowed-media-domains": "ALLOWED_MEDIA_DOMAINS",
    "--cors-allow-origin": "CORS_ALLOW_ORIGIN",
    "--max-best-of": "MAX_BEST_OF",
    "--max-client-batch-size": "MAX_CLIENT_BATCH_SIZE",
    "--graceful-termination-timeout": "GRACEFUL_TERMINATION_TIMEOUT",
    "--json-output": "JSON_OUTPUT",
}
TGI_LAUNCHER = """
    --huggingface-hub-cache --validation-workers --waiting-served-ratio --max-waiting-tokens --max-batch-size
    --max-stop-sequences --max-top-n-tokens --prometheus-port --shard-uds-path --disable-custom-kernels
    --disable-grammar-support --enable-prefill-logprobs --messages-api-enabled --otlp-endpoint --otlp-service-name
    --usage-stats --disable-usage-stats --disable-crash-reports --rope-scaling --rope-factor --kv-cache-dtype
    --watermark-gamma --watermark-delta --weights-cache-override --ngrok --ngrok-authtoken --ngrok-edge
    """
TGI_FLAGS = {flag: flag[2:].replace("-", "_").upper() for flag in TGI_LAUNCHER.split()}
# For each command, its flags with twins, and its other flags.
COMMANDS = {
    "serve": (
        MODEL_FLAGS | GATEWAY_FLAGS | TGI_FLAGS,
        "--http-port --grpc-port --metrics-port --expose-triton --verbose --name --version --env",
    ),
    "gateway": (GATEWAY_FLAGS, "--triton --triton-metrics --name"),
    "worker": (MODEL_FLAGS | {"--node-rank": "NODE_RANK", "--json-output": "JSON_OUTPUT"}, ""),
    "build": (MODEL_FLAGS, "--output --name"),
    "check": (MODEL_FLAGS, "--json"),
    "verify": (MODEL_FLAGS, "--prompt --max-tokens"),
    "batch": (
        MODEL_FLAGS | {"--api-key": "API_KEY", "--allowed-media-domains": "ALLOWED_MEDIA_DOMAINS"},
        "--input-file -i --output-file -o --url --retry-timeout --verbose",
    ),
    "tritonserver": ({}, ""),
    "generate": ({}, "--chat --image --max-tokens --temperature --top-p --seed --stop --hostname --grpc-port --name"),
    "bench": ({}, "--workloads --peer --baseline --repeats --json --plot --hostname --grpc-port --name"),
}
FLAG_VALUES = {
    "dtype": "auto float32 bfloat16 float16",
    "sharded": "true false",
    "attention": "auto flash-attn triton reference",
    "kernels": "auto reference cuda portable avx2 avx512 avx512_bf16",
    "quantize": "int8 int4 eetq bitsandbytes bitsandbytes-nf4 bitsandbytes-fp4 gptq awq compressed-tensors",
}
# By Triton's datatype and the last dimension.
INPUTS = {
    ("BYTES", 1): "text_input messages tools adapter_id logit_bias guided_decoding_guide_type guided_decoding_guide",
    ("BYTES", -1): "stop_words bad_words",
    ("INT32", -1): "input_ids",
    ("INT32", 1): "truncate max_tokens min_tokens min_length end_id top_k top_logprobs pad_id beam_width",
    ("FP32", 1): "temperature top_p min_p typical_p repetition_penalty presence_penalty frequency_penalty",
    ("UINT64", 1): "seed",
    ("BOOL", 1): """ignore_eos stream skip_special_tokens exclude_input_in_output return_log_probs
        return_token_details return_prompt_log_probs return_num_input_tokens return_num_output_tokens""",
}
OUTPUTS = {
    ("BYTES", 1): "text_output token_details finish_reason",
    ("INT32", -1): "output_ids",
    ("FP32", -1): "output_log_probs",
    ("INT32", 1): "num_input_tokens num_output_tokens",
}
TGI = {"inputs": "Hi", "parameters": {"max_new_tokens": 2}}
CHAT = {"model": "tgi", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
COMPLETION = {"model": "tgi", "prompt": "Hi", "max_tokens": 2}
GET_ROUTES = "/ /health /ping /info /metrics /playground /v1/models /v1/models/tgi"
POST_ROUTES = {
    "/": TGI,
    "/generate": TGI,
    "/generate_stream": TGI,
    "/invocations": TGI,
    "/tokenize": TGI,
    "/chat_tokenize": CHAT,
    "/v1/completions": COMPLETION,
    "/v1/chat/completions": CHAT,
}
TGI_PARAMETERS = """adapter_id best_of decoder_input_details details do_sample frequency_penalty grammar max_new_tokens
    repetition_penalty return_full_text seed stop temperature top_k top_n_tokens top_p truncate typical_p watermark"""
OPENAI_PARAMETERS = """model max_tokens temperature top_p n seed stop presence_penalty frequency_penalty logit_bias
    logprobs response_format stream stream_options top_k min_p repetition_penalty min_tokens ignore_eos
    skip_special_tokens"""
COMPLETION_PARAMETERS = "prompt echo best_of suffix"
CHAT_PARAMETERS = "messages max_completion_tokens top_logprobs tools tool_choice parallel_tool_calls tool_prompt"
METRICS = {
    "trireme_engine_up": "gauge",
    "trireme_requests_running": "gauge",
    "trireme_requests_waiting": "gauge",
    "trireme_cache_usage_ratio": "gauge",
    "trireme_generated_tokens_total": "counter",
    "trireme_engine_restarts_total": "counter",
    "trireme_queue_time_seconds": "histogram",
    "trireme_time_to_first_token_seconds": "histogram",
    "trireme_time_per_output_token_seconds": "histogram",
}
TGI_METRICS = {
    "tgi_request_count": "gauge",
    "tgi_request_success": "gauge",
    "tgi_request_failure": "gauge",
    "tgi_queue_size": "gauge",
    "tgi_batch_current_size": "gauge",
    "tgi_request_duration": "histogram",
    "tgi_request_validation_duration": "histogram",
    "tgi_request_queue_duration": "histogram",
    "tgi_request_inference_duration": "histogram",
    "tgi_request_mean_time_per_token_duration": "histogram",
    "tgi_request_input_length": "histogram",
    "tgi_request_generated_tokens": "histogram",
}
# These Python scripts have --help, which shows these flags.
SCRIPTS_WITH_HELP = {
    "bench_peers.py": "--llama-cpp --gguf --vllm",
    "check_harnesses.py": "",
    "generate_config.py": "--output --model-id",
    "soak.py": "",
}
# These have none, and work for minutes or write into the checkout.
SCRIPTS_WITHOUT_HELP = """bench_loading.py bench_quantization.py bench_scaling.py bench_speculation.py
    generate_reference.py rehearse_docker.py survey_architectures.py"""
SHELL_SCRIPTS = {
    "serve": "--model-id",
    "perf_analyzer": "--concurrency-range --input-data",
    "gpu-check": "--device --only --report",
}


def missing(names, found):
    return [name for name in (names.split() if isinstance(names, str) else names) if name not in found]


def test_python_names():
    assert not missing("LLM Generation TriremeError LoadError RequestError EngineError", trireme.__all__)
    for error in (trireme.LoadError, trireme.RequestError, trireme.EngineError):
        assert issubclass(error, trireme.TriremeError)
    assert not missing("generate close __enter__ __exit__", dir(trireme.LLM))
    inspect.signature(trireme.LLM).bind(model_id="gpt2", dtype="float32", num_shard=2)
    inspect.signature(trireme.LLM.generate).bind("self", prompts=["Hi"], max_tokens=16)
    fields = [field.name for field in dataclasses.fields(trireme.Generation)]
    assert not missing("text token_ids logprobs finish_reason token_details", fields)


def test_python_keywords_and_their_values():
    """The LLM class gives its keywords to these two parsers, which refuse unknown ones."""
    ModelOptions.parse({flag[2:].replace("-", "_"): None for flag in MODEL_FLAGS})
    SamplingParams.parse({name: None for names in INPUTS.values() for name in names.split()})
    for name, values in FLAG_VALUES.items():
        for value in values.split():
            assert getattr(ModelOptions.parse({name: value}), name) == value
    for kind in ("json", "json_schema", "regex", "ebnf_grammar", "grammar"):
        SamplingParams.parse({"guided_decoding_guide_type": kind})


@pytest.mark.parametrize("command", COMMANDS)
def test_flags_and_their_environment_twins(command):
    with_twins, others = COMMANDS[command]
    options = typer.main.get_command(app).commands[command].params
    variables = {flag: option.envvar for option in options for flag in option.opts}
    assert not missing([*with_twins, *others.split()], variables)
    for flag, twin in with_twins.items():
        assert twin in ([variables[flag]] if isinstance(variables[flag], str) else variables[flag]), flag


def test_the_keys_of_check_s_json(llama):
    report = json.loads(run("check", "--json", "--model-id", llama.folder).stdout)
    keys = "ok error model_id family served_by shards max_input_tokens max_total_tokens dtype notes memory"
    assert not missing(keys, report)
    assert not missing("device weights cache_for_one_request free fits fix", report["memory"])


@pytest.mark.parametrize("module", ["tokenizer", "llm", "detokenizer", "unary"])
def test_the_backend_modules_that_stored_repositories_import(module):
    """They can be imported only inside Triton, which test_stored_repository.py does."""
    source = ast.parse(find_spec(f"trireme.backend.{module}").loader.get_source(f"trireme.backend.{module}"))
    assert "TritonPythonModel" in [node.name for node in ast.walk(source) if isinstance(node, ast.ClassDef | ast.alias)]


def test_the_health_check_s_module(tmp_path):
    command = [sys.executable, "-m", "trireme.repository.health"]
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"XDG_CACHE_HOME": str(tmp_path)})
    assert (result.returncode, result.stderr.startswith("The server is not up")) == (1, True), result.stderr


def get(port, path):
    with urllib.request.urlopen(f"http://127.0.0.1:{port}{path}", timeout=30) as response:
        return response.read().decode()


@pytest.mark.parametrize("model", ["ensemble", "ensemble_unary"])
def test_request_fields_and_outputs(smollm2, model):
    metadata = json.loads(get(smollm2.http_port, f"/v2/models/{model}"))
    for side, released in (("inputs", INPUTS), ("outputs", OUTPUTS)):
        found = [(tensor["name"], tensor["datatype"], *tensor["shape"][1:]) for tensor in metadata[side]]
        assert not missing([(name, *kind) for kind, names in released.items() for name in names.split()], found)


def test_the_ensemble_s_steps(smollm2):
    for model in ("tokenizer", "llm", "detokenizer"):
        assert json.loads(get(smollm2.http_port, f"/v2/models/{model}"))["name"] == model


def test_routes(smollm2):
    for path in GET_ROUTES.split():
        assert smollm2.call(path)[0] == 200, path
    for path, body in POST_ROUTES.items():
        assert smollm2.call(path, body)[0] == 200, path


def test_the_routes_parameters(smollm2):
    """Unknown keys are ignored, so a parameter shows that it is known by refusing a value that fits none."""
    nonsense = [[[None]]]
    assert smollm2.call("/generate", TGI | {"parameters": TGI["parameters"] | {"unknown": nonsense}})[0] == 200
    for name in TGI_PARAMETERS.split():
        assert smollm2.call("/generate", TGI | {"parameters": TGI["parameters"] | {name: nonsense}})[0] == 422, name
    for path, own in (("/v1/completions", COMPLETION_PARAMETERS), ("/v1/chat/completions", CHAT_PARAMETERS)):
        assert smollm2.call(path, POST_ROUTES[path] | {"unknown": nonsense})[0] == 200
        for name in (*OPENAI_PARAMETERS.split(), *own.split()):
            assert smollm2.call(path, POST_ROUTES[path] | {name: nonsense})[0] == 400, (path, name)


def test_metrics(smollm2):
    def kinds(port):
        return re.findall(r"^# TYPE (\S+) (\S+)", get(port, "/metrics"), re.MULTILINE)

    assert not missing(METRICS.items(), kinds(smollm2.metrics_port))
    assert not missing((METRICS | TGI_METRICS).items(), kinds(smollm2.port))


# Does for each script what `python SCRIPT --help` does, in one process, so that torch is imported only once.
START_SCRIPTS = """
import contextlib, io, json, os, runpy, sys

helps = {}
for name, has_help in json.loads(sys.argv[1]).items():
    script = f"scripts/{name}"
    sys.path[0] = os.path.dirname(os.path.realpath(script))
    sys.argv = [script, "--help"]
    with contextlib.redirect_stdout(io.StringIO()) as output:
        try:
            runpy.run_path(script, run_name="__main__" if has_help else "imported")
        except SystemExit as end:
            assert not end.code, name
    helps[name] = output.getvalue()
print(json.dumps(helps))
"""


def test_python_scripts_start():
    scripts = dict.fromkeys(SCRIPTS_WITH_HELP, True) | dict.fromkeys(SCRIPTS_WITHOUT_HELP.split(), False)
    command = [sys.executable, "-c", START_SCRIPTS, json.dumps(scripts)]
    helps = json.loads(subprocess.check_output(command, cwd=ROOT, env=os.environ | {"COLUMNS": "200"}))
    for name, flags in SCRIPTS_WITH_HELP.items():
        assert "usage:" in helps[name].lower() and not missing(flags, helps[name]), name
    for name in SCRIPTS_WITHOUT_HELP.split():
        assert 'if __name__ == "__main__":' in (ROOT / "scripts" / name).read_text(), name
    assert json.loads((ROOT / "scripts/perf_input.json").read_text())["data"]


@pytest.mark.parametrize("script", SHELL_SCRIPTS)
def test_shell_scripts_start(tmp_path, script):
    """In a copy whose scripts/setup only runs its arguments, as the real one could rebuild what other tests use."""
    (tmp_path / "scripts").mkdir()
    shutil.copy(ROOT / "scripts" / script, tmp_path / "scripts")
    (tmp_path / "scripts/setup").write_text('#!/bin/sh\nexec "$@"\n')
    (tmp_path / "scripts/setup").chmod(0o755)
    for folder in ("benchmarks", "python_models"):
        (tmp_path / folder).symlink_to(ROOT / folder)
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    environment = os.environ | {"PATH": path, "PYTHON": sys.executable, "COLUMNS": "200"}
    result = subprocess.run([tmp_path / "scripts" / script, "--help"], capture_output=True, text=True, env=environment)
    assert not missing(SHELL_SCRIPTS[script], result.stdout + result.stderr), result


def test_the_scripts_that_run_these_tests(pytestconfig):
    for script in ("setup", "test", "generate_config.py"):
        assert os.access(ROOT / "scripts" / script, os.X_OK), script
    assert "--oracles" in (ROOT / "scripts/setup").read_text()
    assert pytestconfig.getoption("--all") in (True, False), "scripts/test gives its arguments to pytest"
