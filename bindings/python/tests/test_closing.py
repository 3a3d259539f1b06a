import mmap

import farside
import pytest
from farside import Access


def test_closed_handles_refuse_calls_and_close_again():
    with (
        farside.Context() as context,
        context.worker() as worker,
        worker.listen("127.0.0.1:0") as listener,
        context.region(8, Access.ALL) as region,
        context.expose_read_only(b"x") as read_only,
        farside.Team.from_env(context) as team,
        team.share(region)[0] as remote,
        team.plan_in_place(farside.Collective.barrier(), None) as plan,
    ):
        calls = [context.worker, worker.progress, listener.accept, region.key, read_only.key]
        calls += [team.barrier, remote.flush, plan.start]
    for call in calls:
        with pytest.raises(farside.ClosedError):
            call()
        call.__self__.close()
        assert repr(call.__self__)


def test_closing_a_listener_ends_its_waits(pair):
    with pair.far_worker.listen("127.0.0.1:0") as listener:
        accepting, address = listener.start_accept(), listener.local_addr
    with pytest.raises(farside.ClosedError):
        accepting.wait()
    pair.far_worker.listen(address)


def test_closing_a_region_frees_its_buffer_and_makes_its_keys_stale(pair):
    with pair.far_worker.context.expose(buffer := bytearray(8), Access.ALL) as region:
        remote = pair.near.unpack(region.key())
    buffer.extend(b"grows")
    with pytest.raises(farside.StaleKeyError):
        remote.get(0, bytearray(1))


@pytest.mark.parametrize("use", [memoryview, lambda region: region.range(0, 1)])
def test_a_region_with_a_view_stays_open(pair, use):
    view = use(pair.region)
    with pytest.raises(BufferError):
        pair.region.close()
    pair.remote.get(0, bytearray(1))
    del view
    pair.region.close()


def test_an_endpoints_block_delivers_all_or_aborts_on_an_exception(pair):
    with pytest.raises(KeyError), pair.near as near:
        waiting = near.start_recv(1, bytearray(1))
        raise KeyError
    assert waiting.is_done()
    listener = pair.far_worker.listen("127.0.0.1:0")
    connecting = pair.near_worker.start_connect(listener.local_addr)
    far = listener.accept()
    with connecting.wait() as near:
        near.start_send(1, b"last")
    far.closed().wait()
    assert far.recv(1, bytearray(4)).len == 4


def test_a_mapped_file_is_exposed_for_reading_until_it_is_closed(pair, tmp_path):
    content = bytes(range(256)) * 8192
    (path := tmp_path / "file").write_bytes(content)
    with (
        path.open("rb") as file,
        mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as mapping,
        pair.far_worker.context.expose_read_only(mapping) as region,
    ):
        remote, part = pair.near.unpack(region.key()), pair.near.unpack(key := region.grant(5, 7))
        remote.get(0, copy := bytearray(len(region)))
        part.get(0, two := bytearray(2))
        assert (copy, two) == (content, b"\5\6")
        with pytest.raises(PermissionError):
            remote.put(0, b"x")
        region.revoke(key)
        with pytest.raises(farside.StaleKeyError):
            part.get(0, two)
    with pytest.raises(farside.StaleKeyError):
        remote.get(0, two)
