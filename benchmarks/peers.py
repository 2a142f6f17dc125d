"""Measures Trireme beside its peers and its own engine. A workload's servers are all up, and take turns.

A side is `trireme`, `engine` (without Triton), `llama.cpp`, `ik_llama.cpp` or `openvino`, perhaps with `:int8` or
`:int4`; or `vllm`, perhaps with `:float32`.
`trireme-shards` has two shards, and `trireme-gateway` is called through OpenAI's route.
`trireme-other` and `trireme-other-gateway` are served from the checkout in --other, which compares two commits.
In place of a workload, `perplexity` scores real text.
"""

import argparse
import json
import logging
import sys
import tempfile
from contextlib import closing
from dataclasses import asdict
from pathlib import Path

import machine_limits
import torch
from comparison import perplexity, report
from comparison.launcher import Launcher
from comparison.model_work import model_work
from comparison.paired_share import paired_read_share
from comparison.sides import NEEDED_FLAGS, Side
from rich.console import Console

from trireme.cli.bench.command import table
from trireme.cli.bench.plot import plot
from trireme.cli.bench.run import Figures, measure
from trireme.cli.bench.targets import Target, ordinary_ids
from trireme.cli.bench.workloads import WORKLOADS, Workload, those_that_fit
from trireme.config.errors import EngineError, LoadError
from trireme.config.options import DEFAULT_MODEL, ModelOptions
from trireme.host import available_cores
from trireme.kernels.choose import choose_kernels
from trireme.preflight.check import fetch


def parse_arguments() -> tuple[argparse.Namespace, dict[str, list[Side]]]:
    """The flags, and the sides of each workload."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", help="WORKLOAD=SIDE,SIDE…")
    parser.add_argument("--model-id", default=DEFAULT_MODEL)
    parser.add_argument("--llama-cpp", type=Path, help="Its source tree, with a build in build/")
    parser.add_argument("--ik-llama-cpp", type=Path, help="Its source tree, with a build in build/")
    parser.add_argument("--gguf", type=Path, help="The same model, converted to BF16")
    parser.add_argument("--vllm", type=Path, help="A virtual environment that has it")
    parser.add_argument("--vllm-cache", type=int, default=1, help="In GiB. It must hold all of a workload's clients")
    parser.add_argument("--openvino", type=Path, help="A virtual environment with openvino-genai and optimum-intel")
    parser.add_argument("--converted", type=Path, help="A folder that keeps the peers' converted models between runs")
    parser.add_argument("--other", type=Path, help="Another checkout of Trireme, in which scripts/setup has run")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--output", type=Path, help="Where to write .json, .svg and .txt files")
    arguments = parser.parse_args()
    if arguments.repeats < 1:
        parser.error("--repeats must be at least 1")
    if arguments.output and not arguments.output.parent.is_dir():
        parser.error(f"--output needs the folder {arguments.output.parent}")
    try:
        return arguments, dict(_parse_run(run, arguments) for run in arguments.runs)
    except ValueError as error:
        parser.error(str(error))


def _parse_run(run: str, arguments: argparse.Namespace) -> tuple[str, list[Side]]:
    name, _, names = run.partition("=")
    if name not in (*WORKLOADS, "perplexity"):
        raise ValueError(f"there is no workload {name!r}. Choose among {', '.join(WORKLOADS)}, perplexity")
    sides = [*dict.fromkeys(map(Side.parse, names.split(",")))]
    for side in sides:
        if name == "perplexity" and side.program not in ("trireme", "llama.cpp"):
            raise ValueError(f"perplexity is for trireme and llama.cpp, and not for {side.program}")
        for flag in NEEDED_FLAGS.get(side.program, ()):
            if not getattr(arguments, flag.removeprefix("--").replace("-", "_")):
                raise ValueError(f"the side {side.program} needs {flag}")
    return name, sides


def compare(workload: Workload, sides: list[Side], launcher: Launcher, ids: list[int], repeats: int) -> report.Results:
    """A side that fails is reported and left out, so that it does not cost the others their run."""
    targets: list[Target] = []
    for side in sides:
        try:
            targets.append(launcher.target(side, workload))
        except (SystemExit, OSError, EngineError, LoadError) as error:
            print(f"{side.name} is left out of {workload.name}: {error}", file=sys.stderr, flush=True)
    figures = {row.target: row for row in measure(workload, targets, ids, repeats, keep_going=True)}
    return {side: figures[side.name] for side in sides if side.name in figures}


def shares_of_limits(
    workload: Workload, results: report.Results, arguments: argparse.Namespace, launcher: Launcher, ids: list[int]
) -> list[str]:
    """Measures the machine now, and sets one client's decoding or prefill against it."""
    reads, products = machine_limits.bytes_per_second(1 << 28), machine_limits.operations_per_second()
    lines = [
        f"Limits: {reads.limit / 1e9:.1f} GB/s over 256 MB, {products.limit / 1e9:.0f} GFLOP/s",
        f"Median tries: {reads.median / 1e9:.1f} GB/s, {products.median / 1e9:.0f} GFLOP/s",
    ]
    for side, figures in results.items():
        if workload.clients > 1 or side.program != "trireme":
            continue
        if not (work := model_work(ModelOptions(arguments.model_id, quantize=side.scheme or None))):
            continue
        if workload.new_tokens > 1:
            # A smaller model gets more from the processor's caches, so its limit is measured at its own size too.
            limit = max(reads, machine_limits.bytes_per_second(work.bytes_per_token(workload))).limit
            lines.append(report.read_share(workload, figures, work, limit))
            lines.append(paired_read_share(workload, launcher.target(side, workload), work, ids, arguments.repeats))
        if workload.input_tokens > workload.new_tokens:
            lines.append(report.product_share(workload, figures, work, products.limit))
    return lines


