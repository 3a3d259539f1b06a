"""Rank 1 is killed in the midst of training. Rank 0 is then in a backward pass, and rank 2 in a receive."""

import os
import signal

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

dist.init_process_group("farside")
model = DistributedDataParallel(torch.nn.Linear(4, 4))
for _ in range(3):
    model(torch.ones(4)).sum().backward()
dist.barrier()
if dist.get_rank() == 1:
    os.kill(os.getpid(), signal.SIGKILL)
with pytest.raises(RuntimeError, match="rank 1"):
    if dist.get_rank() == 0:
        model(torch.ones(4)).sum().backward()
    else:
        dist.recv(torch.ones(1))
