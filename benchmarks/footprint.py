"""CPU and memory, beside node_exporter with its default collectors."""

import contextlib
import http.client
import subprocess
import time

from benchmarks.figures import Figure, cpu_milliseconds, pss_mib
from benchmarks.full_node import full_node
from tests.node import eventually

EXPORTER_PORT = 9100
MINUTES, SCRAPES = 2, 300
# What Prometheus sends.
HEADERS = {"Accept": "application/openmetrics-text;version=1.0.0,text/plain;q=0.5", "Accept-Encoding": "gzip"}


class Target:
    def __init__(self, pid, port):
        self.pid, self._connection = pid, http.client.HTTPConnection("127.0.0.1", port)

    def scrape(self):
        try:
            self._connection.request("GET", "/metrics", headers=HEADERS)
            reply = self._connection.getresponse()
            return reply.status == 200 and reply.read()
        except OSError:
            self._connection.close()
            return None


@contextlib.contextmanager
def node_exporter():
    command = ["prometheus-node-exporter", f"--web.listen-address=127.0.0.1:{EXPORTER_PORT}"]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        try:
            target = Target(process.pid, EXPORTER_PORT)
            eventually(target.scrape)
            yield target
        finally:
            process.terminate()


def beside_node_exporter():
    with full_node(as_nfs=True) as node, node_exporter() as exporter:
        targets = [Target(node.serve().agent.pid, node.port), exporter]

        def cpu_of(scrapes, pause):
            before = [cpu_milliseconds(target.pid) for target in targets]
            for _ in range(scrapes):
                assert all(target.scrape() for target in targets)
                time.sleep(pause)
            return [cpu_milliseconds(t.pid) - start for t, start in zip(targets, before, strict=True)]

        cpu_of(5, 0)
        ours, theirs = (used / MINUTES for used in cpu_of(4 * MINUTES, 15))
        yield Figure(
            "CPU per minute against node_exporter",
            ours / theirs,
            "x",
            4,
            2,
            f"{ours:.0f} against {theirs:.0f} ms",
        )
        ours, theirs = (pss_mib(target.pid) for target in targets)
        yield Figure(
            "Memory (PSS) against node_exporter",
            ours / theirs,
            "x",
            3,
            2,
            f"{ours:.1f} against {theirs:.1f} MiB",
        )
        ours, theirs = (used / SCRAPES for used in cpu_of(SCRAPES, 0))
        yield Figure(
            "CPU per scrape against node_exporter",
            ours / theirs,
            "1/",
            1 / 4,
            1 / 20,
            f"{ours:.2f} against {theirs:.1f} ms",
        )

        used = 0.0
        for _ in range(20):
            node.post("/v1/check")
            before = cpu_milliseconds(node.agent.pid)
            targets[0].scrape()
            used += (cpu_milliseconds(node.agent.pid) - before) / 20
        yield Figure(
            "The same for the first scrape after a run", used / theirs, "1/", 1 / 4, 1 / 20, f"{used:.2f} ms"
        )
