"""Whose fault a wrong sum is, or a wrong chunk of an all_to_all."""

from collections.abc import Sequence

from checks.all_reduce.observation import Mismatch, Rank
from checks.ranks.blame import Fault


def wrong_sums(ranks: Sequence[Rank]) -> list[Fault]:
    """`ranks` are those of one communicator, in order."""
    wrong = [(rank, m) for rank in ranks if (m := rank.report.first_read or rank.report.second_read)]
    if spoiled := [(rank, m) for rank in ranks if (m := rank.report.source)]:
        return [Fault([rank], "verification", f"had its input change: {_element(m)}") for rank, m in spoiled]
    if not wrong:
        return []
    rank, mismatch = wrong[0]
    if mismatch.senders:
        return [_wrong_chunks(ranks, wrong)]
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


def _wrong_chunks(ranks: Sequence[Rank], wrong: list[tuple[Rank, Mismatch]]) -> Fault:
    """One sender to several receivers is the suspect, and so is one receiver from several senders."""
    receivers = [rank for rank, _ in wrong]
    senders = [ranks[number] for number in sorted({number for _, m in wrong for number in m.senders})]
    receiver, mismatch = wrong[0]
    example = f"from {ranks[mismatch.senders[0]]} to {receiver}, {_element(mismatch)}"
    if len(senders) < len(receivers):
        return Fault(senders, "verification", f"sent data that arrived wrong: {example}")
    if len(receivers) < len(senders):
        return Fault(receivers, "verification", f"received wrong data: {example}")
    both = {rank.number: rank for rank in (*senders, *receivers)}
    return Fault(list(both.values()), "verification", f"exchanged wrong data: {example}")


def _element(mismatch: Mismatch) -> str:
    return f"element {mismatch.position} was {mismatch.found}, not {mismatch.expected}"
