"""What the shipped Prometheus rules cost on a large fleet, in Prometheus 3.

Each node's series are copies of a real agent's page. They are fed once, with timestamps, so that they stay
current without more scrapes, and the CPU that Prometheus then uses is that of the rules alone.
"""

import contextlib
import http.server
import json
import os
import re
import subprocess
import tempfile
import threading
import time
import urllib.parse
import urllib.request
from pathlib import Path

import psutil
import yaml

from benchmarks.figures import Figure, cpu_milliseconds, rounded
from tests.node import REPOSITORY, Node, eventually
from tests.standins.tray import install_tray

NODES = int(os.environ.get("BENCH_NODES", 10_000))
RACK, PARTITION = 18, 2500  # nodes in each
SETTLING = 70  # seconds: two evaluations, the first of which creates series
WINDOW = 120  # a whole number of every group's intervals
ADDRESS = "127.0.0.1:20903"
PROMETHEUS = REPOSITORY / ".lab/prometheus-3/usr/bin/prometheus"
RULES = REPOSITORY / "config/prometheus/rules"
READ = set(re.findall(r"\bhealthctl_\w+", " ".join(file.read_text() for file in RULES.iterdir())))
# The agent here has no Slurm to ask, and Prometheus makes `up` itself.
ADDED = [
    'healthctl_slurm_in_service{state="IDLE"} 1',
    'healthctl_slurm_partition_info{partition="@"} 1',
    "up{} 1",
]
SILENT = ["up{} 0"]


def on_a_large_fleet():
    pages = _real_pages()
    whole = len(pages["healthy"])
    read = {
        kind: [line for line in page if line.partition("{")[0] in READ] + ADDED
        for kind, page in pages.items()
    }
    yield Figure("Series of a node that the rules read", len(read["healthy"]), "", detail=f"of {whole}")
    # The second only adds series to the first, since one that was fed cannot be taken back.
    days = {
        "1% closed": ("healthy", "faulty", NODES // 100),
        "all closed": ("no share", "faulty, no share", NODES - NODES // 200),
    }
    with _prometheus() as (server, feed):
        for day, (usual, each_hundredth, closed) in days.items():
            # Of each 200 nodes, two have bad memory and one does not answer.
            special = {0: read[each_hundredth], 100: read[each_hundredth], 1: SILENT}
            stamp = round(time.time() * 1000)
            feed.append(b"".join(_series(n, special.get(n % 200, read[usual]), stamp) for n in range(NODES)))
            fed = f'count(timestamp(up{{job="healthctl"}}) > {stamp / 1000 - 1})'
            eventually(lambda fed=fed: time.sleep(1) or _query(fed) == NODES, 600)
            figure = _measure(f"CPU per minute for the rules on {NODES:,} nodes: {day}", server.pid)
            assert _query('count(ALERTS{alertname="HealthctlNodeClosed"})') == closed
            assert _query('count(ALERTS{alertname="HealthctlAgentDown"})') == NODES // 200
            yield figure
        yield Figure("Memory of that Prometheus", psutil.Process(server.pid).memory_info().rss / 2**30, "GiB")


def _real_pages():
    """The sample lines of a GB300 tray's page, in each of four conditions."""
    pages = {}
    for kind in ("healthy", "faulty"):
        with tempfile.TemporaryDirectory(prefix="hc-") as root, contextlib.closing(Node(root)) as node:
            tray = install_tray(node)
            if kind == "faulty":
                tray.break_memory()
            node.serve()
            for name in (kind, "no share" if kind == "healthy" else "faulty, no share"):
                node.healthctl("check")
                pages[name] = re.findall(r"^healthctl_.*", node.request("/metrics")[1], re.MULTILINE)
                node.write("proc/self/mountinfo", "1 0 8:1 / / rw - ext4 /dev/sda1 rw\n")
    return pages


def _series(number, lines, stamp):
    """The lines as one node's, with results that have just come in."""
    name = f"gpu{number:05}"
    labels = f'{{job="healthctl",instance="{name}:19400",node="{name}",rack="r{number // RACK:03}",'
    text = "".join(f"{line.replace('{', labels, 1)} {stamp}\n" for line in lines)
    text = re.sub(r"(_timestamp_seconds\{.*\}) \S+", rf"\1 {stamp // 1000}", text)
    return text.replace('partition="@"', f'partition="p{number // PARTITION}"').encode()


def _measure(name, pid):
    def counters():
        return cpu_milliseconds(pid) / 1000, *(
            sum(_own_metric(each))
            for each in ("engine_query_samples_total", "rule_group_iterations_missed_total")
        )

    time.sleep(SETTLING)
    before = counters()
    time.sleep(WINDOW)
    cpu, samples, missed = (end - start for start, end in zip(before, counters(), strict=True))
    slowest = max(_own_metric("rule_group_last_duration_seconds"))
    # Prometheus counts a missed evaluation only when the next one starts.
    assert not missed and slowest < 30, "the rules fell behind, so the figure would be too low"  # noqa: PT018
    assert not any(_own_metric("rule_evaluation_failures_total"))
    detail = f"{rounded(samples * 60 / WINDOW)} samples read a minute; the slowest group takes {rounded(slowest)} s"
    return Figure(name, cpu * 60 / WINDOW, "s", detail=detail)


def _own_metric(name):
    values = re.findall(rf"^prometheus_{name}\b.* (\S+)$", _get("metrics"), re.MULTILINE)
    assert values, name
    return list(map(float, values))


def _query(expression):
    found = json.loads(_get(f"api/v1/query?query={urllib.parse.quote(expression)}"))["data"]["result"]
    return float(found[0]["value"][1]) if found else 0


def _get(route):
    with urllib.request.urlopen(f"http://{ADDRESS}/{route}", timeout=300) as reply:
        return reply.read().decode()


@contextlib.contextmanager
def _prometheus():
    """The server, and a list of pages. It scrapes each of those once."""
    feed = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Type", "text/plain; version=0.0.4")
            self.end_headers()
            self.wfile.write(feed.pop() if feed else b"")

        def log_message(self, *arguments):
            pass

    def is_ready():
        with contextlib.suppress(OSError):
            return _get("-/ready")

    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="hc-")))
        source = stack.enter_context(http.server.HTTPServer(("127.0.0.1", 0), Handler))
        threading.Thread(target=source.serve_forever, daemon=True).start()
        stack.callback(source.shutdown)
        job = {"job_name": "feed", "honor_labels": True, "scrape_interval": "15s", "scrape_timeout": "15s"}
        job["static_configs"] = [{"targets": [f"127.0.0.1:{source.server_port}"]}]
        shipped = yaml.safe_load((RULES.parent / "prometheus.yml").read_text())
        config = {"global": shipped["global"], "rule_files": [f"{RULES}/*.yml"], "scrape_configs": [job]}
        (folder / "config.yml").write_text(json.dumps(config))
        flags = ["--config.file=config.yml", "--storage.tsdb.path=data", f"--web.listen-address={ADDRESS}"]
        flags += ["--query.lookback-delta=1h", "--log.level=error"]
        server = stack.enter_context(subprocess.Popen([PROMETHEUS, *flags], cwd=folder))
        stack.callback(server.kill)
        eventually(is_ready)
        yield server, feed
