import itertools
import shutil

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from checks import Clear, Outcome, Paths
from checks.pcie import CHECK, config_space, tree
from checks.pcie.probe import Observation
from checks.readers.nvml import Gpu
from checks.testing import Bench
from tests.node import markers
from tests.standins import pcie as standin
from tests.standins.nvml import install_gpus
from tests.standins.rdma import Port, install_ports

ISOLATED = 0x1D  # what Linux sets when an IOMMU is on


class Board:
    """Switches that each hold a GPU, a NIC and a drive. `nvml` is what NVML says of each GPU."""

    def __init__(self, node, monkeypatch):
        self.node, self.bus, self.bench = node, standin.Bus(node), Bench(CHECK)
        self.switches, self.gpus, self.nics, self.drives, self.nvml = [], [], [], [], {}

        async def read_gpus(context):
            return {at: Outcome("done", Gpu(at, 0, **values)) for at, values in self.nvml.items()}

        monkeypatch.setitem(CHECK.probe.__globals__, "read_gpus", read_gpus)

    def fill(self, count=3):
        for number in range(count):
            self.switches.append(switch := self.bus.root_port().switch())
            self.gpus.append(self.gpu(switch.port(), f"0000:1{number}:00.0"))
            self.nics.append(self.nic(switch.port(), f"0000:2{number}:00.0"))
            self.drives.append(switch.port().plug(f"0000:3{number}:00.0", "nvme", speed=16, width=4))
        return self

    def gpu(self, port, address, **nvml):
        self.nvml[address] = {
            "name": "H100",
            "power_limit_milliwatts": 700_000,
            "utilization_percent": 0,
        } | nvml
        return port.plug(address, "gpu")

    def nic(self, port, address, **most):
        Port(self.node, f"mlx5_{address[5:7]}{address[-1]}", address)
        return port.plug(address, "nic", **most)

    def busy(self, gpu, **more):
        self.nvml[gpu.address] |= {"utilization_percent": 90} | more

    def look(self, **when):
        self.verdict = self.bench.run(Paths(str(self.node.procfs), str(self.node.sysfs)), **when)
        found = (f"{finding.reason}({finding.subject})" for finding in self.verdict.findings)
        return " ".join([self.verdict.status, *found])


@pytest.fixture
def board(node, monkeypatch):
    return Board(node, monkeypatch)


def test_a_healthy_board_passes_and_says_what_it_checked(board):
    assert board.fill().look() == "pass"
    assert board.verdict.summary == (
        "12 links; ACS on 9 bridges; the power limits of 3 GPUs; not checked: the speed of 3 links to GPUs "
        "that are not known to be busy, locked memory, as no slurmd was found"
    )


def test_a_node_with_no_such_part_or_no_link_to_see_skips(board):
    assert board.look() == "skip"
    board.bus.plug("0000:00:04.0", "nvme").set(current_link_speed="Unknown", current_link_width=0)
    assert board.look() == "skip"


def test_one_busy_gpu_at_gen3_x8_warns_and_an_idle_one_may_slow_down(board):
    first, second, third = board.fill().gpus
    first.train(2.5)
    second.train(2.5)
    board.busy(second, performance_state=8)
    assert board.look() == "pass"
    board.bench = Bench(CHECK)
    third.train(8, 8)
    board.busy(third)
    assert board.look() == f"warn NARROW({third.address}) SLOW({third.address})"
    assert board.verdict.findings[1].detail == (
        f"the link of GPU {third.address} to {third.parent.address} runs at 8 GT/s (Gen3); "
        "both ends support 32 GT/s (Gen5)"
    )


def test_a_gpu_that_wakes_between_the_two_readings_is_not_slow(board, monkeypatch):
    gpu = board.fill().gpus[0]
    gpu.train(2.5)
    read_gpus = CHECK.probe.__globals__["read_gpus"]

    async def wake_first(context):
        gpu.train(32)
        board.busy(gpu, pcie_generation=5)
        return await read_gpus(context)

    monkeypatch.setitem(CHECK.probe.__globals__, "read_gpus", wake_first)
    assert board.look() == "pass"


