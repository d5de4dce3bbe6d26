"""The same node at ten times the size: cost may grow with the input, and the gate's latency may not."""

import contextlib
import json
import resource
import socket
import statistics
import subprocess
import sys
import time

from agent.state import database, entries
from benchmarks.figures import Figure, cpu_milliseconds, milliseconds, pss_mib, rounded
from benchmarks.full_node import full_node, mount, unmount

RUNS, TURNS, GATES = 20, 200, 10
# Each node has mounts, processes and sockets of its own. No exec: that shell is PID 1, and reaps the orphans.
APART = ["unshare", "--mount", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
APART += ["bash", "-c", 'ip link set lo up && "$@"; exit', "node", sys.executable, "-m", "benchmarks.scale"]


def tenfold():
    """The two nodes' gates are asked in turns, so that the machine's drift falls on both alike."""
    with contextlib.ExitStack() as stack:
        nodes, figures, times = [], [], ([], [])
        for size in ("1", "10"):
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
            nodes.append(stack.enter_context(subprocess.Popen([*APART, size], **pipes)))
            figures.append(json.loads(nodes[-1].stdout.readline()))
        for _ in range(TURNS):
            for node, taken in zip(nodes, times, strict=True):
                node.stdin.write(b"\n")
                taken += json.loads(node.stdout.readline())
    small, large = (f | {"Gate latency": statistics.median(t)} for f, t in zip(figures, times, strict=True))
    for name, (unit, must) in {
        "CPU per run": ("ms", 10),
        "Memory (PSS)": ("MiB", 10),
        "Gate latency": ("ms", 1.2),
    }.items():
        detail = f"{rounded(large[name])} against {rounded(small[name])} {unit}"
        yield Figure(f"{name} at ten times the size", large[name] / small[name], "x", must, detail=detail)


def be_node(size):
    """Print this node's figures, then the times of a few gate requests for each line of input."""
    with full_node(devices=8 * size, as_nfs=True) as node, contextlib.ExitStack() as crowd:
        _add_processes(crowd, 1000 * size)
        _add_sockets(crowd, 10_000 * size)
        mount(node.root / "mounts")
        crowd.callback(unmount, node.root / "mounts")
        for number in range(500 * size):
            mount(node.root / f"mounts/{number}")
        _add_history(node, entries.ROWS // 10 * size, days=36.5 * size)
        pid = node.serve().agent.pid
        before = cpu_milliseconds(pid)
        for _ in range(RUNS):
            assert node.post("/v1/check")["status"] == "pass"
        figures = {"CPU per run": (cpu_milliseconds(pid) - before) / RUNS, "Memory (PSS)": pss_mib(pid)}
        node.stop()
        node.as_nfs = False  # the gate must hear of mounts from the kernel, as it does on a node
        node.serve()
        print(json.dumps(figures), flush=True)
        for _ in sys.stdin:
            print(json.dumps([milliseconds(node.gate, "prolog", 1) for _ in range(GATES)]), flush=True)


def _add_processes(crowd, count):
    for _ in range(count):
        sleeper = crowd.enter_context(subprocess.Popen(["sleep", "3600"]))
        crowd.callback(sleeper.kill)


def _add_sockets(crowd, count):
    """Connections on loopback, handed in batches to processes that only hold them."""
    batch = min(5000, resource.getrlimit(resource.RLIMIT_NOFILE)[0] - 100)
    for _ in range(count // batch):
        with contextlib.ExitStack() as made, socket.create_server(("127.0.0.1", 0)) as server:
            ends = []
            for _ in range(batch // 2):
                ends += [socket.create_connection(server.getsockname()), server.accept()[0]]
            held = [made.enter_context(end).fileno() for end in ends]
            holder = crowd.enter_context(subprocess.Popen(["sleep", "3600"], pass_fds=held))
            crowd.callback(holder.kill)


def _add_history(node, rows, days):
    start = time.time() - days * 86400
    events = [
        entries.HistoryEntry(start + n * days * 86400 / rows, "status", "vast", "pass", "x" * 120)
        for n in range(rows)
    ]
    with contextlib.closing(database.connect(str(node.state_dir), create=True)) as connection:
        database.write(connection, {}, events)


if __name__ == "__main__":
    be_node(int(sys.argv[1]))
