import array
import gc

import farside
import numpy as np
import pytest
from farside import Access, Atomic, Signal, Until


@pytest.mark.parametrize(
    "data",
    [b"bytes", bytearray(b"array"), memoryview(b"a view")[2:], array.array("d", [1.5]), b"",
     np.arange(60_000, dtype=np.int64).reshape(3, -1), np.zeros(2, [("O", "i4"), ("b", "f8")])],
    ids=["bytes", "bytearray", "memoryview", "array", "empty", "matrix", "records"],
)  # fmt: skip
def test_any_buffer_can_be_put_and_got_back(pair, data):
    pair.remote.put(24, data)
    pair.remote.flush()
    back = bytearray(memoryview(data).nbytes)
    pair.remote.get(24, back)
    assert back == bytes(data) == bytes(pair.region)[24 : 24 + len(back)]


def test_started_operations_give_their_results_more_than_once(pair):
    pair.remote.start_put(0, np.uint64([41])).wait()
    pair.near.fence()
    fetching = pair.remote.start_fetch(0, Atomic.add(1))
    assert [fetching.wait(), fetching.wait(), fetching.is_done()] == [41, 41, True]
    word = np.zeros(1, np.uint64)
    pair.remote.start_get(0, word).wait()
    assert word[0] == 42


def test_a_signal_shows_a_whole_batch(pair):
    waiting = pair.far.start_wait_until(pair.region, 0, Until.at_least(3))
    pair.remote.put_batch(b"abcdef", [(0, 100, 2), (4, 200, 2)], Signal.add(0, 2))
    pair.remote.put_signal(300, b"gh", Signal.add(0, 1))
    assert waiting.wait() == 3
    back = bytearray(6)
    pair.remote.get_batch(back, np.array([(0, 300, 2), (2, 200, 2), (4, 100, 2)]))
    assert back == b"ghefab"


def test_atomics_of_both_widths(pair):
    remote = pair.remote
    assert remote.fetch_add(8, 10) == 0
    assert remote.fetch_add(8, -3) == 10
    assert remote.compare_swap(8, 1, 2) == 7
    assert remote.compare_swap(8, 7, 0b1100) == 7
    steps = [Atomic.and_(0b0110), Atomic.or_(1), Atomic.xor(0b111), Atomic.swap(2**64 - 1)]
    assert [remote.fetch(8, step) for step in steps] == [0b1100, 0b0100, 0b0101, 0b0010]
    remote.atomic(16, Atomic.add(-1).narrow())
    remote.flush()
    assert pair.region.load(16) == 2**32 - 1
    assert pair.region.fetch(8, Atomic.add(1)) == 2**64 - 1
    with pytest.raises(OverflowError, match="32 bits"):
        Atomic.swap(2**32).narrow()


def test_regions_and_their_ranges_are_local_sides(pair):
    local = pair.near_worker.context.region(8, Access.NONE)
    local.write(0, b"01234567")
    pair.remote.put(0, local)
    pair.remote.flush()
    pair.remote.get(0, local.range(4, 8))
    back = bytearray(8)
    local.read(0, back)
    assert back == b"01230123"


def test_a_view_keeps_its_region_and_key_alive(pair):
    view = np.frombuffer(pair.region, np.float32)
    pair.region = None
    gc.collect()
    pair.remote.put(4, np.float32([2.5]))
    pair.remote.flush()
    assert view[1] == 2.5


def test_an_exposed_array_is_written_in_place(pair):
    weights = np.zeros(4)
    region = pair.far_worker.context.expose(weights, Access.WRITE)
    remote = pair.near.unpack(region.key())
    remote.put(8, np.ones(2))
    remote.flush()
    assert weights.tolist() == [0, 1, 1, 0]


def test_a_grant_has_its_own_bounds_and_rights_until_it_is_revoked(pair):
    key = pair.region.grant(64, 72, Access.READ)
    remote = pair.near.unpack(key)
    assert (len(remote), remote.access) == (8, Access.READ)
    with pytest.raises(PermissionError, match="WRITE"):
        remote.put(0, b"x")
    pair.region.revoke(key)
    with pytest.raises(farside.StaleKeyError):
        pair.near.unpack(key)


@pytest.mark.parametrize(
    ("call", "exception", "text"),
    [
        (lambda r: r.get(0, b"fixed"), ValueError, "read-only"),
        (lambda r: r.get(0, np.broadcast_to(np.zeros(1), 1)), ValueError, "read-only"),
        (lambda r: r.put(0, np.zeros(8)[::2]), ValueError, "not C-contiguous"),
        (lambda r: r.put(0, np.zeros((2, 3)).T), ValueError, "not C-contiguous"),
        (lambda r: r.get(0, np.array([None])), TypeError, "Python objects"),
        (lambda r: r.get(0, np.zeros(1, [("a", "i8"), ("b", "O")])), TypeError, "Python objects"),
        (lambda r: r.put(0, "text"), TypeError, "str is not a buffer"),
        (lambda r: r.put(len(r), b"x"), IndexError, "do not fit"),
        (lambda r: r.put(-1, b"x"), OverflowError, "negative"),
        (lambda r: r.put(0, b"x", timeout=float("nan")), ValueError, "timeout"),
        (lambda r: r.fetch_add(3, 1), farside.MisalignedError, "not aligned"),
        (lambda r: r.endpoint.unpack(b"short"), farside.InvalidKeyError, "not a key"),
    ],
)
def test_a_mistake_gets_a_clear_error_and_does_no_harm(pair, call, exception, text):
    with pytest.raises(exception, match=text):
        call(pair.remote)
    assert pair.remote.fetch_add(0, 1) == 0
