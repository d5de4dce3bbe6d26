"""InfiniBand and RoCE devices and their ports, from sysfs."""

import os
import re
import stat
from collections.abc import Iterable, Mapping
from typing import Literal

from msgspec import Struct, structs

from checks import Context, Paths, Step
from checks.readers.platform import in_container
from checks.readers.sysfs import attribute, driver_of, entries, number

_PCI_ADDRESS = re.compile(r"[0-9a-f]{4,}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")
_RATE = re.compile(r"([0-9]{1,6}(?:\.[0-9]+)?) Gb/sec")
_BRIDGE_MARK = b"SMDL=SW_MNG"
_VPD_SECONDS = 3
_SMI_NAME = re.compile(r"smi[0-9]+")

# Whether a job can open a device. It is unknown where ib_uverbs is not loaded, or /dev is not the host's.
Access = Literal["open", "root_only", "no_node", "no_uverbs", "unknown"]


class Device(Struct, frozen=True):
    name: str
    address: str = ""  # on the PCI bus; a software device has none
    board: str = ""
    firmware: str = ""
    virtual_function: bool = False
    management_bridge: bool = False  # leads to the NVSwitches of a B200 or B300, not to the fabric
    sub_device: bool = False  # manages the planes of a ConnectX-8's port, at that port's address

    @property
    def carries_data(self) -> bool:
        return not (self.management_bridge or self.sub_device)

    @property
    def slot(self) -> str:
        return self.address.rpartition(".")[0]

    @property
    def lease(self) -> str:
        return f"rdma:{self.name}"


class Port(Struct, frozen=True):
    number: int
    state: str  # DOWN, INIT, ARMED or ACTIVE; "" if it cannot be read
    physical_state: str = ""
    rate_gbps: float = 0.0  # 0 where it is unknown or the link is down
    link_layer: str = ""
    counters: dict[str, int] = {}

    @property
    def active(self) -> bool:
        return self.state == "ACTIVE"

    @property
    def linked(self) -> bool:
        """Whether the cable carries a link, with or without a subnet manager."""
        return self.state in ("INIT", "ARMED", "ACTIVE")


class Query(Struct, frozen=True):
    sysfs: str
    device: str
    counters: tuple[str, ...] = ()  # each costs a request to the firmware


def list_devices(sysfs: str) -> list[Device]:
    """What the kernel knows without asking the cards. Management bridges are not told apart yet."""
    devices = []
    for name in entries(f"{sysfs}/class/infiniband"):
        folder = f"{sysfs}/class/infiniband/{name}"
        parent = os.path.basename(os.path.realpath(f"{folder}/device"))
        devices.append(
            Device(
                name,
                address=parent if _PCI_ADDRESS.fullmatch(parent) else "",
                board=attribute(f"{folder}/board_id"),
                firmware=attribute(f"{folder}/fw_ver"),
                virtual_function=_is_virtual(f"{folder}/device"),
            )
        )
    # sysfs does not give a sub-device's type. It gets no uverbs device (uverbs_main.c), and its parent does.
    shared = len({device.address for device in devices}) < len(devices)
    verbs = _uverbs(sysfs) if shared else {}
    parents = {device.address for device in devices if device.address and device.name in verbs}
    return [
        structs.replace(device, sub_device=True)
        if _SMI_NAME.fullmatch(device.name) or (device.address in parents and device.name not in verbs)
        else device
        for device in devices
    ]


def read_access(paths: Paths, devices: Iterable[Device]) -> dict[str, Access]:
    """By device. Only uverbs counts: healthy ports can lack issm and umad, which jobs do not open."""
    if not os.path.isdir(f"{paths.sysfs}/class/infiniband_verbs"):
        return {device.name: "unknown" for device in devices}
    verbs = _uverbs(paths.sysfs)
    return {d.name: _node_access(paths, verbs[d.name]) if d.name in verbs else "no_uverbs" for d in devices}


def _uverbs(sysfs: str) -> dict[str, str]:
    folder = f"{sysfs}/class/infiniband_verbs"
    return {attribute(f"{folder}/{name}/ibdev"): name for name in entries(folder)}


def _node_access(paths: Paths, name: str) -> Access:
    try:
        mode = os.stat(f"{paths.devfs}/infiniband/{name}").st_mode
    except FileNotFoundError:
        # A container's sysfs lists every device, also those that it was not given.
        complete = os.path.isdir(f"{paths.devfs}/infiniband") and not in_container(paths.procfs)
        return "no_node" if complete else "unknown"
    except OSError:
        return "unknown"
    return "open" if mode & (stat.S_IRWXG | stat.S_IRWXO) else "root_only"


