import json

import pytest

from tests.lab.guest import NVME
from tests.node import eventually, markers


@pytest.fixture
def drive(guest):
    guest.plug_nvme()
    yield
    guest.plug_nvme()
    guest.warn_nvme(0)


@pytest.mark.usefixtures("drive")
def test_the_emulated_drive_passes_fails_and_is_missed_on_the_udev_event(guest, guest_agent):
    # With results that stay fresh for an hour, only the event can close the gate.
    guest_agent.configure(
        f'[checks.nvme]\n[checks.nvme_selftest]\ndevices = ["{NVME}"]\n[gates.prolog]\nmax_age_seconds = 7200',
        agent="autodetect = false\ninterval_seconds = 3600",
    )
    guest_agent.serve()
    eventually(lambda: guest_agent.gate() == "ADMIT", 60)
    theirs = json.loads(guest.run(f"nvme smart-log {NVME} -o json").stdout)
    assert f'sensor="composite"}} {theirs["temperature"] - 273}' in guest_agent.request("/metrics")[1]

    result = guest_agent.check("nvme_selftest")
    assert (result["status"], markers(result)) == ("error", ["NVME_SELFTEST_FAILED[UNSUPPORTED]"])

    guest.warn_nvme(4)
    assert guest_agent.gate("validate").startswith("DENY NVME_UNHEALTHY[RELIABILITY_DEGRADED]")
    guest.warn_nvme(0)
    guest_agent.gate("validate")  # which runs every passive check afresh
    assert guest_agent.gate() == "ADMIT"

    guest.unplug_nvme()
    assert (
        guest_agent.gate() == "DENY NVME_UNHEALTHY[MISSING]: the drive at 0000:01:00.0 (serial LAB0) is gone"
    )
    guest.plug_nvme()
    eventually(lambda: guest_agent.gate() == "ADMIT", 60)


@pytest.mark.full
@pytest.mark.usefixtures("drive")
def test_without_root_the_discovered_drive_is_skipped(guest):
    nobody = "setpriv --reuid nobody --clear-groups env HOME=$(mktemp -du) /opt/lab/bin/healthctl"
    report = json.loads(guest.run(f"cd /; {nobody} check --local --json", check=False).stdout)
    [result] = [check for check in report["checks"] if check["name"] == "nvme"]
    assert result["status"] == "skip"
    assert "needs root" in json.dumps(result)
