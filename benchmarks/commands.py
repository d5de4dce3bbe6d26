"""Whole processes, shuffled and paired, so that the machine's drift falls on all alike."""

import os
import random
import statistics
import subprocess

from benchmarks.figures import Figure, milliseconds, rounded
from benchmarks.full_node import full_node
from tests.node import HEALTHCTL, REPOSITORY

ROUNDS, QUICK_RUNS = 30, 10


def whole_processes():
    with full_node(as_nfs=True) as node:
        node.serve()
        gcm = [os.environ["BENCH_GCM"], "check-storage", "mounted-directory", "lab", "prolog"]
        commands = {
            "prolog": [REPOSITORY / "config/slurm/prolog.sh"],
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

        order = [*commands, *["prolog", "curl"] * (QUICK_RUNS - 1)] * ROUNDS
        random.Random(0).shuffle(order)
        times = {name: [] for name in commands}
        for name in order:
            times[name].append(milliseconds(run, name))
    median = {name: statistics.median(values) for name, values in times.items()}

    def ratio(title, ours, theirs, *targets):
        detail = f"{rounded(median[ours])} against {rounded(median[theirs])} ms"
        return Figure(title, median[ours] / median[theirs], *targets, detail)

    yield ratio("Prolog hook against bare curl", "prolog", "curl", "x", 1.4, 1.05)
    yield ratio("Prolog hook against a GCM mount check", "prolog", "gcm", "1/", 1 / 30, 1 / 55)
    yield ratio("`healthctl check vast` against it", "check", "gcm", "1/", 1 / 3, 1 / 8)
    yield ratio("The same with no agent", "local", "gcm", "1/", 1 / 3, 1 / 8)
