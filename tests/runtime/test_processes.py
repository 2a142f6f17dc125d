from datetime import timedelta

import torch.distributed as dist

from trireme.config.options import ModelOptions
from trireme.preflight.check import fetch
from trireme.runtime.messages import Channel, Launch
from trireme.runtime.processes import EngineProcesses


def test_the_ranks_share_their_rendezvous_for_as_long_as_they_live(llama, monkeypatch):
    paths, send = [], Channel.send

    def watched(self, message):
        paths.extend([message.rendezvous] if isinstance(message, Launch) else [])
        send(self, message)

    monkeypatch.setattr(Channel, "send", watched)
    processes = EngineProcesses(fetch(ModelOptions(str(llama.folder), num_shard=2)))
    try:
        while not processes.limits:
            processes.steps(timeout=None)
            assert not processes.failure
        processes.steps(timeout=0)
        # Each rank's own view of the path.
        first, second = (
            dist.FileStore(path.replace("/self/", f"/{rank.process.pid}/"))
            for path, rank in zip(paths, processes._ranks, strict=True)
        )
        second.set_timeout(timedelta(seconds=5))
        first.set("late", "still there")
        assert second.get("late") == b"still there"
        del first, second
    finally:
        processes.close()
