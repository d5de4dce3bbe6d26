"""Logs and sysfs trees from public reports, judged as `healthctl check` judges them."""

import csv
import json
import os
import shutil

import pytest

from checks import KernelLog, Paths, host, kernel, pcie, rdma, xid
from checks.contract.findings import worst
from checks.kernel.digest import HostDigest
from checks.readers import saved_log
from checks.readers.nvml import session
from checks.testing import Bench
from checks.xid.digest import DriverDigest
from tests.checks.test_nvidia_samples import cases, load_here
from tests.standins.nvml_dumps import load_dump


def status_of(log):
    ours, nvidias = Bench(kernel.CHECK, named=True), Bench(xid.CHECK, named=True)
    digests = HostDigest(ours.settings), DriverDigest()
    for record in saved_log.read(str(log)):
        for digest in digests:
            digest.add(record)
    ours.uptime = nvidias.uptime = 0
    of_host, of_driver = (KernelLog(digest.summary(), saved=True) for digest in digests)
    return worst([ours.judge(of_host).status, nvidias.judge(xid.Observation(of_driver)).status])


def test_every_log_gets_an_accepted_verdict(samples):
    with (samples / "field/index.tsv").open() as index:
        accepted = {row["file"]: row["accepted"].split("|") for row in csv.DictReader(index, delimiter="\t")}
    assert accepted.keys() == {log.name for log in samples.glob("field/*.log*")}
    found = {name: status_of(samples / "field" / name) for name in accepted}
    assert {name: status for name, status in found.items() if status not in accepted[name]} == {}


def look(node, samples, name, *benches):
    """A capture maps each path below /sys to its text, or to `-> TARGET` for a link."""
    shutil.rmtree(node.sysfs)
    for path, text in json.loads((samples / f"field/sysfs-{name}.json").read_text()).items():
        (file := node.sysfs / path).parent.mkdir(parents=True, exist_ok=True)
        if text.startswith("-> "):
            file.symlink_to(os.path.relpath(node.sysfs / text[3:], file.parent))
        else:
            file.write_text(text)
    verdicts = [
        bench.run(Paths(str(node.procfs), str(node.sysfs), devfs=str(node.devfs))) for bench in benches
    ]
    findings = [finding for verdict in verdicts for finding in verdict.findings]
    return worst(verdict.status for verdict in verdicts), sorted({finding.reason for finding in findings})


@pytest.mark.parametrize(
    ("name", "at_first_sight", "after_a_healthy_day"),
    [
        ("a100-good", ("pass", []), ("pass", [])),
        ("a100-all-100g", ("pass", []), ("warn", ["RATE_DIFFERS"])),
        ("a100-ipoib-down", ("pass", []), ("warn", ["INTERFACE_LOST"])),
        ("a100-two-init", ("pass", []), ("fail", ["INTERFACE_LOST", "NO_SUBNET_MANAGER"])),
    ],
)
def test_an_a100_nodes_ports_with_no_config(node, samples, name, at_first_sight, after_a_healthy_day):
    def benches():
        return [Bench(check.CHECK) for check in (rdma, host, pcie)]

    assert look(node, samples, name, *benches()) == at_first_sight
    look(node, samples, "a100-good", *(same := benches()))
    for bench in same:
        bench.reboot()  # the captures' counters are those of different boots
    assert look(node, samples, name, *same) == after_a_healthy_day


@pytest.mark.parametrize(
    ("name", "rate", "expected"),
    [
        ("a100-good", 200, ("pass", [])),
        ("a100-all-100g", 200, ("fail", ["SLOW"])),
        ("a100-two-init", 200, ("fail", ["NO_SUBNET_MANAGER"])),
        ("h100-8ib-bond", 400, ("warn", ["COUNTER_SATURATED"])),
    ],
)
def test_ports_against_a_count_and_a_rate(node, samples, name, rate, expected):
    assert look(node, samples, name, Bench(rdma.CHECK, expected_count=8, expected_rate_gbps=rate)) == expected


def test_an_ipoib_interface_that_is_required_fails_at_first_sight(node, samples):
    assert look(node, samples, "a100-good", Bench(host.CHECK, interfaces=["ib*"])) == ("pass", [])
    assert look(node, samples, "a100-ipoib-down", Bench(host.CHECK, interfaces=["ib*"])) == (
        "fail",
        ["INTERFACE_DOWN"],
    )


@pytest.mark.parametrize(("path", "accepted"), cases("nvidia", "expected", "smi/"))
def test_pcie_finds_nothing_on_a_healthy_machines_gpus(node, monkeypatch, request, path, accepted):
    load_here(load_dump(node, path.read_text()), monkeypatch)
    request.addfinalizer(session.initialise.cache_clear)
    verdict = Bench(pcie.CHECK).run(Paths(str(node.procfs), str(node.sysfs), devfs=str(node.devfs)))
    assert verdict.status in ("skip", "pass", *accepted), verdict.findings
