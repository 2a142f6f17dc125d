"""scripts/gpu-check, in a Python that has only what the check is promised."""

import os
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
    return lambda *flags: subprocess.run(
        [ROOT / "scripts/gpu-check", *flags], capture_output=True, text=True, env=environment, cwd=home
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
