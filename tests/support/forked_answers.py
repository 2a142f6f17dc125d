"""Forks the children of `cached_answer` from a process that has done their imports, which are most of their time.

Each question still gets a process of its own, which runs the product's code. Servers and commands start real children.
"""

import gc
import json
import os
import subprocess
import sys
import threading
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest.mock import patch

# What each module imports in any case.
IMPORTS = {
    "trireme.text.convert": "sys.modules['torch'] = None; from transformers import AutoTokenizer",
    "trireme.models.fallback.describe": "from transformers import AutoModelForCausalLM, PreTrainedModel",
}


class Forker:
    """Stands in for `subprocess.run`. It has a parent process for each module, which starts when first needed."""

    def __init__(self, stack):
        self._stack = stack
        self._environment = dict(os.environ)  # Before any test changes it.
        self._parents = {}
        self._lock = threading.Lock()

    def run(self, command, **options):
        _python, _safe_path, _c, code, *arguments = command
        module = next((name for name in IMPORTS if repr(name) in code), None)
        trusts_remote_code = "True" in arguments
        if module and not trusts_remote_code and self.fork(module, code, arguments) == 0:
            return subprocess.CompletedProcess(command, 0)
        return subprocess.run(command, **options)  # So a test of an error sees a real child's.

    def fork(self, module, code, arguments):
        """Returns the child's status."""
        with self._lock:
            parent = self._parents.pop(module, None) or self._start(module)
            print(json.dumps([os.getcwd(), code, arguments]), file=parent.stdin, flush=True)
            status = int(parent.stdout.readline())
            self._parents[module] = parent  # Only now, as one that was interrupted still owes an answer.
            return status

    def _start(self, module):
        command = [sys.executable, "-P", __file__, module]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        parent = self._stack.enter_context(subprocess.Popen(command, text=True, env=self._environment, **pipes))
        self._stack.callback(parent.kill)
        return parent


@contextmanager
def forking():
    with ExitStack() as stack:
        forker = Forker(stack)
        stand_in = SimpleNamespace(run=forker.run, DEVNULL=subprocess.DEVNULL)
        with patch("trireme.checkpoint.ask_transformers.subprocess", stand_in):
            yield forker


def serve(module):
    statuses = open(os.dup(1), "w")  # noqa: SIM115
    os.dup2(2, 1)  # What transformers prints is no status.
    gc.disable()
    exec(IMPORTS[module])
    for line in sys.stdin:
        folder, code, arguments = json.loads(line)
        if child := os.fork():
            print(os.waitpid(child, 0)[1], file=statuses, flush=True)
            continue
        try:
            os.chdir(folder)
            sys.argv = ["-c", *arguments]
            exec(code, {})  # If it succeeds, it ends the process.
        finally:
            os._exit(1)


if __name__ == "__main__":
    serve(sys.argv[1])
