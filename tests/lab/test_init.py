"""`healthctl init` on a real kernel's drive, RDMA port and NFS mount."""

import pytest

from agent.config.files import parse
from tests.lab.guest import NVME
from tests.node import markers

pytestmark = pytest.mark.full


@pytest.fixture
def drive(guest):
    guest.plug_nvme()
    yield
    guest.plug_nvme()


@pytest.mark.usefixtures("drive")
def test_the_config_passes_and_then_fails_for_each_part_that_goes(guest, guest_agent, nfs):
    nfs.mount("/vast")
    with guest.roce_port():
        done = guest_agent.healthctl("init")
        assert (done.returncode, done.stderr) == (0, "")
        checks = parse(done.stdout)["checks"]
        assert checks["nvme"]["devices"] == [NVME]
        assert checks["rdma"]["ports"] == ["mlx5_0:1"]
        assert checks["vast"]["expected_source_pattern"] == ":/fleet-slurm$"
        assert checks["host"]["expected_cpus"] == int(guest.run("nproc").stdout)

        guest.write("/etc/lab-agent/conf.d/node.toml", done.stdout)
        assert guest_agent.serve().gate("validate") == "ADMIT"
        statuses = {name: result["status"] for name, result in guest_agent.report().items()}
        assert statuses == dict.fromkeys(["host", "nvme", "rdma", "vast"], "pass")

        guest.run("umount /vast")
        assert guest_agent.gate("validate").startswith("DENY VAST_NOT_READY[NOT_MOUNTED]")
        nfs.mount("/vast")
        assert guest_agent.gate("validate") == "ADMIT"
    assert guest_agent.gate("validate").startswith("DENY RDMA_LINK[MISSING]")
    guest.unplug_nvme()
    assert markers(guest_agent.fresh("nvme")) == ["NVME_UNHEALTHY[MISSING]"]


@pytest.fixture
def boot_volume(guest, drive):
    """/efi on an md array on a partition of the drive."""
    guest.run(f"""modprobe raid1
        addpart {NVME} 1 2048 16384
        echo md8 >/sys/module/md_mod/parameters/new_array
        cd /sys/block/md8/md
        echo none >metadata_version; echo raid1 >level; echo 1 >raid_disks
        cat /sys/class/block/nvme?n?p1/dev >new_dev
        cd dev-nvme*; echo 8192 >size; echo 0 >slot; cd ..
        echo 8192 >component_size; echo none >resync_start; echo active >array_state
        mke2fs -q /dev/md8; mount --mkdir -t ext4 /dev/md8 /efi""")
    yield
    guest.run(f"""umount /efi; rmdir /efi
        until echo clear >/sys/block/md8/md/array_state; do sleep 0.2; done
        until delpart {NVME} 1; do sleep 0.2; done
        dd if=/dev/zero of={NVME} bs=1M count=9 conv=fsync""")


@pytest.mark.usefixtures("boot_volume")
def test_init_leaves_out_a_drive_that_the_os_uses_and_outlasts_a_dead_share(guest_agent, nfs):
    with nfs.unreachable(nfs.mount("/vast")):
        done = guest_agent.healthctl("init", "--budget", "5")
    checks = parse(done.stdout)["checks"]
    assert "nvme" not in checks
    assert "the drive at 0000:01:00.0, which holds the operating system" in done.stdout
    assert (done.returncode, checks["vast"]["probe_timeout_seconds"]) == (2, 10)
    assert "VAST_NOT_READY[HUNG]" in done.stderr
