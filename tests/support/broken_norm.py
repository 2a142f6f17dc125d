"""A pytest plugin that makes the GPU's norm kernel wrong, to show that scripts/gpu-check notices."""


def pytest_collection_finish():
    from trireme.kernels.cuda import rows

    add_and_norm = rows.add_and_norm
    rows.add_and_norm = lambda *arguments: tuple(1.1 * result for result in add_and_norm(*arguments))
