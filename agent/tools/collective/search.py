"""One test on one path in a scope's groups: run them, search those that fail, and run them without the culprits."""

from collections import defaultdict
from collections.abc import Generator, Iterable, Mapping, Sequence

from agent import reasons
from agent.config.hostlist import compress
from agent.tools.collective import pairing, wording
from agent.tools.collective.bandwidth import Yardstick
from agent.tools.collective.model import BROKEN, PATHS, Path, Trial, TrialResult
from agent.tools.collective.network import SAME_LEAF, Network
from agent.tools.collective.proof import Culprit, Evidence, Nodes, only_suspect, was_only_slow
from agent.tools.collective.record import Measure, Record, Step
from agent.tools.collective.topology import Group
from checks import Finding

Rounds = Generator[list[Trial], list[TrialResult], None]  # yields a round's trials, and is sent their results
Failures = dict[str, list[TrialResult]]  # by the group's name

MAX_RUNS = 5  # of one group
MAX_ROUNDS = 8  # of pairs, between two runs
_OVER_NICS: tuple[Path, ...] = ("nics", "rails")


class Search:
    def __init__(self, record: Record, step: Step, groups: Sequence[Group], floor: float | None) -> None:
        self.record, self.step = record, step
        self.groups = {group.name: group.nodes for group in groups}
        self.title = wording.title(step.test, step.path)
        self.absent = record.left_out[step.test, step.path]
        self.network = Network(record.topology, step.path)
        self.yardstick = Yardstick(record.options, record.facts, floor)
        self.results: list[TrialResult] = []
        self.latest: dict[str, Measure] = {}
        self.failures: dict[Nodes, list[TrialResult]] = defaultdict(list)

    def rounds(self) -> Rounds:
        self._leave_out_nodes_without_nics()
        pending, compared = list(self.groups), set[str]()
        for run in range(1, MAX_RUNS + 1):
            groups = {name: nodes for name in pending if len(nodes := self._present(name)) > 1}
            if not groups:
                break
            yield from self._run(groups, search=False)
            failed, spent = self._note_failures(groups, last=run == MAX_RUNS)
            if run < MAX_RUNS:
                yield from self._try_without_suspects(spent)
            for name, failures in spent.items():
                if self._present(name) == groups[name]:
                    self._give_up(name, failures)
            unjudged = [name for name in groups if name not in compared and self._needs_comparing(name)]
            compared.update(unjudged)
            if failed or unjudged:
                yield from self._search(failed + unjudged, run)
            pending = [name for name in groups if name in failed or self._present(name) != groups[name]]
            if any(
                self.latest[name].verdict == "slow" and self._present(name) == groups[name] for name in failed
            ):
                # The groups that it was compared with may have had a lucky run, so they repeat too.
                pending += [name for name in self._passed() if name not in pending]
        self._report_errors()
        self._report_what_went_away()

    def _leave_out_nodes_without_nics(self) -> None:
        """If no node has any, the site's plugin may use a network that is not RDMA."""
        facts = self.record.facts
        if self.step.path in _OVER_NICS and any(each.nics for each in facts.values()):
            present = (node for name in self.groups for node in self._present(name))
            if nodes := [node for node in present if not facts[node].nics]:
                detail = f"{compress(nodes)}: no RDMA NIC is up, though other nodes have some"
                self.record.report(reasons.NOT_TESTED("", detail), nodes, self.step)
                self.record.leave_out(nodes, paths=(*_OVER_NICS, "default"))

    def _passed(self) -> list[str]:
        return [name for name, measure in self.latest.items() if measure.verdict == "pass"]

    def _present(self, name: str) -> Nodes:
        return tuple(node for node in self.groups[name] if node not in self.absent)

    def _run(self, groups: Mapping[str, Nodes], *, search: bool) -> Rounds:
        record, yardstick, (scope, test, path) = self.record, self.yardstick, self.step
        results = yield [
            Trial(
                name=name,
                nodes=nodes,
                test=test,
                path=path,
                scope="search" if search else scope,
                round=record.rounds + 1,
            )
            for name, nodes in groups.items()
        ]
        record.rounds += 1
        self.results += results
        yardstick.add(results)
        for result in results:
            trial = result.trial
            if not search:
                measure = Measure(
                    result, yardstick.verdict(result), yardstick.like(result), yardstick.published(result)
                )
                self.latest[trial.name] = record.measures[self.step, trial.name] = measure
            if result.outcome == "error":
                causes = {hint.node: hint.detail or result.detail for hint in result.hints}
                if causes.keys() < set(trial.nodes):  # an error on all of them is about the test or the path
                    record.could_not_start(causes, self.step)

    def _note_failures(self, names: Iterable[str], *, last: bool) -> tuple[list[str], Failures]:
        """The groups that failed and have tries left, and the failures of those that have none."""
        failed, spent = [], {}
        for name in names:
            result, verdict, *_ = self.latest[name]
            if verdict in ("pass", "error"):
                continue
            failures = self.failures[result.trial.nodes]
            failures.append(result)
            tries = 2 if verdict == "slow" and not self.yardstick.noisy else 3
            if len(failures) < tries and not last:
                failed.append(name)
            else:
                spent[name] = failures
        return failed, spent

    def _try_without_suspects(self, spent: Failures) -> Rounds:
        """For a node that passes in pairs and breaks larger groups, where the ranks pointed at it each time.

        Its group must complete without it, and still break without each of two other nodes. Else the fault
        could be in the group's size.
        """
        suspects = {name: node for name, failures in spent.items() if (node := only_suspect(failures))}
        proofs: Failures = defaultdict(list)
        for turn in range(3):
            groups = {}
            for name, suspect in suspects.items():
                nodes = self._present(name)
                out = sorted(nodes, key=lambda node: node != suspect)[turn]
                groups[f"{name} without {out}"] = tuple(node for node in nodes if node != out)
            if not groups:
                return
            yield from self._run(groups, search=True)
            for name, result in zip(list(suspects), self.results[-len(groups) :], strict=True):
                if result.outcome not in (BROKEN if turn else ("completed",)):
                    del suspects[name]
                elif turn:
                    proofs[name].append(result)
        for name, suspect in suspects.items():
            self._blame(Culprit((suspect,), proofs[name]))

    def _needs_comparing(self, name: str) -> bool:
        """Whether pairs could show a slow part, which the group's own figure cannot for want of like groups."""
        result, verdict, like, _ = self.latest[name]
        nodes = result.trial.nodes
        if verdict != "pass" or like is not None or self.record.options.beside_load:
            return False
        if sum(len(self._present(each)) for each in self.groups) < 3:
            return False
        return not self._parts_ran(nodes) or len({self.network.leaf[node] for node in nodes}) >= 3

    def _parts_ran(self, nodes: Nodes) -> bool:
        """Whether each of these nodes passed this test in a smaller group."""
        smaller = (
            measure.result.trial.nodes
            for (step, _), measure in self.record.measures.items()
            if step[1:] == self.step[1:] and step != self.step and measure.verdict == "pass"
        )
        return not set(nodes).difference(*smaller)

    def _search(self, names: Sequence[str], run: int) -> Rounds:
        groups = [self._present(name) for name in names]
        good = [nodes for name in self._passed() if name not in names and (nodes := self._present(name))]
        spans: dict[str, int] = {}
        for group in groups:
            spans |= dict.fromkeys(group, self.network.span(group))
        start = len(self.results)
        evidence = Evidence(self.network, self.yardstick, spans, good, [])
        for turn in range(MAX_ROUNDS):
            if not (pairs := pairing.next_pairs(evidence, groups, self.absent, run - 1 + turn)):
                break
            if turn == 0:
                pairs += pairing.controls(evidence, good, pairs)
            elif evidence.lacks_healthy_figures():
                cleared = [tuple(node for node in group if node in evidence.passed) for group in groups]
                pairs += pairing.controls(evidence, good + cleared, pairs)
            yield from self._run({"+".join(pair): pair for pair in pairs}, search=True)
            evidence = Evidence(self.network, self.yardstick, spans, good, self.results[start:])
        for culprit in evidence.culprits(groups):
            self._blame(culprit)
        self._report_undecided(evidence)

    def _blame(self, culprit: Culprit) -> None:
        record = self.record
        if culprit.switch:
            record.switches.append(switch := wording.switch_blame(culprit, self.yardstick))
            record.report(switch.finding, culprit.nodes, self.step)
            # NVLink and the NICs have switches of their own, so the other can still be tested.
            other = ("nvlink",) if self.network.connected else _OVER_NICS
            record.leave_out(culprit.nodes, paths=[path for path in PATHS if path not in other])
        else:
            record.blames.append(blame := wording.node_blame(culprit, record.facts, self.yardstick))
            record.report(blame.finding, culprit.nodes, self.step)
            record.leave_out(culprit.nodes)

    def _report_undecided(self, evidence: Evidence) -> None:
        """Nodes that only failed, with no proof of why. Doubtful slowness is left to the group's next run."""
        broke = {
            node: evidence.failures[node]
            for node in evidence.spans
            if node not in evidence.passed and node not in self.absent
            if evidence.is_proven_bad(node) or not all(map(was_only_slow, evidence.failures[node]))
        }
        if not broke:
            return
        failures = [result for each in broke.values() for result in each]
        what = f"{self.title} on {compress(broke)} {wording.ending(failures[0], self.yardstick)}"
        if evidence.passes or len(broke) < 3:
            too_few = "too few good nodes are left to prove a node or a switch bad"
            self._set_aside(
                reasons.NO_CULPRIT("", f"{what}; {too_few}{wording.pointed_at(failures)}"), tuple(broke)
            )
        else:
            self._set_aside(reasons.SETUP("", f"every group and every pair failed: {what}"), tuple(broke))

    def _give_up(self, name: str, failures: list[TrialResult]) -> None:
        last, nodes = failures[-1], failures[-1].trial.nodes
        what = f"{self.title} in {name} {wording.ending(last, self.yardstick)}"
        slow = all(map(was_only_slow, failures))
        status = "warn" if slow and not all(map(self.yardstick.below_floor, failures)) else "fail"
        if len(failures) > 1 and self.network.span(nodes) != SAME_LEAF and self._parts_ran(nodes):
            culprit = Culprit(nodes, failures, self.network.switch_above(nodes))
            switch = wording.switch_blame(culprit, self.yardstick, status=status)
            self.record.switches.append(switch)
            finding = switch.finding
        elif slow:
            finding = reasons.SLOW_GROUP(name, f"{what}; no node stands out in pairs", status=status)
        else:
            why = f"the search in pairs found no culprit{wording.pointed_at(failures)}"
            finding = reasons.NO_CULPRIT(name, f"{what}; {why}", status=status)
        if slow:
            self.record.report(finding, nodes, self.step)
        else:
            self._set_aside(finding, nodes)

    def _set_aside(self, finding: Finding, nodes: Nodes) -> None:
        """These nodes would only fail the larger groups in the same way, as would a mix of all paths."""
        self.record.report(finding, nodes, self.step)
        self.record.leave_out(nodes, [self.step.test], [self.step.path, "default"])

    def _report_errors(self) -> None:
        errors: dict[str, list[str]] = defaultdict(list)
        for name, (result, verdict, *_) in self.latest.items():
            if verdict == "error" and len(self._present(name)) > 1:
                errors[wording.ending(result)] += self._present(name)
        for ending, nodes in errors.items():
            finding = reasons.NOT_TESTED("", f"{self.title} on {compress(nodes)} {ending}")
            self.record.report(finding, nodes, self.step)

    def _report_what_went_away(self) -> None:
        """A slow run that is not confirmed is noise. Any other failure needs a cause."""
        for name, (result, verdict, *_) in self.latest.items():
            if verdict == "pass" and any(map(was_only_slow, self.failures[result.trial.nodes])):
                self.record.notes.append(f"{self.title} in {name} was slow at first, but not again.")
        broken = [result for result in self.results if result.outcome in BROKEN]
        unexplained = [result for result in broken if self.absent.isdisjoint(result.trial.nodes)]
        told: set[str] = set()
        # Wrong data comes first, and a pair says more than the group that it is in.
        for result in sorted(unexplained, key=lambda each: (each.outcome != "wrong", len(each.trial.nodes))):
            if told.isdisjoint(nodes := result.trial.nodes):
                told.update(nodes)
                what = f"{self.title} on {compress(nodes)} {wording.ending(result)}"
                detail = f"{what}; it did not come again{wording.pointed_at([result])}"
                status = "fail" if result.outcome == "wrong" else "error"
                self.record.report(reasons.NOT_REPEATED("", detail, status=status), nodes, self.step)
