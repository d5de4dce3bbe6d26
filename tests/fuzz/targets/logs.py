"""The kernel's log, live and saved."""

import contextlib
import functools
import gzip

from agent.engine.watchers import kernel_log
from checks import kernel, xid
from checks.contract.judging import plain
from checks.readers import saved_log
from checks.testing import Bench
from checks.xid.digest import DriverDigest
from tests.checks.readers.test_saved_log import KERNEL_HEADERS, STARTS, XID
from tests.checks.ring import Ring
from tests.checks.test_kernel import CASES
from tests.checks.test_xid import ABSENT, LINK
from tests.fuzz.targets.registry import as_file, target, text, unbroken


@target(
    f"3,7,1000,-;{XID}\n SUBSYSTEM=pci\n",
    "4,1,5,c;NVRM: GPU at PCI:0000:2a:00: GPU-5ca1ab1e-0000-4000-8000-000000000001\\x0a",
    f"3,7,1,-;NVRM: Xid (PCI:0000:2a:00): 145, RLW_REMAP Nonfatal {LINK}",
    "3,7,1,-;NVRM: Xid (PCI:0000:2a:00): 154, GPU recovery action changed from 0x0 (None) to 0x1 (Reset)",
    "3,7,1,-;nvidia-nvswitch2: SXid (PCI:0000:c1:00.0): 20034, Fatal, Link 30 LTSSM Fault Up",
    "".join(f"3,{number},1,-;{line}\n" for number, line in enumerate(ABSENT)),
    *(f"3,7,1,-;{case[1]}" for case in CASES),
)
def kernel_records(data):
    parsed = filter(None, map(kernel_log.parse, data.split(b"\n")))
    texts = [record.text for record, _ in parsed]
    unbroken(Ring(Bench(xid.CHECK, named=True), DriverDigest, xid.Observation).log(*texts).judge())
    sceptic = Ring(Bench(xid.CHECK, accept_injected=True), DriverDigest, xid.Observation)
    unbroken(sceptic.log(*texts, injected=True).judge())
    bench = Bench(kernel.CHECK)
    unbroken(Ring(bench, functools.partial(kernel.HostDigest, bench.settings)).log(*texts).judge())


@target(*STARTS, *(f"{header}{XID}\n" for header in KERNEL_HEADERS))
def saved_logs(data):
    with as_file(data) as file, contextlib.suppress(saved_log.SavedLogError):
        plain(list(saved_log.read(str(file))))


_RESAVED = (
    lambda log: log.encode("utf-8-sig"),
    lambda log: log.replace("\n", "\r\n").encode("utf-16"),
    lambda log: gzip.compress(log.encode()),
)


def _records_in(data):
    with as_file(data) as file:
        return list(saved_log.read(str(file)))


@target(*(f"{header}{XID}" for header in KERNEL_HEADERS))
def resaved_logs(data):
    """However a log is saved, and whatever is on the line before, it has the same records and keeps its Xid."""
    noise = "".join(filter(str.isprintable, text(data)))
    log = f"[    0.000000] Linux version 6.8.0\n{noise}\n[   12.500000] {XID}\n"
    clean = _records_in(log.encode())
    assert clean[-1] == (3, 12.5, XID)
    for save in _RESAVED:
        assert _records_in(save(log)) == clean
