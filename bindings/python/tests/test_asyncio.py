import asyncio
import os
import threading
import time

import farside
import numpy as np
import pytest
from farside import Signal, Until


def run(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, 60))


def test_each_kind_of_request_can_be_awaited(pair):
    async def main():
        listener = pair.far_worker.listen("127.0.0.1:0")
        far, near = await asyncio.gather(listener.start_accept(), pair.near_worker.start_connect(listener.local_addr))
        remote = await near.start_unpack(pair.region.key())
        sent, received = np.arange(1 << 20), np.zeros(1 << 20, int)
        envelope, _ = await asyncio.gather(far.start_recv(7, received), near.start_send(7, sent))
        assert envelope.len == sent.nbytes and (sent == received).all()
        signalled = asyncio.ensure_future(far.start_wait_until(pair.region, 0, Until.equal(5)))
        await remote.start_put_signal(8, b"12345678", Signal.set(0, 5))
        assert await signalled == 5
        await remote.start_get_many([(12, second := bytearray(4)), (8, first := bytearray(4))])
        assert first + second == b"12345678"
        assert await remote.start_fetch(0, farside.Atomic.add(1)) == 5
        ended = asyncio.ensure_future(far.closed())
        await asyncio.sleep(0)
        near.abort()
        with pytest.raises(ConnectionError):
            await ended

    run(main())


def test_many_tasks_wait_at_once_and_some_for_the_same_request(pair):
    async def main():
        buffers = np.zeros((500, 1), int)
        requests = [pair.far.start_recv(tag, buffer) for tag, buffer in enumerate(buffers)]
        tasks = [asyncio.ensure_future(request) for request in requests * 2]
        await asyncio.sleep(0)
        await asyncio.to_thread(lambda: [pair.near.send(tag, np.int64([tag])) for tag in reversed(range(500))])
        assert [envelope.tag for envelope in await asyncio.gather(*tasks)] == list(range(500)) * 2
        assert buffers.ravel().tolist() == list(range(500))

    run(main())


@pytest.mark.parametrize("seconds", [0.1, 60])
def test_a_task_and_a_thread_can_wait_for_one_request(pair, seconds):
    async def main():
        request = pair.far.start_recv(1, bytearray(1))
        thread = asyncio.ensure_future(asyncio.to_thread(request.done_within, seconds))
        await asyncio.sleep(0.02)
        threading.Timer(0.2, pair.near.send, [1, b"x"]).start()
        assert (await request).len == 1
        await thread

    run(main())


def test_cancelling_the_task_cancels_the_operation_and_loses_no_message(pair):
    async def main():
        request = pair.far.start_recv(1, first := bytearray(1))
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(request, 0.01)
        with pytest.raises(farside.CancelledError):
            await request
        pair.near.send(1, b"x")
        await pair.far.start_recv(1, second := bytearray(1))
        assert (first, second) == (b"\0", b"x")

    run(main())


def test_waiting_starts_no_thread_and_does_not_spin(pair):
    async def main():
        threads = set(os.listdir("/proc/self/task"))
        pair.far_worker.on_message(1, print)
        tasks = [
            asyncio.ensure_future(each) for each in [pair.far.start_recv(1, bytearray(1)), pair.far_worker.serve()]
        ]
        await asyncio.sleep(0.1)
        before = time.process_time()
        await asyncio.sleep(0.5)
        assert time.process_time() - before < 0.1
        assert set(os.listdir("/proc/self/task")) <= threads
        assert not any(task.done() for task in tasks)

    run(main())


def test_a_worker_serves_coroutine_handlers_until_it_is_closed(pair):
    async def shout(message):
        await message.start_recv(text := bytearray(message.len))
        await message.endpoint.start_send(0, text.upper())

    async def main():
        pair.far_worker.on_message(1, shout)
        serving = asyncio.create_task(pair.far_worker.serve())
        for text in [b"quiet", b"a" * (1 << 20)] * 20:
            await pair.near.start_send_active(1, b"", text)
            await pair.near.start_recv(0, answer := bytearray(len(text)))
            assert answer == text.upper()
        pair.far_worker.close()
        await serving

    run(main())


def test_ended_loops_leave_no_descriptors(pair):
    async def main():
        await pair.remote.start_get(0, bytearray(8))

    run(main())
    before = len(os.listdir("/proc/self/fd"))
    for _ in range(20):
        run(main())
    assert len(os.listdir("/proc/self/fd")) < before + 10
