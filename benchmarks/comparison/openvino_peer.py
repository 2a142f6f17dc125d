"""OpenVINO GenAI, behind openvino_server.py."""

import json
import os
from contextlib import AbstractContextManager
from pathlib import Path

import servers
import torch

from comparison.conversions import convert_once
from trireme.host import available_cores

_NO_TELEMETRY = {"OPENVINO_TELEMETRY_OPTOUT": "1"}
# int4 is as llama.cpp's Q4_0 is: symmetric, in groups of 32, with the embedding and the head in 8 bits.
_WEIGHT_FORMATS = {"": "fp16", "int8": "int8", "int4": "int4 --sym --group-size 32 --ratio 1.0"}


def exported(venv: Path, model: Path, scheme: str, target: Path) -> Path:
    command = [str(venv / "bin/optimum-cli"), "export", "openvino", "--model", str(model)]
    command += f"--task text-generation-with-past --weight-format {_WEIGHT_FORMATS[scheme]}".split()
    return convert_once(target, lambda output: [*command, str(output)], os.environ | _NO_TELEMETRY)


def serve(venv: Path, model: Path) -> AbstractContextManager[servers.Running]:
    scheduler = {"cache_size": 1, "enable_prefix_caching": True, "max_num_batched_tokens": 1024}
    # Its KV cache has 8 bits by default. Every other side's has 16, whatever the weights have.
    cache_dtype = "bf16" if torch.cpu._is_avx512_bf16_supported() else "f16"
    properties = {"INFERENCE_NUM_THREADS": available_cores(), "KV_CACHE_PRECISION": cache_dtype}
    command = [str(venv / "bin/python"), str(Path(__file__).with_name("openvino_server.py")), str(model)]
    command += ["--scheduler", json.dumps(scheduler), "--properties", json.dumps(properties)]
    return servers.peer(command, **_NO_TELEMETRY)
