import json
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from tritonclient.utils import InferenceServerException

from tests.support import tiny
from tests.support.server import TRIREME, Faults, Server, alive, free_ports, port_flags, run, wait_for
from trireme.kernels.cpu.kernels import VARIANTS
from trireme.repository.address import give_way


def test_the_log_is_short_and_its_request_works(smollm2):
    lines = [line for line in smollm2.log.splitlines() if not line.startswith("Request {")]
    assert f"Kernels: CPU ({next(iter(VARIANTS))}, " in smollm2.log
    assert "Loading weights: 100%" in lines
    assert not any(word in line.lower() for line in lines for word in ("cuda", "nvml", "dcgm", "error", "warning"))
    _, _, url, *_, body = shlex.split(next(line for line in lines if "curl" in line))
    assert url == f"127.0.0.1:{smollm2.http_port}/v2/models/ensemble/generate_stream"
    assert len(smollm2.events(**json.loads(body))) > 1


def test_it_listens_on_loopback_and_only_ranks_load_torch(smollm2):
    sockets = [s for process in smollm2.descendants() for s in process.net_connections() if s.status == "LISTEN"]
    assert {s.laddr.ip.removeprefix("::ffff:") for s in sockets} == {"127.0.0.1"}
    with_torch = [p for p in smollm2.descendants() if any("libtorch" in region.path for region in p.memory_maps())]
    assert with_torch == smollm2.ranks()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_no_process_is_left_behind(llama, tmp_path, number):
    with Server.serve(
        "--model-id", llama.folder, "--num-shard", 2, env=os.environ | {"TMPDIR": str(tmp_path)}
    ) as server:
        processes = server.descendants()
        assert all("trireme" in " ".join(rank.cmdline()) for rank in server.ranks())
        server.process.send_signal(number)
        code = server.process.wait(60)
        if number == signal.SIGKILL:
            wait_for(lambda: not any(map(alive, processes)))
        else:
            assert (code, list(tmp_path.glob("trireme*"))) == (0, [])
        assert not any(map(alive, processes))
        assert not list(Path("/dev/shm").glob(f"trireme_{server.process.pid}_*"))


def test_a_killed_server_leaves_nothing_even_if_triton_cannot_shut_down(llama, tmp_path):
    command = [TRIREME, "serve", "--model-id", llama.folder]
    server = Server(command, env=os.environ | {"TMPDIR": str(tmp_path)}, start_new_session=True)
    try:
        wait_for(server.ranks)
        processes = server.descendants()
        [triton] = [process for process in processes if process.name() == "tritonserver"]
        frozen = [triton, *triton.children(recursive=True)]
        for process in frozen:
            with suppress(psutil.NoSuchProcess):  # Helpers come and go while it starts.
                process.suspend()
        prefix = re.search(r"shm-region-prefix-name=(\S+)", " ".join(triton.cmdline()))[1]
        Path("/dev/shm", f"{prefix}of_a_model_that_has_yet_to_start").touch()
    finally:
        os.killpg(server.process.pid, signal.SIGKILL)  # As a shell kills a job.
        server.process.wait()
    try:
        wait_for(lambda: not any(map(alive, processes)), seconds=10)
    finally:
        for process in filter(alive, frozen):
            process.kill()
    assert not list(Path("/dev/shm").glob(f"{prefix}*"))


def test_sigterm_refuses_new_requests_and_gives_live_ones_the_grace_time(llama, tmp_path):
    faults, fields = Faults(tmp_path), {"input_ids": [5], "ignore_eos": True, "stream": True}
    options = {"env": os.environ | faults.environment}
    with faults("slow"), Server.serve("--model-id", llama.folder, "-g", 6, **options) as server:
        short, long = (server.stream(**fields, max_tokens=count) for count in (60, 500))
        short.next(), long.next()
        server.process.terminate()
        wait_for(lambda: server.call("/health")[0] == 503)
        assert server.call("/generate", {"inputs": "Hi"})[0] == 503
        assert "shutting down" in server.post("ensemble/generate", {"text_input": "Hi"})[1]["error"]
        assert len(short.finish().joined("output_ids")) == 60
        with pytest.raises(InferenceServerException, match="shutting down"):
            long.finish()
        assert server.process.wait(60) == 0


