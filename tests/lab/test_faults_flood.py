"""The agent's own TCP port, on loopback, under more than it will take."""

import collections
import concurrent.futures
import contextlib
import socket
import statistics
import time

import psutil
import pytest

from agent.daemon.http.listeners import MAX_CONNECTIONS
from tests.lab.faults import footprint, xid
from tests.node import eventually
from tests.standins.tray import install_tray

pytestmark = pytest.mark.full

CONNECTIONS, SECONDS = 8 * MAX_CONNECTIONS, 3  # a flood ends at whichever comes first
MEMORY_SLACK_KIB = 24 << 10
GET = b"GET /metrics HTTP/1.1\r\nHost: x\r\n"
# What each connection sends at once, and what it adds whenever another is opened. None reads a reply.
FLOODS = {
    "idle": (b"", b""),
    "slow": (GET + b"X: ", b"x"),
    "long line": (b"GET /" + b"x" * (1 << 20), b""),
    "many headers": (GET + (b"X: " + b"x" * 4000 + b"\r\n") * 250, b""),
    "long body": (GET + b"Content-Length: 999999999\r\n\r\n", bytes(1 << 14)),
    "pipelined": ((GET + b"\r\n") * 800, GET + b"\r\n"),
}


def flood(port, opening, trickle):
    held, deadline = collections.deque(), time.monotonic() + SECONDS
    with contextlib.ExitStack() as connections:
        while len(held) < CONNECTIONS and (time.monotonic() < deadline or len(held) < 2 * MAX_CONNECTIONS):
            held.appendleft(connections.enter_context(socket.create_connection(("127.0.0.1", port), 60)))
            held[0].setblocking(False)
            for age, connection in zip(range(MAX_CONNECTIONS), held, strict=False):
                with contextlib.suppress(OSError):
                    connection.send(trickle if age else opening)
            time.sleep(0.002)


def timed_gate(node):
    began = time.monotonic()
    assert node.gate() == "ADMIT"
    return time.monotonic() - began


@pytest.mark.parametrize("kind", FLOODS)
def test_the_sockets_gate_answers_and_memory_is_bounded(node, kind):
    tray = install_tray(node)
    tray.configure("[gates.prolog]\nmax_age_seconds = 9e6", agent="interval_seconds = 9e6")
    agent = psutil.Process(node.serve().agent.pid)
    before, logged = footprint(node), node.log()
    resting, descriptors = agent.memory_info().rss, agent.num_fds()
    waits, grown, opened = [], 0, 0
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        flooding = pool.submit(flood, node.port, *FLOODS[kind])
        while not flooding.done():
            waits.append(timed_gate(node))
            grown = max(grown, (agent.memory_info().rss - resting) >> 10)
            opened = max(opened, agent.num_fds() - descriptors)
            time.sleep(0.01)
        flooding.result()
    typical, worst = statistics.median(waits) * 1000, max(waits) * 1000
    print(f"{kind}: gate {typical:.1f} ms, at worst {worst:.0f}; {grown} KiB and {opened} descriptors more")

    assert len(waits) > 1
    assert grown < MEMORY_SLACK_KIB
    assert opened <= MAX_CONNECTIONS + 8
    assert node.log() == logged
    node.log_kernel(xid(0x18))
    assert node.request("/gate/prolog", tcp=True)[0] == 503
    eventually(lambda: footprint(node).descriptors == before.descriptors)
