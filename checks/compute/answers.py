"""Which GPUs multiplied wrongly: against the known answers, against themselves, and against each other."""

from collections import Counter
from collections.abc import Iterator, Sequence

from checks import Finding, Reason
from checks.compute.observation import Rank, Tally, by_model
from checks.compute.reasons import DISAGREES, WRONG_ANSWER
from checks.ranks.observation import Attempt
from checks.ranks.verdict import UNKNOWN, logs, name

_OURS = {
    "status": "error",
    "scope": "agent",
    "repair": "none",
    "action": "Suspect the library or healthctl. Try another version of the library, and another node.",
}
_TIE = {
    "repair": "none",
    "action": "Run no job here. The GPU whose digests differ from a healthy node's is the bad one. "
    "Replace it, then run healthctl clear compute --why TEXT.",
}
_Doubts = dict[tuple[str, tuple[int, ...]], list[str]]  # what went wrong, by its kind and the ranks' numbers


def wrong_answers(attempt: Attempt[Rank]) -> Iterator[Finding]:
    """One finding for each reason and set of ranks, however many data sets show it."""
    for like in by_model(attempt.ranks):
        rows = _rows(like)
        wrong = [row for row in rows if any(tally.wrong for tally in row.values())]
        excused = [row for row in wrong if _all_alike(row, len(attempt.ranks))]
        guilty: dict[int, list[Tally]] = {}
        for row in wrong:
            for number, tally in row.items():
                if tally.wrong and row not in excused:
                    guilty.setdefault(number, []).append(tally)
        outvoted = _vote([row for row in rows if row not in excused], guilty)
        for number, tallies in guilty.items():
            for reason, what in _mistakes(tallies):
                if reason is DISAGREES and (lost := outvoted.pop(("odd", (number,)), None)):
                    what += f"; it was also outvoted in {', '.join(lost)}"
                yield _finding(reason, [attempt.ranks[number]], attempt, what)
        for reason, what in _mistakes([next(iter(row.values())) for row in excused]):
            alone = "; with no other GPU, the library may be the cause" if len(like) == 1 else ", all alike"
            yield _finding(reason, like, attempt, f"{what}{alone}, so {UNKNOWN}", **_OURS)
        for (result, numbers), where in outvoted.items():
            what, changes = {
                "odd": (f"differed from the majority of {len(like)} like GPUs", {}),
                "tie": ("differed from each other, with no majority,", _TIE),
                "chaos": (f"each had a result of its own, so {UNKNOWN},", _OURS),
            }[result]
            ranks = [attempt.ranks[number] for number in numbers]
            yield _finding(DISAGREES, ranks, attempt, f"{what} in {', '.join(where)}", **changes)


def _rows(like: list[Rank]) -> list[dict[int, Tally]]:
    """For each type and data set, the tallies by rank."""
    rows: dict[tuple[str, str], dict[int, Tally]] = {}
    for rank in like:
        for tally in rank.report.tallies:
            rows.setdefault((tally.kind, tally.data_set), {})[rank.number] = tally
    return list(rows.values())


def _all_alike(row: dict[int, Tally], ranks: int) -> bool:
    """Whether the mistake says more about the library, or this check, than about any GPU."""
    tallies = [tally for tally in row.values() if tally.products]
    first = tallies[0]
    if len(tallies) == 1:
        # A mistake that comes and goes is no library's. Each round's first product is its own reference.
        unchallenged = ranks == 1 or len(row) > 1  # the second: the run ended before the others got here
        return unchallenged and first.wrong >= max(1, first.products - (0 if first.known else 2))
    return all(tally.wrong and (tally.first == first.first or not tally.known) for tally in tallies)


def _mistakes(tallies: list[Tally]) -> Iterator[tuple[Reason, str]]:
    for reason, known, verb in (
        (WRONG_ANSWER, True, "gave a wrong answer"),
        (DISAGREES, False, "did not repeat its own result"),
    ):
        if chosen := [tally for tally in tallies if tally.known == known]:
            wrong, products = sum(t.wrong for t in chosen), sum(t.products for t in chosen)
            what = f"{verb} in {', '.join(map(str, chosen))}, in {wrong} of {products} products"
            if element := next((tally.first for tally in chosen if tally.first), None):
                what += f": element {element.position} was {element.found}, not {element.expected}"
            yield reason, what


def _vote(rows: list[dict[int, Tally]], guilty: dict[int, list[Tally]]) -> _Doubts:
    """A GPU that is known to be wrong has no vote in that type, and cannot drag a sound one into a tie."""
    doubts: _Doubts = {}
    for row in rows:
        digests = {number: tally.digest for number, tally in row.items() if tally.digest}
        label = next(iter(row.values()))
        voters = [number for number in digests if all(t.kind != label.kind for t in guilty.get(number, ()))]
        sound = tuple(number for number in digests if number not in guilty)
        results: list[tuple[str, tuple[int, ...]]] = []
        if winner := _majority([digests[n] for n in voters]) or _majority([digests[n] for n in sound]):
            results = [("odd", (number,)) for number, digest in digests.items() if digest != winner]
        elif sound:
            results = [("chaos" if len({digests[n] for n in sound}) == len(sound) > 2 else "tie", sound)]
        for result in results:
            doubts.setdefault(result, []).append(str(label))
    return doubts


def _majority(digests: list[str]) -> str | None:
    return next((digest for digest, votes in Counter(digests).items() if 2 * votes > len(digests)), None)


def _finding(
    reason: Reason, ranks: Sequence[Rank], attempt: Attempt[Rank], what: str, **changes: str
) -> Finding:
    subject, who = name(ranks, attempt)
    if changes.get("status") != "error":  # even if it is all of them
        subject, who = ",".join(rank.subject for rank in ranks), ", ".join(map(str, ranks))
    return reason(subject, f"{who} {what}{logs(ranks[0])}", **changes)
