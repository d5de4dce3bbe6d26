"""Each parser with sound inputs to start from. A target may raise nothing: it suppresses the refusals that its
callers expect, and where a judge reads the result, that must not break either."""

import argparse
import asyncio
import contextlib
import functools
import json
import sqlite3
import tempfile
from pathlib import Path

import msgspec

from agent.burnin import exports
from agent.burnin.merge import merge
from agent.commands import duration
from agent.config import files, load
from agent.errors import UsageError
from agent.events import kernel_log
from agent.fleet import asking, hostlist, targets
from agent.install.doctor import site, slurm, units
from agent.slurm import commands, plan
from agent.snapshots import file as snapshot_file
from agent.snapshots.replay import replay
from agent.state import database
from agent.state.overrides import Overrides
from agent.state.store import Store
from checks import Outcome, command, dcgm, kernel, xid
from checks.contract.judging import plain
from checks.dcgm.probe import Observation, Said
from checks.host.judge import parse_units
from checks.imex import output as imex
from checks.imex.host import command_service
from checks.readers import fio, host, mounts, rdma, saved_log
from checks.readers.nvme import pages
from checks.storage_bench import tools
from checks.testing import Bench
from checks.vast import peers
from checks.xid.digest import DriverDigest
from tests.agent.burnin.test_report import leave, stage
from tests.checks.readers.test_mounts import TABLE
from tests.checks.readers.test_saved_log import KERNEL_HEADERS, STARTS, XID
from tests.checks.ring import Ring
from tests.checks.test_host import MDSTAT
from tests.checks.test_kernel import CASES
from tests.checks.test_xid import ABSENT, LINK
from tests.node import REPOSITORY
from tests.standins import benchmarks
from tests.standins import dcgm as dcgmi
from tests.standins import imex as imex_ctl
from tests.standins import nvme as drive

TARGETS = {}


def target(*seeds):
    def register(function):
        TARGETS[function.__name__] = function, [s.encode() if isinstance(s, str) else s for s in seeds]
        return function

    return register


def text(data):
    return data.decode(errors="replace")


def unbroken(verdict):
    assert not [
        f.detail for f in verdict.findings if f.marker == "CHECK_ERROR[CRASHED]" and "judge" in f.detail
    ]
    return verdict


@contextlib.contextmanager
def as_file(data, name="input"):
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, name)).write_bytes(data)
        yield file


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
    texts = [record.text for _, record in parsed if record]
    unbroken(Ring(Bench(xid.CHECK, named=True), DriverDigest, xid.Observation).log(*texts).judge())
    bench = Bench(kernel.CHECK)
    unbroken(Ring(bench, functools.partial(kernel.HostDigest, bench.settings)).log(*texts).judge())


@target(*STARTS, *(f"{header}{XID}\n" for header in KERNEL_HEADERS))
def saved_logs(data):
    with as_file(data) as file, contextlib.suppress(saved_log.SavedLogError):
        plain(list(saved_log.read(str(file))))


@target(TABLE)
def mount_table(data):
    with contextlib.suppress(mounts.MountTableError):
        mounts.mount_holding(data, "/mnt/a")
        for mount in mounts.visible_mounts(data, lambda *_: True):
            mount.option("addr")


@target("192.0.2.1-192.0.2.9~2001:db8::1%eth0")
def nfs_peers(data):
    with contextlib.suppress(ValueError):
        peers.parse_ranges(text(data))


@target(MDSTAT, "0-3,8", "4: ACTIVE", "2.5 Gb/sec (1X SDR)", "Id=a.service\nActiveState=active\n\nId=b\n")
def host_files(data):
    for parse in (host.parse_mdstat, host.count_cpus, parse_units, rdma.parse_state, rdma.parse_rate):
        plain(parse(text(data)))


@target(drive.identify_page()[:512], drive.smart_page(), drive.self_test_page([drive.entry(result=7)], 1, 50))
def nvme_pages(data):
    for decode, size in (
        (pages.decode_identity, 4096),
        (pages.decode_smart, 512),
        (pages.decode_self_test_log, 564),
    ):
        plain(decode(data.ljust(size, b"\0")[:size]))


@target("READY\n", imex_ctl.listing(3, down=[1]), imex_ctl.json_listing(2), "IMEX_CMD_ENABLED=1\n")
def imex_output(data):
    plain([parse(text(data)) for parse in (imex.parse_state, imex.parse_domain, command_service)])


@target(
    "OK: fine | 'a b'=1,5ms;2;3 c=4%\nmore | d=1e3KB",
    '{"status": "fail", "code": "FAN", "reason": "slow"}\n{"metric": "m", "value": 1, "unit": "s"}',
)
def command_output(data):
    ran = command.Ran(Outcome("done", exit_code=2, stdout=text(data)), False)
    assert unbroken(Bench(command.CHECK, command=["/opt/check_it"]).judge(ran)).status in ("fail", "error")


