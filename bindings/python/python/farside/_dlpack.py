"""Arrays that have DLPack and no buffer protocol, such as torch's tensors."""

import sys
from typing import Protocol


class Exporter(Protocol):
    def __dlpack__(self, *, max_version: tuple[int, int] = ..., copy: bool = ...) -> object: ...


def export(array: Exporter) -> tuple[object, object]:
    """A capsule, and whatever else must live for the memory to stay in place."""
    torch, pin = sys.modules.get("torch"), None
    if torch is not None and isinstance(array, torch.Tensor):
        from .torch._tensors import pinned

        array, pin = pinned(array)
    try:
        return array.__dlpack__(max_version=(1, 0), copy=False), pin
    except TypeError:
        # An exporter from before version 1.
        return array.__dlpack__(), pin
