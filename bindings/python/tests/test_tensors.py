"""Tensors, and other arrays that have only DLPack, as buffers."""

import re
import signal

import farside
import numpy as np
import pytest
from processes import EXAMPLES, need, output_of, run, started


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__ = array.__dlpack__


class OldDLPack:
    def __init__(self, array):
        self.__dlpack__ = lambda: array.__dlpack__()


def test_any_dlpack_array_is_a_buffer(pair):
    pair.remote.put(0, OldDLPack(np.arange(6.0)[2:]))
    pair.remote.flush()
    pair.remote.get(0, OnlyDLPack(received := np.zeros((2, 1, 2))))
    assert received.ravel().tolist() == [2, 3, 4, 5]
    pair.remote.get(0, OnlyDLPack(np.zeros((0, 3))[:, ::2]))


def test_an_unfit_dlpack_array_is_refused(pair):
    (frozen := np.zeros(4)).flags.writeable = False
    liar = OnlyDLPack(frozen)
    liar.__dlpack__ = lambda **_: "no capsule"
    for array, exception, text in [
        (OnlyDLPack(frozen), ValueError, "read-only"),
        (OldDLPack(np.zeros(4)), ValueError, "read-only"),
        (OnlyDLPack(np.zeros((2, 3)).T), ValueError, "contiguous"),
        (OnlyDLPack(np.zeros(4)[::-1]), ValueError, "contiguous"),
        (liar, TypeError, "capsule"),
    ]:
        with pytest.raises(exception, match=text):
            pair.remote.get(0, array)


def test_tensors_of_any_dtype_move_without_a_copy(pair, torch):
    for dtype in [torch.bfloat16, torch.float8_e4m3fn, torch.complex64, torch.bool, torch.int64]:
        sent, received = torch.arange(12.0).to(dtype)[3:].view(3, 3), torch.zeros(9, dtype=dtype)
        pair.near.send(1, sent)
        assert pair.far.recv(1, received).len == sent.nbytes
        assert received.view(torch.uint8).equal(sent.flatten().view(torch.uint8))
    weight = torch.nn.Parameter(torch.ones(4, dtype=torch.bfloat16))
    with pair.far_worker.context.expose(weight, farside.Access.WRITE) as region:
        remote = pair.near.unpack(region.key())
        remote.put(2, torch.tensor(7, dtype=torch.bfloat16))
        remote.flush()
    assert weight.tolist() == [1, 7, 1, 1]


def test_an_unfit_tensor_is_refused(pair, torch):
    (freed := torch.ones(4)).untyped_storage().resize_(0)
    for tensor, text in [
        (torch.ones(2, 3).T, "contiguous"),
        (torch.ones(1).expand(4), "contiguous"),
        (torch.ones(2, dtype=torch.complex64).conj(), "lazy view"),
        (torch.ones(2, device="meta"), "CPU"),
        (torch.ones(2).to_sparse(), "dense"),
        (freed, "no memory"),
    ]:
        with pytest.raises(ValueError, match=text):
            pair.remote.get(0, tensor)


def test_a_tensors_memory_stays_until_its_last_operation_ends(pair, torch):
    tensor = torch.zeros(2)
    requests = [pair.far.start_recv(tag, part) for tag, part in enumerate(tensor)]
    for tag, request in enumerate(requests):
        with pytest.raises(RuntimeError, match="not resizable"):
            tensor.untyped_storage().resize_(0)
        pair.near.send(tag, torch.tensor(tag + 1.0))
        request.wait()
    assert tensor.resize_(1 << 20)[:2].tolist() == [1, 2]


def test_get_many_fills_all_buffers_or_none(pair):
    pair.region.write(0, np.arange(1 << 17))
    arrays, region = [np.zeros(size, int) for size in (1 << 16, 0, 3)], pair.near_worker.context.region(8, 0)
    for bad, exception in [((len(pair.region) - 1, bytearray(2)), IndexError), ((0, b"x"), ValueError)]:
        with pytest.raises(exception):
            pair.remote.get_many([(8, arrays[2]), bad])
    pair.remote.flush()
    assert not arrays[2].any()
    pair.remote.get_many([*zip([80, 0, 8], arrays, strict=True), (40, region)], timeout=60)
    assert (arrays[0] == np.arange(1 << 16) + 10).all() and arrays[2].tolist() == [1, 2, 3] and region.load(0) == 5
    pair.remote.get_many([])
    pair.near.abort()
    with pytest.raises(farside.Error):
        pair.remote.get_many([(0, arrays[0])])


def test_the_example_pulls_chosen_tensors_from_a_served_file(torch, tmp_path):
    need("safetensors")
    from safetensors.torch import load_file

    example, file = EXAMPLES / "weights.py", tmp_path / "model.safetensors"
    run(example, "save", file)
    with started(example, "serve", file, "--listen=127.0.0.1:0") as server:
        address = re.search(r"at (\S+)", server.stdout.readline())[1]
        output = run(example, "pull", address, "2.weight", "0.bias")
        server.send_signal(signal.SIGINT)
        assert output_of(server) == ""
    for name in ["2.weight", "0.bias"]:
        assert f"{name} sums to {load_file(file)[name].double().sum():.6f}" in output
