"""Runs the Dockerfile's install steps in an empty folder, where there is no Docker, and tries what they installed.

It leaves out what needs root or nvcc: apt-get, the user and flash-attn.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
TRIAL = """
import importlib.util, numpy, trireme, triton
assert not importlib.util.find_spec("pytriton")
with trireme.LLM() as llm:
    [answer] = llm.generate("Once upon a time", max_tokens=8, temperature=0.7, seed=0)
print("NumPy", numpy.__version__, "Triton language", triton.__version__, repr(answer.text))
"""


def main() -> None:
    steps = [
        line.split(None, 1) for line in (ROOT / "Dockerfile").read_text().replace("\\\n", " ").splitlines() if line
    ]
    with tempfile.TemporaryDirectory() as name:
        source, venv = Path(name, "src"), Path(name, "venv")
        path = os.pathsep.join([f"{venv}/bin", str(Path(sys.base_prefix, "bin")), os.defpath])
        environment = os.environ | {"VIRTUAL_ENV": str(venv), "PATH": path, "FLASH_ATTN": ""}
        for kind, rest in steps:
            if kind == "COPY":
                *files, target = rest.split()
                (source / target).mkdir(parents=True, exist_ok=True)
                for file in files:
                    if (ROOT / file).is_dir():
                        shutil.copytree(ROOT / file, source / target, dirs_exist_ok=True)
                    else:
                        shutil.copy(ROOT / file, source / target)
            elif kind == "RUN" and not re.match("apt-get|useradd", rest):
                # This machine's own packages are not the image's.
                command = rest.replace("--system-site-packages ", "")
                subprocess.run(["sh", "-c", command], cwd=source, env=environment, check=True)
        subprocess.run([venv / "bin/python", "-c", TRIAL], cwd=name, env=environment, check=True)
        subprocess.run([venv / "bin/trireme", "build"], cwd=name, env=environment, check=True)


if __name__ == "__main__":
    main()
