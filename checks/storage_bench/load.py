"""Writing and reading in `data_dir`. It runs in a child, as the mount's `probe_user`."""

import os
import shutil
import subprocess

from msgspec import Struct

from checks import MISCONFIGURED, NO_RESULT, ProbeError, Step
from checks.readers.mounts import Mount, mount_holding, read_table
from checks.storage_bench import tools
from checks.storage_bench.tools import MIB, Phase
from checks.vast.reasons import WRONG_FILESYSTEM
from checks.vast.visit import become, create_new


class Order(Struct, frozen=True):
    tool: str
    data_dir: str
    threads: int
    file_mib: int
    user: str | int | None
    mount: Mount  # as the vast check has just seen it
    procfs: str


class Load(Struct):
    tool: str
    phases: dict[str, Phase] = {}


def run(step: Step, order: Order) -> Load:
    step("user lookup")
    if order.user is not None:
        become(order.user, order.data_dir)
    load = Load(_choose(order.tool))
    try:
        files = _scratch_files(step, order)
    except OSError as error:
        hint = "; set probe_user if root is squashed" if isinstance(error, PermissionError) else ""
        detail = f"cannot create files in {order.data_dir}: {error.strerror}{hint}"
        raise ProbeError(NO_RESULT(order.data_dir, detail)) from None
    for direction in ("write", "read"):
        step(direction, load)
        table = os.memfd_create("csv", 0)
        command = tools.command(load.tool, direction, files, order.file_mib, f"/proc/self/fd/{table}")
        done = _execute(command)
        if done.returncode and "unrecognised option '--jsonfile" in done.stdout + done.stderr:
            done = _execute([word for word in command if word != tools.NO_JSON_FILE])
        rows = os.pread(table, MIB, 0).decode(errors="replace")
        load.phases[direction] = Phase(done.returncode, done.stdout[:MIB], done.stderr[: 1 << 16], rows)
        if done.returncode:
            break
    return load


def _execute(command: list[str]) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        command,
        close_fds=False,  # it needs the files, and keeps our leases if it gets stuck
        capture_output=True,
        text=True,
        errors="replace",
        env=os.environ | {"LC_ALL": "C"},
    )


def _choose(tool: str) -> str:
    wanted = ("elbencho", "fio") if tool == "auto" else (tool,)
    if not (found := next(filter(shutil.which, wanted), None)):
        raise ProbeError(MISCONFIGURED("", f"install {' or '.join(wanted)}: the PATH has no such program"))
    return found


def _scratch_files(step: Step, order: Order) -> list[str]:
    """Open files with no name: they cannot land on another disk, and go away however we die."""
    step("open")
    root = os.open(order.mount.point, os.O_PATH | os.O_DIRECTORY)
    if mount_holding(read_table(order.procfs), order.mount.point) != order.mount:
        raise ProbeError(WRONG_FILESYSTEM(order.data_dir, f"the mount at {order.mount.point} was replaced"))
    os.makedirs(order.data_dir, exist_ok=True)
    folder = os.open(order.data_dir, os.O_PATH | os.O_DIRECTORY)
    if os.fstat(folder).st_dev != os.fstat(root).st_dev:
        raise ProbeError(WRONG_FILESYSTEM(order.data_dir, f"{order.data_dir} has left {order.mount.point}"))
    step("statvfs")
    space, needed = os.statvfs(folder), order.threads * order.file_mib
    if (free := space.f_bavail * space.f_frsize // MIB) < needed:
        detail = f"{order.data_dir} has {free} MiB free, and threads times file_mib is {needed}"
        raise ProbeError(NO_RESULT(order.data_dir, detail))
    step("create")
    files = []
    for _ in range(order.threads):
        name = f".healthctl-bench.{os.uname().nodename}.{os.urandom(6).hex()}"
        file = create_new(name, folder)
        os.unlink(name, dir_fd=folder)
        os.ftruncate(file, order.file_mib * MIB)  # fio would delete a shorter file, to lay it out anew
        os.set_inheritable(file, True)
        files.append(f"/proc/self/fd/{file}")
    return files
