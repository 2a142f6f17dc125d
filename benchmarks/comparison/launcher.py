"""Starts each side's server, and keeps only those up that the workloads need."""

import argparse
import time
from collections.abc import Iterable
from contextlib import AbstractContextManager, ExitStack, closing
from pathlib import Path

import servers

from comparison import llama_cpp_peer, openvino_peer, vllm_peer
from comparison.engine import EngineTarget
from comparison.sides import GGUF_TYPES, LLAMA_CPPS, PEERS, Side
from trireme.cli.bench.openai import OpenAITarget
from trireme.cli.bench.targets import ServerTarget, Target
from trireme.cli.bench.workloads import Workload
from trireme.config.options import ModelOptions
from trireme.preflight.check import fetch
from trireme.runtime.supervisor import Supervisor


class Launcher:
    def __init__(self, arguments: argparse.Namespace, model: Path, converted: Path, context: int) -> None:
        """`model` is the checkpoint's folder, and `context` the longest request of any workload."""
        self._arguments = arguments
        self._model = model
        self._converted = converted
        self._context = context
        self._targets: dict[Side, Target] = {}
        self._stacks: dict[Side, ExitStack] = {}

    def target(self, side: Side, workload: Workload) -> Target:
        """Starts the side unless it is up."""
        if side not in self._targets:
            began = time.perf_counter()
            with ExitStack() as stack:
                target = self._start(side, workload, stack)
                target.run([[1, 2, 3]], 1, 1)
                self._targets[side], self._stacks[side] = target, stack.pop_all()
            print(f"{side.name}: {time.perf_counter() - began:.1f} s from start to first token", flush=True)
        return self._targets[side]

    def keep_only(self, needed: Iterable[Side]) -> None:
        """Stops the rest. llama.cpp and its fork stop in any case, because their slots are cut for one workload."""
        for side in self._targets.keys() - {side for side in needed if side.program not in LLAMA_CPPS}:
            del self._targets[side]
            self._stacks.pop(side).close()

    def close(self) -> None:
        self.keep_only([])

    def model_for(self, side: Side) -> Path:
        """The file or folder that a peer loads. It is converted unless that was done before."""
        arguments = self._arguments
        if side.program in LLAMA_CPPS:
            kind = GGUF_TYPES[side.scheme]
            return llama_cpp_peer.quantized(arguments.llama_cpp, arguments.gguf, kind, self._converted)
        if side.program == "openvino":
            target = self._converted / f"{Path(arguments.model_id).name}-openvino-{side.scheme or 16}"
            return openvino_peer.exported(arguments.openvino, self._model, side.scheme, target)
        return self._model

    def _start(self, side: Side, workload: Workload, stack: ExitStack) -> Target:
        if side.program in PEERS:
            return OpenAITarget(side.name, f"http://{stack.enter_context(self._peer(side, workload)).address}")
        model_id = self._arguments.model_id
        if side.program == "engine":
            setup = fetch(ModelOptions(model_id, quantize=side.scheme or None))
            return EngineTarget(side.name, stack.enter_context(closing(Supervisor(setup))))
        flags = [f"--model-id={model_id}", f"--quantize={side.scheme}"]
        if side.program == "trireme-shards":
            flags.append("--num-shard=2")
        checkout = self._arguments.other if side.program.startswith("trireme-other") else None
        served = stack.enter_context(servers.trireme(*flags, checkout=checkout))
        if side.program.endswith("gateway"):
            return OpenAITarget(side.name, served.gateway)
        return ServerTarget(served.address, side.name)

    def _peer(self, side: Side, workload: Workload) -> AbstractContextManager[servers.Running]:
        arguments, model = self._arguments, self.model_for(side)
        if side.program == "vllm":
            dtype = side.scheme or "bfloat16"
            return vllm_peer.serve(arguments.vllm, model, dtype, self._context, arguments.vllm_cache)
        if side.program == "openvino":
            return openvino_peer.serve(arguments.openvino, model)
        tree = arguments.llama_cpp if side.program == "llama.cpp" else arguments.ik_llama_cpp
        return llama_cpp_peer.serve(side.program, tree, model, workload)
