import dataclasses
import os
import secrets
import signal

import farside
import pytest


@pytest.fixture(autouse=True, scope="session")
def own_settings():
    """Keeps the user's settings and secret file out of the tests and their children."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("FARSIDE_")]:
            patch.delenv(name)
        patch.setenv("FARSIDE_SECRET", secrets.token_hex())
        patch.setenv("OMP_NUM_THREADS", "1")
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        yield


@pytest.fixture(autouse=True, scope="session")
def ctrl_c():
    """A job that a shell starts in the background inherits an ignored SIGINT."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@dataclasses.dataclass
class Pair:
    """Two connected workers, and a region of the far one's that the near one has unpacked."""

    near_worker: farside.Worker
    far_worker: farside.Worker
    near: farside.Endpoint
    far: farside.Endpoint
    region: farside.Region
    remote: farside.RemoteRegion


@pytest.fixture(params=os.environ.get("FARSIDE_TEST_TRANSPORTS", "shm,tcp").split(","))
def transport(request):
    return request.param


@pytest.fixture
def pair(transport):
    near_worker, far_worker = (farside.Context(transports=transport).worker() for _ in range(2))
    listener = far_worker.listen("127.0.0.1:0")
    accepting = listener.start_accept()
    connecting = near_worker.start_connect(listener.local_addr)
    far, near = accepting.wait(), connecting.wait()
    assert near.transport == transport
    region = far_worker.context.region(1 << 20, farside.Access.ALL)
    return Pair(near_worker, far_worker, near, far, region, near.unpack(region.key()))
