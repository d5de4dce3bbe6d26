"""GPUs for a test's node: entries on its PCI bus, and a `libnvidia-ml.so.1` that answers for them.

gpus = install_gpus(node, "h100")  # before node.serve(); the rest also works while the agent runs
gpus.set(3, remap_pending=1)       # any key of a model; None makes the query unsupported
gpus.set(3, pids=[4242], links="1" * 17 + "0")
gpus.set_all(pids="cuda")          # whichever processes have loaded the stand-in for CUDA
gpus.set(3, delay_ms=400)          # before each answer
gpus.hang(3, "RemappedRows")       # or segfault, or fail(3, "Handle", GPU_IS_LOST); until heal(3)
gpus.fail(DRIVER, "Init", DRIVER_NOT_LOADED)
gpus.add_switches()                # on the bus, with a fabric manager; until stop_manager()
"""

import os
import shutil
from pathlib import Path

from tests.standins.build import header, shared_library

DRIVER = -1  # in place of a GPU's number
NO_PERMISSION, NOT_FOUND, DRIVER_NOT_LOADED, GPU_IS_LOST, RESET_REQUIRED = 4, 6, 9, 15, 16
LIB_RM_VERSION_MISMATCH, UNKNOWN = 18, 999

_ANY = {
    "pids": [],
    "ecc": 1,
    "corrected": 0,
    "uncorrected": 0,
    "uncorrected_lifetime": 0,
    "recovery_action": 0,
    "reset_required": 0,
    "drain_and_reset": 0,
    "software_thermal_ns": 0,
    "hardware_thermal_ns": 0,
    "power_brake_ns": 0,
    "clock_events": 0x1,
    "temperature": 34,
    "memory_temperature": 41,
    "max_temperature": 87,
    "max_memory_temperature": 95,
    "slowdown_temperature": 89,
    "pcie_width": 16,
    "max_pcie_width": 16,
    "pcie_replays": 0,
    "power_limit_milliwatts": 700_000,
    "utilization_percent": 0,
    "performance_state": 0,
}
_AMPERE = _ANY | {
    "mig": 0,
    "remapped_correctable": 0,
    "remapped_uncorrectable": 0,
    "remap_pending": 0,
    "remap_failed": 0,
    "banks_none": 0,
    "sram_threshold_exceeded": 0,
}
_HOPPER = _AMPERE | {
    "links": "1" * 18,
    "fabric_state": 3,
    "pcie_generation": 5,
    "c2c": 0,
    "temperature_margin": 53,
    "slowdown_margin": -2,
}
_BLACKWELL = _HOPPER | {
    "health_summary": 1,
    "channel_repair_pending": 0,
    "tpc_repair_pending": 0,
    "unrepairable": 0,
}
_TRAY = _BLACKWELL | {"c2c": 1, "cluster": 7}
_BOARD_SLOTS = [f"0000:{bus:02x}:00.0" for bus in (0x18, 0x2A, 0x3A, 0x5D, 0x9A, 0xAB, 0xBA, 0xDB)]
_TRAY_SLOTS = [f"{domain:04x}:06:00.0" for domain in (0x8, 0x9, 0x18, 0x19)]

# Banks, fabric, PCIe and C2C are as healthy machines have reported them; the rest is plausible.
MODELS = {
    "v100": _ANY | {"links": "1" * 6, "pcie_generation": 3, "retirement_pending": 0},
    "l40s": _AMPERE | {"mig": None, "banks_max": 192, "pcie_generation": 4, "pcie_width": 8},
    "a100": _AMPERE | {"links": "1" * 12, "banks_max": 640, "pcie_generation": 4, "fabric_state": 0},
    "h100": _HOPPER | {"banks_max": 2560},
    "b200": _BLACKWELL | {"banks_max": 3840, "health_mask": 0x80},
    "gb200": _TRAY | {"banks_max": 3968, "health_mask": 0xAA, "clique": 2},
    "gb300": _TRAY | {"banks_max": 5952, "health_mask": 0x1AA, "clique": 32766, "pcie_generation": 6},
}
# From the README of NVIDIA's open kernel modules, and the V100's from pci.ids.
DEVICE_IDS = {
    "v100": 0x1DB5,
    "l40s": 0x26B9,
    "a100": 0x20B2,
    "h100": 0x2330,
    "b200": 0x2901,
    "gb200": 0x2941,
    "gb300": 0x31C2,
}