def test_a_slow_hop_above_a_sound_nic_is_named_once(board):
    switch = board.fill().switches[1]
    switch.train(16)
    assert board.look() == f"warn SLOW({switch.address})"
    assert (
        f"from {switch.parent.address} to the switch at {switch.address}" in board.verdict.findings[0].detail
    )


def test_a_fast_card_in_a_slower_slot_is_sound_unless_its_siblings_have_better(board):
    slow = board.nic(board.bus.root_port(speed=16), "0000:70:00.0")
    assert board.look() == "pass"
    board.fill()
    assert board.look() == f"warn DIFFERS({slow.address})"
    board.bench = Bench(CHECK, ignore=["70:00.1"])
    assert board.look() == "pass"


def test_a_narrower_card_with_the_same_chip_is_no_sibling(board):
    board.fill().nic(board.bus.root_port(), "0000:70:00.0", width=8)
    assert board.look() == "pass"


@pytest.mark.parametrize("kind", ["gpus", "nics", "drives", "switches"])
def test_a_link_that_has_lost_lanes_fails_until_it_is_back_or_cleared(board, kind):
    part = getattr(board.fill(), kind)[0]
    board.look()
    board.bench.reboot()
    part.train(part.most[0], 2)
    assert board.look() == board.look() == f"fail LANES_LOST({part.address})"
    part.train(*part.most)
    assert board.look() == "pass"
    part.train(part.most[0], 2)
    assert board.look(clears=[Clear(part.address)]) == f"warn NARROW({part.address})"


def test_another_kind_of_card_in_the_slot_has_lost_nothing(board):
    nic = board.fill().nics[0]
    board.look()
    nic.set(device="0x101f", max_link_width=8, current_link_width=8)
    assert board.look() == "pass"


@pytest.mark.parametrize("width", [0, 63, 255])
def test_a_device_that_does_not_answer_is_for_its_own_check_to_judge(board, width):
    board.fill().look()
    board.gpus[0].set(current_link_speed="Unknown", current_link_width=width)
    assert board.look() == "pass"
    assert "the links of" not in board.verdict.summary  # its switch's link is still read


def test_an_amd_gpu_is_never_failed_nor_judged_on_speed(board):
    card = board.bus.root_port().switch()
    card.port().plug("0000:c5:00.0", "amd")
    board.look()
    card.train(2.5)
    assert board.look() == "pass"
    card.train(2.5, 1)
    assert board.look() == f"warn LANES_LOST({card.address})"


@pytest.mark.parametrize(
    ("name", "busy", "status"),
    [
        ("GeForce RTX 4060 Laptop GPU", False, "warn"),
        ("GeForce RTX 4090", True, "fail"),
        ("L4", False, "fail"),
    ],
)
def test_an_idle_desktop_gpu_may_give_up_lanes(board, name, busy, status):
    gpu = board.gpu(
        board.bus.root_port(), "0000:01:00.0", name=f"NVIDIA {name}", utilization_percent=90 * busy
    )
    board.look()
    gpu.train(32, 8)
    assert board.look() == f"{status} LANES_LOST({gpu.address})"


def test_a_guest_that_sees_no_upper_end_compares_siblings_alone(board):
    gpus = [board.gpu(board.bus, f"000{number}:00:00.0", utilization_percent=90) for number in range(3)]
    for gpu in gpus:
        gpu.train(16)
    assert board.look() == "pass"
    gpus[2].train(8)
    assert board.look() == f"warn DIFFERS({gpus[2].address})"


