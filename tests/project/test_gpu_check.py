"""scripts/gpu-check, in a Python that has only what the check is promised."""

import os
import re
import subprocess
import venv
from importlib import metadata

import pytest
from packaging.requirements import Requirement

from tests.support.server import ROOT


@pytest.fixture(scope="module")
def gpu_check(tmp_path_factory):
    home, wanted, found = tmp_path_factory.mktemp("bare"), ["torch", "triton", "transformers", "pytest"], set()
    venv.create(home, symlinks=True)
    site = next(home.glob("lib/*/site-packages"))
    while wanted:
        package = metadata.distribution(wanted.pop())
        if package.name not in found:
            found.add(package.name)
            wanted += [r.name for r in map(Requirement, package.requires or ()) if not r.marker or r.marker.evaluate()]
            for top in {file.parts[0] for file in package.files} - {"..", *os.listdir(site)}:
                (site / top).symlink_to(package.locate_file(top))
    assert not found & {"msgspec", "trireme-llm", "hypothesis"}
    environment = os.environ | {"PYTHON": str(home / "bin/python")}
    return lambda *flags, **more: subprocess.run(
        [ROOT / "scripts/gpu-check", *flags], capture_output=True, text=True, env=environment | more, cwd=home
    )


def test_it_fails_without_a_gpu(gpu_check):
    result = gpu_check()
    assert (result.returncode, "sees no GPU, so nothing was checked" in result.stderr) == (1, True)


def test_the_rehearsal_passes_and_writes_its_report(gpu_check, tmp_path):
    result = gpu_check("--device", "cpu", "--report", tmp_path / "report.md")
    assert result.returncode == 0, result.stdout + result.stderr
    report = (tmp_path / "report.md").read_text()
    assert all(
        words in report for words in ("A rehearsal", " passed.", "One client", "requests, transformers", "Passed")
    )
    # It runs the first case of every test in tests/gpu, but for one that needs Pillow and one that needs a GPU.
    tests = sum(path.read_text().count("\ndef test_") for path in (ROOT / "tests/gpu").glob("test_*.py"))
    assert f"\n{tests - 2} passed.\n" in report
    skipped = ["test_images_give_transformers_tokens", "test_a_step_never_makes_the_host_wait"]
    assert re.findall(r"- (?:skipped|failure|error): `(\w+)", report) == skipped
    assert re.findall(r"- [1-9]\d* requests, (\w+): \d+ output tokens/s", report) == ["trireme", "transformers"]


def test_a_wrong_kernel_fails_the_check_and_is_named(gpu_check, tmp_path):
    flags = "--device", "cpu", "--only", "checks", "--report", tmp_path / "report.md"
    result = gpu_check(*flags, PYTEST_ADDOPTS="-p tests.support.broken_norm -k 'residual_and_norm or activations'")
    report = (tmp_path / "report.md").read_text()
    assert (result.returncode, "\n1 passed.\n" in report, "FAILED in" in report) == (1, True, True), report
    assert "- failure: `test_residual_and_norm" in report
