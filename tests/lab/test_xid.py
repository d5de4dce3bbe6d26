"""The xid and kernel checks on a real kernel's log."""

import pytest

from tests.node import markers

FAULT = "NVRM: Xid (PCI:0000:3b:00): 79, pid=1234, name=python, GPU has fallen off the bus."
DENIAL = "DENY XID_ERROR[79]: GPU 0000:3b:00.0"

# A program that crashes in a file of that name, which the kernel then prints.
CRASH = """
import ctypes, mmap, sys
with open(sys.argv[1], "w+b", buffering=0) as file:
    file.write(bytes.fromhex("48c7042500000000000000"))  # store to address 0
    code = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC)
ctypes.CDLL(None).prctl(15, b"EDAC MC0: 1 UE ")  # PR_SET_NAME
ctypes.CFUNCTYPE(None)(ctypes.addressof(ctypes.c_char.from_buffer(code)))()
"""


@pytest.mark.full
def test_the_kernel_check_reports_a_file_system_error(guest, guest_agent):
    guest.run("""modprobe brd rd_nr=1 rd_size=8192; mkfs.ext4 -q /dev/ram0
        mount --mkdir -o errors=remount-ro /dev/ram0 /mnt/ram
        echo lab >/sys/fs/ext4/ram0/trigger_fs_error
        umount /mnt/ram; rmmod brd""")
    findings = guest_agent.check("kernel")["findings"]
    assert {(f["reason"], f["status"]) for f in findings if f["subject"] == "ram0"} == {
        ("FILESYSTEM_ERROR", "warn"),
        ("FILESYSTEM_DOWN", "warn"),
    }


@pytest.fixture
def admitting(guest_agent):
    """The agent runs, and no fault from an earlier test in this boot counts."""
    guest_agent.configure("[checks.xid]\n[checks.kernel]")
    guest_agent.serve().gate()
    for name, result in guest_agent.report().items():
        if result["status"] == "fail":
            guest_agent.healthctl("clear", name, "--why", "not ours")


@pytest.mark.usefixtures("admitting")
def test_a_real_xid_closes_the_gate_and_a_forged_one_does_not(guest, guest_agent):
    guest.run(f"echo '<2>{FAULT}' >/dev/kmsg")
    guest.run(f"cd /var/tmp; python3 - 'x on y\n{FAULT}'", stdin=CRASH, check=False)
    assert guest.succeeds("dmesg | grep -A1 'EDAC MC0: 1 UE .*segfault' | grep -q 'NVRM: Xid'")
    assert guest_agent.gate() == "ADMIT"
    assert "1 injected record did not count" in guest_agent.report()["xid"]["summary"]
    [tried] = guest_agent.check("xid", "--set", "accept_injected=true")["findings"]
    assert (tried["status"], tried["reason"], tried["injected"]) == ("fail", "79", True)

    guest.log_kernel(FAULT)
    assert guest_agent.gate().startswith(DENIAL)


@pytest.mark.full
@pytest.mark.timeout(900)  # two boots and five starts of the agent, all emulated
@pytest.mark.usefixtures("admitting")
def test_a_real_xid_closes_the_gate_until_a_clear_or_a_reboot(guest, guest_agent):
    assert guest_agent.gate() == "ADMIT"
    guest.log_kernel(FAULT)
    assert guest_agent.gate().startswith(DENIAL)

    guest_agent.stop("KILL")
    assert guest_agent.serve().gate().startswith(DENIAL)
    assert guest_agent.healthctl("clear", "xid", "--why", "reseated").returncode == 0
    assert guest_agent.gate() == "ADMIT"

    guest_agent.stop("KILL")
    assert guest_agent.serve().gate() == "ADMIT"
    guest.log_kernel(FAULT)
    assert guest_agent.gate().startswith(DENIAL)

    # Push the record out of the ring while no agent reads it.
    guest_agent.stop("KILL")
    guest.run("""line=$(printf %0900d 0); for _ in {1..600}; do echo "<7>$line" >/dev/kmsg; done""")
    assert not guest.succeeds("dmesg | grep -q Xid")
    assert guest_agent.serve().gate().startswith(DENIAL)
    assert markers(guest_agent.report()["xid"]) == ["XID_ERROR[79]", "XID_ERROR[RECORDS_LOST]"]

    guest.reboot()
    assert guest_agent.serve().gate() == "ADMIT"
    assert [result["status"] for result in guest_agent.report().values()] == ["pass", "pass"]
