"""The sum of all ranks' sparse tensors."""

import zlib
from collections.abc import Callable

import torch
from torch import Tensor

from .. import Collective, MismatchError

# Runs a collective on this rank's tensor and one for all ranks'.
Gather = Callable[[Collective, Tensor, Tensor], None]


def add_up(tensor: Tensor, size: int, gather: Gather) -> None:
    """Every rank gathers all entries, and adds them in rank order. It waits, since it must first learn their number."""
    own = tensor.detach().coalesce()
    layout = f"{own.dtype} of shape {tuple(own.shape)} with {own.sparse_dim()} sparse dimensions"
    headers = torch.empty(size, 2, dtype=torch.int64)
    gather(Collective.allgather(), torch.tensor([len(own.values()), zlib.crc32(layout.encode())]), headers)
    entries, layouts = headers.T.tolist()
    if len(set(layouts)) != 1:
        raise MismatchError(f"the ranks' sparse tensors differ, and this one is {layout} (give all the same layout)")

    def joined(rows: Tensor) -> Tensor:
        everyones = rows.new_empty(sum(entries), *rows.shape[1:])
        row_bytes = rows.shape[1:].numel() * rows.itemsize
        gather(Collective.allgatherv([count * row_bytes for count in entries]), rows, everyones)
        return everyones

    indices, values = joined(own.indices().T).T, joined(own.values())
    total = torch.sparse_coo_tensor(indices, values, own.shape, check_invariants=True).coalesce()
    with torch.no_grad():
        tensor.copy_(total)
