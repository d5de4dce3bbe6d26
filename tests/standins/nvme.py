"""NVMe drives for a test's node: sysfs, device nodes, by-path links, and controllers behind the ioctl.

drives = install_drives(node, 8)        # before node.serve(); the rest also works while the agent runs
drives[3].set(critical_warning=4)       # any key of SMART or IDENTIFY
drives[3].refuse("smart", status=0x4002)  # or errno=..., or hang("smart"); until heal()
drives[3].unplug()                      # and plug(serial=...), set_state("resetting")
drives[3].plan(result=7)                # how its next self-test goes
node.configure(f"[checks.nvme]\\n{devices_key(drives)}")
"""

import json
import shutil
import struct
from pathlib import Path
from typing import NamedTuple

from tests.standins.build import shared_library

SOURCE = Path(__file__).with_suffix(".c")
SHORT, EXTENDED = 1, 2
ALL_NAMESPACES = 0xFFFFFFFF

# Each field's offset, size and healthy value.
IDENTIFY = {
    "serial": (4, 20, "S0"),
    "model": (24, 40, "Stand-in NVMe 3.84TB"),
    "firmware": (64, 8, "FW100"),
    "oacs": (256, 2, 0x5F),
    "wctemp_kelvin": (266, 2, 353),
    "cctemp_kelvin": (268, 2, 356),
    "capacity": (280, 16, 3_840_755_982_336),
    "edstt": (316, 2, 35),
    "dsto": (318, 1, 0),
}
SMART = {
    "critical_warning": (0, 1, 0),
    "temperature_kelvin": (1, 2, 308),
    "available_spare": (3, 1, 100),
    "available_spare_threshold": (4, 1, 10),
    "percentage_used": (5, 1, 2),
    "endurance_group_warning": (6, 1, 0),
    "data_units_read": (32, 16, 2_000_000),
    "data_units_written": (48, 16, 1_000_000),
    "host_read_commands": (64, 16, 9_000_000),
    "host_write_commands": (80, 16, 4_000_000),
    "controller_busy_time": (96, 16, 700),
    "power_cycles": (112, 16, 31),
    "power_on_hours": (128, 16, 5000),
    "unsafe_shutdowns": (144, 16, 12),
    "media_errors": (160, 16, 0),
    "num_err_log_entries": (176, 16, 40),
    "warning_temp_time": (192, 4, 0),
    "critical_comp_time": (196, 4, 0),
    "sensor_1_kelvin": (200, 2, 310),
    "sensor_2_kelvin": (202, 2, 325),
    "thm_temp1_trans_count": (216, 4, 0),
    "thm_temp2_total_time": (228, 4, 0),
}


class Command(NamedTuple):
    name: str  # identify, smart, self-test-log or start
    nsid: int
    cdw10: int
    timeout_ms: int


def _page(size, layout, values):
    page = bytearray(size)
    for name, (offset, width, healthy) in layout.items():
        value = values.get(name, healthy)
        field = value.encode().ljust(width) if isinstance(value, str) else value.to_bytes(width, "little")
        page[offset : offset + width] = field[:width]
    return bytes(page)


def identify_page(**values):
    return _page(4096, IDENTIFY, values)


def smart_page(**values):
    return _page(512, SMART, values)


def entry(code=SHORT, result=0, power_on_hours=5000, segment=0, valid_bits=0, nsid=0, failing_lba=0):
    head = code << 4 | result
    return struct.pack("<BBBxQIQ4x", head, segment, valid_bits, power_on_hours, nsid, failing_lba)


def self_test_page(entries=(), running=0, percent=0):
    unused = [entry(code=0, result=0xF, power_on_hours=0)] * 20
    return bytes([running, percent, 0, 0]) + b"".join([*entries, *unused][:20])


def install_drives(node, count):
    # The kernel's header is all that it needs, so the source stands for the header in the cache's key.
    preloads = [str(shared_library(SOURCE, SOURCE)), node.env.get("LD_PRELOAD")]
    node.env["LD_PRELOAD"] = ":".join(filter(None, preloads))
    return [Drive(node, index) for index in range(count)]


def devices_key(drives):
    """The `devices` setting for these drives, in a form that both a config and `--set` take."""
    return f"devices={json.dumps([drive.by_path for drive in drives])}"


class Drive:
    def __init__(self, node, index):
        self.node = node
        self.name = f"nvme{index}"
        self.address = f"{index // 64:04x}:{0xC0 + index % 64:02x}:00.0"
        self.by_path = f"/dev/disk/by-path/pci-{self.address}-nvme-1"
        self.sysfs = node.sysfs / "class/nvme" / self.name
        self.folder = node.devfs / f"{self.name}.d"
        self.link = node.devfs / self.by_path.removeprefix("/dev/")
        self.plug(serial=f"S{index}")

    def plug(self, **values):
        self.values = {}
        self.folder.mkdir()
        (self.node.devfs / self.name).touch()
        (self.node.devfs / f"{self.name}n1").touch()
        self.link.parent.mkdir(parents=True, exist_ok=True)
        self.link.symlink_to(f"../../{self.name}n1")
        self.set_log()
        self.plan()
        self.set(**values)
        self.set_state("live")
        self.node.write(self.sysfs / f"{self.name}n1/nsid", "1\n")
        self.node.write(self.sysfs / "address", f"{self.address}\n")
        self.node.write(self.sysfs / "transport", "pcie\n")  # last, since it makes the drive count

    def unplug(self):
        gone = self.sysfs.rename(self.node.root / "unplugged")
        shutil.rmtree(gone)
        for path in (self.link, self.node.devfs / self.name, self.node.devfs / f"{self.name}n1"):
            path.unlink()
        shutil.rmtree(self.folder.rename(gone))

    def set(self, **values):
        assert values.keys() <= IDENTIFY.keys() | SMART.keys(), values
        self.values |= values
        self._store("identify", identify_page(**self.values))
        self._store("smart", smart_page(**self.values))
        for key, attribute in (("serial", "serial"), ("model", "model"), ("firmware", "firmware_rev")):
            _, width, healthy = IDENTIFY[key]
            self.node.write(self.sysfs / attribute, self.values.get(key, healthy).ljust(width) + "\n")

    def set_state(self, state):
        self.node.write(self.sysfs / "state", f"{state}\n")

    def refuse(self, command, *, status=0, errno=0, nsid=0):
        """Fail a command (see `Command`), or only those of it for this `nsid`."""
        self._store(f"fault-{command}", f"{status or -errno} {nsid}".encode())

    def hang(self, command):
        self._store(f"fault-{command}", b"hang")

    def heal(self):
        for fault in self.folder.glob("fault-*"):
            fault.unlink()

    def plan(self, result=0, pace=50):
        """A test gains `pace` percent a read. At 0 it waits for `set_log`; at -1 it never begins."""
        self._store("plan", f"{pace} {result}".encode())

    def set_log(self, entries=(), running=0, percent=0):
        self._store("self-test-log", self_test_page(entries, running, percent))

    def commands(self, name=None):
        """The admin commands that it has been sent."""
        journal = self.folder / "commands"
        lines = journal.read_text().splitlines() if journal.exists() else []
        sent = [Command(first, *map(int, rest)) for first, *rest in map(str.split, lines)]
        return [command for command in sent if name in (None, command.name)]

    def _store(self, name, content):
        draft = self.folder / ".draft"
        draft.write_bytes(content)
        draft.replace(self.folder / name)
