"""The vast check against the kernel's NFS client and server: each fault is real, and then healed."""

import json

import pytest

from tests.node import eventually

both_versions = pytest.mark.parametrize("version", ["3", pytest.param("4.1", marks=pytest.mark.full)])
SETTINGS = {"path": "/vast", "expected_source_pattern": ":/fleet-slurm$", "probe_subdir": "open"}

# Fault: the reason, a word of the detail, the command that breaks it and the one that heals it.
FAULTS = {
    "unmounted": (
        "NOT_MOUNTED",
        "/vast",
        "mount --mkdir --bind /vast /run/aside; umount /vast",
        "mount --bind /run/aside /vast; umount /run/aside",
    ),
    "covered by a local file system": (
        "WRONG_FILESYSTEM",
        "tmpfs",
        "mount -t tmpfs none /vast",
        "umount /vast",
    ),
    "another export": (
        "WRONG_FILESYSTEM",
        ":/fleet-slurm/open",
        "mount -t nfs -o vers={version},nolock,nosharecache {address}:/fleet-slurm/open /vast",
        "umount /vast",
    ),
    "a local file system over the probe's folder": (
        "WRONG_FILESYSTEM",
        "/vast/open",
        "mount -t tmpfs none /vast/open",
        "umount /vast/open",
    ),
    "a required path linked to the local disk": (
        "WRONG_FILESYSTEM",
        "/vast/open/data",
        "ln -s /tmp /vast/open/data",
        "rm /vast/open/data",
    ),
    "no permission": (
        "NOT_USABLE",
        "Permission denied",
        "chmod 755 /fleet-slurm/open",
        "chmod 777 /fleet-slurm/open; echo 2 >/proc/sys/vm/drop_caches",
    ),
    "mounted read-only": (
        "NOT_USABLE",
        "read-only",
        "mount -o remount,bind,ro /vast",
        "mount -o remount,bind,rw /vast",
    ),
    "exported read-only": (
        "NOT_USABLE",
        "Read-only",
        "exportfs -o ro,fsid=7,no_subtree_check 127.0.0.0/8:/fleet-slurm",
        "exportfs -o rw,fsid=7,no_subtree_check 127.0.0.0/8:/fleet-slurm",
    ),
    "unexported": (
        "NOT_USABLE",
        "/vast",
        "exportfs -ua",
        "exportfs -o rw,fsid=7,no_subtree_check 127.0.0.0/8:/fleet-slurm",
    ),
    "full": ("NO_SPACE", "No space", "fallocate -l 32M /fleet-slurm/fill", "rm /fleet-slurm/fill"),
}


def reasons(result):
    return [finding["reason"] for finding in result["findings"]]


def assert_fails(result, reason, detail=""):
    assert (result["status"], reasons(result)[:1]) == ("fail", [reason]), result
    assert detail in result["findings"][0]["detail"]


def assert_passes(result):
    assert (result["status"], result["findings"]) == ("pass", []), result


def recovers(probe):
    """TCP's back-off decides when."""
    assert_passes(eventually(lambda: (result := probe())["status"] == "pass" and result, 120))


def files_in(guest, folder="open"):
    return guest.run(f"ls -A /fleet-slurm/{folder}").stdout.split()


@both_versions
def test_each_fault_gets_its_reason_and_passes_once_healed(guest, nfs, watch, version):
    address = nfs.mount(version=version)
    probe = watch("vast", **SETTINGS, require_paths_on_mount=["/vast/open/data/not/yet/made"])
    assert_passes(probe())
    for name, (reason, detail, fault, cure) in FAULTS.items():
        print(name)
        guest.run(fault.format(version=version, address=address))
        assert_fails(result := probe(), reason, detail)
        if reason == "NOT_USABLE":
            assert result["findings"][0]["scope"] == ("node" if name == "mounted read-only" else "shared")
        guest.run(cure)
        assert_passes(probe())
    assert files_in(guest) == []


@pytest.mark.full
def test_free_space_below_the_floor(guest, nfs, watch):
    nfs.mount()
    probe = watch("vast", **SETTINGS, min_free_gib=16 / 1024)
    guest.run("fallocate -l 20M /fleet-slurm/fill")
    assert_fails(probe(), "NO_SPACE")
    guest.run("rm /fleet-slurm/fill")
    assert_passes(probe())


@both_versions
def test_a_silent_server_is_hung_though_stat_still_answers_from_the_cache(guest, nfs, watch, version):
    address = nfs.mount(version=version)
    probe = watch("vast", **SETTINGS, probe_timeout_seconds=3)
    recovers(probe)
    with nfs.unreachable(address):
        guest.run("stat /vast", timeout=20)
        assert_fails(probe(), "HUNG")
    recovers(probe)


@pytest.mark.full
@both_versions
def test_connections_that_cannot_be_made_again_are_a_degraded_transport(guest, nfs, watch, version):
    address = nfs.mount(version=version)
    probe = watch("vast", **SETTINGS, probe_timeout_seconds=4)
    with nfs.unreachable(address):
        guest.run(f"ss --kill -t dst {address}:2049")
        assert_fails(probe(), "TRANSPORT_DEGRADED", "SYN-SENT")
    recovers(probe)


