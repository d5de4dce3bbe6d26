"""Proving that an entry in the self-test log is the result of our test.

Entries have no id, and no clock finer than an hour. Ours is the one that pushed the old log down by one.
"""

from msgspec import Struct

from checks.readers.nvme.pages import SELF_TEST_ENTRIES, Identity, SelfTestEntry, decode_self_test_log

CODES = {"short": 1, "extended": 2}


class Snapshot(Struct, frozen=True):
    identity: Identity
    power_on_hours: int = 0
    page: bytes = b""  # the raw log; empty where the drive has no self-test


class Attempt(Struct):
    """What must outlive a restart to tell our result from the others."""

    code: int
    before: Snapshot
    started: bool = False
    seen_running: bool = False


def kind(code: int) -> str:
    return next((name for name, known in CODES.items() if known == code), f"type {code:#x}")


def untouched(attempt: Attempt, after: Snapshot) -> bool:
    """Whether the same drive is idle, with the log that it had before."""
    log = decode_self_test_log(after.page)
    same_drive = after.identity.serial == attempt.before.identity.serial
    return same_drive and not log.running and log.entries == decode_self_test_log(attempt.before.page).entries


def our_entry(attempt: Attempt, after: Snapshot) -> SelfTestEntry | str:
    """The result of our test, or why the log holds none."""
    before = attempt.before
    if after.identity.serial != before.identity.serial:
        return f"the test began on serial {before.identity.serial}, and another drive is there now"
    old, log = decode_self_test_log(before.page).entries, decode_self_test_log(after.page)
    new = log.entries
    if log.running:
        return f"the {kind(log.running)} test is still at {log.percent}%"
    if new == old:
        # A full log of identical entries shifts invisibly.
        if not (len(old) == SELF_TEST_ENTRIES and len(set(old)) == 1 and attempt.seen_running):
            return "the test ended without a log entry" if attempt.seen_running else "the test never began"
    elif len(new) < len(old) or new[1:] != old[: len(new) - 1]:
        return "the log changed by more than one new entry"
    if new[0].code != attempt.code:
        return f"the newest entry is of another test ({kind(new[0].code)})"
    if new[0].power_on_hours < before.power_on_hours:
        return (
            f"the newest entry is from power-on hour {new[0].power_on_hours}, "
            f"and the test began in hour {before.power_on_hours}"
        )
    return new[0]
