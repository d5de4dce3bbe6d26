"""How soon a fault closes the gate, and how well a run keeps to its budget."""

import contextlib
import os
import statistics
import threading
import time

from benchmarks.figures import Figure, milliseconds, percentile, pss_mib
from benchmarks.full_node import full_node, mount, unmount
from tests.lab.hung_mount import HungMount
from tests.node import eventually

TRIALS = 200


def to_closed_gate():
    with full_node() as node:
        node.serve()
        drive, gpu = node.drives[3], node.gpus.addresses[3].removesuffix(".0")
        faults = {
            "Xid record": (
                "XID_ERROR[79]",
                lambda: None,
                lambda: node.log_kernel(f"NVRM: Xid (PCI:{gpu}): 79, GPU has fallen off the bus."),
                lambda: node.post("/v1/clear", check="xid", why="benchmark"),
            ),
            "Unmount": (
                "VAST_NOT_READY[NOT_MOUNTED]",
                lambda: None,
                lambda: unmount(node.share),
                lambda: mount(node.share),
            ),
            "Drive removal": (
                "NVME_UNHEALTHY[MISSING]",
                drive.unplug,
                node.announce_drive,
                lambda: (drive.plug(serial="S3"), node.announce_drive()),
            ),
        }
        for name, (marker, prepare, strike, heal) in faults.items():
            times = []
            for _ in range(TRIALS):
                prepare()
                started = time.perf_counter()
                strike()
                answer = node.gate()
                times.append((time.perf_counter() - started) * 1000)
                assert answer.startswith(f"DENY {marker}"), answer
                heal()
                assert node.gate() == "ADMIT"
                time.sleep(0.05)
            detail = f"median {statistics.median(times):.1f} ms"
            targets = (20, 5) if name == "Xid record" else (100, 10)
            yield Figure(f"{name} to a closed gate, p99", percentile(times, 0.99), "ms", *targets, detail)


def overshoot(budget=2):
    times = []
    for _ in range(5):
        with full_node() as node:
            node.serve(f"budget_seconds = {budget}", f'[checks.disk]\npaths = ["{node.share}"]\n')
            node.post("/v1/pause", seconds=60)  # so that the mount's event starts no probe ahead of the run
            with contextlib.ExitStack() as hung:
                hung.callback(_hang_everything(node).release)
                started = time.perf_counter()
                node.request("/v1/resume", "POST")
                times.append((time.perf_counter() - started - budget) * 1000)
                slow = {
                    name for name, check in node.report().items() if check["duration_seconds"] > budget / 4
                }
                assert slow >= {"disk", "gpu", "hbm", "imex", "nvlink", "nvme", "rdma", "vast"}, slow
    yield Figure("Overshoot of the budget with every probe hung, worst of 5", max(times), "ms", 250, 50)


def _hang_everything(node):
    for number, (drive, port) in enumerate(zip(node.drives, node.ports, strict=True)):
        node.gpus.hang(number)
        drive.hang("smart")
        counter = port.card / "ports/1/counters/symbol_error"
        counter.unlink()
        os.mkfifo(counter)
    node.imex.hang("-q")
    return HungMount(node.share)


def storm(records=1_000_000):
    with full_node() as node:
        node.serve()
        gpu = node.gpus.addresses[0].removesuffix(".0")
        before = pss_mib(node.agent.pid)

        def flood():
            for number in range(records):
                node.log_kernel(f"NVRM: Xid (PCI:{gpu}): 13, pid={number}, name=job, Graphics Exception")

        writer = threading.Thread(target=flood)
        writer.start()
        times = []
        while writer.is_alive():
            times.append(milliseconds(node.gate))
            time.sleep(0.1)
        eventually(lambda: node.gate() == "ADMIT")
        detail = (
            f"median {statistics.median(times):.0f} ms; memory {pss_mib(node.agent.pid) - before:+.1f} MiB"
        )
        yield Figure("Gate during a storm of a million Xid records, worst", max(times), "ms", detail=detail)
