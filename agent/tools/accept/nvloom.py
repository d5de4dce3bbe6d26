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


def judge(stdout: str, stderr: str, problem: str, nodes: Sequence[str], floor: float | None) -> Verdict:
    """`problem` says how it ended, unless it exited with 0."""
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
    elif len(hosts) < len(processes) or len(set(hosts.values())) != len(nodes):
        detail = f"it had {counted(len(hosts), 'rank')} on {len(set(hosts.values()))} of {len(nodes)} nodes"
        verdict.findings.append(_no_result(detail))
    else:
        verdict.findings += _gaps(cases)
        for ranks, finding in _slow(cases, gpus, floor):
            if len(ranks) == 1 and (node := hosts.get(ranks[0], "")) in nodes:
                verdict.by_node.setdefault(node, []).append(finding)
            else:
                verdict.findings.append(finding)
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
        # In the other cases a row is no single GPU or pair, or is not in GB/s for one copy.
        elif (row := _ROW.fullmatch(line)) and case.name.startswith(("gpu_to_rack_", "bisect_")):
            # N/A is a rate of zero, which its own summary leaves out.
            cells = [0.0 if cell == "N/A" else float(cell) for cell in _CELL.findall(row[3])]
            ranks = tuple(int(rank) for rank in row.groups()[:2] if rank)
            case.rows[ranks] = statistics.median(cells or [0.0])
    return cases[1:]


def _gaps(cases: list[_Case]) -> Iterator[Finding]:
    measured = any(case.lowest for case in cases)
    if not cases:
        yield _no_result("it ran no test")
    if waived := [case.name for case in cases if case.waived]:
        yield _no_result(f"it waived {', '.join(waived)}", "warn" if measured else "error")
    if empty := [case.name for case in cases if not (case.done and (case.lowest or case.waived))]:
        yield _no_result(f"it gave no figure for {', '.join(empty)}")


def _slow(
    cases: list[_Case], gpus: dict[int, str], floor: float | None
) -> Iterator[tuple[tuple[int, ...], Finding]]:
    """Each GPU or pair once, by its worst case. With no ranks, the whole rack."""
    worst: dict[tuple[int, ...], tuple[float, Finding]] = {}
    for case in (case for case in cases if case.rows):
        median = statistics.median_high(case.rows.values())
        rack_is_slow = median < (floor or 0)
        for ranks, rate in ({(): median} if rack_is_slow else case.rows).items():
            under = rate < (floor or 0)
            if under or rate < median * (1 - _SLOWER_BY):
                what = " to ".join(gpus.get(rank, f"rank {rank}") for rank in ranks) or "the median GPU"
                against = f"the floor of {floor:g}" if under else f"the median of {median:.0f}"
                detail = f"{what}: {rate:.0f} GB/s in {case.name}, below {against}"
                finding = NVLOOM_SLOW(what, detail, status="fail" if under or not rate else "warn")
                if ranks not in worst or rate < worst[ranks][0]:
                    worst[ranks] = rate, finding
    for ranks, (_, finding) in worst.items():
        # A pair cannot tell which end is slow, and adds nothing once one end is known to be.
        ends = [worst[(rank,)][1].status for rank in ranks if len(ranks) == 2 and (rank,) in worst]
        if not {"fail", finding.status} & set(ends):
            yield ranks, finding
