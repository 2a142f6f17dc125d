"""Graceful shutdown: how `llm` learns that the server is stopping.

Once Triton is told to stop, its live streams fall silent. So `trireme serve` first writes a deadline to a file. `llm`
then refuses new requests, and at the deadline fails those that are left.
"""

import math
import time
from pathlib import Path


class Drain:
    """Reads the file that holds the deadline."""

    def __init__(self, file: Path) -> None:
        self._file = file

    def seconds_left(self) -> float | None:
        """None while the server is not stopping."""
        try:
            return float(self._file.read_text()) - time.time()
        except ValueError:  # The file is still being written.
            return math.inf
        except OSError:
            return None
