import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from checks import Outcome, vast
from checks.readers.mounts import mount_holding
from checks.storage_bench import CHECK, Observation, Settings, complete
from checks.storage_bench.load import Load
from checks.storage_bench.tools import Phase, measurement
from checks.testing import Bench
from checks.vast.settings import Settings as MountSettings
from checks.vast.visit import Visit
from tests.node import HEALTHCTL, eventually, markers
from tests.share import OPTIONS, Share
from tests.standins.benchmarks import Tool, elbencho_table, fio_report

MOUNT = mount_holding(f"40 1 0:60 / /vast rw - nfs server:/fleet {OPTIONS}\n".encode(), "/vast")
READY = vast.Observation(Visit("/vast", MOUNT, free=1 << 40, size=1 << 41), Outcome("done"))
HUNG = vast.Observation(Visit("/vast", MOUNT), Outcome("timeout", steps=[("statvfs", 10)]), 10)
FLOORS = {"data_dir": "/vast/bench", "min_write_mb_per_second": 1000, "min_read_mb_per_second": 2000}


def by_fio(*phases):
    return Outcome("done", Load("fio", dict(zip(["write", "read"], phases, strict=False))))


def at(mb_per_second, **more):
    return Phase(0, fio_report(mb_per_second, **more))


@pytest.mark.parametrize(
    ("mount", "load", "status", "reasons"),
    [
        (READY, by_fio(at(1000), at(2000)), "pass", []),
        (READY, by_fio(at(999), at(1999)), "fail", ["SLOW_WRITE", "SLOW_READ"]),
        (READY, by_fio(Phase(1, stderr="fio: io_u error: Input/output error")), "fail", ["IO_ERROR"]),
        (READY, by_fio(Phase(1, stderr="fio: io_u error: Disk quota exceeded")), "error", ["NO_RESULT"]),
        (READY, by_fio(at(9000), at(9000, moved=4096)), "error", ["NO_RESULT"]),
        (READY, Outcome("timeout"), "error", ["TIMEOUT"]),
        (READY, Outcome("timeout", by_fio(at(999)).value), "fail", ["SLOW_WRITE", "TIMEOUT"]),
        (HUNG, Outcome("timeout"), "fail", ["HUNG"]),
    ],
)
def test_verdicts(mount, load, status, reasons):
    verdict = Bench(CHECK, **FLOORS).judge(Observation(mount, load))
    assert (verdict.status, [finding.reason for finding in verdict.findings]) == (status, reasons)


def test_rating_the_mounts_fault_lower_does_not_turn_no_measurement_into_a_pass():
    bench = Bench(CHECK, **FLOORS)
    bench.severity = {"HUNG": "pass"}
    assert bench.judge(Observation(HUNG)).status == "error"


@pytest.mark.parametrize(
    ("data_dir", "path"), [("/vast/a", "/vast"), ("/vast/in/a", "/vast/in"), ("/vaster", "/first")]
)
def test_it_takes_the_check_of_the_innermost_mount(data_dir, path):
    others = {name: MountSettings(name) for name in ("/first", "/vast/in", "/vast")}
    assert complete(Settings(data_dir), others).mount.path == path


@given(st.integers(0, 200), st.integers(0, 20), st.text(',"\n\r\0-1W', max_size=5))
def test_elbenchos_table_gives_the_slowest_threads_rate_and_damage_never_raises(at, cut, filler):
    table = elbencho_table("WRITE", 2000)
    assert measurement("elbencho", "write", Phase(0, table=table)).bytes_per_second == 2000 << 20
    assert measurement("elbencho", "read", Phase(0, table=table)) is None
    measurement("elbencho", "write", Phase(0, table=table[:at] + filler + table[at + cut :]))


def configure(node, share, data_dir, more=""):
    node.configure(
        f'{share.table}[checks.storage_bench]\ndata_dir = "{data_dir}"\nthreads = 2\nfile_mib = 4\n{more}'
    )


def test_it_prefers_elbencho_and_leaves_no_file(node):
    share, fio, elbencho = Share(node), Tool(node, "fio"), Tool(node, "elbencho")
    configure(node, share, share.path / "new/bench")
    result = node.check("storage_bench")
    assert (result["status"], "by elbencho: write 2097 MB/s" in result["summary"]) == ("pass", True), result
    assert ([call[:2] for call in elbencho.calls()], fio.calls()) == (
        [["--write", "--direct"], ["--read", "--direct"]],
        [],
    )
    assert sum(file.startswith(f"{share.path}/new/bench/") for file in elbencho.files()) == 4
    assert list((share.path / "new/bench").iterdir()) == []
    assert all("--resfile /dev/null --jsonfile=/dev/null" in " ".join(call) for call in elbencho.calls())


def test_an_elbencho_that_has_no_json_results_still_runs(node):
    share, elbencho = Share(node), Tool(node, "elbencho")
    answer = elbencho.program.with_suffix(".answer")
    refusal = (
        """case $* in *--jsonfile*) echo "unrecognised option '--jsonfile=/dev/null'" >&2; exit 1 ;; esac\n"""
    )
    answer.write_text(refusal + answer.read_text())
    configure(node, share, share.path / "bench")
    assert node.check("storage_bench")["status"] == "pass"


@pytest.mark.parametrize("fault", ["NOT_MOUNTED", "WRONG_FILESYSTEM", "elsewhere"])
def test_it_fails_with_the_mounts_own_marker_rather_than_measure_the_wrong_disk(node, fault):
    share, fio = Share(node, 'expected_source_pattern = ":/fleet$"'), Tool(node, "fio")
    configure(node, share, share.path / "bench", 'tool = "fio"')
    if fault == "NOT_MOUNTED":
        share.unmount()
    elif fault == "WRONG_FILESYSTEM":
        share.mount("server:/other")
    else:
        (share.path / "bench").symlink_to("/proc/sys")
    expected = f"VAST_NOT_READY[{fault.replace('elsewhere', 'WRONG_FILESYSTEM')}]"
    assert (markers(node.check("storage_bench")), fio.calls()) == ([expected], [])


def test_a_killed_run_leaves_no_file_on_the_share(node):
    share, fio = Share(node), Tool(node, "fio")
    configure(node, share, share.path, 'tool = "fio"')
    fio.hold()
    with subprocess.Popen([HEALTHCTL, "check", "storage_bench"], env=node.env) as run:
        eventually(fio.files)
        run.kill()
    assert list(share.path.iterdir()) == []
