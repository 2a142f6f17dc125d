import gc
import os
from importlib.util import find_spec

import pytest

if find_spec("hypothesis"):  # scripts/gpu-check runs without it.
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=200)
    settings.load_profile("seeded")


# These go first, or one worker would end alone.
LONGEST_FILES = ("test_gpu_check", "test_hosts", "test_families", "test_engine", "test_real_models", "test_fallback")


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="cuda runs tests/gpu on a GPU, and not in the interpreter")
    parser.addoption("--share", default="0/1", help="I/N runs only the Ith of every N tests")
    parser.addoption("--all", action="store_true", help="No effect: every test runs")
    parser.addoption("--first-cases", action="store_true", help="Runs only the first case of each test")


def pytest_configure(config):
    gc.set_threshold(100_000)  # Each collection walks all of torch and transformers.
    if config.getoption("--device") == "cpu":  # Both are read when torch and the Triton language are imported.
        os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")


def pytest_collection_modifyitems(config, items):
    if config.getoption("--first-cases"):
        items[:] = reversed({item.function: item for item in reversed(items)}.values())
    items.sort(key=lambda item: item.path.stem not in LONGEST_FILES)
    number, count = map(int, config.getoption("--share").split("/"))
    items[:] = items[number::count]


@pytest.fixture(scope="session", autouse=True)
def forked_answers():
    from tests.support.forked_answers import forking

    with forking():
        yield


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """A tiny random Llama: `.folder`, and `.model` as its oracle."""
    from tests.support import tiny

    return tiny.llama(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def smollm2():
    """A server with default flags, shared by the tests that do it no harm."""
    from tests.support.server import Server

    with Server.serve() as server:
        yield server


@pytest.fixture(scope="session")
def vlm(tmp_path_factory):
    """A tiny random Qwen3-VL: `.folder`, and `.greedy()` as its oracle."""
    from tests.support import vision

    return vision.checkpoint(tmp_path_factory.mktemp("vlm"), "qwen3_vl")


@pytest.fixture(scope="session")
def vlm_server(vlm):
    """A server of that model, shared by the tests that do it no harm."""
    from tests.support.server import Server

    with Server.serve("--model-id", vlm.folder) as server:
        yield server


@pytest.fixture(scope="session")
def agent(tmp_path_factory):
    """A server of a model that thinks and calls tools as the scripts in tests/support/agent.py say."""
    from tests.support import agent
    from tests.support.server import Server

    with Server.serve("--model-id", agent.save(tmp_path_factory.mktemp("agent"))) as server:
        yield server
