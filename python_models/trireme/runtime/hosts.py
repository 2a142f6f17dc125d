"""Tensor parallelism across hosts: the rendezvous that rank 0 holds, and the batches that it broadcasts.

The first host, or head, runs `trireme serve`. Each of the others runs `trireme worker`; see node.py.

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
from array import array
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, fields
from datetime import timedelta
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

import torch
import torch.distributed as dist

from trireme.config.errors import LoadError
from trireme.config.options import ModelOptions
from trireme.runtime.messages import Failed, Launch

log = logging.getLogger(__name__)

_SETTINGS_KEY = "trireme/settings"
_FAILURE_KEY = "trireme/failure"
_FIRST_JOIN_SECONDS = 1800  # The others may still be pulling an image, or downloading.
_REJOIN_PATIENCE = 6  # Times --shard-timeout.
_CONNECT_SECONDS = 180
_FOR_EVER = timedelta(days=3650)  # The supervisor ends a wait instead, as it knows which rank is silent.
_SIOCGIFADDR = 0x8915  # The ioctl that gives an interface's IPv4 address.
_TICK_SECONDS = 0.25


def _setting(label: str) -> Any:
    """The label names the setting in errors and on the wire."""
    return field(metadata={"label": label})


@dataclass(frozen=True)
class HostSettings:
    """What all hosts must agree on: whatever decides what a rank computes, and how large a cache it makes.

    The values are text, so that hosts with different versions of Trireme can still tell how they differ.
    """

    dtype: str = _setting("--dtype")
    quantize: str = _setting("--quantize")
    nnodes: str = _setting("--nnodes")
    max_batch_total_tokens: str = _setting("--max-batch-total-tokens")
    max_batch_prefill_tokens: str = _setting("--max-batch-prefill-tokens")
    attention: str = _setting("--attention")
    max_concurrent_requests: str = _setting("--max-concurrent-requests")
    cuda_graphs: str = _setting("--cuda-graphs")
    checkpoint: str = _setting("the checkpoint")
    num_shard: str = _setting("--num-shard")
    torch_version: str = _setting("torch")
    limits: str = _setting("the token limits")
    trireme_version: str = _setting("Trireme")
    reference_kernels: str = _setting("the reference kernels")
    enable_expert_parallel: str = _setting("--enable-expert-parallel")

    @classmethod
    def of(cls, launch: Launch) -> Self:
        options = launch.options
        return cls(
            dtype=options.dtype,
            quantize=str(options.quantize),
            nnodes=str(options.nnodes),
            max_batch_total_tokens=str(options.max_batch_total_tokens),
            max_batch_prefill_tokens=str(options.max_batch_prefill_tokens),
            attention=options.attention,
            max_concurrent_requests=str(options.max_concurrent_requests),
            cuda_graphs=str(options.cuda_graphs),
            checkpoint=_fingerprint(launch),
            num_shard=str(launch.ranks),
            torch_version=str(torch.__version__),
            limits=str(launch.limits),
            trireme_version=version("trireme-llm"),
            reference_kernels=str(options.kernels == "reference"),
            enable_expert_parallel=str(options.enable_expert_parallel),
        )

    def difference(self, other: Self) -> str | None:
        """Describes the first setting in which they differ."""
        for entry in fields(self):
            ours, theirs = getattr(self, entry.name), getattr(other, entry.name)
            if ours != theirs:
                return f"{entry.metadata['label']}: {ours} against {theirs}"
        return None


def _fingerprint(launch: Launch) -> str:
    """Identifies the checkpoint and its adapters by their contents, as each host may have them at another path."""
    bundle = launch.bundle
    digest = hashlib.sha256()
    for source in filter(None, (bundle.base, bundle.adapter, *bundle.named.values())):
        for config in (source.folder / "config.json", source.folder / "adapter_config.json"):
            digest.update(config.read_bytes() if config.exists() else b"")
        for path in sorted({tensor.file for tensor in source.headers() or () if tensor.file}):
            with open(path, "rb") as weights:  # A sample from the middle tells two fine-tunes of one base apart.
                weights.seek(os.path.getsize(path) // 2)
                digest.update(weights.read(1 << 16))
    return digest.hexdigest()[:12]


class Rendezvous:
    """What the hosts tell each other through the head's TCPStore. Its keys and its JSON are known only here.

    A call raises RuntimeError if the head is gone. A connection carries one call at a time, so each thread needs its
    own.
    """

    def __init__(self, store: dist.Store) -> None:
        self.store = store

    @classmethod
    def connect(cls, options: ModelOptions) -> Self:
        return cls(dist.TCPStore(options.master_addr, options.master_port, timeout=_FOR_EVER, wait_for_workers=False))

    def publish_settings(self, settings: HostSettings) -> None:
        values = {entry.metadata["label"]: getattr(settings, entry.name) for entry in fields(settings)}
        self.store.set(_SETTINGS_KEY, json.dumps(values))

    def head_settings(self) -> HostSettings:
        values = json.loads(self.store.get(_SETTINGS_KEY))
        return HostSettings(*(str(values.get(entry.metadata["label"])) for entry in fields(HostSettings)))

    def claim(self, node: int) -> bool:
        """Takes this node rank. False if another worker already has."""
        return self.store.add(f"trireme/joined/{node}", 1) == 1

    def beat(self, node: int) -> None:
        self.store.add(f"trireme/beats/{node}", 1)

    def beats(self, node: int) -> int:
        """How many heartbeats this node has sent."""
        return self.store.add(f"trireme/beats/{node}", 0)

    def report(self, failure: Failed) -> None:
        self.store.set(_FAILURE_KEY, json.dumps([failure.cause, failure.kind]))
        self.store.check([_FAILURE_KEY])  # `set` does not wait for the head to have it, and this does.

    def failure(self) -> Failed | None:
        """What a worker has reported, if any has."""
        if not self.store.check([_FAILURE_KEY]):
            return None
        cause, kind = json.loads(self.store.get(_FAILURE_KEY))
        return Failed(str(cause), "mistake" if kind == "mistake" else "fault")


def meet(launch: Launch, rank: int, report: Callable[[Failed], None]) -> dist.Store:
    """Returns the store that torch.distributed initializes from: rank 0 opens it, and the others connect.

    On rank 0 a thread then watches the other hosts, and calls `report` with the first failure.
    """
    options = launch.options
    settings = HostSettings.of(launch) if rank == 0 else None  # It reads files, so no worker may be waiting yet.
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
    if listener is None or settings is None:
        return Rendezvous.connect(options).store
    store = dist.TCPStore(
        options.master_addr,
        options.master_port,
        is_master=True,
        timeout=_FOR_EVER,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )
    Rendezvous(store).publish_settings(settings)
    log.info("Waiting for `trireme worker` on %d more, at %s:%d", options.nnodes - 1, *address[:2])
    threading.Thread(target=lambda: report(_watch(launch)), daemon=True).start()
    return store


def _watch(launch: Launch) -> Failed:
    """Waits until another host reports a failure, falls silent or fails to join."""
    options = launch.options
    rendezvous = Rendezvous.connect(options)
    patience = _REJOIN_PATIENCE * options.shard_timeout if launch.restart else _FIRST_JOIN_SECONDS
    beats = dict.fromkeys(range(1, options.nnodes), 0)
    silence = dict.fromkeys(beats, 0.0)  # Seconds since each node's last heartbeat.
    connecting = 0.0  # Seconds for which all have joined, but the process group is not up.
    while not (failure := rendezvous.failure()):
        time.sleep(_TICK_SECONDS)
        for node, before in beats.items():
            beats[node] = rendezvous.beats(node)
            silence[node] = silence[node] + _TICK_SECONDS if beats[node] == before else 0
            if before and silence[node] > options.shard_timeout:
                return Failed(f"Node {node} stopped answering: its host or its `trireme worker` is down, or the link.")
            if silence[node] > patience:
                return Failed(
                    f"Node {node} did not join within {patience:g} s. Run `trireme worker --node-rank {node}` there, "
                    f"and check that it can reach {options.master_addr}:{options.master_port}."
                )
        if all(beats.values()) and not dist.is_initialized():
            connecting += _TICK_SECONDS
        if connecting > _CONNECT_SECONDS:
            return Failed("All nodes joined, but their shards cannot connect. Open every TCP port between them.")
    return failure


def _interface(family: int, address: str) -> str:
    """The network interface that leads to this address. gloo would go by the host's name, which may mean loopback."""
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
    """Carries a step's encoded chunks from rank 0 to all other ranks."""

    def __init__(self) -> None:
        self._group = dist.new_group(backend="gloo", timeout=_FOR_EVER)

    def send(self, numbers: "array[int]") -> None:
        self._share(torch.tensor([len(numbers)]))
        self._share(torch.frombuffer(numbers, dtype=torch.int64))

    def receive(self) -> list[int]:
        size = int(self._share(torch.empty(1, dtype=torch.int64)))
        return self._share(torch.empty(size, dtype=torch.int64)).tolist()

    def _share(self, numbers: torch.Tensor) -> torch.Tensor:
        dist.broadcast(numbers, 0, self._group)
        return numbers
