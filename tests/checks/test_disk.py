import errno
import os

import pytest
from msgspec import structs

from checks import Outcome, Paths, ProbeError
from checks.disk import CHECK, GIB, Usage, measure
from checks.readers.mounts import Mount
from checks.testing import Bench
from tests.node import markers

ROOT = Mount(1, 0, "8:1", "/", "ext4", "/dev/sda1", ("rw",), ("rw",))
READ_ONLY = structs.replace(ROOT, options=("ro",), super_options=("ro",))


def judge(bench, **changes):
    usage = structs.replace(Usage("", ROOT, 50 * GIB, 100 * GIB, 500, 1000), **changes)
    return [(f.status, f.reason) for f in bench.judge({"/": Outcome("done", usage)}).findings]


@pytest.mark.parametrize(
    ("changes", "found"),
    [
        ({}, []),
        ({"free": 4 * GIB}, [("warn", "LOW_SPACE")]),
        ({"free": GIB // 2}, [("fail", "NO_SPACE")]),
        ({"free_inodes": 9}, [("fail", "NO_INODES")]),
        ({"free_inodes": 0, "inodes": 0}, []),
        ({"mount": structs.replace(ROOT, super_options=("ro",))}, [("fail", "READ_ONLY")]),
        ({"mount": structs.replace(ROOT, super_options=("rw", "emergency_ro"))}, [("fail", "READ_ONLY")]),
        ({"aborted": True}, [("fail", "READ_ONLY")]),
    ],
)
def test_the_defaults(changes, found):
    assert judge(Bench(CHECK), **changes) == found


def test_a_root_that_is_read_only_by_design_drains_nothing_but_a_remount_does():
    bench = Bench(CHECK)
    assert judge(bench, mount=READ_ONLY) == [("warn", "READ_ONLY")]
    judge(bench)
    assert judge(bench, mount=READ_ONLY) == [("fail", "READ_ONLY")]
    assert judge(Bench(CHECK, paths=["/"]), mount=READ_ONLY) == [("fail", "READ_ONLY")]


def test_real_paths_are_judged_one_by_one(node):
    result = node.check("disk", "--set", f'paths=["{node.root}/", "/no/such"]', "--set", "min_free_gib=1e9")
    assert markers(result) == ["DISK_UNHEALTHY[NO_SPACE]", "DISK_UNHEALTHY[MISSING]"]
    assert [finding["subject"] for finding in result["findings"]] == [str(node.root), "/no/such"]


@pytest.mark.parametrize("name", ["", "file"])
def test_an_ext4_that_refuses_writes_is_found_through_any_path_on_it(node, monkeypatch, name):
    node.write("file", "")
    node.write("sys/fs/ext4/8:1/errors_count", "1\n")
    real_open = os.open

    def aborted(path, flags, *mode):
        if flags & os.O_TMPFILE == os.O_TMPFILE and os.path.isdir(path):
            raise OSError(errno.EROFS, os.strerror(errno.EROFS))
        return real_open(path, flags, *mode)

    monkeypatch.setattr(os, "open", aborted)
    verdict = Bench(CHECK, paths=[str(node.root / name)]).run(Paths(str(node.procfs), str(node.sysfs)))
    assert [finding.reason for finding in verdict.findings] == ["READ_ONLY"]


@pytest.mark.parametrize("number", [errno.EACCES, errno.ENOMEM])
def test_a_path_that_the_probe_could_not_look_at_is_not_missing(monkeypatch, number):
    def refuse(path):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(os, "statvfs", refuse)
    with pytest.raises(ProbeError, match=r"CHECK_ERROR\[NO_RESULT\]"):
        measure(lambda name: None, ("/scratch", "/proc"))


@pytest.mark.parametrize(("fstype", "found"), [("xfs", ["SHUT_DOWN"]), ("ext4", ["SHUT_DOWN"]), ("nfs", [])])
def test_a_file_system_that_has_shut_down_fails_though_statvfs_answers(node, monkeypatch, fstype, found):
    def refuse(*arguments):
        raise OSError(errno.EIO, "Input/output error")

    node.write("proc/self/mountinfo", f"1 0 8:1 / / rw - {fstype} /dev/sda1 rw\n")
    bench = Bench(CHECK, warn_free_percent=0, min_free_percent=0, min_free_inodes_percent=0)
    paths = Paths(str(node.procfs), str(node.sysfs))
    assert bench.run(paths).status == "pass"
    monkeypatch.setattr(os, "getxattr", refuse)
    assert [finding.reason for finding in bench.run(paths).findings] == found
