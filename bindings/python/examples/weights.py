"""One process serves a safetensors file, and others pull the tensors that they want straight into their models.

python weights.py save model.safetensors
python weights.py serve model.safetensors
python weights.py pull 127.0.0.1 0.weight 2.weight
"""

import argparse
import asyncio
import contextlib
import json
import mmap
from collections.abc import Sequence
from typing import Any

import farside
import torch

GET_KEY = 1
LONGEST_HEADER = 100 << 20
DTYPES = {torch.bfloat16: "BF16", torch.float16: "F16", torch.float32: "F32", torch.int64: "I64"}


async def serve(path: str, address: str) -> None:
    """Python only hands out the key. The library serves the bytes, from the file's own pages."""
    with (
        open(path, "rb") as file,
        mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as mapping,
        farside.Context() as context,
        context.expose_read_only(mapping) as region,
        context.worker() as worker,
        worker.listen(address) as listener,
    ):
        worker.on_message(GET_KEY, lambda call: call.start_reply(b"", region.key()))
        print(f"serving {len(region)} bytes at {listener.local_addr}", flush=True)
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(worker.serve())
            while True:
                tasks.create_task(keep(await listener.start_accept()))


async def keep(client: farside.Endpoint) -> None:
    with contextlib.suppress(farside.Error), client:
        await client.closed()


def pull(address: str, model: torch.nn.Module, names: Sequence[str]) -> None:
    """Fills the named tensors of the model, in one batch."""
    with farside.Context() as context, context.worker() as worker, worker.connect(address) as server:
        reply = server.call(GET_KEY, b"", b"", timeout=30)
        reply.recv(key := bytearray(reply.len))
        with server.unpack(key) as file:
            entries, data_start = read_header(file)
            state, parts = model.state_dict(), []
            for name in names:
                if name not in state or name not in entries:
                    raise ValueError(f"the {'file' if name in state else 'model'} has no tensor named {name}")
                tensor, entry = state[name], entries[name]
                if (entry["dtype"], entry["shape"]) != (DTYPES.get(tensor.dtype), list(tensor.shape)):
                    raise ValueError(f"the file's {name} is {entry['dtype']} {entry['shape']}, unlike the model's")
                parts.append((data_start + entry["data_offsets"][0], tensor))
            file.get_many(parts)


def read_header(file: farside.RemoteRegion) -> tuple[dict[str, Any], int]:
    """A safetensors file begins with the length of a JSON table of its tensors, and that table."""
    file.get(0, word := bytearray(8))
    length = int.from_bytes(word, "little")
    if length > LONGEST_HEADER:
        raise ValueError("the server's file is not in the safetensors format")
    file.get(8, table := bytearray(length))
    return json.loads(table), 8 + length


def small_model() -> torch.nn.Module:
    return torch.nn.Sequential(torch.nn.Linear(256, 1024), torch.nn.GELU(), torch.nn.Linear(1024, 256)).bfloat16()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("save", help="write a small model's weights").add_argument("file")
    server = commands.add_parser("serve", help="serve any safetensors file")
    server.add_argument("file")
    server.add_argument("--listen", default="127.0.0.1")
    client = commands.add_parser("pull", help="fill tensors of the small model")
    client.add_argument("address")
    client.add_argument("names", nargs="+")
    options = parser.parse_args()

    if options.command == "save":
        from safetensors.torch import save_model

        save_model(small_model(), options.file)
    elif options.command == "serve":
        with contextlib.suppress(KeyboardInterrupt):
            asyncio.run(serve(options.file, options.listen))
    else:
        pull(options.address, model := small_model(), options.names)
        for name in options.names:
            print(f"{name} sums to {model.state_dict()[name].double().sum():.6f}")


if __name__ == "__main__":
    main()
