import pytest

from tests.support.server import SharedTriton


@pytest.fixture(scope="module")
def triton(tmp_path_factory):
    """One tritonserver for all of a file's models."""
    with SharedTriton.running(tmp_path_factory.mktemp("repository")) as shared:
        yield shared