@pytest.mark.full
@both_versions
def test_a_write_that_hangs_leaves_a_file_which_the_next_good_probe_removes(guest, nfs, watch, version):
    address = nfs.mount(version=version)
    guest.run("touch /fleet-slurm/open/theirs")
    probe = watch("vast", **SETTINGS, probe_timeout_seconds=3)
    recovers(probe)
    with nfs.unreachable(address, "meta length gt 1500 drop"):  # An MTU black hole.
        assert_fails(probe(), "HUNG")
        assert len(files_in(guest)) == 2
    recovers(probe)
    # Until the old write has ended, the client keeps the deleted file under a .nfs name.
    eventually(lambda: files_in(guest) == ["theirs"], 90)


@pytest.mark.full
@both_versions
def test_a_mount_whose_idle_connections_were_closed_passes(guest, nfs, watch, version):
    address = nfs.mount(version=version)
    probe = watch("vast", **SETTINGS)
    assert_passes(probe())
    # What the client does after five idle minutes.
    assert "ESTAB" in guest.run(f"ss --kill -t dst {address}:2049").stdout
    assert_passes(probe())


@pytest.mark.full
def test_an_idle_automount_passes_and_one_that_cannot_mount_does_not(guest, nfs, watch):
    address = nfs.mount()
    guest.run("umount /vast")
    guest.write("/run/systemd/system/vast.automount", "[Automount]\nWhere=/vast\n")
    guest.write(
        "/run/systemd/system/vast.mount",
        "[Unit]\nStartLimitIntervalSec=0\n"
        f"[Mount]\nWhat={address}:/fleet-slurm\nWhere=/vast\nType=nfs\nOptions=vers=3,nolock,retry=0\n",
    )
    try:
        guest.run("systemctl daemon-reload; systemctl start vast.automount")
        probe = watch("vast", **SETTINGS)
        assert_passes(probe())
        guest.run("systemctl stop vast.mount")  # As its idle timeout would.
        assert watch.agent.gate() == "ADMIT"
        assert_passes(probe())
        guest.run("exportfs -ua; systemctl stop vast.mount")
        assert_fails(probe(), "NOT_MOUNTED")
        nfs.publish()
        assert_passes(probe())
    finally:
        guest.run("systemctl stop vast.automount vast.mount; rm /run/systemd/system/vast.*mount")


@pytest.mark.full
def test_only_the_top_of_stacked_mounts_counts(guest, nfs, watch):
    guest.run("mount --mkdir -t tmpfs -o ro none /vast")
    nfs.mount()
    assert_passes(watch("vast", **SETTINGS)())


@pytest.mark.full
@both_versions
def test_squashed_root_passes_in_a_sticky_folder(guest, nfs, watch, version):
    guest.run("chmod 1777 /fleet-slurm/open; test $(cat /proc/sys/fs/protected_regular) = 2")
    nfs.mount(version=version)
    assert_passes(watch("vast", **SETTINGS)())
    assert files_in(guest) == []


@pytest.mark.full
def test_the_write_is_tried_as_the_probe_user(guest, nfs, watch):
    nfs.publish("rw,no_root_squash")
    guest.run("install -d -m 700 -o daemon /fleet-slurm/home")
    nfs.mount()
    assert_passes(watch("vast", probe_subdir="home", probe_user="daemon")())
    assert_fails(watch("vast", probe_subdir="home", probe_user="bin")(), "NOT_USABLE", "Permission denied")


@pytest.mark.full
def test_without_a_probe_folder_nothing_is_written_and_read_only_still_fails(guest, nfs, watch):
    nfs.publish("ro")
    nfs.mount()
    probe = watch("vast")
    result = probe()
    assert result["status"] == "pass"
    assert "not tested" in json.dumps(result)
    guest.run("mount -o remount,bind,ro /vast")
    assert_fails(probe(), "NOT_USABLE", "read-only")


@pytest.mark.full
def test_a_mount_replaced_during_the_check_is_not_vouched_for(guest, nfs, watch):
    address = nfs.mount()
    watch("disk")  # The agent must keep off the mount.
    with nfs.unreachable(address):
        guest.run(
            f"{watch.agent.command} check vast --local --json >/run/result.json & echo $! >/run/check.pid"
        )
        guest.run("until grep -qs rpc_wait /proc/*/wchan; do sleep 0.1; done")
        guest.run("umount -cil /vast")
        nfs.mount()
    guest.run("while kill -0 $(cat /run/check.pid); do sleep 0.2; done")
    assert_fails(json.loads(guest.read("/run/result.json"))["checks"][0], "WRONG_FILESYSTEM", "replaced")


def test_an_unmount_closes_the_gate_for_the_very_next_request(guest, nfs, watch):
    nfs.mount()
    assert_passes(watch("vast", **SETTINGS, interval_seconds=90)())
    gate = f"curl -s --unix-socket {watch.agent.socket} http://localhost/gate/prolog"
    replies = guest.run(f"{gate}; umount /vast; {gate}").stdout.splitlines()
    assert [reply.partition(":")[0] for reply in replies] == ["ADMIT", "DENY VAST_NOT_READY[NOT_MOUNTED]"]
    nfs.mount()
    assert watch.agent.gate() == "ADMIT"
