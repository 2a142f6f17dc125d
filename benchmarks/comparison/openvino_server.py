"""Serves OpenVINO GenAI's ContinuousBatchingPipeline on OpenAI's completions route, as far as the benchmark calls it.

It runs in OpenVINO's own environment, and imports nothing of Trireme.
It costs the peer as little as a server can: one thread, which sleeps when idle, and no detokenizing.
So events have `token_ids`, and their `text` is empty.
"""

import argparse
import itertools
import json
import select
import socket
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, HTTPServer
from typing import Any

import numpy as np
import openvino  # type: ignore[import-not-found]
import openvino_genai  # type: ignore[import-not-found]

_SHARED_TOKENS = 32  # Prompts that agree for so long share a block of the cache.


@dataclass
class Stream:
    """A request that is being answered."""

    prompt: list[int]
    config: Any  # Its GenerationConfig.
    handle: Any = None  # Its GenerationHandle, once the pipeline has it.
    completion_tokens: int = 0

    def events(self) -> list[dict[str, Any]]:
        """One for each output that has not been read yet."""
        events = []
        while self.handle.can_read():
            for output in self.handle.read().values():
                if ids := output.generated_ids:
                    self.completion_tokens += len(ids)
                    events.append({"choices": [{"text": "", "token_ids": ids}]})
        return events

    def usage(self) -> dict[str, Any]:
        counts = {"prompt_tokens": len(self.prompt), "completion_tokens": self.completion_tokens}
        return {"choices": [], "usage": counts}


class Server(HTTPServer):
    request_queue_size = 256  # Clients wait here while a step runs.

    def __init__(self, address: tuple[str, int], pipeline: Any) -> None:
        super().__init__(address, Handler)
        self._pipeline = pipeline
        self._request_ids = itertools.count()
        self._streams: dict[socket.socket, Stream] = {}

    def run(self) -> None:
        while True:
            while select.select([self], [], [], 0 if self._streams else None)[0]:
                self.handle_request()
            self._admit()
            self._pipeline.step()
            for connection, stream in list(self._streams.items()):
                if stream.handle:
                    self._send_news(connection, stream)

    def add(self, connection: socket.socket, body: dict[str, Any]) -> None:
        config = openvino_genai.GenerationConfig(max_new_tokens=body["max_tokens"], ignore_eos=body["ignore_eos"])
        self._streams[connection] = Stream(body["prompt"], config)

    def shutdown_request(self, request: Any) -> None:
        """A stream's connection outlives its handler."""
        if request not in self._streams:
            super().shutdown_request(request)

    def _admit(self) -> None:
        """The pipeline looks in its prefix cache only as a request is added.

        So a request waits while an earlier one that begins alike is in prefill. Else both would compute the prefix.
        """
        in_prefill: set[tuple[int, ...]] = set()
        cached: set[tuple[int, ...]] = set()
        for stream in self._streams.values():
            beginning = tuple(stream.prompt[:_SHARED_TOKENS])
            if not stream.handle and (beginning in cached or beginning not in in_prefill):
                prompt = openvino.Tensor(np.array([stream.prompt], dtype=np.int64))
                stream.handle = self._pipeline.add_request(next(self._request_ids), prompt, stream.config)
            if stream.completion_tokens:
                cached.add(beginning)
            elif len(beginning) == _SHARED_TOKENS:
                in_prefill.add(beginning)

    def _send_news(self, connection: socket.socket, stream: Stream) -> None:
        finished = stream.handle.get_status() != openvino_genai.GenerationStatus.RUNNING
        events = stream.events()
        if finished:
            events.append(stream.usage())
        try:
            for event in events:
                connection.sendall(f"data: {json.dumps(event)}\n\n".encode())
        except OSError:  # The client has left.
            stream.handle.cancel()
            finished = True
        if finished:
            del self._streams[connection]
            self.shutdown_request(connection)


class Handler(BaseHTTPRequestHandler):
    server: Server
    disable_nagle_algorithm = True

    def do_GET(self) -> None:
        """Answers both /health and /v1/models."""
        self._send_headers("application/json")
        self.wfile.write(json.dumps({"data": [{"id": "openvino"}]}).encode())

    def do_POST(self) -> None:
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.add(self.connection, body)
        self._send_headers("text/event-stream")

    def log_request(self, code: int | str = "-", size: int | str = "-") -> None:
        """Only errors are logged."""

    def _send_headers(self, content_type: str) -> None:
        self.send_response(200)
        self.send_header("Content-Type", content_type)
        self.end_headers()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="A folder that optimum-cli has exported")
    parser.add_argument("--scheduler", type=json.loads, default={}, help="Fields of SchedulerConfig, in JSON")
    parser.add_argument("--properties", type=json.loads, default={}, help="The CPU plugin's properties, in JSON")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, required=True)
    arguments = parser.parse_args()
    scheduler = openvino_genai.SchedulerConfig()
    for name, value in arguments.scheduler.items():
        setattr(scheduler, name, value)
    pipeline = openvino_genai.ContinuousBatchingPipeline(arguments.model, scheduler, "CPU", arguments.properties)
    Server((arguments.host, arguments.port), pipeline).run()


if __name__ == "__main__":
    main()
