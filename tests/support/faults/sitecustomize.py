"""Python runs this at its start if the folder is on PYTHONPATH. A shard then fails as the files in $FAULTS say."""

import os
import sys
import time
from pathlib import Path

POISON, STALL = [77, 77, 77], [88, 88, 88]


def armed(name):
    return Path(os.environ["FAULTS"], name).exists()


def sabotage(rank):
    if armed("exit"):
        print("Its own last words", file=sys.stderr, flush=True)
        os._exit(3)
    from trireme.engine import runner
    from trireme.runtime import startup

    load, run = startup.load_model, runner.ModelRunner.run

    def faulty_load(*arguments):
        if armed(f"raise-{rank}"):
            raise KeyError("the true cause")
        if armed(f"linger-{rank}"):
            Path(os.environ["FAULTS"], "loading").touch()
            time.sleep(600)
        return load(*arguments)

    def faulty_run(self, chunks, sampled=None):
        for chunk in chunks:
            if chunk.tokens[:3] == POISON:
                poisoned.add(chunk.block_tables[0][0])
            if chunk.block_tables[0][0] in poisoned and chunk.start + len(chunk.tokens) > 5:  # At its fourth token.
                os.abort()
            if chunk.tokens == STALL and armed("stall"):
                Path(os.environ["FAULTS"], "stall").unlink()
                time.sleep(600)
        if armed("slow"):
            time.sleep(0.02)
        if armed("hold"):  # So slow that a stream lasts through whatever a test does meanwhile.
            time.sleep(0.15)
        return run(self, chunks, sampled)

    def faulty_stage(self, adapters):
        for name in (adapter.name for adapter in adapters):
            if name == "fatal":
                os.abort()
            if name == f"refused-by-{rank}":
                raise MemoryError("on this rank alone")
        return stage(self, adapters)

    poisoned = set()
    stage, startup.RankAdapters.stage = startup.RankAdapters.stage, faulty_stage
    startup.load_model, runner.ModelRunner.run = faulty_load, faulty_run


if "trireme.runtime.worker" in sys.orig_argv:
    sabotage(sys.orig_argv[sys.orig_argv.index("--rank") + 1])
