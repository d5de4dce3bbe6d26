"""What the processes of a job that seems hung are doing. It reads /proc and sends no signal."""

import contextlib
import os
import re
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from msgspec import Struct, structs

from checks import Diagnosis
from checks.readers.jobs import job_of
from checks.readers.processes import inspect
from checks.rules.hangs import WORDS, Hang, classify, odd_one_out

T = TypeVar("T")

_SAMPLES = 5
_READ_SECONDS = 2
# A launcher's own numbering comes first: under srun, all of torchrun's workers share one SLURM_PROCID.
_RANK_VARIABLES = ("RANK", "OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK", "SLURM_PROCID")
_MOST_TELLING: tuple[Hang, ...] = ("stopped", "driver", "spinning", "waiting")
_STORAGE = re.compile(r"nfs|rpc_|fuse|request_wait_answer|lustre|ptlrpc|folio_wait|wait_on_page|io_schedule")


class Process(Struct):
    pid: int
    name: str
    hang: Hang
    state: str  # of the thread that is stuck, if one is
    wait_channel: str
    busy: float
    rank: int | None = None
    rank_variable: str = ""
    kernel_stack: list[str] = []  # innermost first; only root may read it

    def __str__(self) -> str:
        return f"pid {self.pid}" if self.rank is None else f"rank {self.rank} (pid {self.pid})"

    @property
    def doing(self) -> str:
        on_storage = self.hang == "driver" and _STORAGE.search(
            " ".join([self.wait_channel, *self.kernel_stack])
        )
        return "stuck in a file system" if on_storage else WORDS[self.hang]


class Conclusion(Struct):
    text: str
    suspects: list[int] = []


def pids_of_job(job: str, procfs: str) -> list[int]:
    pids = [pid for pid in _numbers_in(procfs) if pid != os.getpid()]
    jobs = _read_apart(lambda pid: job_of(pid, procfs), pids)
    return [pid for pid in pids if jobs.get(pid) == job]


def examine(pids: Sequence[int], procfs: str, seconds: float) -> list[Process]:
    """Watch these processes for `seconds`. Those that are gone by then are left out."""
    pids = [pid for pid in pids if inspect(pid, procfs)]
    if not pids:
        return []
    start = time.monotonic()
    samples: list[dict[int, tuple[Diagnosis | None, dict[int, Diagnosis]]]] = []
    for index in range(_SAMPLES):
        time.sleep(seconds / (_SAMPLES - 1) if index else 0)
        samples.append({pid: (inspect(pid, procfs), _threads(pid, procfs)) for pid in pids})
    elapsed = time.monotonic() - start

    processes: dict[int, Process] = {}
    stacks: dict[int, str] = {}
    for pid in pids:
        (first, _), (last, _) = samples[0][pid], samples[-1][pid]
        if first and last and (thread := _telling_thread(pid, [sample[pid][1] for sample in samples])):
            seen = structs.replace(thread, busy=round((last.cpu_seconds - first.cpu_seconds) / elapsed, 2))
            name = _read(f"{procfs}/{pid}/comm").strip()
            processes[pid] = Process(pid, name, classify(seen), seen.state, seen.wait_channel, seen.busy)
            stacks[pid] = f"{procfs}/{pid}/task/{thread.pid}/stack"
    for pid, environment in _read_apart(lambda pid: _read(f"{procfs}/{pid}/environ"), processes).items():
        processes[pid].rank_variable, processes[pid].rank = rank_in(environment)
    for pid, stack in _read_apart(lambda pid: _read(stacks[pid]), processes).items():
        processes[pid].kernel_stack = re.findall(r"\] (\w[\w.]*)", stack)
    return list(processes.values())


def rank_in(environment: str) -> tuple[str, int | None]:
    for variable in _RANK_VARIABLES:
        if found := re.search(rf"(?:^|\0){variable}=([0-9]{{1,9}})(?:\0|\Z)", environment):
            return variable, int(found[1])
    return "", None


def conclude(processes: Sequence[Process]) -> Conclusion:
    for hang in ("stopped", "driver"):
        if stuck := [process for process in processes if process.hang == hang]:
            text = "; ".join(f"{process} is {process.doing}" for process in stuck)
            return Conclusion(f"{text}. Any peers wait for that.", [process.pid for process in stuck])
    ranks = _ranks(processes)
    hangs = [rank.hang for rank in ranks]
    if (odd := odd_one_out(hangs)) is not None:
        text = f"{ranks[odd]} is {hangs[odd]} while the other {len(ranks) - 1} are {hangs[odd - 1]}"
        return Conclusion(
            f"{text}: it is the likeliest never to have reached the collective.", [ranks[odd].pid]
        )
    counts = " and ".join(f"{hangs.count(hang)} {hang}" for hang in _MOST_TELLING if hang in hangs)
    return Conclusion(
        f"No process stands out: {counts}. A rank in a collective can do either, as can one that works. "
        "If the job is hung, run this on its other nodes."
    )


def _ranks(processes: Sequence[Process]) -> list[Process]:
    """One process to speak for each rank, since its shell and data loaders carry its number too."""
    for variable in _RANK_VARIABLES:
        ranks: dict[int | None, Process] = {}
        for process in sorted(processes, key=lambda process: _MOST_TELLING.index(process.hang)):
            if process.rank_variable == variable:
                ranks.setdefault(process.rank, process)
        if ranks:
            return list(ranks.values())
    return list(processes)


def _threads(pid: int, procfs: str) -> dict[int, Diagnosis]:
    tasks = f"{procfs}/{pid}/task"
    return {
        tid: seen for tid in _numbers_in(tasks) if (seen := inspect(tid, tasks)) and seen.state not in "ZX"
    }


def _telling_thread(pid: int, samples: list[dict[int, Diagnosis]]) -> Diagnosis | None:
    """A thread that never left state D; else the busiest that runs; else the main one."""
    threads = samples[-1]
    for tid, thread in threads.items():
        if all(tid in sample and sample[tid].state == "D" for sample in samples):
            return thread
    running = [thread for thread in threads.values() if thread.state == "R"]
    chosen = max(running, key=lambda thread: thread.cpu_seconds, default=threads.get(pid))
    chosen = chosen or next(iter(threads.values()), None)
    # A moment in state D is ordinary I/O.
    return structs.replace(chosen, state="S") if chosen and chosen.state == "D" else chosen


def _read_apart(read: Callable[[int], T], pids: Iterable[int]) -> dict[int, T]:
    """What comes back in time. These files wait for locks that a process stuck in a driver can hold."""
    results: dict[int, T] = {}

    def run(pid: int) -> None:
        results[pid] = read(pid)

    readers = [threading.Thread(target=run, args=[pid], daemon=True) for pid in pids]
    for reader in readers:
        reader.start()
    deadline = time.monotonic() + _READ_SECONDS
    for reader in readers:
        reader.join(max(0, deadline - time.monotonic()))
    return dict(results)


def _numbers_in(folder: str) -> list[int]:
    with contextlib.suppress(OSError):
        return sorted(int(name) for name in os.listdir(folder) if name.isdecimal())
    return []


def _read(path: str) -> str:
    with contextlib.suppress(OSError), open(path, errors="replace") as file:
        return file.read()
    return ""
