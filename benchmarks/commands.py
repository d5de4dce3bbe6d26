"""Whole processes, shuffled and paired, so that the machine's drift falls on all alike."""

import concurrent.futures
import os
import random
import statistics
import subprocess
import time

from benchmarks.figures import Figure, milliseconds, rounded
from benchmarks.full_node import full_node
from tests.node import HEALTHCTL, REPOSITORY
from tests.standins.nvml import DRIVER

ROUNDS, QUICK_RUNS = 30, 10


def whole_processes():
    with full_node(as_nfs=True) as node:
        node.serve()
        gcm = [os.environ["BENCH_GCM"], "check-storage", "mounted-directory", "lab", "prolog"]
        commands = {
            "prolog": [REPOSITORY / "config/slurm/prolog.sh"],
            "next": [REPOSITORY / "config/slurm/prolog.sh"],
            "curl": [
                "curl",
                "-sf",
                "-X",
                "POST",
                "--unix-socket",
                node.socket,
                "http://localhost/gate/prolog?job=1",
            ],
            "gcm": [*gcm, "--directory", node.share, "--log-folder", node.root],
            "check": [HEALTHCTL, "check", "vast"],
            "local": [HEALTHCTL, "check", "vast", "--local"],
        }
        env = {**node.env, "HEALTHCTL_SOCKET": str(node.socket), "SLURM_JOB_ID": "1"}
        del env["LD_PRELOAD"], env["LD_LIBRARY_PATH"]

        def run(name):
            subprocess.run(commands[name], env=env, stdout=subprocess.DEVNULL, check=True)

        order = [*commands, *["prolog", "next", "curl"] * (QUICK_RUNS - 1)] * ROUNDS
        random.Random(0).shuffle(order)
        times = {name: [] for name in commands}
        for name in order:
            if name == "next":
                subprocess.run([REPOSITORY / "config/slurm/epilog.sh"], env=env, check=True)
            times[name].append(milliseconds(run, name))
    median = {name: statistics.median(values) for name, values in times.items()}

    def ratio(title, ours, theirs, *targets):
        detail = f"{rounded(median[ours])} against {rounded(median[theirs])} ms"
        return Figure(title, median[ours] / median[theirs], *targets, detail)

    yield ratio("Prolog hook straight after an epilog, against bare curl", "next", "curl", "x", 2, 1.2)
    yield ratio("Prolog hook when no job has just ended, against bare curl", "prolog", "curl", "x", 1.4, 1.05)
    yield ratio("Prolog hook against a GCM mount check", "prolog", "gcm", "1/", 1 / 30, 1 / 55)
    yield ratio("`healthctl check vast` against it", "check", "gcm", "1/", 1 / 3, 1 / 8)
    yield ratio("The same with no agent", "local", "gcm", "1/", 1 / 3, 1 / 8)


def slow_init(waiting=4):
    with full_node(as_nfs=True) as node, concurrent.futures.ThreadPoolExecutor(waiting) as pool:
        # No run on the interval, so that each nvmlInit is one that a job's end caused.
        node.serve("interval_seconds = 9e6", "[gates.prolog]\nmax_age_seconds = 9e6\n")
        node.gpus.slow(DRIVER, "Init", 1)
        inits, times = [], []
        for job in range(1, 50, 10):
            before = len(node.gpus.clients())
            node.request(f"/v1/epilog?job={job}", "POST")
            started = time.perf_counter()
            answers = pool.map(lambda job: node.gate(job=job), range(job + 1, job + 1 + waiting))
            assert set(answers) == {"ADMIT"}
            times.append((time.perf_counter() - started) * 1000)
            inits.append(len(node.gpus.clients()) - before)
    title = f"Calls of `nvmlInit`, at 1 s each, for {waiting} prologs after an epilog, worst of 5"
    yield Figure(title, max(inits), "", 1, 0, f"the prologs wait {rounded(statistics.median(times))} ms")
