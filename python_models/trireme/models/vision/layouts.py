"""Asks transformers' image processor what an image of some size becomes, in a child process that stays.

The prompt's length depends on the answer, and the process that tokenizes does not import transformers.
"""

import json
import os
import subprocess
import threading
import weakref
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from trireme import host
from trireme.config.errors import RequestError
from trireme.text.images.layout import ImageLayout

_REMEMBERED = 512


class ImageLayouts:
    """Threads may share it. The child starts when it is first needed, and again if it dies."""

    def __init__(self, model: Path, processor_folder: Path) -> None:
        self._arguments = ["-P", "-m", "trireme.models.vision.processor", str(model), str(processor_folder)]
        self._child: _Child | None = None
        self._lock = threading.Lock()
        self.of_size = lru_cache(_REMEMBERED)(self._ask)

    def start(self) -> None:
        """Spares the first image the wait for the child's imports."""
        with self._lock:
            self._running_child()

    def close(self) -> None:
        with self._lock:
            self._child = None

    def _ask(self, width: int, height: int) -> ImageLayout:
        question = json.dumps([width, height])
        with self._lock:
            line = self._try(question) or self._try(question)
        if not line:
            raise RequestError(
                f"The image processor died twice on an image of {width} x {height} pixels. Send a smaller one."
            )
        answer = json.loads(line)
        if "error" in answer:
            raise RequestError(answer["error"])
        return ImageLayout(**answer)

    def _try(self, question: str) -> str:
        if not (line := self._running_child().ask(question)):
            self._child = None
        return line

    def _running_child(self) -> "_Child":
        self._child = self._child or _Child(self._arguments)
        return self._child


class _Child:
    """It ends when this object is dropped, and by itself if this process dies."""

    def __init__(self, arguments: list[str]) -> None:
        environment = os.environ | {"TRANSFORMERS_VERBOSITY": "error", "OMP_NUM_THREADS": "1"}
        self._process = subprocess.Popen(
            [host.python(), *arguments], stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment, text=True
        )
        weakref.finalize(self, _end, self._process)

    def ask(self, question: str) -> str:
        """Empty if it has died."""
        assert self._process.stdin and self._process.stdout
        with suppress(BrokenPipeError):
            print(question, file=self._process.stdin, flush=True)
        return str(self._process.stdout.readline())


def _end(process: "subprocess.Popen[str]") -> None:
    with suppress(BrokenPipeError), process:
        process.kill()
