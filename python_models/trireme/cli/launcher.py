"""The flags of TGI's launcher that are neither model flags nor the gateway's.

`trireme serve` accepts them, so that a TGI deployment's command line and environment still parse.
"""

import logging
import os
from dataclasses import dataclass

from trireme.cli.flags import flag_parameter, with_flags
from trireme.cli.tgi_variables import note_ignored_variables
from trireme.config.errors import LoadError
from trireme.config.options import flag_name

log = logging.getLogger(__name__)

_BATCHING = "every request joins the batch at the next step"
_STATISTICS = "Trireme sends nothing anywhere"
_NGROK = "it is only for --ngrok"  # ngrok's own agent reads NGROK_AUTHTOKEN too.
# Flags that are ignored, and the reason that the log gives.
NO_EFFECT = {
    "validation_workers": "the tokenizer has its own threads",
    "waiting_served_ratio": _BATCHING,
    "max_waiting_tokens": _BATCHING,
    "max_batch_size": "--max-concurrent-requests bounds the batch",
    "max_stop_sequences": "a request may have 256",
    "max_top_n_tokens": "a request may ask for 20",
    "prometheus_port": "metrics are at /metrics on --port, and on --metrics-port",
    "shard_uds_path": "shards use nameless sockets",
    "disable_custom_kernels": "the nearest is --kernels reference",
    "disable_grammar_support": "grammars cost only the requests that have one",
    "enable_prefill_logprobs": "they are always available",
    "messages_api_enabled": "/invocations tells a chat by its body",
    "usage_stats": _STATISTICS,
    "disable_usage_stats": _STATISTICS,
    "disable_crash_reports": _STATISTICS,
    "ngrok_authtoken": _NGROK,
    "ngrok_edge": _NGROK,
    "env": "`trireme check` says how a model would be served",
}
_ROPE = "Set rope_scaling in the checkpoint's config.json instead."
_WATERMARK = "There is no watermarking. Drop it."
# Flags that would change results if they were ignored, and the fix that the error gives.
REFUSED = {
    "rope_scaling": _ROPE,
    "rope_factor": _ROPE,
    "kv_cache_dtype": "The cache has the model's --dtype. Drop it.",
    "watermark_gamma": _WATERMARK,
    "watermark_delta": _WATERMARK,
    "weights_cache_override": "Give the weights' folder as --model-id, or a cache as --huggingface-hub-cache.",
    "ngrok": "Run ngrok beside the server instead.",
}
# Flags that take no value. --env is declared by itself, as it has a short form and no environment variable.
_SWITCHES = {name for name in NO_EFFECT if name.startswith(("disable_", "enable_", "messages_"))} | {"ngrok"}


@dataclass(frozen=True)
class LauncherFlags:
    hub_cache: str | None
    unsupported: list[str]  # Those of NO_EFFECT and REFUSED that were given.

    def apply(self) -> None:
        """Call it once logging is set up, and before huggingface_hub is imported, which reads its variables once."""
        if self.hub_cache:
            os.environ["HF_HUB_CACHE"] = os.path.abspath(self.hub_cache)
        for name in self.unsupported:
            flag = flag_name(name) + ("" if name == "env" else f" ({name.upper()})")
            if name in REFUSED:
                raise LoadError(f"{flag} is not supported, and ignoring it would change results. {REFUSED[name]}")
            log.info("Note: %s has no effect here: %s.", flag, NO_EFFECT[name])
        note_ignored_variables()


def _build(huggingface_hub_cache: str | None, **others: str | bool | None) -> LauncherFlags:
    if others["kv_cache_dtype"] == "auto":  # vLLM's word for the model's own dtype.
        others["kv_cache_dtype"] = None
    return LauncherFlags(huggingface_hub_cache, [name for name, value in others.items() if value])


_FLAGS = [
    flag_parameter(
        "huggingface_hub_cache", str | None, None, envvar="HUGGINGFACE_HUB_CACHE", help="Where Hub models are kept."
    ),
    flag_parameter("env", bool, False, "--env", "-e", hidden=True),
    *(
        flag_parameter(name, bool, False, envvar=name.upper(), hidden=True)
        if name in _SWITCHES
        else flag_parameter(name, str | None, None, envvar=name.upper(), hidden=True)
        for name in (*NO_EFFECT, *REFUSED)
        if name != "env"
    ),
]
with_launcher_flags = with_flags("launcher", _FLAGS, _build)
