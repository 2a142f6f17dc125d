"""Measures --speculate for one client through Triton, on passages of opticks.txt: copying them, and writing on."""

import json
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from typing import Any

import servers

from trireme.client import Client
from trireme.config.request import SamplingParams

WORDS = Path(__file__).resolve().with_name("opticks.txt").read_text().split()
QUESTIONS = ("Why is the sky blue?", "How did people sail before the compass?", "Tell a story about a lighthouse.")


def chat(text: str) -> dict[str, Any]:
    return {"messages": json.dumps([{"role": "user", "content": text}])}


def tasks(run: int) -> dict[str, list[dict[str, Any]]]:
    """Passages differ from run to run, so that none is in the prefix cache."""
    passages = [" ".join(WORDS[start : start + 120]) for start in range(600 * run, 600 * run + 360, 120)]
    copies = [
        {"text_input": f"Text:\n{text}\n\nThe same text again:\n{' '.join(text.split()[:3])}"} for text in passages
    ]
    return {"copying": copies, "prose": [*map(chat, QUESTIONS)]}


def main() -> None:
    with ExitStack() as stack:
        clients = [Client(stack.enter_context(servers.trireme(f"--speculate={n}")).address) for n in (0, 8)]
        for task in ("copying", "prose"):
            rates: list[list[float]] = [[], []]
            for run in range(5):
                answers = []
                for client, own in zip(clients, rates, strict=True):
                    start = time.perf_counter()
                    requests = [SamplingParams(max_tokens=128, stream=True, **prompt) for prompt in tasks(run)[task]]
                    outputs = [output for params in requests for output in client.generate(params)]
                    answers.append([id for output in outputs for id in output.token_ids])
                    own.append(len(answers[-1]) / (time.perf_counter() - start))
                assert answers[0] == answers[1], "speculation changed an answer"
            plain, drafting = map(median, rates)
            print(f"{task}: {plain:.1f} tokens/s, and {drafting:.1f} with --speculate 8 ({drafting / plain:.2f}x)")


if __name__ == "__main__":
    main()