def read_ports(step: Step, query: Query) -> list[Port]:
    """One device's ports. The firmware answers these reads, so they belong in a child."""
    folder = f"{query.sysfs}/class/infiniband/{query.device}"
    ports = []
    for name in filter(str.isdecimal, entries(f"{folder}/ports")):
        step(f"{query.device}:{name} state")
        port = _read_link(folder, int(name))
        if port.active and query.counters:
            step(f"{query.device}:{name} counters")
            port = structs.replace(port, counters=_read_counters(query, folder, port))
        ports.append(port)
    return ports


def has_bridge_mark(step: Step, query: Query) -> bool:
    """Whether the card's product data names it a management bridge. Slow, and only root may read it."""
    step(f"{query.device} vpd")
    try:
        with open(f"{query.sysfs}/class/infiniband/{query.device}/device/vpd", "rb") as file:
            return _BRIDGE_MARK in file.read(4096)
    except OSError:
        return False


def with_bridges(devices: list[Device], marked: Iterable[str]) -> list[Device]:
    """Only some functions of a bridge carry the mark, so it goes for the whole slot."""
    slots = {address.rpartition(".")[0] for address in marked}
    return [structs.replace(device, management_bridge=device.slot in slots) for device in devices]


def unasked(devices: list[Device], marks: Mapping[str, bool]) -> list[Device]:
    """The cards whose product data has yet to be read."""
    return [d for d in devices if d.address and d.address not in marks and not d.virtual_function]


async def bridge_marks(context: Context) -> dict[str, bool]:
    """A shared reader: `has_bridge_mark` by PCI address. Each card is asked once in the agent's life."""
    known = dict(context.last(bridge_marks) or {})
    sysfs = context.paths.sysfs
    if new := unasked(list_devices(sysfs), known):
        queries = {device.lease: Query(sysfs, device.name) for device in new}
        outcomes = await context.survey(
            has_bridge_mark, queries, timeout=min(_VPD_SECONDS, context.remaining() / 2)
        )
        known |= {d.address: bool(outcomes[d.lease].value) for d in new if outcomes[d.lease].end == "done"}
    return known


def parse_state(text: str) -> str:
    """`ACTIVE` from `4: ACTIVE`."""
    return text.partition(":")[2].strip()


def parse_rate(text: str) -> float:
    """400 from `400 Gb/sec (4X NDR)`."""
    return float(match[1]) if (match := _RATE.match(text)) else 0.0


def _is_virtual(function: str) -> bool:
    if any(os.path.lexists(f"{function}/{mark}") for mark in ("physfn", "sfnum")):
        return True
    # Azure's accelerated networking: the host takes this function away whenever it is serviced.
    masters = (f"{function}/net/{name}/master/device" for name in entries(f"{function}/net"))
    return "hv_netvsc" in map(driver_of, masters)


def _read_link(device: str, port_number: int) -> Port:
    folder = f"{device}/ports/{port_number}"
    port = Port(
        port_number,
        state=parse_state(attribute(f"{folder}/state")),
        physical_state=parse_state(attribute(f"{folder}/phys_state")),
        link_layer=attribute(f"{folder}/link_layer"),
    )
    # AWS's EFA says ACTIVE whatever happens. Its network interface, where it has one, knows better.
    if port.link_layer not in ("InfiniBand", "Ethernet"):
        interfaces = entries(f"{device}/device/net")
        if {attribute(f"{device}/device/net/{name}/operstate") for name in interfaces} == {"down"}:
            return structs.replace(port, state="DOWN", physical_state="interface down")
    return structs.replace(port, rate_gbps=parse_rate(attribute(f"{folder}/rate"))) if port.linked else port


def _read_counters(query: Query, device: str, port: Port) -> dict[str, int]:
    folder = f"{device}/ports/{port.number}"
    homes = [f"{folder}/counters", f"{folder}/hw_counters"]
    if port.link_layer == "Ethernet" and (interface := attribute(f"{folder}/gid_attrs/ndevs/0")):
        homes.append(f"{query.sysfs}/class/net/{interface}")
    counters = {}
    for name in query.counters:
        # A counter can be absent, fail to read or say "N/A (no PMA)".
        values = (number(f"{home}/{name}") for home in homes)
        if (value := next((each for each in values if each is not None), None)) is not None:
            counters[name] = value
    return counters