def test_links_that_carry_no_data_are_left_out(board):
    board.fill()
    board.gpu(board.bus.root_port(), "0000:60:00.0", c2c=True).train(16, 1)
    bridge = board.nic(board.bus.root_port(), "0000:61:00.0")
    bridge.set(vpd="SMDL=SW_MNG")
    virtual = board.nic(board.bus.root_port(), "0000:62:00.0")
    virtual.set(physfn="")
    lent = board.bus.root_port().plug("0000:63:00.0", "gpu")
    (lent.folder / "driver").symlink_to("../vfio-pci")
    for function in (bridge, virtual, lent, board.bus.root_port().plug("0000:64:00.0", "nic")):
        function.train(2.5, 1)
    assert board.look() == "pass"


def test_a_drive_behind_vmd_is_walked_to_its_own_root_port(board):
    controller = board.bus.root_port()
    controller.folder /= "pci10000:00"
    drive = controller.plug("10000:00:02.0", "bridge").plug("10000:01:00.0", "nvme", width=4)
    drive.train(32, 2)
    assert board.look() == f"warn NARROW({drive.address})"
    assert board.verdict.summary == "1 link"


def test_on_bare_metal_acs_is_judged_only_between_a_gpu_and_its_nic(board):
    board.fill().drives[0].parent.acs(ISOLATED)
    board.gpu(alone := board.bus.root_port(), "0000:60:00.0")
    alone.acs(ISOLATED)
    assert board.look() == "pass"
    for bridge in (board.gpus[0].parent, board.nics[1].parent, board.switches[2].parent):
        bridge.acs(ISOLATED)
        assert board.look() == f"warn ACS({bridge.address})"
        assert "has SrcValid+ ReqRedir+ CmpltRedir+ UpstreamFwd+;" in board.verdict.findings[0].detail
        bridge.config(standin.config_space({}))


@pytest.mark.parametrize(
    "content", [bytes(64), bytes(256), b"\xff" * 4096], ids=["not root", "short", "gone"]
)
def test_config_space_that_cannot_be_read_is_not_checked(board, content):
    board.fill(1).gpus[0].parent.config(content)
    assert board.look() == "pass"
    assert "ACS on 1 bridge whose config space cannot be read" in board.verdict.summary


def test_data_direct_needs_its_own_bits_and_one_iommu_group(board):
    root = board.bus.root_port()
    switch = root.switch()
    dma, to_gpu = switch.port().plug("0000:03:00.0", "dma"), switch.port()
    gpu = board.gpu(inner := to_gpu.switch().port(), "0000:06:00.0", c2c=True)
    right = {dma.parent: 0b11001, to_gpu: 0b10101, root: 0b11100, inner: ISOLATED}
    for bridge, control in right.items():
        bridge.acs(control)
    assert board.look() == "pass"
    for bridge, wrong in itertools.product([dma.parent, to_gpu, root], [0, ISOLATED]):
        bridge.acs(wrong)
        assert board.look() == f"warn ACS({bridge.address})"
        bridge.acs(right[bridge])
    for group, function in enumerate((gpu, dma)):
        (function.folder / "iommu_group").symlink_to(f"../iommu_groups/{group}")
    assert board.look() == f"warn ACS({gpu.address})"


@pytest.mark.parametrize(
    ("file", "text", "virtual"),
    [
        ("proc/cpuinfo", "processor\t: 0\nflags\t\t: fpu hypervisor lahf_lm\n", True),
        ("sys/class/dmi/id/sys_vendor", "QEMU\n", True),
        ("sys/class/dmi/id/product_name", "Virtual Machine\n", True),
        ("sys/class/dmi/id/product_name", "DGXH100\n", False),
    ],
)
def test_in_a_guest_acs_stays_on_and_the_nic_needs_ats(board, file, text, virtual):
    nic = board.fill(1).nics[0]
    board.node.write(file, text)
    nic.parent.acs(ISOLATED)
    nic.config(standin.config_space({standin.ATS: 0x8000}))
    assert board.look() == ("pass" if virtual else f"warn ACS({nic.parent.address})")
    nic.config(standin.config_space({standin.ATS: 0}))
    assert board.look() == f"warn ACS({(nic if virtual else nic.parent).address})"


