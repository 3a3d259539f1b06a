"""Python code cannot free memory under an operation, or hang the interpreter with one."""

import gc
import os
import signal
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import farside
import numpy as np
import pytest
from processes import PROGRAMS, run


def test_a_buffer_cannot_be_resized_in_flight_and_can_afterwards(pair):
    data, numbers = bytearray(4), np.zeros(4)
    requests = [pair.far.start_recv(1, data), pair.far.start_recv(1, numbers)]
    with pytest.raises(BufferError):
        data.extend(bytes(1 << 20))
    with pytest.raises(ValueError, match="cannot resize"):
        numbers.resize(1 << 20)
    for request in requests:
        pair.near.send(1, b"full")
        request.wait()
    data.extend(b"!")
    assert data == b"full!"


def test_a_failed_call_lets_go_of_its_buffer(pair):
    data = bytearray(4)
    with pytest.raises(IndexError):
        pair.remote.put(1 << 30, data)
    data.clear()


def test_a_dropped_send_keeps_its_array_and_frees_it_on_a_python_thread(pair):
    data, freed_on = np.arange(1 << 20), []
    weakref.finalize(data, lambda: freed_on.append(threading.current_thread()))
    pair.near.start_send(1, data)
    del data
    pair.near_worker.progress()
    assert not freed_on
    received = np.zeros(1 << 20, int)
    pair.far.recv(1, received)
    assert (received == np.arange(1 << 20)).all()
    deadline = time.monotonic() + 30
    while not freed_on and time.monotonic() < deadline:
        time.sleep(0.01)
        pair.far_worker.progress()
    assert freed_on == [threading.current_thread()]


def test_threads_share_an_endpoint_and_a_request(pair):
    request = pair.far.start_recv(1, bytearray(1))

    def count_and_wait():
        for _ in range(200):
            pair.remote.fetch_add(0, 1)
        return request.wait().len

    with ThreadPoolExecutor(4) as pool:
        waiters = [pool.submit(count_and_wait) for _ in range(4)]
        pair.far.wait_until(pair.region, 0, farside.Until.equal(800), timeout=60)
        pair.near.send(1, b"x")
        assert [waiter.result() for waiter in waiters] == [1] * 4


@pytest.mark.parametrize(
    "wait",
    [
        lambda pair: pair.far.recv(1, bytearray(1)),
        lambda pair: pair.far.start_recv(1, bytearray(1)).wait(),
        lambda pair: pair.near.send(1, bytes(1 << 22)),
        lambda pair: pair.far_worker.listen("127.0.0.1:0").accept(),
        lambda pair: farside.Team.join(farside.Context(connect_timeout="5s"), 0, 2, "127.0.0.1:0"),
    ],
    ids=["recv", "request", "send", "accept", "join"],
)
def test_a_wait_lets_other_threads_run_and_answers_ctrl_c(pair, wait):
    threading.Timer(0.1, signal.raise_signal, [signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        wait(pair)
    assert pair.remote.fetch_add(0, 1) == 0


def test_a_worker_that_its_handler_refers_to_is_collected():
    class Server:
        def __init__(self):
            self.worker = farside.Context().worker()
            self.worker.on_message(1, lambda _: self)

    server = weakref.ref(Server())
    gc.collect()
    assert server() is None


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_gets_errors_and_leaves_the_parent_unharmed(pair):
    buffer, view = bytearray(5), memoryview(pair.region)
    request = pair.far.start_recv(1, buffer)
    with ThreadPoolExecutor(1) as pool:
        waiter = pool.submit(request.wait)
        time.sleep(0.05)
        if (child := os.fork()) == 0:
            status = 1
            try:
                signal.alarm(30)
                for call in [request.wait, pair.near.flush, lambda: pair.remote.put(0, b"x")]:
                    with pytest.raises(farside.ForkedError):
                        call()
                vars(pair).clear()
                assert view[0] == 0
                farside.Team.from_env().barrier()
                status = 0
            finally:
                os._exit(status)
        _, status = os.waitpid(child, 0)
        pair.near.send(1, b"alive")
        waiter.result()
    assert (status, buffer, pair.region.load(0)) == (0, b"alive", 0)


def test_the_interpreter_ends_cleanly_amid_traffic(transport):
    assert run("-X", "dev", PROGRAMS / "exit_amid_traffic.py", transport) == ""
