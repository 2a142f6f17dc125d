"""vLLM's build for CPUs."""

import os
from contextlib import AbstractContextManager
from pathlib import Path

import servers

from trireme.host import available_cores


def serve(venv: Path, model: Path, dtype: str, context: int, cache_gib: int) -> AbstractContextManager[servers.Running]:
    command = [str(venv / "bin/python"), "-m", "vllm.entrypoints.openai.api_server", "--model", str(model)]
    return servers.peer(
        [*command, "--dtype", dtype, "--max-model-len", str(context), "--max-num-seqs", "16"],
        PATH=f"{venv}/bin:{os.environ['PATH']}",
        LD_PRELOAD=f"libtcmalloc_minimal.so.4:{venv}/lib/libiomp5.so",
        VLLM_CPU_KVCACHE_SPACE=str(cache_gib),
        VLLM_CPU_OMP_THREADS_BIND=f"0-{available_cores() - 1}",
        VLLM_HOST_IP="127.0.0.1",
        VLLM_NO_USAGE_STATS="1",
    )
