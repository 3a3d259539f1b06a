"""Keeps a tensor's memory in place while an operation uses it."""

import os
import threading

import torch
from torch import Tensor

# Reentrant, because the collector may drop a pin at any moment.
_lock = threading.RLock()
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


class Pin:
    """While it lives, nothing that is done to the tensor frees its memory.

    A reference is not enough, since `resize_` and `share_memory_` free the memory of a living storage. So a storage's
    first pin moves the allocation to a second storage, and leaves a view of it, which torch refuses to resize. The
    last pin moves it back.
    """

    __slots__ = ("_storage",)

    def __init__(self, tensor: Tensor) -> None:
        self._storage = storage = tensor.untyped_storage()
        state = vars(storage)
        with _lock:
            state.setdefault("_farside_pins", 0)
            state["_farside_pins"] += 1
            # Shared memory neither moves nor changes its size.
            if "_farside_owner" in state or storage.is_shared():
                return
            if not hasattr(storage, "_swap_data_ptr_"):
                # Where torch cannot move an allocation, this fixes the storage's size for good.
                torch.empty(0, dtype=torch.uint8).set_(storage).numpy()
                return
            owner = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), storage.device, storage.nbytes())
            state["_farside_owner"] = owner
            storage._swap_data_ptr_(owner)

    def __del__(self) -> None:
        storage = self._storage
        state = vars(storage)
        with _lock:
            state["_farside_pins"] -= 1
            if state["_farside_pins"] == 0 and (owner := state.get("_farside_owner")) is not None:
                # `share_memory_` may have given the storage other memory meanwhile.
                if owner.data_ptr() == storage.data_ptr():
                    storage._swap_data_ptr_(owner)  # type: ignore[attr-defined]
                del state["_farside_owner"]
