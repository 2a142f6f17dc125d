"""Measures what hostile requests cost a server's other streams: their throughput, and a small request's wait.

Each kind's clients send their request again as soon as it ends. Spells with and without them alternate.
"""

import argparse
import json
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import count
from statistics import mean, median
from typing import Any

import servers
from tritonclient.grpc import InferenceServerClient, InferResult

from trireme.client import Client, input_tensor
from trireme.config.request import SamplingParams

AMBIGUOUS = "start: s\ns: s s | /[a-z ]/"  # Each token takes longer than the last.
SLOW_TO_COMPILE = "(?i)" + r"[\x00-\x{10ffff}]" * 200
MANY_STATES = r"(.*[a-m].{20})(.*[e-t].{25})\x01"  # It fails after some slow masks.
SCHEMA = json.dumps({"type": "array", "items": {"type": "string", "maxLength": 40}, "minItems": 50})


def guide(kind: str, text: str) -> dict[str, Any]:
    return {"guided_decoding_guide_type": kind, "guided_decoding_guide": text}


# Each kind's fields, and its number of clients. The first is honest, and shows what any further stream costs.
KINDS: dict[str, tuple[dict[str, Any], int]] = {
    "honest schema": (guide("json_schema", SCHEMA), 1),
    "ambiguous": (guide("grammar", AMBIGUOUS), 1),
    "ambiguous, 4 at once": (guide("grammar", AMBIGUOUS), 4),
    "many lexer states": (guide("regex", MANY_STATES), 1),
    "slow to compile": (guide("regex", SLOW_TO_COMPILE), 1),
}


class Streams:
    """Clients that each send a request over and over, and count its tokens."""

    def __init__(self, address: str, fields: dict[str, Any]) -> None:
        self.tokens = 0
        self._address = address
        self._fields = {"text_input": "Once upon a time", "stream": True, **fields}
        self._is_stopped = False
        self._lock = threading.Lock()
        self._seeds = count()

    @contextmanager
    def running(self, clients: int) -> Iterator[None]:
        """At its end each client leaves, even one that is waiting for a token."""
        connections = [InferenceServerClient(self._address) for _ in range(clients)]
        for client in connections:
            client.start_stream(partial(self._receive, client))
            self._send(client)
        try:
            yield
        finally:
            with self._lock:
                self._is_stopped = True
            for client in connections:
                client.stop_stream(cancel_requests=True)
                client.close()

    def _send(self, client: InferenceServerClient) -> None:
        fields = self._fields | {"seed": next(self._seeds)}
        client.async_stream_infer("ensemble", [input_tensor(name, value) for name, value in fields.items()])

    def _receive(self, client: InferenceServerClient, result: InferResult | None, error: Exception | None) -> None:
        with self._lock:
            if result is not None:
                self.tokens += result.as_numpy("num_output_tokens").item()
            if not self._is_stopped and (result is None or result.as_numpy("finish_reason").item()):
                self._send(client)


def spell(tokens: Callable[[], int], small: Client, seconds: float) -> tuple[float, float]:
    """Returns the tokens a second, and the longest that a small request took."""
    began, before, longest = time.perf_counter(), tokens(), 0.0
    while (sent := time.perf_counter()) < began + seconds:
        list(small.generate(SamplingParams(text_input="Hi", max_tokens=1)))
        longest = max(longest, time.perf_counter() - sent)
        time.sleep(max(sent + 0.5 - time.perf_counter(), 0))
    return (tokens() - before) / (time.perf_counter() - began), longest


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to trireme serve.")
    parser.add_argument("--streams", type=int, default=8)
    parser.add_argument("--seconds", type=float, default=7, help="of a spell with hostile clients")
    parser.add_argument("--repeats", type=int, default=3, help="of such a spell, for each kind")
    arguments, flags = parser.parse_known_args()
    with servers.trireme(*flags) as server:
        others = Streams(server.address, {"max_tokens": 64, "ignore_eos": True})
        small = Client(server.address)

        def quiet_rate() -> float:
            time.sleep(1)  # For the last spell's requests to end.
            return spell(lambda: others.tokens, small, arguments.seconds / 2)[0]

        with others.running(arguments.streams):
            before = quiet_rate()
            for name, (fields, clients) in KINDS.items():
                shares, waits = [], []
                for _ in range(arguments.repeats):
                    hostile = Streams(server.address, {"max_tokens": 200, "temperature": 1.0, **fields})
                    with hostile.running(clients):
                        rate, wait = spell(lambda: others.tokens, small, arguments.seconds)
                    after = quiet_rate()
                    shares.append(rate / mean([before, after]))
                    waits.append(wait)
                    before = after
                each = ", ".join(f"{share:.0%}" for share in shares)
                print(
                    f"{name}: the others keep {median(shares):.0%} of their tokens a second ({each}). "
                    f"A small request took at most {max(waits):.2f} s.",
                    flush=True,
                )


if __name__ == "__main__":
    main()
