"""The host's side of an NVSwitch board: its switches, and the fabric manager that they need."""

import os

from checks import Context, Paths, Step
from checks.readers.jobs import job_of
from checks.readers.nvml import Board, Gpu
from checks.readers.pci import nvidia_switches
from checks.readers.platform import in_container
from checks.readers.processes import age_seconds, is_roots
from checks.readers.rdma import bridge_marks
from checks.readers.sysfs import attribute, entries

_MANAGER = "nv-fabricmanager"[:15]  # as the kernel cuts a process's name
_SETTLED_SECONDS = 30  # an image may start the manager where it finds no switch, and exits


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
    return Board(switches, _manager_runs(paths.procfs, switches))


def _manager_runs(procfs: str, switches: bool) -> bool | None:
    """Where no switch shows, a manager that runs is taken as proof that one is needed, so it must be sure."""
    pids = map(int, filter(str.isdigit, os.listdir(procfs)))
    named = (pid for pid in pids if attribute(f"{procfs}/{pid}/comm").startswith(_MANAGER))
    # It can be set up to run as another user than root.
    if managers := [pid for pid in named if is_roots(pid, procfs) or not job_of(pid, procfs)]:
        return True if switches or any(_is_settled(pid, procfs) for pid in managers) else None
    # In a container, or under hidepid, a running manager does not show.
    hidepid = os.path.lexists(f"{procfs}/self/ns/pid") and not attribute(f"{procfs}/1/comm")
    return None if hidepid or in_container(procfs) else False


def _is_settled(pid: int, procfs: str) -> bool:
    age = age_seconds(pid, procfs)
    return is_roots(pid, procfs) and (age is None or age >= _SETTLED_SECONDS)
