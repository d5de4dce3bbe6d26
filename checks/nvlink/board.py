"""The host's side of an NVSwitch board: its switches, and the fabric manager that they need."""

import contextlib
import os

from checks import Context, Paths, Step
from checks.readers.nvml import Board, Gpu
from checks.readers.pci import nvidia_switches
from checks.readers.rdma import bridge_marks
from checks.readers.sysfs import attribute, entries

_MANAGER = "nv-fabricmanager"[:15]  # as the kernel cuts a process's name
_HOST_PID_NAMESPACE = "pid:[4026531836]"  # PROC_PID_INIT_INO in the kernel


async def read_board(context: Context, gpus: list[Gpu]) -> Board:
    outcome = await context.call(inspect_board, context.paths, lease="nvlink-board")
    board = outcome.value or Board()
    if not (board.switches or board.manager_running) and any(gpu.fabric for gpu in gpus):
        # The switches of a B200 or B300 are not on the PCI bus. The host manages them through a bridge.
        return Board(any((await context.shared(bridge_marks)).values()), board.manager_running)
    return board


def inspect_board(step: Step, paths: Paths) -> Board:
    step("look for NVSwitches")
    switches = bool(nvidia_switches(paths.sysfs) or entries(f"{paths.procfs}/driver/nvidia-nvswitch/devices"))
    step("look for nv-fabricmanager", Board(switches))
    pids = filter(str.isdigit, os.listdir(paths.procfs))
    if any(attribute(f"{paths.procfs}/{pid}/comm").startswith(_MANAGER) for pid in pids):
        return Board(switches, True)
    return Board(switches, None if _processes_hidden(paths.procfs) else False)


def _processes_hidden(procfs: str) -> bool:
    """In a container's own PID namespace, or under hidepid, a running manager does not show."""
    with contextlib.suppress(OSError):
        return os.readlink(f"{procfs}/self/ns/pid") != _HOST_PID_NAMESPACE or not attribute(
            f"{procfs}/1/comm"
        )
    return False
