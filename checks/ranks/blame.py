"""Which ranks caused a failure. One bad rank makes all the others fail or hang, often before it does."""

import re
import signal
from collections.abc import Sequence
from typing import Any, NamedTuple

from checks.ranks.causes import is_echo
from checks.ranks.observation import AnyRank, Attempt
from checks.rules.hangs import WORDS, Hang, classify, odd_one_out

_CANNOT_RUN: tuple[Hang, ...] = ("stopped", "driver")


class Fault(NamedTuple):
    ranks: Sequence[AnyRank]
    stage: str
    what: str  # the rest of a sentence that starts with the ranks
    hung: bool = False
    ended: bool = False  # the ranks gave up or died; with neither, they had wrong data


def faults(attempt: Attempt[Any], wrong_data: Sequence[Fault] = ()) -> list[Fault]:
    """What went wrong at the earliest stage; nothing if the attempt is sound."""
    ranks: list[AnyRank] = attempt.ranks
    broken = [rank for rank in ranks if rank.broke]
    found = _ends([rank for rank in broken if not is_echo(last_words(rank))]) + list(wrong_data)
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
    order = {stage: index for index, stage in enumerate(ranks[0].STAGES)}
    earliest = min((order.get(fault.stage, -1) for fault in found), default=0)
    return [fault for fault in found if order.get(fault.stage, -1) == earliest]


def last_words(rank: AnyRank) -> str:
    """The error that a rank reported; for one that aborted or left, the end of what it printed."""
    code = rank.outcome.exit_code or 0
    if rank.report.error or (code < 0 and code != -signal.SIGABRT):
        return str(rank.report.error)
    printed = rank.outcome.stderr.partition("Fatal Python error")[0].strip()
    # PyTorch's watchdog ends a rank with a C++ exception, whose backtrace follows its message.
    if thrown := printed.partition("what():")[2]:
        return thrown.partition("Exception raised from")[0].strip()
    return printed.rpartition("\n")[2].strip()


def hang_of(rank: AnyRank) -> Hang:
    return classify(rank.outcome.diagnosis) if rank.outcome.diagnosis else "waiting"


def _where(rank: AnyRank) -> str:
    stage, _, call = rank.step.partition(": ")
    if stage in ("", "exit"):
        return "after teardown" if stage else "before its first stage"
    return f"at the {stage.replace('_', ' ')} stage" + (f", {call}" if call else "")


def _ends(broken: list[AnyRank]) -> list[Fault]:
    """One fault for each rank, or one for all that ended alike."""
    alike: dict[tuple[str, str], list[AnyRank]] = {}
    for rank in broken:
        # Ports and addresses differ between ranks that tell the same story.
        alike.setdefault((rank.stage, re.sub(r"\d{3,}", "", _end(rank))), []).append(rank)
    return [Fault(ranks, stage, _end(ranks[0]), ended=True) for (stage, _), ranks in alike.items()]


def _end(rank: AnyRank) -> str:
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


def _hang(suspects: list[AnyRank], attempt: Attempt[Any]) -> Fault:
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


def _wait_channel(rank: AnyRank) -> str:
    return rank.outcome.diagnosis.wait_channel if rank.outcome.diagnosis else ""


def _innermost_file(rank: AnyRank) -> str:
    stack = rank.outcome.diagnosis.stack if rank.outcome.diagnosis else ""
    # faulthandler lists the main thread last, and each thread's innermost frame first.
    frame = re.search(r'File "([^"]*)"', stack.rpartition("most recent call first")[2])
    return frame[1] if frame else ""
