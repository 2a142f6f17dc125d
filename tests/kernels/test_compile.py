import json
import os
import re
import subprocess
import sys

import pytest

from tests.support.server import ROOT

ON_CHIP_BYTES = {"80": 99 << 10, "90": 227 << 10}  # Of the smallest cards that run this code.


@pytest.fixture(scope="module")
def compiled_kernels(tmp_path_factory):
    """The compiler's cache. A kernel that takes no tensor of the model's dtype is the same for both."""
    return tmp_path_factory.mktemp("compiled")


@pytest.mark.cuda_kernels
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("capability", ["80", "90"])
def test_every_gpu_kernel_compiles(compiled_kernels, capability, dtype):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(compiled_kernels)}
    command = [sys.executable, "-m", "tests.support.compile_kernels", capability, dtype]
    compiled = json.loads(subprocess.check_output(command, cwd=ROOT, env=environment))
    sources = "".join(path.read_text() for path in (ROOT / "python_models/trireme/kernels/cuda").rglob("*.py"))
    launched = {name for name in re.findall(r"@triton\.jit.*\ndef (\w+)", sources) if f"{name}[" in sources}
    assert {kernel["name"] for kernel in compiled if kernel["cubin"]} == launched
    assert max(kernel["shared"] for kernel in compiled) <= ON_CHIP_BYTES[capability]
