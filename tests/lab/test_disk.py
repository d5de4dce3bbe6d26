"""The disk check on a real ext4 file system."""

import pytest

from tests.node import markers

pytestmark = pytest.mark.full


@pytest.fixture
def probe(guest, watch):
    guest.run("""modprobe loop
        mke2fs -q -t ext4 -N 64 /run/scratch.img 16M
        mount --mkdir -o loop,errors=remount-ro /run/scratch.img /local""")
    probe = watch("disk", paths=["/local"])
    assert probe()["status"] == "pass"
    yield probe
    guest.run("umount -l /local; rmdir /local; rm /run/scratch.img")


@pytest.mark.parametrize(
    ("reason", "fault", "cure"),
    [
        pytest.param("NO_SPACE", "! cat /dev/zero >/local/fill", "rm /local/fill; sync -f /local", id="full"),
        pytest.param("NO_INODES", "! touch /local/empty{1..64}", "rm /local/empty*", id="no inodes"),
        pytest.param("READ_ONLY", "mount -o remount,ro /local", "mount -o remount,rw /local", id="remounted"),
        pytest.param(
            "READ_ONLY",
            "echo lab >/sys/fs/ext4/$(basename $(findmnt -no source /local))/trigger_fs_error",
            "umount /local; e2fsck -p /run/scratch.img || test $? = 1; mount -o loop /run/scratch.img /local",
            id="file system error",
        ),
        pytest.param(
            "SHUT_DOWN",
            # FS_IOC_SHUTDOWN, which is also how XFS's own tools stage this
            """python3 -c 'import fcntl, os; fcntl.ioctl(os.open("/local", 0), 0x8004587D, bytes([1, 0, 0, 0]))'""",
            "umount /local; mount -o loop /run/scratch.img /local",
            id="shut down",
        ),
    ],
)
def test_a_fault_gets_its_reason_and_passes_once_healed(guest, probe, reason, fault, cure):
    guest.run(fault)
    result = probe()
    assert (result["status"], markers(result)) == ("fail", [f"DISK_UNHEALTHY[{reason}]"])
    guest.run(cure)
    assert probe()["status"] == "pass"
