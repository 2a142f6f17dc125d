import os
from concurrent.futures import ThreadPoolExecutor

import torch

from trireme.distributed.group import Group
from trireme.kernels.cpu.kernels import VARIANTS, CpuKernels
from trireme.kernels.operations import AllReduce


def test_sums_and_gathers_of_any_size_are_in_rank_order_on_every_rank():
    torch.manual_seed(0)
    rounds = [(torch.randn(3, rows, 577), torch.randn(rows, 577)) for rows in (1, 300, 2, 0, 114) * 4]
    kernels = CpuKernels(next(iter(VARIANTS)), torch.float32, 1)

    def rank(number):
        group = Group.join(number, 3, "", memory.fileno(), torch.device("cpu"))
        all_reduce = kernels.prepare(AllReduce(group))
        for parts, residual in rounds:
            assert torch.equal(all_reduce(parts[number], residual), parts[0] + parts[1] + parts[2] + residual)
            assert torch.equal(group.join_columns(parts[number], 3 * 577), torch.cat(list(parts), dim=1))
        assert group.least(5 - number, torch.device("cpu")) == 3

    with open(os.memfd_create("ranks")) as memory, ThreadPoolExecutor(3) as threads:
        list(threads.map(rank, range(3)))
