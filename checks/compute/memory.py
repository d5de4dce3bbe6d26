"""Mismatches that earlier runs found. A GPU that corrupts data passes most runs, so a pass lifts none."""

import time
from collections.abc import Iterator

from msgspec import Struct, structs

from checks import Finding
from checks.compute.observation import Observation


class Mismatch(Struct):
    finding: Finding
    at: float
    uuids: dict[str, str] = {}  # of the GPUs that it names, by address


class Memory(Struct):
    mismatches: list[Mismatch] = []


def updated(memory: Memory, wrong: list[Finding], seen: Observation, now: float) -> Memory:
    """With the first failure for each reason and subject, but none of a GPU that was replaced or is ignored."""
    kept = {
        _key(each.finding): each
        for each in memory.mismatches
        if all(
            seen.uuids.get(gpu, uuid) == uuid and gpu not in seen.ignored for gpu, uuid in each.uuids.items()
        )
    }
    for finding in wrong:
        if finding.status == "fail":
            uuids = {gpu: uuid for gpu, uuid in seen.uuids.items() if gpu in finding.subject.split(",")}
            kept.setdefault(_key(finding), Mismatch(finding, now, uuids))
    return Memory(list(kept.values()))


def earlier(memory: Memory, wrong: list[Finding]) -> Iterator[Finding]:
    """Those that this run did not find again."""
    again = {_key(finding) for finding in wrong if finding.status == "fail"}
    for each in memory.mismatches:
        if _key(each.finding) not in again:
            when = time.strftime("%Y-%m-%d", time.gmtime(each.at))
            yield structs.replace(each.finding, detail=f"in a run on {when}, {each.finding.detail}")


def _key(finding: Finding) -> tuple[str, str]:
    return finding.reason, finding.subject
