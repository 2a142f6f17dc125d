"""Ranks on several hosts: their rendezvous, which rank 0 holds, and the chunks that it sends them.

Only integers, floats and text cross the network. Nothing read from it is unpickled.
"""

import fcntl
import hashlib
import json
import logging
import os
import socket
import struct
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from importlib.metadata import version
from itertools import islice
from pathlib import Path

import torch
import torch.distributed as dist

from trireme.config.errors import LoadError
from trireme.config.options import ModelOptions
from trireme.runtime.messages import Failed, Launch
from trireme.scheduler.chunk import Chunk

log = logging.getLogger(__name__)

SETTINGS, FAILURE = "trireme/settings", "trireme/failure"
_FIRST_JOIN_SECONDS = 1800  # The others may still be pulling an image, or downloading.
_REJOIN_PATIENCE = 6  # Times --shard-timeout.
_CONNECT_SECONDS = 180
_FOR_EVER = timedelta(days=3650)  # Waits are ended by the supervisor, which knows who is silent.
_SIOCGIFADDR = 0x8915
# The flags that decide what a rank computes, and how large a cache it makes.
_SHARED_FLAGS = ["dtype", "quantize", "nnodes", "max_batch_total_tokens", "max_batch_prefill_tokens", "attention"]
_SHARED_FLAGS += ["max_concurrent_requests", "cuda_graphs"]


def beat_key(node: int) -> str:
    return f"trireme/beats/{node}"


def settings(launch: Launch) -> dict[str, str]:
    """What all hosts must agree on. The checkpoint may lie at another path on each."""
    bundle, digest = launch.bundle, hashlib.sha256()
    for source in filter(None, (bundle.base, bundle.adapter, *bundle.named.values())):
        for config in (source.folder / "config.json", source.folder / "adapter_config.json"):
            digest.update(config.read_bytes() if config.exists() else b"")
        for path in sorted({tensor.file for tensor in source.headers() or () if tensor.file}):
            with open(path, "rb") as weights:  # A sample from the middle tells two fine-tunes of one base apart.
                weights.seek(os.path.getsize(path) // 2)
                digest.update(weights.read(1 << 16))
    flags = {f"--{name.replace('_', '-')}": str(getattr(launch.options, name)) for name in _SHARED_FLAGS}
    others = {"the checkpoint": digest.hexdigest()[:12], "--num-shard": str(launch.ranks), "torch": torch.__version__}
    others |= {"the token limits": str(launch.limits), "Trireme": version("trireme-llm")}
    return flags | others | {"the reference kernels": str(launch.options.kernels == "reference")}


def connect(options: ModelOptions) -> dist.Store:
    return dist.TCPStore(options.master_addr, options.master_port, timeout=_FOR_EVER, wait_for_workers=False)


def meet(launch: Launch, rank: int, report: Callable[[Failed], None]) -> dist.Store:
    """On rank 0, a thread then goes on watching the other hosts, and reports the first that fails."""
    options = launch.options
    own = settings(launch) if rank == 0 else {}  # It reads files, so it is done before any worker can connect.
    try:
        family, *_, address = socket.getaddrinfo(options.master_addr, options.master_port, type=socket.SOCK_STREAM)[0]
        interface = _interface(family, str(address[0]))
        listener = socket.create_server(address, family=family) if rank == 0 else None
    except OSError as error:
        raise LoadError(
            f"Cannot use {options.master_addr}:{options.master_port} for the rendezvous ({error}). --master-addr must "
            "be an address of the host that runs `trireme serve`, and --master-port free there."
        ) from None
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.setdefault(variable, interface)
    if listener is None:
        return connect(options)
    store = dist.TCPStore(
        options.master_addr,
        options.master_port,
        is_master=True,
        timeout=_FOR_EVER,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )
    store.set(SETTINGS, json.dumps(own))
    log.info("Waiting for `trireme worker` on %d more, at %s:%d", options.nnodes - 1, *address[:2])
    threading.Thread(target=lambda: report(_watch(launch)), daemon=True).start()
    return store


def _watch(launch: Launch) -> Failed:
    options, store = launch.options, connect(launch.options)  # A store carries one call at a time.
    patience = _REJOIN_PATIENCE * options.shard_timeout if launch.restart else _FIRST_JOIN_SECONDS
    beats, silence = dict.fromkeys(range(1, options.nnodes), 0), dict.fromkeys(range(1, options.nnodes), 0.0)
    connecting, tick = 0.0, 0.25
    while not store.check([FAILURE]):
        time.sleep(tick)
        for node, before in beats.items():
            beats[node] = store.add(beat_key(node), 0)
            silence[node] = silence[node] + tick if beats[node] == before else 0
            if before and silence[node] > options.shard_timeout:
                return Failed(f"Node {node} stopped answering: its host or its `trireme worker` is down, or the link.")
            if silence[node] > patience:
                return Failed(
                    f"Node {node} did not join within {patience:g} s. Run `trireme worker --node-rank {node}` there, "
                    f"and check that it can reach {options.master_addr}:{options.master_port}."
                )
        connecting += tick * (all(beats.values()) and not dist.is_initialized())
        if connecting > _CONNECT_SECONDS:
            return Failed("All nodes joined, but their shards cannot connect. Open every TCP port between them.")
    cause, kind = json.loads(store.get(FAILURE))
    return Failed(str(cause), "mistake" if kind == "mistake" else "fault")


def _interface(family: int, address: str) -> str:
    """The one that leads to this address. Left alone, gloo would go by the host's name, which may mean loopback."""
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect((address, 1))  # This sends nothing.
        own = socket.inet_pton(family, probe.getsockname()[0].partition("%")[0])
        for _, name in socket.if_nameindex() if family == socket.AF_INET else ():
            with suppress(OSError):
                if fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("40s", name.encode()))[20:24] == own:
                    return name
    with suppress(OSError):
        for line in Path("/proc/net/if_inet6").read_text().splitlines():
            if line.startswith(own.hex() + " "):
                return line.split()[-1]
    return os.environ.get("GLOO_SOCKET_IFNAME", "lo")


class Broadcast:
    """Carries a step's chunks from rank 0 to all other ranks, as integers."""

    def __init__(self) -> None:
        self._group = dist.new_group(backend="gloo", timeout=_FOR_EVER)

    def send(self, chunks: list[Chunk]) -> None:
        numbers = []
        for chunk in chunks:
            numbers += [chunk.start, chunk.prompt_length, chunk.samples, chunk.adapter, len(chunk.block_tables)]
            for values in (chunk.tokens, chunk.targets, *chunk.block_tables):
                numbers += [len(values), *values]
        self._share(torch.tensor([len(chunks), len(numbers)]))
        self._share(torch.tensor(numbers))

    def receive(self) -> list[Chunk]:
        count, size = self._share(torch.empty(2, dtype=torch.int64)).tolist()
        numbers = iter(self._share(torch.empty(size, dtype=torch.int64)).tolist())
        chunks = []
        for _ in range(count):
            start, prompt_length, samples, adapter, groups = islice(numbers, 5)
            tokens, targets, *block_tables = (list(islice(numbers, next(numbers))) for _ in range(2 + groups))
            chunks.append(Chunk(tokens, start, prompt_length, block_tables, samples, targets, adapter))
        return chunks

    def _share(self, numbers: torch.Tensor) -> torch.Tensor:
        dist.broadcast(numbers, 0, self._group)
        return numbers
