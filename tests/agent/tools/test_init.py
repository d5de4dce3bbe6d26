import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent.config import files
from agent.config.schema import AgentTable
from agent.engine.configuration import build
from agent.engine.results import Result
from agent.tools.init import draft, trial
from agent.tools.init.inventory import Inventory, Machine, read_machine
from checks import Paths
from checks.readers.mounts import Mount
from checks.vast.settings import Settings as MountSettings
from checks.vast.settings import identify
from tests.checks.gpu_readings import at, gpu, links
from tests.node import markers
from tests.share import OPTIONS, Share
from tests.standins.imex import install_imex
from tests.standins.nvme import Drive, install_drives
from tests.standins.nvml import DRIVER, DRIVER_NOT_LOADED, install_gpus
from tests.standins.rdma import Port, install_ports
from tests.standins.system import grace_memory


def mounts(node, *rows):
    """Each row is `point fstype source`, and may end in a device number and options. The first is the root."""
    lines, points = [], {}
    for number, row in enumerate(rows, 1):
        point, fstype, source, *more = row.split()
        device, options = [*more, *[f"0:{number}", "rw"][len(more) :]]
        parent = max((p for p in points if f"{point}/".startswith(p.rstrip("/") + "/")), key=len, default="")
        lines.append(
            f"{number} {points.get(parent, 0)} {device} / {point} rw - {fstype} {source} {options}\n"
        )
        points[point] = number
    node.write("proc/self/mountinfo", "".join(lines))


def host(node, cpus=144, gib=960):
    node.write("sys/devices/system/cpu/online", f"0-{cpus - 1}\n")
    node.write("proc/meminfo", f"MemTotal:       {gib << 20} kB\n")


def machine(node):
    return read_machine(lambda name: None, Paths(str(node.procfs), str(node.sysfs), "", str(node.devfs)))


def drafted(found):
    text = "\n".join(map(str, draft.tables(Inventory(found, {}, {}))))
    return text, files.parse(text)["checks"]


@pytest.mark.slow
def test_the_config_passes_on_the_node_and_fails_on_one_that_lacks_a_part(node):
    gpus, drives, ports, share = (
        install_gpus(node, "gb300"),
        install_drives(node, 3),
        install_ports(node, 3),
        Share(node),
    )
    install_imex(node)
    node.write("dev/nvidia-caps-imex-channels/channel0", "")
    host(node)
    ports[2].down()
    Port(node, "mlx5_8", "0000:70:00.0", board="B", rate="200 Gb/sec (4X HDR)")
    node.write(Port(node, "mlx5_9", "0000:71:00.0").pci / "vpd", "SMDL=SW_MNG")
    root = "/ ext4 /dev/nvme0n1p2"
    mounts(node, root, f"{share.path} nfs server:/fleet.a 0:60 {OPTIONS}")

    done = node.healthctl("init")
    assert (done.returncode, done.stderr) == (0, "")
    checks = files.parse(done.stdout)["checks"]
    [nfs] = [name for name in checks if name.startswith("nfs_")]
    assert checks["gpu"] == {"expected_count": 4}
    assert checks["nvlink"] == {"expected_links": 18}
    assert checks["all_reduce"] == {"transport": "mnnvl"}
    assert checks["nvme"]["devices"] == [drives[1].by_path, drives[2].by_path]
    assert [
        (checks[name]["ports"], checks[name]["expected_rate_gbps"]) for name in ("rdma", "rdma_200g")
    ] == [
        (["mlx5_0:1", "mlx5_1:1"], 400),
        (["mlx5_8:1"], 200),
    ]
    assert checks[nfs]["expected_source_pattern"] == r":/fleet\.a$"
    assert "Left out, with no link: mlx5_2:1." in done.stdout
    assert not node.state_dir.exists()

    node.write(node.config, done.stdout)
    assert node.healthctl("check").returncode == 0

    gpus.remove(3)
    gpus.set_all(links="1" * 17 + "0")
    drives[2].unplug()
    ports[1].set(rate="200 Gb/sec (2X NDR)")
    mounts(node, root, f"{share.path} nfs server:/fleet-a 0:60 {OPTIONS}")
    host(node, cpus=72, gib=930)
    report = json.loads(node.healthctl("check", "--json").stdout)
    assert {c["name"]: set(markers(c)) for c in report["checks"] if c["status"] != "pass"} == {
        "gpu": {"GPU_UNHEALTHY[MISSING]"},
        "nvlink": {"NVLINK_DEGRADED[LINK_DOWN]"},
        "nvme": {"NVME_UNHEALTHY[MISSING]"},
        "rdma": {"RDMA_LINK[SLOW]"},
        nfs: {"VAST_NOT_READY[WRONG_FILESYSTEM]"},
        "host": {"HOST_UNHEALTHY[CPU_COUNT]", "HOST_UNHEALTHY[MEMORY_SIZE]"},
    }


