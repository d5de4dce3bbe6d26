import pytest

from tests.node import eventually

pytestmark = pytest.mark.full


@pytest.fixture
def mirror(guest):
    """The RAID 1 array md9, assembled through sysfs, with a file system on /mnt/mirror."""
    guest.run("""modprobe -a loop raid1
        echo md9 >/sys/module/md_mod/parameters/new_array
        cd /sys/block/md9/md
        echo none >metadata_version; echo raid1 >level; echo 2 >raid_disks
        for slot in 0 1; do
          truncate -s 16M /run/member$slot
          losetup /dev/loop$((slot + 6)) /run/member$slot
          echo 7:$((slot + 6)) >new_dev
          echo $slot >dev-loop$((slot + 6))/slot
        done
        echo 16384 >component_size; echo none >resync_start; echo active >array_state
        mke2fs -q /dev/md9; mkdir -p /mnt/mirror; mount -t ext4 /dev/md9 /mnt/mirror""")
    yield
    guest.run("""fsfreeze -u /mnt/mirror || true
        until umount /mnt/mirror; do sleep 0.2; done
        echo clear >/sys/block/md9/md/array_state
        losetup -d /dev/loop6 /dev/loop7; rm /run/member?""")


@pytest.mark.usefixtures("mirror")
def test_a_real_host_passes_and_its_faults_show(guest, guest_agent):
    guest.run("systemd-run --unit lab-needed sleep infinity")
    guest_agent.configure("""[checks.host]
        interval_seconds = 2
        expected_cpus = 1
        min_memory_gib = 1
        mounts = [{ path = "/mnt/mirror", fstype = "ext4" }]
        units = ["systemd-journald", "lab-needed"]
        modules = ["raid1"]
        kernel_version = "6.*"
        users = ["nobody"]
        clock_sync = true
        max_blocked_seconds = 3""")
    guest_agent.serve()

    def found():
        return {f["reason"]: f["detail"] for f in guest_agent.report()["host"]["findings"]}

    # The guest has no time source.
    eventually(lambda: found().keys() == {"CLOCK_UNSYNCED"}, 60)
    assert guest_agent.gate() == "ADMIT"

    guest.run("""systemctl stop lab-needed
        echo faulty >/sys/block/md9/md/dev-loop7/state
        fsfreeze -f /mnt/mirror; touch /mnt/mirror/file &""")
    eventually(lambda: found().keys() >= {"UNIT_INACTIVE", "RAID_DEGRADED", "BLOCKED_PROCESSES"}, 60)
    assert "1 of 2 members work" in found()["RAID_DEGRADED"]
    assert "touch (pid" in found()["BLOCKED_PROCESSES"]

    guest.run("fsfreeze -u /mnt/mirror; until mount -o remount,ro /mnt/mirror; do sleep 0.2; done")
    eventually(lambda: "READ_ONLY" in found() and "BLOCKED_PROCESSES" not in found(), 60)


def test_a_real_bond_is_judged_by_its_members_its_mtu_and_its_past(guest, guest_agent):
    def reasons(settings=""):
        guest_agent.configure(f"[checks.host]\n{settings}")
        guest_agent.reload()
        return [finding["reason"] for finding in guest_agent.fresh("host")["findings"]]

    guest.run("""modprobe bonding max_bonds=0; modprobe dummy
        ip link add bond9 mtu 9000 type bond mode active-backup miimon 100
        for link in left right; do ip link add $link type dummy; ip link set $link master bond9; done
        ip link set bond9 up""")
    try:
        guest_agent.configure("[checks.host]")
        guest_agent.serve()
        eventually(lambda: reasons('interfaces = [{ name = "bond9", mtu = 9000 }]') == [])
        guest.run("ip link set left down")
        wrong = 'interfaces = [{ name = "bond9", mtu = 1500 }]'
        eventually(lambda: reasons(wrong) == ["INTERFACE_MTU", "BOND_DEGRADED"])
        guest.run("ip link set right down")
        eventually(lambda: reasons() == ["INTERFACE_LOST"])
    finally:
        guest.run("for link in left right bond9; do ip link delete $link; done")