def install_gpus(node, model="h100", *, count=None, driver=580):
    """Give the node healthy GPUs. `driver` is the release: 470, 535, 550, 570 and 580 differ."""
    slots = _TRAY_SLOTS if model.startswith("gb") else _BOARD_SLOTS
    return Gpus(node, model, slots[:count], driver)


def add_pci_device(sysfs, address, *, vendor="0x10de", pci_class="0x030200", driver="nvidia"):
    device = Path(sysfs, "bus/pci/devices", address)
    device.mkdir(parents=True, exist_ok=True)
    (device / "vendor").write_text(f"{vendor}\n")
    (device / "class").write_text(f"{pci_class}\n")
    (device / "driver").unlink(missing_ok=True)
    if driver:
        (device / "driver").symlink_to(f"../../drivers/{driver}")
    return device


class Gpus:
    def __init__(self, node, model, addresses, driver):
        self.addresses = addresses
        self._node = node
        self._model = model
        self._state = {DRIVER: {}}
        self.folder = node.root / "nvml"
        self.folder.mkdir()
        library = shared_library(
            Path(__file__).with_name("nvml.c"),
            header("nvidia-nvml-dev", "nvml.h"),
            f"-DDRIVER={driver}",
            "-Wno-deprecated-declarations",
            "-ldl",
        )
        (self.folder / "libnvidia-ml.so.1").symlink_to(library)
        paths = [str(self.folder), node.env.get("LD_LIBRARY_PATH")]
        node.env["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, paths))
        for number in range(len(addresses)):
            self.heal(number)

    @staticmethod
    def uuid(number):
        return f"GPU-5ca1ab1e-0000-4000-8000-{number:012x}"

    def set(self, number, **readings):
        self._state[number].update(readings)
        self._write()

    def replace(self, number, **readings):
        """Like `set`, with every other query unsupported."""
        self._state[number] = {"address": self.addresses[number]}
        self.set(number, **readings)

    def set_all(self, **readings):
        for number in self._state.keys() - {DRIVER}:
            self.set(number, **readings)

    def add_switches(self):
        for bus in range(5, 9):
            add_pci_device(
                self._node.sysfs, f"0000:{bus:02x}:00.0", pci_class="0x068000", driver="nvidia-nvswitch"
            )
        self._node.write("proc/901/comm", "nv-fabricmanage\n")

    def stop_manager(self):
        shutil.rmtree(self._node.procfs / "901")

    def hang(self, number, function="nvml"):
        """Block in each function whose name contains `function`."""
        self.set(number, hang=function)

    def slow(self, number, function, seconds):
        self.set(number, slow=function, slow_ms=round(seconds * 1000))

    def segfault(self, number, function="nvml"):
        self.set(number, segfault=function)

    def fail(self, number, function, code):
        self.set(number, error_in=function, error=code)

    def remove(self, number):
        """Take the GPU off the bus."""
        shutil.rmtree(self._node.sysfs / "bus/pci/devices" / self.addresses[number])
        del self._state[number]
        self._write()

    def heal(self, number):
        """Back to healthy and on the bus. A hung call returns."""
        self._state[number] = {}
        if number != DRIVER:
            device = add_pci_device(self._node.sysfs, self.addresses[number])
            (device / "device").write_text(f"{DEVICE_IDS[self._model]:#06x}\n")
            self._state[number] = MODELS[self._model] | {
                "max_pcie_generation": MODELS[self._model]["pcie_generation"],
                "address": self.addresses[number],
                "name": f"NVIDIA {self._model.upper()}",
                "uuid": self.uuid(number),
                "serial": f"165000000{number:04}",
            }
        self._write()

    def clients(self):
        """The pid behind each `nvmlInit` so far."""
        log = self.folder / "clients"
        return [int(pid) for pid in log.read_text().split()] if log.exists() else []

    def _write(self):
        lines = [
            f"{number} {key} {' '.join(map(str, value)) if isinstance(value, list) else value}\n"
            for index, number in enumerate(sorted(self._state), DRIVER)
            for key, value in {"index": index, **self._state[number]}.items()
            if value is not None
        ]
        self._node.write(self.folder / "gpus", "".join(lines))