@given(st.binary(min_size=16, max_size=16))
def test_no_list_of_capabilities_hangs_or_breaks_the_reader(tmp_path_factory, words):
    folder = tmp_path_factory.getbasetemp()
    (folder / "config").write_bytes(words * 256)
    assert 0 <= (config_space.acs_control(str(folder)) or 0) < 0xFFFF


@pytest.mark.parametrize(
    ("watts", "odd"),
    [((500, 500, 500), []), ((700, 500, 700), [1]), ((500, 700, 500), [1]), ((700, 699, 700), [])],
)
def test_a_gpu_whose_power_limit_differs_from_its_siblings_warns(board, watts, odd):
    for gpu, limit in zip(board.fill().gpus, watts, strict=True):
        board.nvml[gpu.address]["power_limit_milliwatts"] = limit * 1000
    board.gpu(board.bus.root_port(), "0000:60:00.0", name="L4", power_limit_milliwatts=72_000)
    assert board.look().split()[1:] == [f"POWER_LIMIT({board.gpus[number].address})" for number in odd]


def start_slurmd(node, pid, limit, uid=0):
    node.write(f"proc/{pid}/comm", "slurmd\n")
    node.write(f"proc/{pid}/status", f"Name:\tslurmd\nUid:\t{uid}\t0\t0\t0\n")
    node.write(f"proc/{pid}/limits", f"Max locked memory         {limit:<20} {limit:<20} bytes     \n")


@pytest.mark.parametrize(
    ("limit", "uid", "expected"),
    [("unlimited", 0, "pass"), (8 << 20, 0, "warn MEMLOCK(slurmd)"), (1 << 40, 0, "pass"), (0, 1000, "pass")],
)
def test_a_slurmd_that_may_lock_little_memory_warns_and_a_jobs_namesake_does_not(board, limit, uid, expected):
    start_slurmd(board.node, 70, limit, uid)
    assert board.fill(1).look() == expected


@pytest.mark.parametrize(("named", "status"), [(False, "warn"), (True, "error")])
def test_a_probe_that_hangs_drains_no_node_that_did_not_ask_for_it(named, status):
    assert Bench(CHECK, named=named).judge(Observation(Outcome("timeout"))).status == status


def test_ignore_takes_only_addresses():
    with pytest.raises(msgspec.ValidationError, match="'mlx5_0' in ignore is not a PCI address"):
        Bench(CHECK, ignore=["mlx5_0"])


def test_speeds_are_read_as_old_and_new_kernels_print_them(board):
    drive = board.bus.root_port().plug("0000:01:00.0", "nvme")
    drive.set(current_link_speed="8 GT/s")
    assert board.look() == f"warn SLOW({drive.address})"
    assert tree.describe_speed(2.5) == "2.5 GT/s (Gen1)"


@pytest.mark.slow
def test_the_agent_judges_with_nvml_and_follows_slurmd_across_a_restart(node):
    gpus, (port,) = install_gpus(node, "h100", count=3), install_ports(node, 1)
    switch = standin.Bus(node).root_port().switch()
    gpu = switch.port().plug(gpus.addresses[0], "gpu")
    switch.port().plug(port.pci.name, "nic")
    start_slurmd(node, 70, "unlimited")
    node.configure("[checks.pcie]")
    assert node.serve().gate() == "ADMIT"
    assert node.report()["pcie"]["status"] == "pass"

    shutil.rmtree(node.procfs / "70")
    start_slurmd(node, 80, 65536)
    gpu.train(32, 8)
    gpus.set(2, pcie_generation=3, utilization_percent=100)  # sysfs shows no link of this one
    assert markers(node.check("pcie")) == [
        f"PCIE_DEGRADED[{each}]" for each in ("LANES_LOST", "SLOW", "MEMLOCK")
    ]
    assert node.gate().startswith(f"DENY PCIE_DEGRADED[LANES_LOST]: the link of GPU {gpu.address}")
