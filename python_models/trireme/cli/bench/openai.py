"""Benchmarks any server that has OpenAI's /v1/completions, such as vLLM or llama.cpp."""

import json
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

from trireme.cli.bench.memory import processes_behind
from trireme.cli.bench.workloads import Timing
from trireme.config.errors import EngineError, LoadError


class OpenAITarget:
    def __init__(self, name: str, url: str) -> None:
        self.name = name
        self._url = url.rstrip("/").removesuffix("/v1") + "/v1"
        try:
            with urllib.request.urlopen(f"{self._url}/models", timeout=30) as response:
                self._model = json.load(response)["data"][0]["id"]
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise LoadError(f"No OpenAI-compatible server answers at {url} ({error}). Check --peer.") from None
        place = urlsplit(url)
        self.processes = processes_behind(place.port or 80) if place.hostname in ("127.0.0.1", "localhost") else []

    def run(self, prompts: list[list[int]], new_tokens: int, clients: int) -> list[Timing]:
        with ThreadPoolExecutor(clients) as threads:
            return list(threads.map(lambda prompt: self._request(prompt, new_tokens), prompts))

    def _request(self, prompt: list[int], new_tokens: int) -> Timing:
        body = {
            "model": self._model,
            "prompt": prompt,
            "max_tokens": new_tokens,
            "temperature": 0,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(f"{self._url}/completions", json.dumps(body).encode(), headers)
        arrivals: list[float] = []  # Of the events with text, in seconds after sending.
        prompt_tokens, completion_tokens = None, 0
        sent = time.perf_counter()
        try:
            with urllib.request.urlopen(request, timeout=3600) as response:
                for line in response:
                    if line.startswith(b"data: {"):
                        event = json.loads(line.removeprefix(b"data: ").decode(errors="replace"))
                        if "error" in event:
                            raise ValueError(event["error"])
                        if event.get("choices"):
                            arrivals.append(time.perf_counter() - sent)
                        if usage := event.get("usage"):
                            prompt_tokens = usage.get("prompt_tokens")
                            completion_tokens = usage.get("completion_tokens", 0)
        except (OSError, ValueError) as error:
            detail = error.read()[:300].decode(errors="replace") if isinstance(error, urllib.error.HTTPError) else ""
            raise EngineError(f"A request to {self.name} failed: {error} {detail}") from None
        if not arrivals or prompt_tokens != len(prompt):
            raise EngineError(f"{self.name} counted {prompt_tokens} tokens in a prompt of {len(prompt)}.")
        return Timing(arrivals[0], arrivals[-1], completion_tokens)
