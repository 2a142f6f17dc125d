"""Checks the GPU kernels against the reference and each family against transformers, then measures speed.

Exits 0 if every check passed. The report says whether the speed targets were met.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from xml.etree import ElementTree

ROOT = Path(__file__).parents[1]
NEEDED = ("torch", "triton", "transformers", "safetensors", "tokenizers", "pytest")
SHAPES = {"cuda": ("Qwen3-0.6B", "Llama-3-8B"), "cpu": ("toy",)}
STAGE_SECONDS = 420  # A stage that takes longer has hung.
TARGET_SHARE = 0.75  # Of the measured bandwidth, for one client on the 8B shape.


def finish(process: "subprocess.Popen[bytes]", deadline: float) -> int:
    try:
        return process.wait(max(deadline - time.monotonic(), 0))
    except subprocess.TimeoutExpired:
        print(f"Ending a process that ran for over {STAGE_SECONDS} seconds", flush=True)
        process.kill()
        return process.wait()


def machine(device: str) -> list[str]:
    if missing := [name for name in NEEDED if not find_spec(name)]:
        sys.exit(
            f"Error: {sys.executable} lacks {', '.join(missing)}, so nothing was checked. Install that, or set PYTHON."
        )
    import torch

    if device == "cuda" and not torch.cuda.is_available():
        sys.exit(
            f"Error: torch {torch.__version__} sees no GPU, so nothing was checked. --device cpu rehearses the check."
        )
    cards = Counter(map(torch.cuda.get_device_name, range(torch.cuda.device_count())))
    where = ", ".join(f"{count} x {name}" for name, count in cards.items())
    present = [name for name in (*NEEDED[:3], "flash_attn", "vllm") if find_spec(name)]
    return [
        where or "A rehearsal at toy size in the Triton language's interpreter. Its speeds mean nothing.",
        "",
        ", ".join(f"{name} {import_module(name).__version__}" for name in present),
    ]


def check(device: str, folder: Path) -> tuple[bool, list[str]]:
    """In several processes, as most of the time goes to compiling kernels."""
    count = min(len(os.sched_getaffinity(0)), 8 if device == "cuda" else 1)
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "--tb=short",
        "-p",
        "no:cacheprovider",
        "--device",
        device,
        "tests/gpu",
    ]
    command += ["--first-cases"] * (device == "cpu")
    shares = [
        [f"--share={n}/{count}", f"--junitxml={folder}/{n}.xml", f"--basetemp={folder}/{n}"] for n in range(count)
    ]
    processes = [
        subprocess.Popen([*command, *share], cwd=ROOT, env=os.environ | {"OMP_NUM_THREADS": "2"}) for share in shares
    ]
    deadline = time.monotonic() + STAGE_SECONDS
    codes, passed, others = [finish(process, deadline) for process in processes], 0, []
    for case in (case for path in sorted(folder.glob("*.xml")) for case in ElementTree.parse(path).iter("testcase")):
        outcomes = [child for child in case if child.tag in ("failure", "error", "skipped")]
        others += [f"- {o.tag}: `{case.get('name')}`: {' '.join(o.get('message', '').split())[:300]}" for o in outcomes]
        passed += not outcomes
    others += [f"- a pytest process ended with code {code}" for code in codes if code not in (0, 1)]
    return not any(codes), [f"{passed} passed.", "", *others]


def measure(device: str, shape: str, folder: Path) -> tuple[bool, list[str]]:
    """Each side has a process of its own, and so the whole GPU."""
    figures, lines, sound = {}, [], True
    for side in ["trireme", "transformers", *["vllm"] * (device == "cuda" and bool(find_spec("vllm")))]:
        print(f"Measuring {side} on the shape of {shape}", flush=True)
        result = folder / shape / f"{side}.json"
        process = subprocess.Popen([sys.executable, ROOT / "benchmarks/gpu_bench.py", device, shape, side, result])
        if finish(process, time.monotonic() + STAGE_SECONDS):
            lines.append(f"- {side} failed; its error is in the output.")
            sound &= side != "trireme"
        else:
            figures[side] = json.loads(result.read_text())
    if ours := figures.get("trireme"):
        share = ours["bytes_per_second"] / ours["bandwidth"]
        verdict = f" The target of {TARGET_SHARE:.0%} is {'met' if share >= TARGET_SHARE else 'NOT met'}."
        lines.append(
            f"- One client: {ours['one_client']:.1f} tokens/s, which reads {share:.0%} of the measured "
            f"{ours['bandwidth'] / 1e9:.0f} GB/s.{verdict * ('8B' in shape)}"
        )
    for side, own in figures.items():
        lead = (
            f"; Trireme has {ours['throughput'] / own['throughput']:.2f} times that" if ours and own is not ours else ""
        )
        lines.append(f"- {own['requests']} requests, {side}: {own['throughput']:.0f} output tokens/s{lead}.")
    return sound, lines


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/gpu-check", description=__doc__)
    parser.add_argument("--device", choices=list(SHAPES), default="cuda", help="cpu rehearses it at toy size")
    parser.add_argument("--report", type=Path, default=Path("gpu-report.md"))
    parser.add_argument("--only", choices=["checks", "speed"])
    arguments, start = parser.parse_args(), time.monotonic()
    if arguments.device == "cpu":
        os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")
    report, passed = ["# Trireme's GPU check", "", *machine(arguments.device)], True

    def add(title: str, sound: bool, lines: list[str]) -> None:
        nonlocal passed
        passed &= sound
        report.extend(["", f"## {title}", "", *lines])
        arguments.report.write_text("\n".join(report) + "\n")

    with tempfile.TemporaryDirectory(prefix="trireme-") as folder:
        if arguments.only != "speed":
            add("Checks", *check(arguments.device, Path(folder)))
        for shape in SHAPES[arguments.device] if arguments.only != "checks" else ():
            add(f"Speed on the shape of {shape}", *measure(arguments.device, shape, Path(folder)))
    add("Result", True, [f"{'Passed' if passed else 'FAILED'} in {time.monotonic() - start:.0f} seconds."])
    print("\n".join(report), f"\nWritten to {arguments.report}")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
