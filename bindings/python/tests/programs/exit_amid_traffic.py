"""Ends while daemon threads wait, transfers run, and dropped requests still hold buffers."""

import sys
import threading
import time

import farside

context = farside.Context(transports=sys.argv[1])
near_worker, far_worker = context.worker(), context.worker()
listener = far_worker.listen("127.0.0.1:0")
connecting = near_worker.start_connect(listener.local_addr)
far, near = listener.accept(), connecting.wait()
region = context.expose(bytearray(1 << 22), farside.Access.ALL)
remote = near.unpack(region.key())


def put_for_ever(remote):
    while True:
        remote.put(0, bytearray(1 << 22))


threading.Thread(target=put_for_ever, args=[remote], daemon=True).start()
threading.Thread(target=far.recv, args=[1, bytearray(8)], daemon=True).start()
time.sleep(0.05)
for _ in range(16):
    remote.start_get(0, bytearray(1 << 22))
unanswered = near.start_send(2, bytearray(1 << 22))