@pytest.mark.parametrize(
    ("count", "channel", "why"), [(1, True, "One GPU sends nothing"), (4, False, "no transport is set")]
)
def test_no_transport_is_set_where_multi_node_nvlink_cannot_be_tested(node, count, channel, why):
    install_gpus(node, "gb300", count=count)
    install_imex(node)
    if channel:
        node.write("dev/nvidia-caps-imex-channels/channel0", "")
    text = node.healthctl("init").stdout
    assert ("all_reduce" in files.parse(text)["checks"], why in text) == (False, True)


def test_neither_a_cards_planes_nor_the_gpus_memory_is_asked_for(node):
    Port(node, "mlx5_0", "0000:0b:00.0", rate="800 Gb/sec (4X XDR)").add_planes("smi0")
    host(node)
    grace_memory(node)
    checks = files.parse(node.healthctl("init").stdout)["checks"]
    assert [table["ports"] for name, table in checks.items() if name.startswith("rdma")] == [["mlx5_0:1"]]
    assert checks["host"]["min_memory_gib"] == 936


@pytest.mark.parametrize(
    ("counts", "linked_to", "expected"),
    [
        ((4, 4, 5, 5), "gpu", {}),
        ((4, 4, 4, 4), "gpu", {"expected_links": 4}),
        ((4, 4, 5, 5), "switch", {"expected_links": 5}),
    ],
)
def test_a_link_count_is_not_set_where_direct_links_differ_by_design(node, counts, linked_to, expected):
    host(node)
    mounts(node, "/ ext4 /dev/sda1")
    gpus = {
        at(number): gpu(number, links=links(*range(count, 18)), fabric=None, linked_to=linked_to)
        for number, count in enumerate(counts)
    }
    text = "\n".join(map(str, draft.tables(Inventory(machine(node), gpus, {}))))
    assert files.parse(text)["checks"]["nvlink"] == expected


@pytest.mark.slow
def test_a_sick_node_is_not_taken_for_the_standard(node):
    gpus = install_gpus(node, "h100", count=2)
    gpus.set(0, links="1" * 16 + "00")
    done = node.healthctl("init")
    assert files.parse(done.stdout)["checks"]["nvlink"] == {"expected_links": 18}
    assert done.returncode == 2
    assert "LINK_DOWN" in done.stderr
    assert "It did NOT pass" in done.stdout

    gpus.fail(DRIVER, "Init", DRIVER_NOT_LOADED)
    done = node.healthctl("init")
    assert (done.returncode, files.parse(done.stdout)["checks"]["gpu"]) == (2, {"expected_count": 2})


def test_a_hung_drive_holds_up_neither_init_nor_its_timeouts(node):
    install_drives(node, 1)[0].hang("smart")
    done = node.healthctl("init", "--budget", "2")
    assert "NVME_UNHEALTHY[HUNG]" in done.stderr or "TIMEOUT" in done.stderr
    assert files.parse(done.stdout)["checks"]["nvme"]["probe_timeout_seconds"] == 8


def stack(node, device, *slaves, number=None):
    for slave in slaves:
        node.write(f"sys/class/block/{device}/slaves/{slave}", "")
    if number:
        node.write(f"sys/class/block/{device}/dev", number)
        (node.sysfs / "dev/block").mkdir(parents=True, exist_ok=True)
        (node.sysfs / "dev/block" / number).symlink_to(f"../../class/block/{device}")