def describe_machine() -> str:
    kernels = choose_kernels(ModelOptions(DEFAULT_MODEL), torch.device("cpu"), torch.bfloat16, available_cores())
    return f"{machine_limits.processor()}. Trireme's kernels: {kernels.description}"


def save(output: Path, title: str, figures: list[Figures], findings: list[str]) -> None:
    output.with_suffix(".json").write_text(json.dumps([*map(asdict, figures)], indent=1))
    output.with_suffix(".svg").write_text(plot(title, figures))
    output.with_suffix(".txt").write_text("\n".join(findings) + "\n")


def run_workloads(arguments: argparse.Namespace, runs: dict[Workload, list[Side]], launcher: Launcher) -> bool:
    """Prints and saves each workload's results as it ends. Returns whether every side finished."""
    console = Console(width=140)
    ids = ordinary_ids(fetch(ModelOptions(arguments.model_id)))
    title = f"{Path(arguments.model_id).name} on {machine_limits.processor()}"
    figures: list[Figures] = []
    findings = [describe_machine()]
    print(findings[0], flush=True)
    for done, (workload, sides) in enumerate(runs.items(), 1):
        results = compare(workload, sides, launcher, ids, arguments.repeats)
        lines = [f"{side.name} FAILED, and is left out" for side in sides if side not in results]
        lines += report.leads(workload, results) + report.own_ratios(workload, results)
        lines += shares_of_limits(workload, results, arguments, launcher, ids)
        lines = [f"{workload.name}: {line}" for line in lines]
        console.print(table(title, [*results.values()]))
        print(*lines, sep="\n", flush=True)
        figures += results.values()
        findings += lines
        if arguments.output:
            save(arguments.output, title, figures, findings)
        launcher.keep_only(side for later in [*runs.values()][done:] for side in later)
    if len(runs) > 1:
        console.print(table(title, figures))
        print(*findings, sep="\n")
    return len(figures) == sum(map(len, runs.values()))


def main() -> None:
    arguments, runs = parse_arguments()
    logging.getLogger("trireme.cli.bench").addHandler(logging.StreamHandler())
    logging.getLogger("trireme.cli.bench").setLevel(logging.INFO)
    setup = fetch(ModelOptions(arguments.model_id))
    scored = runs.pop("perplexity", [])
    workloads = those_that_fit([WORKLOADS[name] for name in runs], setup.limits)
    context = max((workload.total_tokens for workload in workloads), default=0)
    with (
        tempfile.TemporaryDirectory() as folder,
        closing(
            Launcher(arguments, setup.bundle.base.folder, arguments.converted or Path(folder), context)
        ) as launcher,
    ):
        for side in scored:
            if side.program == "llama.cpp":
                score = perplexity.of_llama_cpp(arguments.llama_cpp, launcher.model_for(side))
            else:
                score = perplexity.of_trireme(arguments.model_id, side.scheme)
            print(f"{side.name}: perplexity {score:.2f}", flush=True)
        if not run_workloads(arguments, {workload: runs[workload.name] for workload in workloads}, launcher):
            raise SystemExit("Some sides failed, and the leads are over the others alone. The errors are above.")


if __name__ == "__main__":
    main()
