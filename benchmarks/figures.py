"""A measured figure against its targets, and the meters that take one."""

import time
from dataclasses import dataclass

import psutil


@dataclass
class Figure:
    name: str
    value: float
    unit: str  # ms, x, 1/ for a fraction, or none for a count
    must: float | None = None
    goal: float | None = None
    detail: str = ""

    @property
    def missed(self):
        return self.must is not None and self.value > self.must

    @property
    def measured(self):
        return self._show(self.value) + (f" ({self.detail})" if self.detail else "")

    def __str__(self):
        verdict = "**miss**" if self.missed else "goal" if self.goal and self.value <= self.goal else "met"
        targets = f"{self._show(self.must)} | {self._show(self.goal)}"
        return f"| {self.name} | {self.measured} | {targets} | {'' if self.must is None else verdict} |"

    def _show(self, value):
        if value is None:
            return ""
        if self.unit == "1/":
            return f"1/{1 / value:.3g}"
        return f"{value:.3g}x" if self.unit == "x" else f"{rounded(value)} {self.unit}".strip()


def rounded(value):
    """To three digits, with no exponent."""
    return f"{float(f'{value:.3g}'):,g}"


def percentile(values, share):
    return sorted(values)[min(len(values) - 1, int(share * len(values)))]


def milliseconds(work, *arguments):
    started = time.perf_counter()
    work(*arguments)
    return (time.perf_counter() - started) * 1000


def family(pid):
    root = psutil.Process(pid)
    return [root, *root.children(recursive=True)]


def cpu_milliseconds(pid):
    """Of a process, its living descendants and all that they have reaped. Call it between probes."""
    total = 0.0
    for process in family(pid):
        times = process.cpu_times()
        # The process's own CPU clock counts nanoseconds; reaped children come only in ticks of 10 ms.
        total += time.clock_gettime(~process.pid << 3 | 2) + times.children_user + times.children_system
    return total * 1000


def pss_mib(pid):
    return sum(process.memory_full_info().pss for process in family(pid)) / 2**20
