"""One rank of the compute check. Like `checks.ranks.inside`, it keeps to Python 3.8."""

from __future__ import annotations

import contextlib
import glob
import os
import time
from pathlib import Path
from typing import Any

from checks.compute import matrices
from checks.compute.device import WIDEST, Device, LackingError
from checks.compute.libcublas import Cublas
from checks.compute.libtorch import Torch
from checks.compute.products import Multiplier
from checks.ranks.inside.member import Member, serve

_COPIES = 5  # of which the fastest counts


def move_near(sysfs: str, gpu: str) -> bool:
    """Whether this process now runs, and so gets its memory, on the GPU's side of the machine."""
    with contextlib.suppress(OSError, ValueError):
        device = Path(sysfs, "bus/pci/devices", gpu)
        if gpu and int((device / "numa_node").read_text()) >= 0:
            mask = int((device / "local_cpus").read_text().replace(",", ""), 16)
            os.sched_setaffinity(0, [cpu for cpu in range(mask.bit_length()) if mask >> cpu & 1])
            return True
    return len(glob.glob(f"{sysfs}/devices/system/node/node[0-9]*")) <= 1


class Rank(Member):
    def run(self) -> None:
        plan, report = self.plan, self.report
        self.enter("import")
        report["near"] = move_near(plan["sysfs"], plan["gpus"][self.rank])
        device: Device = Torch(plan["device"]) if plan["backend"] == "torch" else Cublas(plan["library"])
        report["library"] = device.version

        self.enter("device")
        device.open(self.rank, plan["gpus"][self.rank], self.ranks)
        report["model"] = device.model()

        self.enter("setup")
        device.allocate(plan["size"])
        kinds = self.prepare(device)
        self.meet()

        self.enter("load")
        self.load(device, kinds)

        self.enter("bandwidth")
        # In turn, since GPUs share PCIe switches and the host's memory.
        for turn in range(self.ranks):
            if turn == self.rank and plan["device"] != "cpu":
                self.measure_copies(device)
            self.meet()

        self.enter("teardown")
        device.close()
        self.enter("exit")

    def prepare(self, device: Device) -> list[str]:
        """The data types that the device has."""
        lacking = self.report["lacking"] = {}
        for kind in matrices.FORMATS:
            self.calling(f"preparing {kind}")
            try:
                Multiplier(device, kind, self.plan["size"], self.send).prepare()
            except LackingError as why:
                if kind == "fp32":  # every device has it
                    raise
                lacking[kind] = str(why)[:200]
        return [kind for kind in matrices.FORMATS if kind not in lacking]

    def load(self, device: Device, kinds: list[str]) -> None:
        """Every rank takes the same steps at the same time, whichever types it has."""
        tallies: dict[tuple[str, str], dict[str, Any]] = {
            (kind, data_set): {"kind": kind, "data_set": data_set, "products": 0, "wrong": 0}
            for kind in kinds
            for data_set in matrices.data_sets(kind)
        }
        self.report["tallies"] = list(tallies.values())
        for kind in [*matrices.FORMATS] * matrices.ROUNDS:
            # In place of a type that it lacks, a device does more FP32: it must not cool down.
            used = kind if kind in kinds else "fp32"
            multiplier = Multiplier(device, used, self.plan["size"], self.send)
            for data_set in matrices.data_sets(used)[: len(matrices.data_sets(kind))]:
                self.calling(f"multiplying {used} ({data_set})")
                until = time.monotonic() + self.plan["seconds"] / matrices.LOAD_STEPS
                multiplier.run(data_set, until, tallies[used, data_set])
                self.meet()

    def measure_copies(self, device: Device) -> None:
        length = WIDEST * self.plan["size"] ** 2
        copies = {
            "memory": (2 * length, lambda: device.copy("product", 0, "left", length)),  # read and written
            "to_host": (length, lambda: device.to_host("left", length)),
            "to_gpu": (length, lambda: device.from_host("left", length)),
        }
        self.report["gbps"] = {
            name: moved / min(device.timed(copy) for _ in range(_COPIES)) / 1e9
            for name, (moved, copy) in copies.items()
        }


def main() -> None:
    serve(Rank)
