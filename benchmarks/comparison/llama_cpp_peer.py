"""llama.cpp, and its fork ik_llama.cpp. They read the same GGUF files."""

from contextlib import AbstractContextManager
from pathlib import Path

import servers

from comparison.conversions import convert_once
from trireme.cli.bench.workloads import Workload
from trireme.host import available_cores

_FLAGS = {
    "llama.cpp": "-fa on -ub 1024 --cache-ram 0",
    "ik_llama.cpp": "-fa on -ub 1024 --cache-ram 0 --run-time-repack",
}
_SLOT_STEP = 256  # A slot's context is a multiple of this.
# Each slot computes a shared prefix for itself, so two slots finish sooner than one for each client.
_SLOTS_FOR_SHARED_PREFIX = 2


def quantized(tree: Path, gguf: Path, kind: str, folder: Path) -> Path:
    if kind == "BF16":
        return gguf
    program = str(tree / "build/bin/llama-quantize")
    return convert_once(folder / f"{gguf.stem}-{kind}.gguf", lambda output: [program, str(gguf), str(output), kind])


def slot_flags(program: str, workload: Workload) -> list[str]:
    """The number of slots, and the context that they divide among them. Both are fixed when the server starts."""
    slots = min(workload.clients, _SLOTS_FOR_SHARED_PREFIX) if workload.shared_tokens else workload.clients
    if program == "ik_llama.cpp":
        slots = 1  # Its flash attention aborts on a batch of several slots, and it is far slower without.
    context = (workload.total_tokens // _SLOT_STEP + 1) * _SLOT_STEP
    return ["-np", str(slots), "-c", str(slots * context)]


def serve(program: str, tree: Path, model: Path, workload: Workload) -> AbstractContextManager[servers.Running]:
    command = [str(tree / "build/bin/llama-server"), "-m", str(model), "-t", str(available_cores())]
    return servers.peer([*command, *_FLAGS[program].split(), *slot_flags(program, workload)])
