"""The xid and kernel checks through the real agent and command."""

import gzip
import json
import signal

import pytest

from tests.node import eventually, markers
from tests.standins.nvml import install_gpus

GPU = "0000:2a:00.0"
UNCORRECTED = "EDAC MC0: 1 UE memory read error on DIMM_A1 (channel:0 slot:0 page:0x1 offset:0x0 grain:32)"


def xid(number):
    return f"NVRM: Xid (PCI:0000:2a:00): {number}, pid=7, name=python, trouble"


@pytest.mark.slow
def test_a_fault_closes_the_gate_across_kill_until_it_is_cleared(node):
    node.configure("[checks.xid]")
    # A denial waits only a moment for the disk, and a loaded machine can take longer than that.
    patient = node.write("site/sitecustomize.py", "from agent.state import store; store._SETTLE_SECONDS = 30")
    node.env["PYTHONPATH"] = str(patient.parent)
    node.serve()
    del node.env["PYTHONPATH"]
    node.log_kernel(xid(79), priority=12)
    node.log_kernel(xid(31))
    assert node.gate() == "ADMIT"
    assert node.metric("xid_errors_total", gpu=GPU, xid="31") == 1

    node.log_kernel(xid(79))
    assert node.gate().startswith(f"DENY XID_ERROR[79]: GPU {GPU}")
    node.stop(signal.SIGKILL)
    assert "XID_ERROR[79]" in node.healthctl("gate", "prolog", "--local").stdout
    assert node.serve().gate().startswith("DENY XID_ERROR[79]")

    assert node.healthctl("clear", "xid", "--subject", "0000:2A:00", "--why", "reseated").returncode == 0
    assert node.gate() == "ADMIT"
    node.stop(signal.SIGKILL)
    node.sequence -= 1
    node.log_kernel(xid(79))  # as the ring would give it again
    assert node.serve().gate() == "ADMIT"


@pytest.mark.slow
def test_an_injected_record_is_mentioned_and_counts_only_on_request(node):
    node.configure("[checks.xid]")
    node.serve().log_kernel(xid(79), priority=12)
    assert node.gate() == "ADMIT"
    assert "1 injected record did not count" in node.report()["xid"]["summary"]
    node.stop()
    node.configure("[checks.xid]\naccept_injected = true")
    assert node.serve().gate().startswith(f"DENY XID_ERROR[79]: injected: GPU {GPU}")
    [finding] = node.report()["xid"]["findings"]
    assert (finding["repair"], finding["injected"]) == ("none", True)
    assert node.healthctl("clear", "xid", "--why", "a test").returncode == 0
    assert node.gate() == "ADMIT"


@pytest.mark.slow
def test_a_fault_in_three_boots_outlives_the_next_reboot(node):
    node.configure('[checks.xid]\nseverity = { 109 = "fail" }')
    for reason in ("109", "109", "REPEAT_OFFENDER"):
        node.serve().log_kernel(xid(109))
        assert node.gate().startswith(f"DENY XID_ERROR[{reason}]")
        node.reboot()
    assert node.serve().gate().startswith("DENY XID_ERROR[REPEAT_OFFENDER]")


@pytest.mark.slow
def test_nvml_names_the_gpu_and_ends_the_fault_but_cannot_hold_up_the_verdict(node):
    gpus = install_gpus(node, count=2)
    node.configure("[checks.xid]")
    node.serve().log_kernel(xid(119))
    gpus.set(1, recovery_action=1)

    def findings():
        return node.check("xid")["findings"]

    eventually(lambda: f"index 1, {gpus.uuid(1)}, serial" in findings()[0]["detail"])
    assert node.healthctl("clear", "xid", "--why", "hoping").stdout
    eventually(lambda: [finding["reason"] for finding in findings()] == ["RECOVERY_PENDING"])
    gpus.set(1, recovery_action=0)
    eventually(lambda: findings() == [])

    gpus.hang(1)
    assert node.check("xid")["status"] == "pass"
    node.log_kernel(xid(79))
    assert gpus.uuid(1) in node.gate()


@pytest.mark.slow
def test_a_storm_hides_no_fault(node):
    node.configure("[checks.xid]")
    node.serve()
    for _ in range(20_000):
        node.log_kernel(xid(13))
    node.log_kernel(xid(48))
    assert node.gate().startswith("DENY XID_ERROR[48]")
    assert "20000 records" in node.report()["xid"]["findings"][1]["detail"]


@pytest.mark.slow
def test_a_saved_log_is_judged_without_touching_the_node(node):
    gpus = install_gpus(node, count=2)
    log = node.root / "kern.log.gz"
    log.write_bytes(gzip.compress(f"May 27 16:50:10 gpu001 kernel: {xid(79)}\n".encode()))
    done = node.healthctl("check", "xid", "--log", log)
    assert (done.returncode, "XID_ERROR[79]" in done.stdout) == (2, True)
    assert (gpus.clients(), node.state_dir.exists()) == ([], False)

    done = node.healthctl("check", "kernel", "--json", "--log", "-", stdin=f"[ 1.000000] {UNCORRECTED}\n")
    assert markers(json.loads(done.stdout)["checks"][0]) == ["KERNEL_FAULT[MEMORY_UNCORRECTED]"]

    done = node.healthctl("check", "xid", "--log", "-")
    assert (done.returncode, "standard input holds no log lines" in done.stdout + done.stderr) == (3, True)

    done = node.healthctl("check", "xid", "--log", "-", stdin="May 27 16:50:10 gpu001 slurmd[9]: started\n")
    assert (done.returncode, "none of the kernel's records" in done.stdout + done.stderr) == (3, True)


def test_the_kernel_check_follows_the_log_with_a_sites_patterns(node):
    node.configure("[[checks.kernel.patterns]]\nreason = 'EVICTED'\npattern = '^LustreError: .*evicted'")
    node.serve().log_kernel("LustreError: 167-0: This client was evicted")
    assert node.gate() == "ADMIT"
    node.log_kernel(UNCORRECTED)
    assert node.gate().startswith("DENY KERNEL_FAULT[MEMORY_UNCORRECTED]")
    assert markers(node.report()["kernel"])[1:] == ["KERNEL_FAULT[EVICTED]"]


@pytest.mark.slow
def test_both_checks_skip_in_a_container_with_no_gpu_and_no_log(node):
    node.configure(agent="")
    node.kmsg.unlink()
    results = {
        check["name"]: check for check in json.loads(node.healthctl("check", "--json").stdout)["checks"]
    }
    assert (results["xid"]["status"], results["kernel"]["status"]) == ("skip", "skip")
    assert node.check("xid")["status"] == "error"
