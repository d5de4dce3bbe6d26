"""What `healthctl collective` found against this node. It closes every gate until that test passes."""

from msgspec import Struct, field

from agent.engine.node import Node
from agent.errors import UsageError
from agent.events.kinds import OperatorActed
from agent.state import keys
from agent.state.store import Store
from checks import Clear, Finding, counted

COLLECTIVE = "collective"  # what `clear` calls them


class Verdict(Struct, frozen=True):
    test: str  # only a pass of the same one lifts it
    finding: Finding


class Handover(Struct, forbid_unknown_fields=True):
    """The tests that this node passed and failed in one run."""

    job: str
    failed: list[Verdict] = []
    passed: set[str] = field(default_factory=set)


def read(store: Store) -> list[Verdict]:
    return store.get(keys.COLLECTIVE, list[Verdict]) or []


async def take(node: Node, handover: Handover) -> dict[str, object]:
    """Gives how many verdicts it lifted, and whether the state is saved."""
    before, failed = read(node.store), {verdict.test for verdict in handover.failed}
    lifted = [verdict for verdict in before if verdict.test in handover.passed - failed]
    kept = [verdict for verdict in before if verdict.test not in handover.passed | failed]
    news = [f"{verdict.test} passed, which lifts {verdict.finding.marker}" for verdict in lifted]
    news += [str(verdict.finding) for verdict in handover.failed]
    if news:
        node.store.put(keys.COLLECTIVE, [*kept, *handover.failed] or None)
    for text in news:
        node.events.publish(OperatorActed("verdict", COLLECTIVE, f"job {handover.job}", text))
    return {"lifted": len(lifted), "saved": not news or await node.store.flush()}


def clear(store: Store, subject: str | None) -> str:
    """Gives the operator's receipt."""
    before = read(store)
    kept = [verdict for verdict in before if not Clear(subject).covers(verdict.finding.subject)]
    if before and kept == before:
        raise UsageError(f"nothing was cleared: no verdict concerns {subject}; leave out --subject")
    store.put(keys.COLLECTIVE, kept or None)
    if not subject:
        store.drop_undecodable(keys.COLLECTIVE)
    return f"dropped {counted(len(before) - len(kept), 'verdict')} of tests across nodes"
