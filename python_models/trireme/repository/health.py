"""The Docker image's health check: python -m trireme.repository.health.

It exits 0 if the `trireme serve` that last started on this machine is ready, whichever port it listens on.
"""

import sys
from pathlib import Path

import urllib3

from trireme import host


def address_file() -> Path:
    """Where `trireme serve` writes its gateway's HOST:PORT."""
    return host.cache_folder("serve") / "http"


def problem() -> str | None:
    try:
        # Unlike urllib, this ignores http_proxy, which a container may set for its downloads.
        response = urllib3.request("GET", f"http://{address_file().read_text()}/health", timeout=5, retries=False)
    except (OSError, urllib3.exceptions.HTTPError) as error:
        return f"The server is not up: {error}"
    return None if response.status == 200 else "The model is not ready."


if __name__ == "__main__":
    sys.exit(problem())
