"""Measures each shard's peak memory while it loads a large random model, against its own weights.

The idle process is a shard that has loaded a tiny model. Peaks are the kernel's high-water marks of resident
memory, which count the mapped pages of the checkpoint too.
"""

import os
import re
import shutil
import tempfile
from pathlib import Path

import torch
import transformers
from large_models import save_large_model
from tiny_models import save_tokenizer, tiny_model

from trireme import LLM
from trireme.config.options import ModelOptions
from trireme.preflight.check import check
from trireme.preflight.setup import prepare


def peaks(folder: Path, shards: int) -> list[int]:
    with LLM(folder, num_shard=shards) as llm:
        llm.generate([[1, 2, 3]], max_tokens=2)
        children = Path(f"/proc/self/task/{os.getpid()}/children").read_text().split()
        statuses = [Path(f"/proc/{child}/status").read_text() for child in children]
        return [int(peak) * 1024 for status in statuses for peak in re.findall(r"VmHWM:\s+(\d+)", status)]


def save(root: Path) -> None:
    tiny_model("llama").save_pretrained(root / "tiny")
    save_tokenizer(root / "tiny")
    save_large_model("qwen3_moe", root / "experts")
    llama = save_large_model("llama", root / "safetensors")
    shutil.copytree(root / "safetensors", root / "bin", ignore=shutil.ignore_patterns("*.safetensors*"))
    torch.save(llama.state_dict(), root / "bin/pytorch_model.bin")


def main() -> None:
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        save(root)
        print("format       shards  weights GB  idle GB  peak GB  (peak - idle) / weights")
        for shards in (1, 2):
            idle = min(peaks(root / "tiny", shards))
            for form in ("safetensors", "bin", "experts"):
                memory = check(prepare(ModelOptions.parse({"model_id": root / form, "num_shard": shards}))).memory
                assert memory
                peak = max(peaks(root / form, shards))
                sizes = "".join(f"{size / 1e9:10.2f}" for size in (memory.weights, idle, peak))
                print(f"{form:12} {shards:6}{sizes}{(peak - idle) / memory.weights:10.2f}", flush=True)


if __name__ == "__main__":
    main()