@pytest.mark.parametrize(
    ("rows", "roles"),
    [
        (["/ ext4 /dev/root 259:2"], "os data data data"),
        (["/ xfs /dev/mapper/vg-root 253:0"], "os os data data"),
        (["/ ext4 /dev/md0p1"], "os os data data"),
        (["/ btrfs /dev/nvme1n1p2"], "data os os data"),
        (["/ ext4 /dev/sda1", "/boot/efi vfat /dev/nvme3n1p1"], "data data data os"),
        (["/ nfs server:/image"], "data data data data"),
        (["/ zfs rpool/root"], "maybe_os data data data"),
        (["/ overlay overlay"], "maybe_os data data data"),
        (["/ ext4 /dev/mapper/unknown"], "maybe_os data data data"),
    ],
)
def test_the_os_drive_is_never_a_data_drive(node, rows, roles):
    for index in range(4):
        Drive(node, index)
    stack(node, "nvme0n1p2", number="259:2")
    stack(node, "md0", "nvme0n1p2", "nvme1n1p2")
    stack(node, "dm-0", "md0", number="253:0")
    for member in ("nvme1n1p2", "nvme2n1"):
        node.write(f"sys/fs/btrfs/5eed/devices/{member}", "")
    mounts(node, *rows)
    assert " ".join(drive.role for drive in machine(node).drives) == roles


def test_only_lasting_mounts_are_asked_for(node):
    Drive(node, 0)
    mounts(
        node,
        "/ ext4 /dev/sda1",
        "/raid xfs /dev/nvme0n1 259:0",
        "/jobs/7/tmp xfs /dev/nvme0n1 259:0",
        "/vast autofs systemd-1",
        "/vast nfs4 [2001:db8::1]:/",
        "/vast/sub nfs4 [2001:db8::1]:/sub",
        "/apps nfs server:/apps 0:50 ro",
        "/a.b nfs server:/one/",
        "/a-b nfs server:/two",
        "/home autofs auto.home",
        "/home/u1 nfs server:/home/u1",
        "/var/lib/kubelet/pods/1/volume nfs server:/pvc",
        "/covered nfs server:/covered",
        "/covered tmpfs none",
    )
    text, checks = drafted(machine(node))
    assert {name: (t["path"], t["expected_source_pattern"]) for name, t in checks.items() if "path" in t} == {
        "vast": ("/vast", ":/$"),
        "nfs_a_b": ("/a.b", ":/one$"),
        "nfs_a_b_": ("/a-b", ":/two$"),
    }
    assert checks["host"]["mounts"] == [
        {"path": "/raid", "fstype": "xfs"},
        {"path": "/apps", "fstype": "nfs", "writable": False},
    ]
    assert "mounted on demand: /vast/sub, /home, /home/u1." in text


@given(
    st.text(st.characters(codec="utf-8", exclude_characters="\0/"), min_size=1).filter(lambda t: t.strip("."))
)
def test_any_mount_name_stays_text_and_matches_itself(name):
    mount = Mount(2, 1, "0:60", f"/{name}", "nfs", f"server:/{name}", ("rw",), ("rw",))
    _, checks = drafted(Machine(1, 1 << 30, [], False, [mount], [], [mount]))
    [table] = [table for table in checks.values() if table.pop("type", None)]
    assert len(checks) == 2
    assert identify(MountSettings(**table), mount.point, mount) is None


@pytest.mark.parametrize(
    ("seconds", "status", "timeouts"),
    [
        (0.1, "pass", (10, 12, 15)),
        (4.2, "pass", (17, 19, 22)),
        (30, "warn", (55, 57, 60)),
        (15, "fail", (10, 12, 15)),
    ],
)
def test_timeouts_fit_what_was_measured_and_nest(seconds, status, timeouts):
    tables, agent = [draft.Table("checks.vast", [], {"path": "/vast"})], AgentTable(autodetect=False)
    result = Result("vast", "vast", status, None, seconds, [])
    text = trial.conclude(tables, agent, [result], []).text
    config = build([("init", files.parse(text))])
    spec = config.checks["vast"]
    assert (
        spec.settings.probe_timeout_seconds,
        spec.timeout_seconds,
        config.agent.budget_seconds,
    ) == timeouts
