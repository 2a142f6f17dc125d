import pytest
from hypothesis import settings

from tests.support import tiny

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=200)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="cuda runs the CUDA tests on the real flash-attn")


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """A tiny random Llama: `.folder`, and `.model` as its oracle."""
    return tiny.llama(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def smollm2():
    """A server with default flags, shared by the tests that do it no harm."""
    from tests.support.server import Server

    with Server.serve() as server:
        yield server
