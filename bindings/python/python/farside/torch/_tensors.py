"""Tensors as buffers."""

import ctypes
import sys
from collections.abc import Sequence

import torch
from torch import Tensor

from ._pin import Pin

_MEMORY = ctypes.c_ubyte * sys.maxsize


class WrapperError(TypeError):
    """A tensor is of a subclass that carries out its own operations, and may have no memory."""


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def check(tensors: Sequence[Tensor]) -> None:
    """Checks that the tensors of one call are dense, on the CPU, and of one dtype."""
    for tensor in tensors:
        if type(tensor) is not Tensor and torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python):
            raise WrapperError(f"farside cannot reach the memory of a {type(tensor).__name__} (pass a plain tensor)")
        if not tensor.is_cpu:
            raise ValueError(f"farside moves CPU tensors, and this one is on {tensor.device} (use .cpu())")
        if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
            raise ValueError(
                "this call takes dense tensors, not sparse, quantized or nested ones"
                " (use .to_dense(), .dequantize() or .values())"
            )
        if tensor is not tensors[0] and tensor.dtype != tensors[0].dtype:
            raise TypeError(
                f"one call has tensors of {tensors[0].dtype} and of {tensor.dtype} (give all the same dtype)"
            )


class Loan:
    """The memory that one call uses: tensors themselves where it can be, and otherwise copies."""

    __slots__ = ("_copies", "_lasts", "_lent")

    def __init__(self, lasts: bool) -> None:
        """`lasts` says that the operation goes on after its call has returned."""
        self._lasts = lasts
        self._lent: list[Tensor] = []
        self._copies: list[tuple[Sequence[Tensor], Tensor]] = []

    def read(self, tensors: Sequence[Tensor]) -> memoryview:
        """The tensors' bytes, one after another. Ask for a call's output first."""
        if _is_flat(tensors) and not any(_overlap(tensors[0], lent) for lent in self._lent):
            return self._bytes(tensors[0])
        return self._bytes(_joined(tensors))

    def write(self, tensors: Sequence[Tensor], *, is_read: bool = False) -> memoryview:
        """Bytes that are in the tensors after `give_back`."""
        if _is_flat(tensors):
            return self._bytes(tensors[0])
        copy = _joined(tensors) if is_read else tensors[0].new_empty(sum(counts(tensors)))
        self._copies.append((tensors, copy))
        return self._bytes(copy)

    @property
    def has_copies(self) -> bool:
        return bool(self._copies)

    def give_back(self) -> None:
        self._lent.clear()
        while self._copies:
            tensors, copy = self._copies.pop()
            # Only this mode may change any tensor, whatever mode that was made in.
            with torch.inference_mode():
                for tensor, part in zip(tensors, copy.split(counts(tensors)), strict=True):
                    tensor.copy_(part.view(tensor.shape))

    def _bytes(self, tensor: Tensor) -> memoryview:
        self._lent.append(tensor)
        size = tensor.nbytes
        if size == 0:
            return memoryview(bytearray())
        memory = _MEMORY.from_address(_address(tensor, size))
        # A blocking call is done with the bytes when it returns, even by an exception.
        if self._lasts:
            memory.pin = Pin(tensor)  # type: ignore[attr-defined]
        return memoryview(memory)[:size]


def plain_bytes(tensor: Tensor) -> memoryview | None:
    """For a blocking call, the bytes of a tensor that needs no more checks, and no copy."""
    is_dense = type(tensor) is Tensor and tensor.is_cpu and tensor.layout is torch.strided
    if not is_dense or tensor.is_quantized or tensor.is_nested or tensor.is_conj() or tensor.is_neg():
        return None
    size = tensor.nbytes
    return memoryview(_MEMORY.from_address(_address(tensor, size)))[:size] if size and tensor.is_contiguous() else None


def pinned(tensor: Tensor) -> tuple[Tensor, Pin]:
    """The tensor as DLPack takes it, for an operation outside a process group."""
    check([tensor])
    if not _is_flat([tensor]):
        raise ValueError("the tensor is not C-contiguous, or is a lazy view (use .contiguous() or .clone())")
    if tensor.nbytes:
        _address(tensor, tensor.nbytes)
    return tensor.detach(), Pin(tensor)


def _address(tensor: Tensor, size: int) -> int:
    address, end = tensor.data_ptr(), tensor.storage_offset() * tensor.itemsize + size
    if address == 0 or tensor.untyped_storage().nbytes() < end:
        raise ValueError("the tensor has no memory of its own (pass a plain tensor)")
    return address


def counts(tensors: Sequence[Tensor]) -> list[int]:
    return [tensor.numel() for tensor in tensors]


def _is_flat(tensors: Sequence[Tensor]) -> bool:
    first = tensors[0]
    return len(tensors) == 1 and first.is_contiguous() and not (first.is_conj() or first.is_neg())


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().reshape(-1) for tensor in tensors])


def _overlap(one: Tensor, other: Tensor) -> bool:
    return -other.nbytes < other.data_ptr() - one.data_ptr() < one.nbytes