@target(
    *(
        json.dumps(dcgmi.document(2, major=major, memory={1: dcgmi.outcome("Fail", "bad")}))
        for major in (3, 4)
    )
)
def dcgm_output(data):
    unbroken(Bench(dcgm.CHECK, named=True).judge(Observation(Outcome("done", Said(226, text(data))), 2)))


@target(f"note: x\n{benchmarks.fio_report()}", benchmarks.elbencho_table("WRITE"))
def benchmark_output(data):
    phase = tools.Phase(0, text(data), table=text(data))
    for tool in ("fio", "elbencho"):
        if measured := plain(tools.measurement(tool, "write", phase)):
            assert min(msgspec.structs.astuple(msgspec.convert(measured, tools.Measurement))) >= 0
    plain([fio.parse(phase.stdout), tools.complaint(phase)])


@target(
    "NodeName=n1\n   State=IDLE+DRAIN* ThreadsPerCore=1\n   Reason=hc: A[B]: c [root@1700000000]\n",
    "n1|1700000000|hc: A[B]: c\nn2|Unknown|none\n",
    "Prolog[0]               = /etc/a\nHealthCheckInterval = 300 sec\n",
    "Id=a.service\nEnvironment=A=1\nexport B='2 3'\n",
)
def slurm_and_systemd(data):
    with contextlib.suppress(commands.SlurmError):
        plan.marker_in(commands.parse_node(text(data)).reason)
    for parse in (commands.parse_fleet, slurm.parse_config, units.parse, site.parse_environment):
        parse(text(data))


@target("gpu[001-012,20],r[1-2]n[01,03]:19400 [::1]:9", "1h30.5m")
def arguments(data):
    with contextlib.suppress(argparse.ArgumentTypeError):
        assert duration(text(data)) > 0
    # The longest list that is allowed takes longer than a fuzzer will wait.
    most, hostlist.MAX_HOSTS = hostlist.MAX_HOSTS, 200
    try:
        names = [found.name for found in targets.from_hostlist(text(data), 1)]
        assert sorted(hostlist.expand(hostlist.compress(names))) == sorted(names)
    except UsageError:
        pass
    finally:
        hostlist.MAX_HOSTS = most


@target(
    '[agent]\nlisten = "[::]:1"\npreset = "h100"\n[gates.g]\nchecks = ["xid"]\nrun = []\n[slurm]\nnode = "n"\n',
    '[agent]\nautodetect = false\n[checks.v]\ntype = "vast"\npath = "/v/"\nexpected_source_pattern = ":/a{2}$"\n',
    "[agent]\nautodetect = false\n[[checks.kernel.patterns]]\nreason = 'R'\npattern = '(?P<subject>x)'\n",
    '[agent]\nautodetect = false\n[checks.c]\ntype = "command"\ncommand = ["/a"]\nexit_codes = { 1 = "fail" }\n',
    '[agent]\nautodetect = false\n[checks.xid]\nseverity = { 79 = "warn" }\n[paths]\nsocket = "/run/a"\n',
)
def config(data):
    with as_file(data) as file, contextlib.suppress(files.ConfigError):
        files.locate(str(file))
        load.load(str(file))


def _one_check_each():
    whole = json.loads((REPOSITORY / "examples/snapshots/gb300-failing.json").read_text())
    del whole["sha256"]
    for check in whole["checks"]:
        name = check["result"]["name"]
        table = {"agent": {"autodetect": False}, "checks": {name: whole["config"]["checks"].get(name, {})}}
        yield json.dumps(whole | {"checks": [check], "history": [], "config": table}, separators=",:")


@target(*_one_check_each())
def snapshots(data):
    with contextlib.suppress(UsageError):
        taken = snapshot_file.parse(data)
        plain(replay("-", taken, load.build([("-", taken.config)]), only=[], as_recorded=[]))


def _burn_in_result():
    with tempfile.TemporaryDirectory() as root:
        return (
            leave(Path(root), "n1", stage("nvme_fio", 1e9, 2e9, fails="bad")) / "burnin.json"
        ).read_bytes()


@target(_burn_in_result(), '{"schema": 1, "node": "n", "status": "pass", "checks": [], "gates": {}}')
def reports(data):
    asking.parse(data)
    with as_file(data, "burnin.json") as file:
        table = merge([str(file.parent)], [], 0.1)
    exports.as_html(table), exports.as_csv(table)


def _state_file():
    with tempfile.TemporaryDirectory() as folder:
        with contextlib.closing(sqlite3.connect(f"{folder}/{database.FILE}")) as small:
            small.executescript("PRAGMA page_size = 512; VACUUM")
        with contextlib.closing(database.connect(folder, create=True)) as connection:
            database.write(connection, {"overrides": b"{}"}, [database.Event(4e9, "status", "xid")])
        return Path(folder, database.FILE).read_bytes()


@target(_state_file())
def state_file(data):
    with as_file(data, database.FILE) as file:
        store = Store(str(file.parent))
        Overrides.load(store)
        plain(asyncio.run(store.history(database.Query())))
