"""A release's commands and stuck probes outlive an upgrade, so both sides must read each other's leases.

The format is written out here as 9d8b7c4 has it. The golden list of names has the leases' file names.
"""

import contextlib
import fcntl
import json
import os
import struct
import subprocess
import time

from tests.node import HEALTHCTL, eventually, markers
from tests.standins.dcgm import Dcgm

FLOCK = struct.Struct("hhqqi4x")
BURN_IN, LOAD, ROOT_DISK = "burn_in-ace1645d", "load-2506e41d", "disk__-05f53140"


@contextlib.contextmanager
def held(node, name, seconds, **note):
    """A lock on the open file, whose length is the deadline in milliseconds of uptime. The file says whose."""
    note = {"check": "", "job": None, "since": time.monotonic(), "pid": os.getpid(), "step": ""} | note
    text = json.dumps(note | {"earlier_pids": [], "owner": None}).ljust(1024)
    with node.write(f"run/leases/{name}", text).open("r+") as file:
        length = int((time.monotonic() + seconds) * 1000)
        fcntl.fcntl(file, fcntl.F_OFD_SETLK, FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, 0, length, 0))
        yield


def test_the_leases_of_a_release_are_honoured(node):
    node.configure("[checks.disk]\nwarn_free_percent = 0\nmin_free_percent = 0")
    with held(node, ROOT_DISK, -5, check="disk", step="statvfs"):
        node.serve()
        [finding] = node.report()["disk"]["findings"]
        assert finding["reason"] == "TIMEOUT"
        assert "statvfs" in finding["detail"]
        assert node.metric("probes_stuck", check="disk") == 1
    assert node.check("disk")["status"] == "pass"
    with held(node, BURN_IN, 600, job="7"):
        assert node.gate() == f"DENY MAINTENANCE[PAUSED]: a burn-in is running in job 7 (pid {os.getpid()})"
    assert node.gate() == "ADMIT"


def test_a_release_can_read_the_lease_of_a_load_and_ask_it_to_give_way(node):
    dcgm = Dcgm(node)
    dcgm.hold()
    node.configure("[checks.dcgm]\ntimeout_seconds = 600")
    command = [HEALTHCTL, "check", "dcgm", "--json"]
    with subprocess.Popen(command, env=node.env, stdout=subprocess.PIPE) as run:
        try:
            eventually(dcgm.running)
            with (node.root / "run/leases" / LOAD).open() as file:
                asked = FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, 0, 1, 0)
                kind, _, start, length, _ = FLOCK.unpack(fcntl.fcntl(file, fcntl.F_OFD_GETLK, asked))
                note = json.loads(file.read(1024))
            assert (kind, start) == (fcntl.F_WRLCK, 0)
            assert 500 < length / 1000 - time.monotonic() < 700
            assert note.keys() >= {"check", "job", "since", "pid", "step", "earlier_pids", "owner"}
            assert (note["check"], note["owner"]) == ("dcgm", run.pid)

            node.write("run/leases/load.wanted", "anything new")
            assert markers(json.loads(run.communicate(timeout=30)[0])["checks"][0]) == ["CHECK_ERROR[BUSY]"]
        finally:
            dcgm.release()
