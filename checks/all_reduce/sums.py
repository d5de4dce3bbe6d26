"""Whose fault a wrong sum is."""

from checks.all_reduce.observation import Mismatch, Rank
from checks.ranks.blame import Fault


def wrong_sums(ranks: list[Rank]) -> list[Fault]:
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
