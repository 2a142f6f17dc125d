"""What the Dockerfile must agree with elsewhere in the checkout. No test builds it."""

import json
import re

from tests.support.server import ROOT

DOCKERFILE = (ROOT / "Dockerfile").read_text()


def test_the_image_gets_the_triton_language_that_the_tests_use():
    [tested] = re.findall(r"^triton==\S+", (ROOT / "requirements/oracles.txt").read_text(), re.MULTILINE)
    assert re.findall(r"\btriton==\S+", DOCKERFILE) == [tested]


def test_kubernetes_workers_keep_nvidia_s_entrypoint():
    script, *command = json.loads(re.findall(r"^ENTRYPOINT (.*)", DOCKERFILE, re.MULTILINE)[0])
    assert command == ["trireme", "serve"]
    assert f"command: [{script}, trireme, worker]" in (ROOT / "deploy/kubernetes.yaml").read_text()
