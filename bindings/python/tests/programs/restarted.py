"""Under torchrun, a rank dies after the other has begun to join, and then the other does: restarted.py FOLDER"""

import os
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

rank, attempt = int(os.environ["RANK"]), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
# Hosts do not agree on this count, so the backend cannot use it.
os.environ["TORCHELASTIC_RESTART_COUNT"] = str(rank)
victim = {0: 1, 1: 0}.get(attempt)
began = Path(sys.argv[1], str(attempt))
if rank == victim:
    while not began.exists():
        time.sleep(0.01)
    time.sleep(0.5)
    os._exit(1)
began.touch()
dist.init_process_group("farside", timeout=timedelta(seconds=60))
dist.all_reduce(ranks := torch.ones(1))
print(f"{ranks.item():.0f} ranks in attempt {attempt}\n", end="")
dist.destroy_process_group()
