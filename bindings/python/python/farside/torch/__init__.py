"""The `torch.distributed` backend "farside", for CPU tensors.

`import torch` registers it. Where `TORCH_DEVICE_BACKEND_AUTOLOAD=0` prevents that, import this module.
"""

from datetime import timedelta
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch.distributed import Store

__all__ = ["register"]


def register() -> None:
    """Makes the name known to `init_process_group`. It starts no thread and opens nothing."""
    import torch.distributed as dist

    if dist.is_available():
        dist.Backend.register_backend("farside", _create, devices=["cpu"])


def _create(store: "Store", rank: int, size: int, timeout: timedelta) -> object:
    import torch

    # Earlier versions let Python stand in only for a whole process group.
    if torch.__version__ >= "2.16":
        from ._backend import Backend

        return Backend(store, rank, size, timeout)
    from ._group import Group

    return Group(store, rank, size, timeout)


register()
