"""TGI's environment variables that belong to none of its launcher's flags.

Other programs set some of these names too. So none is refused, and none overrides a flag or a flag's own variable.
"""

import logging
import os
from typing import Any

log = logging.getLogger(__name__)

# TGI's image for SageMaker takes its model from this one, and then reads the others as these flags.
SAGEMAKER_MODEL = "HF_MODEL_ID"
SAGEMAKER = {
    "HF_MODEL_REVISION": "revision",
    "HF_MODEL_QUANTIZE": "quantize",
    "HF_MODEL_TRUST_REMOTE_CODE": "trust_remote_code",
    "SM_NUM_GPUS": "num_shard",
}
_PREFIX_CACHING = ("PREFIX_CACHING", "USE_PREFIX_CACHING")  # The second is its older name.
# Variables that are ignored, by the reason that the log gives.
_IGNORED = {
    "--attention chooses the kernel": ("ATTENTION", "FLASH_DECODING", "USE_FLASH_ATTENTION"),
    "long prompts always go in chunks of --max-batch-prefill-tokens": ("PREFILL_CHUNKING",),
    "a prompt's log-probabilities are always available": ("REQUEST_LOGPROBS",),
    "graphs are on unless --cuda-graphs is 0": ("ENABLE_CUDA_GRAPHS",),
    "--cuda-memory-fraction leaves memory free": ("TGI_WIGGLE_ROOM",),
    "Trireme has its own kernels for quantized weights": ("EXLLAMA_VERSION", "DISABLE_EXLLAMA", "USE_CUTLASS_W8A8"),
    "GPTQ's settings come from the checkpoint": ("GPTQ_BITS", "GPTQ_GROUPSIZE"),
    "--tokenizer chooses another tokenizer": ("TOKENIZER_NAME",),
    "shards use nameless sockets": ("MASTER_SHARD_UDS_PATH",),
    "--verbose and --disable-log-requests change what is logged": ("LOG_LEVEL",),
    "the log has no colours": ("LOG_COLORIZE",),
    "there are no Vertex routes, and --port sets the port": ("AIP_HTTP_PORT", "AIP_PREDICT_ROUTE", "AIP_HEALTH_ROUTE"),
    "ROCm is not supported": ("ROCM_USE_FLASH_ATTN_V2_TRITON", "ROCM_USE_CUSTOM_PAGED_ATTN", "ROCM_USE_SKINNY_GEMM"),
}
IGNORED = {name: reason for reason, names in _IGNORED.items() for name in names}


def with_tgi_variables(values: dict[str, Any]) -> dict[str, Any]:
    """The model flags' values, with those that are unset filled in from TGI's variables."""
    found: dict[str, Any] = {}
    if values["model_id"] == os.environ.get(SAGEMAKER_MODEL):
        found = {
            flag: os.environ[name] for name, flag in SAGEMAKER.items() if os.environ.get(name, "") not in ("", "0")
        }
    caching = next(filter(None, map(os.environ.get, _PREFIX_CACHING)), "true")
    if caching.lower() not in ("1", "true"):  # As in TGI, anything else is off.
        found["prefix_cache_tokens"] = 0
    if values["sharded"] == "false":
        found.pop("num_shard", None)
    return values | {flag: value for flag, value in found.items() if values[flag] is None or values[flag] is False}


def note_ignored_variables() -> None:
    for name, reason in IGNORED.items():
        if os.environ.get(name):
            log.info("Note: %s has no effect here: %s.", name, reason)
