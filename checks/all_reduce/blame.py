"""Which ranks caused a failure. One bad rank makes all the others fail or hang, often before it does."""

import re
import signal
from typing import NamedTuple

from checks.all_reduce.causes import is_echo
from checks.all_reduce.observation import STAGES, Attempt, Mismatch, Rank
from checks.rules.hangs import WORDS, Hang, classify, odd_one_out

_CANNOT_RUN: tuple[Hang, ...] = ("stopped", "driver")


class Fault(NamedTuple):
    ranks: list[Rank]
    stage: str
    what: str  # the rest of a sentence that starts with the ranks
    hung: bool = False
    ended: bool = False  # the ranks gave up or died; with neither, they had a wrong sum


def faults(attempt: Attempt) -> list[Fault]:
    """What went wrong at the earliest stage; nothing if the attempt is sound."""
    ranks = attempt.ranks
    broken = [rank for rank in ranks if rank.broke]
    found = _ends([rank for rank in broken if not is_echo(last_words(rank))]) + _wrong_sums(ranks)
    if not found:
        # Ranks as far on as those who complain explain nothing, even if they spin: NCCL and CUDA wait so.
        complaint = min((rank.position for rank in broken), default=None)
        suspects = [
            rank
            for rank in ranks
            if rank.outcome.hung
            and not rank.broke
            and (complaint is None or rank.position < complaint or hang_of(rank) in _CANNOT_RUN)
        ]
        found = [_hang(suspects, attempt)] if suspects else _ends(broken)
    earliest = min((_order(fault.stage) for fault in found), default=0)
    return [fault for fault in found if _order(fault.stage) == earliest]


def last_words(rank: Rank) -> str:
    """The error that a rank reported; for one that aborted or left, the end of what it printed."""
    code = rank.outcome.exit_code or 0
    if rank.report.error or (code < 0 and code != -signal.SIGABRT):
        return rank.report.error
    printed = rank.outcome.stderr.partition("Fatal Python error")[0].strip()
    # PyTorch's watchdog ends a rank with a C++ exception, whose backtrace follows its message.
    if thrown := printed.partition("what():")[2]:
        return thrown.partition("Exception raised from")[0].strip()
    return printed.rpartition("\n")[2].strip()


def hang_of(rank: Rank) -> Hang:
    return classify(rank.outcome.diagnosis) if rank.outcome.diagnosis else "waiting"


def _order(stage: str) -> int:
    return STAGES.index(stage) if stage in STAGES else -1


def _where(rank: Rank) -> str:
    stage, _, call = rank.step.partition(": ")
    if stage in ("", "exit"):
        return "after teardown" if stage else "before its first stage"
    return f"at the {stage.replace('_', ' ')} stage" + (f", {call}" if call else "")


def _ends(broken: list[Rank]) -> list[Fault]:
    """One fault for each rank, or one for all that ended alike."""
    alike: dict[tuple[str, str], list[Rank]] = {}
    for rank in broken:
        # Ports and addresses differ between ranks that tell the same story.
        alike.setdefault((rank.stage, re.sub(r"\d{3,}", "", _end(rank))), []).append(rank)
    return [Fault(ranks, stage, _end(ranks[0]), ended=True) for (stage, _), ranks in alike.items()]


def _end(rank: Rank) -> str:
    outcome = rank.outcome
    if rank.lost:
        return f"could not {'start' if outcome.end == 'unstarted' else 'be watched'}: {outcome.error}"
    if rank.report.error:
        how = "failed"
    elif (code := outcome.exit_code or 0) < 0:
        how = f"died of signal {-code} ({signal.strsignal(-code)})"
    else:
        how = f"exited with status {code}"
    words = " ".join(last_words(rank).split())[:600]
    return f"{how} {_where(rank)}" + (f": {words}" if words else "")


def _wrong_sums(ranks: list[Rank]) -> list[Fault]:
    wrong = [(rank, m) for rank in ranks if (m := rank.report.first_read or rank.report.second_read)]
    if spoiled := [(rank, m) for rank in ranks if (m := rank.report.source)]:
        return [Fault([rank], "verification", f"had its input change: {_element(m)}") for rank, m in spoiled]
    if not wrong:
        return []
    rank, mismatch = wrong[0]
    # A rank that kept its share back can be right itself, so the others' word counts first.
    absent = {m.absent for _, m in wrong}
    if len(wrong) > 1 and len(absent) == 1 and mismatch.absent is not None:
        return [
            Fault([ranks[mismatch.absent]], "verification", f"is missing from the sum: {_element(mismatch)}")
        ]
    if not rank.report.second_read:
        what = "had the right sum only later, so the wait returned early"
    elif rank.report.first_read != rank.report.second_read:
        what = "had a sum that changed between two reads"
    else:
        what = "had a wrong sum"
    return [Fault([rank for rank, _ in wrong], "verification", f"{what}: {_element(mismatch)}")]


def _element(mismatch: Mismatch) -> str:
    return f"element {mismatch.position} was {mismatch.found}, not {mismatch.expected}"


def _hang(suspects: list[Rank], attempt: Attempt) -> Fault:
    # A rank that cannot run holds up the others even from a step ahead of them.
    for kind in _CANNOT_RUN:
        suspects = [rank for rank in suspects if hang_of(rank) == kind] or suspects
    behind = min(rank.position for rank in suspects)
    suspects = [rank for rank in suspects if rank.position == behind]
    for trait in (hang_of, _innermost_file, _wait_channel):
        traits = [trait(rank) for rank in suspects]
        if all(traits) and (odd := odd_one_out(traits)) is not None:
            suspects = [suspects[odd]]
    first = suspects[0]
    seen = first.outcome.diagnosis
    what = f"hung {_where(first)}, {WORDS[hang_of(first)]} for {attempt.stalled_seconds:.1f} s"
    if seen:
        what += f" ({seen}, {seen.busy:.0%} CPU)"
    if outlived := max(rank.outlived_kill for rank in suspects):
        what += f", and had not died {outlived:.1f} s after SIGKILL"
    if others := [rank for rank in attempt.ranks if rank not in suspects and not rank.finished]:
        late = all(rank.position > behind for rank in others)
        what += f"; {len(others)} more {'waited for it to arrive' if late else 'could not go on'}"
    return Fault(suspects, first.stage, what, hung=True)


def _wait_channel(rank: Rank) -> str:
    return rank.outcome.diagnosis.wait_channel if rank.outcome.diagnosis else ""


def _innermost_file(rank: Rank) -> str:
    stack = rank.outcome.diagnosis.stack if rank.outcome.diagnosis else ""
    # faulthandler lists the main thread last, and each thread's innermost frame first.
    frame = re.search(r'File "([^"]*)"', stack.rpartition("most recent call first")[2])
    return frame[1] if frame else ""