def test_an_interrupt_while_loading_leaves_no_process(llama):
    server = Server([TRIREME, "serve", "--model-id", llama.folder])
    wait_for(server.ranks)
    processes = server.descendants()
    server.process.send_signal(signal.SIGINT)
    assert server.process.wait(60) == 0
    assert not any(map(alive, processes))


def test_the_image_s_settings_and_health_check_and_a_killed_tritonserver(llama, tmp_path):
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path), "MODEL_ID": str(llama.folder)}

    def health():
        return subprocess.run([sys.executable, "-m", "trireme.repository.health"], env=environment).returncode

    assert health() == 1
    with Server.serve(env=environment | {"TRIREME_HOSTNAME": "127.0.0.2"}) as server:
        assert (health(), "HTTP on 127.0.0.2:" in server.log, str(llama.folder) in server.log) == (0, True, True)
        processes = server.descendants()
        next(process for process in processes if process.name() == "tritonserver").kill()
        assert server.process.wait(60) == 1
        assert "tritonserver exited" in server.log
        assert not any(map(alive, processes))
    assert health() == 1


def test_triton_s_usual_ports_give_way_to_the_gateway():
    assert give_way({"http": 8000, "grpc": 8001}, 8000) == {"http": 8003, "grpc": 8001}
    assert give_way({"http": 9000}, 9000) == {"http": 9000}, "that one was chosen, so it is a mistake"


def assert_refused(result, words):
    assert result.returncode == 2, result.stderr
    assert words in " ".join(result.stderr.replace("│", "").split())
    assert "Traceback" not in result.stderr


def test_mistakes_exit_2_with_the_fix(llama, tmp_path):
    assert_refused(run("serve", *port_flags(), "--model-id", tmp_path / "absent"), "volume is mounted")
    assert_refused(run("serve", *port_flags(), "--dtype", "int3"), "bfloat16")
    twins = os.environ | {"MODEL_ID": str(llama.folder), "NUM_SHARD": "7", "HOSTNAME": "container"}
    assert_refused(run("serve", *port_flags(), env=twins), "only 6 attention heads")
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    assert_refused(run("serve", *port_flags(), "--model-id", "nobody/nothing", env=offline), "set HF_TOKEN")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert_refused(run("serve", *port_flags(), "--grpc-port", taken.getsockname()[1]), "another --grpc-port")
    assert_refused(run("generate", "Hi", "--grpc-port", *free_ports(1)), "trireme serve")


def test_a_shard_s_refusal_reaches_the_user(llama, tmp_path):
    tiny.Checkpoint(shutil.copytree(llama.folder, tmp_path / "copy"), None).edit(mlp_bias=True)
    assert_refused(
        run("serve", *port_flags(), "--model-id", tmp_path / "copy"), "no tensor layers.0.mlp.gate_proj.bias"
    )


def test_a_tritonserver_on_path_is_preferred(tmp_path):
    (tmp_path / "tritonserver").write_text('#!/bin/sh\necho "$@" "$(command -v python3)"')
    (tmp_path / "tritonserver").chmod(0o755)
    result = run("tritonserver", "--help", "--log-verbose=1", env=os.environ | {"PATH": str(tmp_path)})
    assert result.stdout == f"--help --log-verbose=1 {Path(sys.executable).with_name('python3')}\n"


def test_help_lists_the_model_flags():
    assert "--max-input-length" in subprocess.check_output(
        [TRIREME, "serve", "--help"], text=True, env={"COLUMNS": "200"}
    )


@pytest.mark.parametrize("victim", ["parent", "child"])
def test_a_gateway_of_several_processes_ends_as_one(victim, tmp_path):
    command = [TRIREME, "gateway", "--triton", f"127.0.0.1:{free_ports(1)[0]}", "--api-server-count", 2]
    with Server.start(command, "Ready:", env=os.environ | {"TMPDIR": str(tmp_path)}) as server:
        children = server.descendants()
        assert (len(children), server.call("/health")[0]) == (2, 503)
        (server.process if victim == "parent" else children[0]).kill()
        wait_for(lambda: not any(map(alive, children)))
        if victim == "child":
            assert (server.process.wait(60), "A process of the gateway ended" in server.log) == (1, True)
