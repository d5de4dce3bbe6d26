"""Finding and reading the results below the folders that a report is given."""

import os
import re
from collections.abc import Callable, Sequence

from msgspec import Struct

from agent.clock import iso
from agent.display import seconds_of
from agent.errors import UsageError, error_text
from agent.reasons import NO_REPORT
from agent.tools.burnin.groups import ACCEPTANCE_FILE, GROUP_FILE, Acceptance, Group, GroupResult
from agent.tools.burnin.results import FILE, NodeResult
from agent.tools.collective import topology
from agent.tools.collective.model import Conclusion
from agent.tools.report import collectives
from agent.tools.report.swaps import Sighting
from checks import Finding
from decoding import decode, encoding_of, text_of

TOPOLOGY_FILE = "topology.conf"  # burnin.sbatch saves Slurm's
_DEPTH = 3  # enough for a folder of jobs, each with a folder for each node
_FOLDER = re.compile(r"(.+)-\d{8}T\d{6}Z-[0-9a-f]+")
_COLLECTIVE = re.compile(r'"kind"\s*:\s*"collective"')
_MOST_BYTES = 256 << 20


class Found(Struct):
    """Each result has its folder or file beside it."""

    burn_ins: list[tuple[str, NodeResult]] = []
    tests: list[tuple[str, GroupResult]] = []
    acceptances: list[tuple[str, Acceptance]] = []
    groups: list[Group] = []  # as topologies and saved collectives describe them
    sightings: dict[str, list[Sighting]] = {}  # of each node's parts
    problems: dict[str, list[Finding]] = {}  # by node, or else by the name of what cannot be read


def read(paths: Sequence[str]) -> Found:
    """Raises OSError for a path that cannot be listed. One below it may hold later results, so it gets a row."""
    reader = _Reader()
    for path in map(os.path.abspath, paths):
        if not os.path.isfile(path):
            reader.walk(path, _DEPTH)
        elif os.path.basename(path) in (FILE, GROUP_FILE, ACCEPTANCE_FILE):
            reader.walk(os.path.dirname(path), _DEPTH)
        else:
            reader.load(path, path, reader.collective)
    found = reader.found
    found.burn_ins.sort(key=lambda each: each[1].started)
    found.tests.sort(key=lambda each: each[1].started)
    every = [test for _, test in found.tests]
    narrowed = [(place, collectives.without_repeated(test, every)) for place, test in found.tests]
    found.tests = [(place, test) for place, test in narrowed if test.group.nodes]
    return found


def folder_for_reruns(paths: Sequence[str]) -> str:
    """One in which the same report would find a new burn-in. It looks no deeper than a node's own folder."""
    folders = [path for path in map(os.path.abspath, paths) if os.path.isdir(path)]
    return next((path for path in reversed(folders) if not os.path.exists(f"{path}/{FILE}")), "DIR")


def groups_of(described: topology.Topology) -> list[Group]:
    return [
        *(Group("rack", rack.name, list(rack.nodes)) for rack in described.racks),
        *(Group("pod", pod.name, list(pod.nodes)) for pod in described.pods),
    ]


class _Reader:
    def __init__(self) -> None:
        self.found = Found()
        self._read: set[str] = set()

    def walk(self, folder: str, depth: int) -> None:
        found = self.found
        names = [FILE] if _FOLDER.fullmatch(os.path.basename(folder)) else sorted(os.listdir(folder))
        if FILE in names:
            self.load(folder, f"{folder}/{FILE}", self._burn_in)
            return
        if GROUP_FILE in names:
            self.load(folder, f"{folder}/{GROUP_FILE}", self._group_test)
            return
        if ACCEPTANCE_FILE in names and os.path.realpath(f"{folder}/{ACCEPTANCE_FILE}") not in self._read:
            depth = _DEPTH  # however deep an acceptance lies, all of it is read
        for name in names:
            path = os.path.join(folder, name)
            if name == ACCEPTANCE_FILE:
                self.load(
                    folder, path, lambda at, text: found.acceptances.append((at, decode(text, Acceptance)))
                )
            elif name == TOPOLOGY_FILE:
                self.load(
                    path, path, lambda at, text: found.groups.extend(groups_of(topology.parse(text, at)))
                )
            elif os.path.isfile(path):
                if name.endswith(".json") and _may_be_collective(path):
                    self.load(path, path, self.collective)
            elif depth:
                self._descend(path, depth - 1)

    def load(self, place: str, file: str, take: Callable[[str, str], None]) -> None:
        """Once, though it may lie below several of the folders given."""
        if (real := os.path.realpath(file)) in self._read:
            return
        self._read.add(real)
        try:
            if os.path.getsize(file) > _MOST_BYTES or not os.path.isfile(file):
                raise ValueError(f"it is not a plain file of up to {_MOST_BYTES >> 20} MiB")
            with open(file, "rb") as opened:
                take(place, text_of(opened.read()))
        except (OSError, ValueError, UsageError) as error:
            self._unreadable(place, file, error)

    def collective(self, file: str, text: str) -> None:
        conclusion = decode(text, Conclusion)
        started = seconds_of(at) if (at := conclusion.run.started_at) else os.path.getmtime(file)
        self.found.tests += [(file, result) for result in collectives.results(conclusion, started)]
        for node, facts in conclusion.nodes.items():
            self._saw(node, Sighting(started, iso(started), collectives.inventory(facts)))
        self.found.groups += collectives.groups(conclusion)

    def _burn_in(self, folder: str, text: str) -> None:
        result = decode(text, NodeResult)
        self.found.burn_ins.append((folder, result))
        self._saw(result.node, Sighting(result.started, result.started_at, result.inventory))

    def _group_test(self, folder: str, text: str) -> None:
        result = decode(text, GroupResult)
        self.found.tests.append((folder, result))
        for node, inventory in result.inventories.items():
            self._saw(node, Sighting(result.started, result.started_at, inventory))

    def _saw(self, node: str, sighting: Sighting) -> None:
        self.found.sightings.setdefault(node, []).append(sighting)

    def _descend(self, path: str, depth: int) -> None:
        try:
            self.walk(path, depth)
        except NotADirectoryError:
            pass
        except OSError as error:
            if os.path.basename(path) != "lost+found":
                self._unreadable(path, path, error)

    def _unreadable(self, place: str, what: str, error: Exception) -> None:
        name = os.path.basename(place)
        node = named[1] if (named := _FOLDER.fullmatch(name)) else name
        action = "Make it readable, or restore it. Or else move that result away, and run its test again."
        finding = NO_REPORT(node, f"cannot read {what}: {error_text(error)}", action=action)
        self.found.problems.setdefault(node, []).append(finding)


def _may_be_collective(path: str) -> bool:
    """A folder also holds other JSON, such as an earlier report. An empty file may be a run that was killed."""
    try:
        with open(path, "rb") as file:
            start = file.read(4096)
    except OSError:
        return True
    if not start:
        return "collective" in os.path.basename(path)
    return bool(_COLLECTIVE.search(start.decode(encoding_of(start), errors="ignore")))
