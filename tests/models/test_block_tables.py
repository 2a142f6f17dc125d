import random

import pytest
import torch

from trireme.models import block_tables
from trireme.models.block_tables import BlockTables


@pytest.mark.parametrize("seed", range(10))
def test_each_row_has_its_table_as_tables_grow_move_and_are_replaced(seed):
    chance, device_tables, tables = random.Random(seed), BlockTables(8, 70, torch.device("cpu")), []
    for _ in range(30):
        tables = [table for table in tables if chance.random() > 0.15]
        while len(tables) < chance.randint(1, 8):
            tables.insert(chance.randint(0, len(tables)), chance.choices(range(1000), k=chance.randint(1, 9)))
        for table in tables:
            table += chance.choices(range(1000), k=chance.randint(0, 2))
        device_tables.update(tables)
        assert [row[: len(table)] for row, table in zip(device_tables.tensor.tolist(), tables, strict=False)] == tables


def test_a_step_uploads_only_the_new_blocks(monkeypatch):
    device_tables, tables = BlockTables(3, 4000, torch.device("cpu")), [[1], list(range(3000)), [2]]
    device_tables.update(tables)
    sizes, upload = [], block_tables.upload
    monkeypatch.setattr(
        block_tables, "upload", lambda values, *rest: sizes.append(len(values)) or upload(values, *rest)
    )
    device_tables.update(tables)
    tables[1].append(7)
    device_tables.update(tables)
    assert sizes == [1, 1], "one place and one block"
