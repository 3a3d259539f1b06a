import os

import farside
import numpy as np
import pytest
from farside import Tag


def test_a_long_message_arrives_in_the_array_itself(pair):
    sent, received = np.arange(1 << 19), np.zeros(1 << 19, int)
    sending = pair.near.start_send(7, sent)
    envelope = pair.far.recv(7, received)
    sending.wait()
    assert (envelope.source, envelope.tag, envelope.len) == (pair.far.id, 7, sent.nbytes)
    assert (sent == received).all()


def test_a_worker_receives_by_pattern_and_finds_the_sender(pair):
    pair.near.send(0x21, b"first")
    pair.near.send(0x12, b"second")
    buffer = bytearray(8)
    envelope = pair.far_worker.recv(Tag.masked(0x10, 0xF0), buffer)
    assert buffer[: envelope.len] == b"second"
    assert pair.far_worker.probe(Tag.ANY).tag == 0x21
    assert pair.far.probe(0x12) is None
    pair.far_worker.endpoint(envelope.source).send(1, b"reply")
    assert pair.near.recv(1, buffer).len == 5


def test_a_receive_fails_with_the_fitting_exception(pair):
    with pytest.raises(TimeoutError):
        pair.far.recv(1, bytearray(1), timeout=0.01)
    cancelled = pair.far.start_recv(1, bytearray(1))
    assert not cancelled.done_within(0.01)
    cancelled.cancel()
    with pytest.raises(farside.CancelledError):
        cancelled.wait()
    pair.near.send(1, b"too long")
    with pytest.raises(farside.TruncatedError):
        pair.far.recv(1, bytearray(1))
    pair.near.close()
    pair.far.closed().wait()
    with pytest.raises(ConnectionError):
        pair.far.recv(1, bytearray(1))


def test_a_handler_gets_active_messages_and_its_exception_is_raised(pair):
    def answer(message):
        payload = bytearray(message.len)
        with pytest.raises(ValueError, match="read-only"):
            message.recv(bytes(message.len))
        message.recv(payload)
        message.endpoint.send(0, message.header + payload)
        message.recv(payload)

    pair.far_worker.on_message(3, answer)
    pair.near.send_active(3, b"head ", b"body")
    with pytest.raises(farside.InvalidInputError, match="received before"):
        while pair.far_worker.wait(30):
            pass
    reply = bytearray(9)
    pair.near.recv(0, reply)
    assert reply == b"head body"


def test_a_listener_decides_by_the_callers_data():
    worker = farside.Context().worker()
    listener = worker.listen("127.0.0.1:0")
    refused = worker.start_connect(listener.local_addr, b"version 1")
    incoming = listener.incoming()
    assert incoming.data == b"version 1"
    incoming.reject("too old")
    with pytest.raises(ConnectionRefusedError, match="too old"):
        refused.wait()
    with pytest.raises(ValueError, match="before"):
        worker.accept(incoming)
    welcome = worker.start_connect(listener.local_addr)
    accepted = worker.accept(listener.incoming())
    assert accepted.peer_addr == welcome.wait().local_addr


def test_settings_are_keywords():
    assert farside.Context(peer_timeout="7s").settings()["FARSIDE_PEER_TIMEOUT"] == "7s"
    with pytest.raises(farside.InvalidSettingError, match="did you mean transports"):
        farside.Context(transprots="tcp")


@pytest.mark.parametrize("size", [0, 5, 3 << 20])
def test_a_claimed_message_tells_its_length_before_it_is_received(pair, size):
    for receiver in [pair.far, pair.far_worker]:
        sending = pair.near.start_send(9, sent := os.urandom(size))
        message = receiver.claim(Tag.ANY, timeout=60)
        assert (message.tag, message.is_call, message.endpoint.id) == (9, False, pair.far.id)
        assert receiver.probe(9) is None
        message.recv(received := bytearray(message.len))
        sending.wait()
        assert received == sent
        with pytest.raises(TimeoutError):
            receiver.claim(9, timeout=0.01)


def test_a_call_gets_its_own_reply_or_the_reason_for_none(pair):
    calls = []
    pair.far_worker.on_message(1, calls.append)
    first, second, refused = (pair.near.start_call(1, b"head", text) for text in [b"first", b"second", b""])
    while len(calls) < 3:
        assert pair.far_worker.wait(60)
    calls.pop().close()
    for call in reversed(calls):
        call.recv(text := bytearray(call.len))
        with pytest.raises(TypeError):
            call.reply(b"", "no buffer")
        call.start_reply(call.header.upper(), text * 100_000)
        with pytest.raises(farside.InvalidInputError, match="answered"):
            call.reply(b"", b"")
    for request, text in [(first, b"first"), (second, b"second")]:
        reply = request.wait()
        reply.recv(payload := bytearray(reply.len))
        assert (reply.header, payload) == (b"HEAD", text * 100_000)
    with pytest.raises(farside.RejectedError):
        refused.wait()
    with pytest.raises(farside.UnknownHandlerError):
        pair.near.call(2, b"", b"", timeout=60)
    with pytest.raises(TimeoutError):
        pair.near.call(1, b"", b"", timeout=0.01)


def test_metrics_show_what_is_queued_and_discard_drops_it(pair, transport):
    for tag in [1, 1, 2]:
        pair.near.send(tag, b"four")
    while not pair.far.probe(2):
        pair.far_worker.wait(0.01)
    waiting = pair.far.start_recv(3, bytearray(1))
    metrics = pair.far_worker.metrics()
    assert (metrics["unexpected_messages"], metrics["posted_receives"]) == (3, 1)
    [endpoint] = metrics["endpoints"]
    assert (endpoint["id"], endpoint["transport"]) == (pair.far.id, transport)
    assert endpoint["counters"]["messages_received"] == pair.near.counters()["messages_sent"] == 3
    assert [rail["device"] for rail in pair.far.rails()] == [rail["device"] for rail in endpoint["rails"]]
    assert bool(endpoint["rails"]) == (transport == "verbs")
    assert ["receive" in text for text in pair.far_worker.unfinished()] == [True]
    assert pair.far_worker.discard(older_than=3600) == 0
    assert pair.far_worker.discard(tag=1, source=pair.far.id) == 2
    assert pair.far_worker.discard() == 1
    assert not waiting.is_done()
