"""`healthctl check --replay`: choosing the config for each file, and showing what came of them all."""

import argparse
import copy
import os
from collections.abc import Iterator
from typing import Any

from agent import display
from agent.cli import adhoc
from agent.config import files, reading
from agent.config.boards import Choice
from agent.config.build import Document, resolve
from agent.config.hostlist import compress
from agent.config.schema import PROLOG, Config
from agent.config.specs import type_of
from agent.display import lines
from agent.display.lines import Line
from agent.engine.configuration import build
from agent.errors import UsageError
from agent.text import EXIT_CODES
from agent.tools.snapshots import file
from agent.tools.snapshots.replay import Replay, replay
from checks import counted
from checks.catalog import built_in_types
from checks.contract.findings import worst
from checks.contract.judging import plain


def run(arguments: argparse.Namespace) -> int:
    if arguments.log or arguments.budget:
        raise UsageError("--replay probes nothing, so it takes neither --log nor --budget")
    source = arguments.config or os.environ.get("HEALTHCTL_CONFIG")
    given = _Given(source, arguments) if source else None
    replays, refused = [], []
    for path in arguments.replay:
        try:
            snapshot = file.read(path)
            own, absent = ({}, []) if given else _without_absent_plugins(snapshot.config)
            config, only = (
                given.on(snapshot) if given else _configure([("its config", own)], arguments, absent)
            )
            replays.append(replay(path, snapshot, config, only=only, as_recorded=absent))
        except UsageError as error:
            refused.append({"file": path, "why": str(error)})
            display.complain(f"{path}: {error}")
    status = "error" if refused else worst(each.status for each in replays)
    if arguments.json:
        outcome = {"schema": 1, "config": source, "status": status, "snapshots": replays, "refused": refused}
        display.print_json(plain(outcome))
    elif replays:
        under = (source or "the config in each snapshot") + "".join(f", {text}" for text in arguments.set)
        for each in replays:
            _show(each, in_full=len(arguments.replay) == 1)
        lines.show(_summary(replays, len(refused), under))
    return EXIT_CODES[status]


class _Given:
    """The config that the command names, as each snapshot's node would read it."""

    def __init__(self, source: str, arguments: argparse.Namespace) -> None:
        self._written, self._arguments = reading.read_files(source), arguments
        self._built: dict[str, tuple[Config, list[str]]] = {}
        # Where no node could read it differently, a mistake is the command's and not each snapshot's.
        documents, found = reading.settle(self._written, "", lambda _: Choice("", ""))
        if not (found.choice or files.limits(self._written)):
            self._build(documents)

    def on(self, snapshot: file.Snapshot) -> tuple[Config, list[str]]:
        def recorded(_: object) -> Choice:
            if snapshot.auto_preset is None:
                raise UsageError('it is too old to say what preset = "auto" picks on its node; name a preset')
            return Choice(snapshot.auto_preset, "as recorded")

        slurm = snapshot.config.get("slurm")
        node = slurm.get("node") if isinstance(slurm, dict) else None
        return self._build(reading.settle(self._written, snapshot.node, recorded, node).documents)

    def _build(self, documents: list[Document]) -> tuple[Config, list[str]]:
        if (key := repr(documents)) not in self._built:
            self._built[key] = _configure(documents, self._arguments)
        return self._built[key]


def _configure(
    documents: list[Document], arguments: argparse.Namespace, absent: list[str] | None = None
) -> tuple[Config, list[str]]:
    """The whole config, for its gate, and the checks that the command names."""
    documents, names = adhoc.with_settings(documents, arguments.names, arguments.set)
    config = build(documents)
    only = resolve(names, files.merge(documents)[0].get("checks"))
    if unknown_names := [name for name in only if name not in (*config.checks, *(absent or ()))]:
        raise UsageError(f"{unknown_names[0]} is not an enabled check; there are: {', '.join(config.checks)}")
    return config, only


def _without_absent_plugins(written: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """A snapshot's own config, less the third-party checks that this machine lacks, and their names."""
    tables, known = written.get("checks", {}), built_in_types()
    foreign = [name for name, table in tables.items() if type_of(name, table) not in known]
    if not foreign:
        return written, []
    from agent.engine import plugins

    installed = plugins.installed()
    absent = [name for name in foreign if type_of(name, tables[name]) not in installed]
    kept = copy.deepcopy(written)
    for name in absent:
        del kept["checks"][name]
    kept.pop("slurm", None)  # its guard_codes may be theirs, and the guard is replayed as recorded
    gate = kept.get("gates", {}).get(PROLOG, {})
    gate |= {
        key: [name for name in gate[key] if name not in absent] for key in ("checks", "run") if key in gate
    }
    return kept | {"gates": {PROLOG: gate}}, absent


def _show(each: Replay, *, in_full: bool) -> None:
    """One snapshot gets its whole report. Of several, only the verdicts and changes would be read."""
    lines.show([[(each.node, "bold"), f" at {each.taken_at} ", (f"({each.file})", "dim")]])
    indent = "" if in_full else "  "
    if each.note:
        lines.show([[indent, (each.note, "dim")]])
    if in_full:
        lines.show([[]])
        display.show_report(plain(each), as_json=False, heading=False)
        lines.show([[]])
    lines.show([*([indent, *line] for line in _outcome(each)), []])


def _outcome(each: Replay) -> Iterator[Line]:
    same = each.verdict == each.recorded_verdict
    was = "as recorded" if same else f"was {each.recorded_verdict.upper()}"
    yield [f"gate {PROLOG}: ", (each.verdict.upper(), each.verdict), f" ({was}) {each.reason or ''}"]
    for objection in each.objections:
        if objection.waived:
            yield [f"waived ({objection.waived}): {objection.finding}"]
    for change in each.changes:
        how = "new" if change.was is None else "gone" if change.now is None else f"{change.was} ->"
        status = change.now or change.was or ""
        yield [(f"{how} {status.upper()}", change.now or "pass"), f" {change.check}: {change.finding}"]
    if not each.changes:
        yield [("no finding changed", "dim")]
    yield from ([(remark, "dim")] for remark in each.remarks)


def _summary(replays: list[Replay], refused: int, under: str) -> Iterator[Line]:
    verdicts = [each.verdict for each in replays]
    tally = [f"{verdicts.count(v)} {v}" for v in ("admit", "deny", "unknown") if v in verdicts]
    tally += [f"{refused} refused"] if refused else []
    yield [f"{counted(len(replays) + refused, 'snapshot')} under {under}: {', '.join(tally)}"]
    for verdict, title in (("deny", "newly denied"), ("admit", "newly admitted"), ("unknown", "cannot tell")):
        if nodes := [each.node for each in replays if each.verdict == verdict != each.recorded_verdict]:
            yield [(f"{title}: ", verdict), compress(nodes)]
