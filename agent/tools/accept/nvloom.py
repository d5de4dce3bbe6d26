"""Judging what nvloom_cli prints. It has no floor, and exits with 0 when it waives a test."""

import re
import statistics
from collections.abc import Iterator, Sequence

from msgspec import Struct

from agent.reasons import NVLOOM_NO_RESULT, NVLOOM_SLOW, NVLOOM_WRONG_DATA
from agent.tools.accept.verdict import Verdict
from agent.tools.burnin.groups import Figure
from checks import Finding, counted

PROGRAM = "nvloom_cli"
# The suites that its README recommends, but for rack-to-rack: it runs within one rack here.
DEFAULT = ("srun", "--ntasks-per-node={gpus}", PROGRAM, "-s", "gpu-to-rack", "fabric-stress")

_SLOWER_BY = 0.15
_PROCESS = re.compile(r"^Process +(\d{1,9}) \((\S+)\): device (\d+): (.*); rackGuid:", re.MULTILINE)
_ROW = re.compile(r"(\d{1,9})(?:->(\d{1,9}))?\t(.*)")
_CELL = re.compile(r"(?:^|\t)(N/A|\d{1,9}\.\d+)")
_LOWEST = re.compile(r"Min \S+ (\d{1,12}\.\d+) (\S+)")
_WRONG_DATA = re.compile(r"^\[(\S+):(\d+)\]: ASSERT in expression 0 == copy\.dst->check", re.MULTILINE)


class _Case(Struct):
    name: str
    done: bool = False
    waived: bool = False
    lowest: Figure | None = None
    rows: dict[tuple[int, ...], float] = {}  # GB/s by the rank of a GPU, or the ranks of a pair

    @property
    def by_gpu(self) -> bool:
        """In the other cases a row is no single GPU or pair, or is not in GB/s for one copy."""
        return self.name.startswith(("gpu_to_rack_", "bisect_"))


def judge(
    stdout: str, stderr: str, problem: str, nodes: Sequence[str], size: int, floor: float | None
) -> Verdict:
    """`problem` says how it ended, unless it exited with 0. `size` is the number of the nodes' GPUs."""
    processes = _PROCESS.findall(stdout)
    hosts = {int(rank): host if host in nodes else host.partition(".")[0] for rank, host, _, _ in processes}
    gpus = {int(rank): f"GPU {device} of {hosts[int(rank)]}, {name}" for rank, _, device, name in processes}
    cases = _cases(stdout)
    verdict = Verdict(figures=[case.lowest for case in cases if case.lowest])
    if wrong := _WRONG_DATA.search(stderr):
        verdict.findings.append(
            NVLOOM_WRONG_DATA(wrong[1], f"GPU {wrong[2]} of {wrong[1]} received wrong data")
        )
    elif problem:
        verdict.findings.append(_no_result(problem))
    # With no MPI behind the launcher, each process is rank 0 of a world of its own, and copies nothing.
    elif len(hosts) < max(len(processes), size) or len(set(hosts.values())) != len(nodes):
        had = f"{counted(len(hosts), 'rank')} on {len(set(hosts.values()))} of {len(nodes)} nodes"
        verdict.findings.append(_no_result(f"it had {had}, which have {counted(size, 'GPU')}"))
    else:
        verdict.findings += _gaps(cases, len(hosts), floor)
        by_node: dict[str, list[Finding]] = {}
        for ranks, finding in _slow(cases, gpus, floor):
            if len(ranks) == 1 and (node := hosts.get(ranks[0], "")) in nodes:
                by_node.setdefault(node, []).append(finding)
            else:
                verdict.findings.append(finding)
        verdict.add(by_node, nodes)
        verdict.summary = f"{counted(len(verdict.figures), 'case')} on {counted(len(gpus), 'GPU')}"
        verdict.summary += "" if floor else " (no floor set)"
    return verdict


def _no_result(detail: str, status: str = "error") -> Finding:
    return NVLOOM_NO_RESULT(PROGRAM, f"{PROGRAM}: {detail}", status=status)


def _cases(stdout: str) -> list[_Case]:
    cases = [_Case("")]
    for line in stdout.splitlines():
        case = cases[-1]
        if line.startswith("Running "):
            cases.append(_Case(line.removeprefix("Running ")))
        elif line == f"Done {case.name}":
            case.done = True
        elif line == "testcase WAIVED":
            case.waived = True
        elif lowest := _LOWEST.fullmatch(line):
            case.lowest = Figure(case.name, float(lowest[1]), lowest[2])
        elif case.by_gpu and (row := _ROW.fullmatch(line)) and (cells := _CELL.findall(row[3])):
            ranks = tuple(int(rank) for rank in row.groups()[:2] if rank)
            # N/A is a rate of zero, which its own summary leaves out.
            case.rows[ranks] = statistics.median(0.0 if cell == "N/A" else float(cell) for cell in cells)
    return cases[1:]


def _gaps(cases: list[_Case], ranks: int, floor: float | None) -> Iterator[Finding]:
    measured = any(case.lowest for case in cases)
    if not cases:
        yield _no_result("it ran no test")
    if waived := [case.name for case in cases if case.waived]:
        yield _no_result(f"it waived {', '.join(waived)}", "warn" if measured else "error")
    if empty := [case.name for case in cases if not (case.done and (case.lowest or case.waived))]:
        yield _no_result(f"it gave no figure for {', '.join(empty)}")
    elif unread := [case.name for case in cases if case.by_gpu and case.lowest and len(case.rows) < ranks]:
        yield _no_result(f"not every GPU's figure can be read in {', '.join(unread)}")
    elif floor and measured and not any(case.rows for case in cases):
        yield _no_result("--nvloom-floor needs a gpu_to_rack or bisect case, and none ran")


def _slow(
    cases: list[_Case], gpus: dict[int, str], floor: float | None
) -> Iterator[tuple[tuple[int, ...], Finding]]:
    """Each GPU or pair once, by its worst case. With no ranks, the whole rack."""
    worst: dict[tuple[int, ...], tuple[float, Finding]] = {}
    for case in (case for case in cases if case.rows and case.lowest):
        median = statistics.median_high(case.rows.values())
        rack_is_slow = not median or median < (floor or 0)
        for ranks, rate in ({(): median} if rack_is_slow else case.rows).items():
            under = rate < (floor or 0)
            if under or not rate or rate < median * (1 - _SLOWER_BY):
                what = " to ".join(gpus.get(rank, f"rank {rank}") for rank in ranks) or "the median GPU"
                against = f"the floor of {floor:g}" if under else f"the median of {median:.0f}"
                detail = f"{what}: {rate:.0f} GB/s in {case.name}" + (f", below {against}" if rate else "")
                finding = NVLOOM_SLOW(what, detail, status="fail" if under or not rate else "warn")
                if ranks not in worst or rate < worst[ranks][0]:
                    worst[ranks] = rate, finding
    for ranks, (_, finding) in worst.items():
        # A pair cannot tell which end is slow, and adds nothing once one end is known to be.
        ends = [worst[(rank,)][1].status for rank in ranks if len(ranks) == 2 and (rank,) in worst]
        if not {"fail", finding.status} & set(ends):
            yield ranks, finding
