"""Scores real text as llama-perplexity does: over the second half of each window."""

import math
import re
import subprocess
import tempfile
from pathlib import Path

import corpus
import servers

from trireme.client import Client
from trireme.config.options import ModelOptions
from trireme.config.request import SamplingParams
from trireme.host import available_cores
from trireme.preflight.check import fetch


def of_llama_cpp(tree: Path, model: Path) -> float:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "text").write_text(corpus.text())
        command = [f"{tree}/build/bin/llama-perplexity", "-m", str(model), "-f", f"{folder}/text"]
        flags = f"-c {corpus.WINDOW} -t {available_cores()} -fa on".split()
        output = subprocess.check_output([*command, *flags], stderr=subprocess.STDOUT, text=True)
    return float(re.findall(r"Final estimate: PPL = ([\d.]+)", output)[0])


def of_trireme(model_id: str, scheme: str = "") -> float:
    scores = []
    with servers.trireme(f"--model-id={model_id}", f"--quantize={scheme}") as server:
        client = Client(server.address)
        for ids in corpus.windows(fetch(ModelOptions(model_id))):
            [scored] = client.generate(SamplingParams(input_ids=tuple(ids), max_tokens=1, return_prompt_log_probs=True))
            scores += [token.logprob or 0.0 for token in (scored.details.prompt or [])[corpus.WINDOW // 2 + 1 :]]
    return math.exp(-sum(scores) / len(scores))
