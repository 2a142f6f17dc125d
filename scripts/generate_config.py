#!/usr/bin/env python3
"""Writes every config.pbtxt from a Hugging Face config: `trireme build`, with the same flags."""

import os
import sys
from importlib.util import find_spec
from pathlib import Path

if __name__ == "__main__":
    if find_spec("trireme") is None:
        setup = str(Path(__file__).with_name("setup"))
        os.execv(setup, [setup, "trireme", "build", *sys.argv[1:]])

    from trireme.cli.main import main

    main(["build", *sys.argv[1:]])
