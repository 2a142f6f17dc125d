"""Runs NVIDIA's AIPerf on the gateway, and has lm-evaluation-harness score tasks through it and through transformers.

Both bring their own versions of what Trireme pins, so they live in another virtual environment:
pip install torch==2.13.0 aiperf 'lm-eval[api,hf]'
"""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import corpus
import servers

from trireme.config.options import DEFAULT_MODEL


def write_tasks(folder: Path) -> None:
    """Which of four endings follows a sentence's start; and its next word, which needs each place's greedy token."""
    sentences = [words for sentence in corpus.text().split(". ") if len(words := sentence.split()) > 20][:24]
    endings = [" ".join(words[12:17]) for words in sentences]
    with open(folder / "items.jsonl", "w") as file:
        for number, words in enumerate(sentences):
            choices = [endings[(number + n - number % 4) % len(endings)] for n in range(4)]
            item = {"start": " ".join(words[:12]), "choices": choices, "answer": number % 4, "word": words[12]}
            print(json.dumps(item), file=file)
    data = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": f"{folder}/items.jsonl"}}}
    tasks = {
        "ending": {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "answer"},
        "word": {"output_type": "loglikelihood", "doc_to_target": " {{word}}"},
    }
    for name, task in tasks.items():
        config = {"task": name, "test_split": "test", "doc_to_text": "start", **data, **task}
        (folder / f"{name}.yaml").write_text(json.dumps(config))


def scores(venv: Path, folder: Path, backend: str, settings: str) -> dict[str, Any]:
    command = [f"{venv}/bin/lm_eval", "--model", backend, "--model_args", settings, "--device", "cpu"]
    command += ["--tasks", "ending,word", "--include_path", str(folder), "--batch_size", "8"]
    subprocess.run([*command, "--output_path", f"{folder}/{backend}"], check=True, stdout=subprocess.DEVNULL)
    results = json.loads(next(folder.glob(f"{backend}/*/results*.json")).read_text())["results"]
    return {f"{task} {key}": value for task in results for key, value in results[task].items() if _is_score(key)}


def _is_score(key: str) -> bool:
    return key.endswith(",none") and "stderr" not in key


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("venv", type=Path)
    venv = parser.parse_args().venv.absolute()
    with tempfile.TemporaryDirectory() as name, servers.trireme("--dtype=float32") as server:
        load = "--endpoint-type chat --streaming --concurrency 4 --request-count 16 --isl 128 --osl 32"
        command = [f"{venv}/bin/aiperf", "profile", "--model", DEFAULT_MODEL, "--url", server.gateway, *load.split()]
        subprocess.run([*command, "--ui-type", "none", "--no-gpu-telemetry"], check=True, cwd=name)
        write_tasks(folder := Path(name))
        ours = scores(
            venv, folder, "local-completions", f"model={DEFAULT_MODEL},base_url={server.gateway}/v1/completions"
        )
        theirs = scores(venv, folder, "hf", f"pretrained={DEFAULT_MODEL},dtype=float32")
    for key in theirs:
        print(f"{key:28} local-completions {ours[key]:10.4f}   hf {theirs[key]:10.4f}")
    raise SystemExit(not theirs or any(abs(ours[key] - theirs[key]) > 1e-3 * theirs[key] for key in theirs))


if __name__ == "__main__":
    main()
