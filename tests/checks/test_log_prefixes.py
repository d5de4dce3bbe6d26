"""A prefix never hides a message: each rule's line gives one verdict, however the log was saved."""

import pytest

from checks import KernelRecord
from checks.kernel.digest import HostDigest
from checks.kernel.settings import Settings
from checks.readers import saved_log
from checks.readers.saved_log import lines
from checks.xid.digest import DriverDigest
from tests.checks.kernel_messages import CASES
from tests.checks.readers.test_saved_log import KERNEL_HEADERS, WEAK_HEADERS
from tests.checks.test_xid_messages import MESSAGES

GPU = "0000:3b:00.0"
NAMES = ["migration/0", "kworker/12:10", "python3.11", "[1.0] x", "1.0] x", "12:00:00 x", "<12>", "kernel: x"]
HOST = [
    *(text for _, text, _ in CASES),
    *(f"watchdog: BUG: soft lockup - CPU#0 stuck for 26s! [{name}:957]" for name in NAMES),
    *(f"INFO: task {name}:957 blocked for more than 120 seconds." for name in NAMES),
    *(f"MCE: Killing {name}:957 due to hardware memory corruption fault at 7f00" for name in NAMES),
    "Oops: 0000 [#1] SMP\nRIP: 0010:_nv012345rm+0x2a/0x1f0 [nvidia]",
    "Oops: 0000 [#1] SMP\nCall Trace:\n rm_ioctl+0x73/0x100 [nvidia]",
]
DRIVER = [
    *(f"NVRM: someFunction: {message}" for message, *_ in MESSAGES),
    "NVRM: Xid (PCI:...): 145, RLW_RXPIPE Nonfatal XC0 i0 Link 11 (...)",
    "nvidia-nvswitch1: SXid (PCI:0000:c1:00.0): 26006, SOE HALTED",
    *(f"NVRM: Xid (PCI:0000:3b:00): 79, pid=7, name={name}, GPU has fallen off the bus." for name in NAMES),
    "NVRM: Xid (0000:3b:00): 48, An uncorrectable double bit error (DBE) has been detected",
    "NVRM: Xid (PCI:0000:3b:00 GPU-I:05): 94, pid=7, Contained: CE User Channel (0x9). RST: Yes, D-RST: No",
    "NVRM: Xid (PCI:0000:3b:00): 145, RLW_SRC_TRACK Fatal XC1 i0 Link 17 (0x04084507 0x00000004)",
    "NVRM: Xid (PCI:0000:3b:00): 154, GPU recovery action changed from 0x0 (None) to 0x1 (GPU Reset Required)",
    "nvidia-nvswitch3: SXid (PCI:0000:c1:00.0): 20034, Fatal, Link 30 LTSSM Fault Up",
    "nvidia-nvswitch0: SXid (PCI:0000:c1:00.0): 12028, Non-fatal, Link 32 egress non-posted PRIV error",
    f"NVRM: GPU {GPU}: GPU has fallen off the bus.",
    f"NVRM: GPU {GPU}: RmInitAdapter failed! (0x62:0x40:2416)",
    f"NVRM: GPU {GPU}: rm_init_adapter failed, device minor number 3",
    "NVRM: API mismatch: the client has the version 580.65.06, but",
    f"NVRM: The NVIDIA GPU {GPU}\nNVRM: (PCI ID: 10de:2330) installed in this system has\n"
    "NVRM: fallen off the bus and is not responding to commands.",
]


def kinds(records):
    host, driver = HostDigest(Settings()), DriverDigest()
    for record in records:
        host.add(record)
        driver.add(record)
    return [event.kind for event in host.summary().events + driver.summary().found.events]


@pytest.fixture(scope="module")
def live():
    """What each message gives as the kernel hands it over."""
    found = {
        message: kinds(KernelRecord(n, 0, text) for n, text in enumerate(message.split("\n")))
        for message in HOST + DRIVER
    }
    assert [message for message, each in found.items() if not each] == []
    return found


@pytest.mark.parametrize("prefix", KERNEL_HEADERS + WEAK_HEADERS)
def test_every_rules_line_gives_the_same_verdict_under_every_prefix(live, prefix):
    def saved(message):
        return lines.parse(enumerate(lines.tidy(prefix + line) for line in message.split("\n")))

    assert [message for message, expected in live.items() if kinds(saved(message)) != expected] == []


@pytest.mark.parametrize("prefix", ["", "[ 1.000000] ", "gpu001: "])
def test_a_header_in_a_files_name_forges_nothing(tmp_path, prefix):
    forged = (f"{header}{line}" for header in ("[ 1.000000] ", "kernel: ", "<4>") for line in HOST + DRIVER)
    log = (
        f"{prefix}process '/tmp/ {name}' started with executable stack\n"
        for name in forged
        if "\n" not in name
    )
    (tmp_path / "log").write_text("".join(log))
    assert kinds(saved_log.read(str(tmp_path / "log"))) == []
