"""Two ranks in two network namespaces, joined by a virtual cable."""

import json
import os
import secrets
import shutil
import subprocess
from contextlib import ExitStack

import pytest

from tests.support import tiny
from tests.support.server import TRIREME, Faults, Server, free_ports, run, wait_for

ADDRESSES = ("10.77.0.1", "10.77.0.2")


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True)


@pytest.fixture
def hosts():
    names = [f"trireme-{secrets.token_hex(4)}" for _ in ADDRESSES]
    if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", names[0]], capture_output=True).returncode:
        pytest.skip("network namespaces need root and iproute2")
    with ExitStack() as stack:
        stack.callback(ip, "netns", "del", names[0])
        ip("netns", "add", names[1])
        stack.callback(ip, "netns", "del", names[1])
        ip("-n", names[0], "link", "add", "cable", "type", "veth", "peer", "name", "cable", "netns", names[1])
        for name, address in zip(names, ADDRESSES, strict=True):
            ip("-n", name, "address", "add", f"{address}/24", "dev", "cable")
            for link in ("lo", "cable"):
                ip("-n", name, "link", "set", link, "up")
        yield names


def test_two_hosts_give_one_shard_s_tokens_through_a_death_and_a_cut(llama, hosts, tmp_path):
    faults, [prompt] = Faults(tmp_path), tiny.prompts(40)
    expected = tiny.greedy(llama.model, prompt, 100, eos_token_id=None)[0]
    flags = ["--model-id", llama.folder, "--nnodes", 2, "--master-addr", ADDRESSES[0], "--shard-timeout", 3]
    inside = [["ip", "netns", "exec", name] for name in hosts]
    options = {"env": os.environ | faults.environment}

    def ask():
        body = json.dumps({"input_ids": prompt, "max_tokens": 100, "ignore_eos": True})
        url = f"127.0.0.1:{head.http_port}/v2/models/ensemble/generate"
        before = generated()
        client = subprocess.Popen([*inside[0], "curl", "-s", "-m", "300", url, "-d", body], stdout=subprocess.PIPE)
        wait_for(lambda: generated() > before)
        return lambda: json.loads(client.communicate()[0])

    def generated():
        text = subprocess.check_output([*inside[0], "curl", "-s", f"127.0.0.1:{head.metrics_port}/metrics"], text=True)
        return float(text.split("\ntrireme_generated_tokens_total")[1].split()[1])

    def cable(state):
        ip("-n", hosts[1], "link", "set", "cable", state)

    with (
        Server.start([*inside[1], TRIREME, "worker", *flags], "Waiting for the head", **options) as worker,
        Server.start([*inside[0], TRIREME, "serve", *flags], "Ready:", **options) as head,
    ):
        assert ask()()["output_ids"] == expected
        with faults("slow"):
            answer = ask()
            worker.ranks()[0].kill()
            wait_for(lambda: "The engine is back" in head.log)
            assert "On node 1: Shard 1 was ended by signal 9" in head.log
            cable("down")
        wait_for(lambda: "Node 1 stopped answering" in head.log)
        cable("up")
        assert answer()["output_ids"] == expected
        assert head.log.count("1 requests go on") == 2
        with faults("slow"):
            answer = ask()
            cable("down")
        assert "Node 1 did not join within 18 s" in answer()["error"]
        assert (head.process.wait(60), worker.process.poll()) == (1, None)


def test_a_worker_with_other_settings_is_refused_on_both_sides(llama):
    flags = ["--model-id", llama.folder, "--nnodes", 2, "--master-addr", "127.0.0.1", "--master-port", *free_ports(1)]
    head = Server([TRIREME, "serve", *flags])
    try:
        worker = run("worker", *flags, "--dtype", "float16")
        assert (worker.returncode, head.process.wait(60)) == (2, 2)
        assert all("differ in --dtype: float16 against auto" in log for log in (worker.stderr, head.log))
    finally:
        head.process.terminate()
