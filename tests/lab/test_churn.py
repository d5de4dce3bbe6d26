"""A job ends and another starts every second, on a node whose share and driver are slow but healthy."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.lab.slow_mount import SlowMount
from tests.node import eventually, markers
from tests.standins.nvml import install_gpus

SHARE_TIMEOUT, CHECK_TIMEOUT = 10, 12  # the defaults


@pytest.mark.full
@pytest.mark.parametrize(
    ("after_job", "seconds"),
    [pytest.param("", 180, id="defaults"), pytest.param("after_job = true", 60, id="all renewed")],
)
def test_slow_hardware_is_never_blamed_and_a_real_hang_still_is(node, after_job, seconds):
    gpus = install_gpus(node, count=4)
    for number in range(4):
        gpus.slow(number, "RemappedRows", 0.9 * CHECK_TIMEOUT)
    share = SlowMount(node.root / "vast", 0.9 * SHARE_TIMEOUT)
    node.procfs = Path("/proc")
    node.configure(
        f'[checks.vast]\npath = "{share.path}"\nexpected_fstypes = ["{share.fstype}"]\n{after_job}\n'
        + "".join(f"[checks.{name}]\n{after_job}\n" for name in ("gpu", "hbm", "xid"))
    )
    prologs = []

    def prolog(job):
        started = time.monotonic()
        reply = node.request(f"/gate/prolog?job={job}", "POST", headers={"Accept": "application/json"})
        return json.loads(reply[1]), time.monotonic() - started

    def next_job():
        time.sleep(1)
        node.request(f"/v1/epilog?job={len(prologs)}", "POST")
        prologs.append(pool.submit(prolog, len(prologs) + 1))

    with ThreadPoolExecutor(32) as pool:
        try:
            node.serve()
            for _ in range(seconds):
                next_job()
                assert {name: c for name, c in node.report().items() if c["status"] != "pass"} == {}
            answers, waits = zip(*(each.result() for each in prologs), strict=True)
            assert {answer["verdict"] for answer in answers} == {"admit"}
            history = json.loads(node.healthctl("history", "--json", "--limit", 10_000).stdout)
            assert {entry["status"] for entry in history if entry["kind"] == "status"} == {"pass"}
            # Two slow probes in a row outlast a gate's budget. That is our own error, which grace covers.
            objections = {o["finding"]["reason"] for answer in answers for o in answer["objections"]}
            assert objections <= ({"STALE"} if after_job else set())
            assert after_job or max(waits) < SHARE_TIMEOUT / 2, "no job waits for the share or a counter"

            share.seconds = None
            next_probe = SHARE_TIMEOUT if after_job else 30
            hung = "VAST_NOT_READY[HUNG]"
            eventually(
                lambda: next_job() or hung in markers(node.report()["vast"]), next_probe + CHECK_TIMEOUT + 2
            )
        finally:
            share.release()
