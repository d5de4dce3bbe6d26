"""Starting and ending silences."""

import re
from collections.abc import Sequence

from agent.clock import Moment
from agent.config.schema import Spec
from agent.config.tables import suggestion
from agent.errors import UsageError
from agent.state.overrides import NarrowSilence, Overrides, Term
from agent.state.silences import Silence
from checks import Finding
from checks.contract.findings import CHECK_ERROR
from checks.contract.subjects import pci_address


def target(spec: Spec, reason: str | None, subject: str | None, findings: Sequence[Finding]) -> Silence:
    """What the operator means. A reason that the check cannot give is refused: it would silence nothing."""
    if subject is not None and not subject.strip():
        raise UsageError("--subject is empty; leave it out to silence every subject")
    subject = subject and pci_address(subject.strip())
    return Silence(spec.name, None if reason is None else _reason(spec, reason, findings), subject)


def _reason(spec: Spec, written: str, findings: Sequence[Finding]) -> str:
    """As `CODE[REASON]` wherever the code can be told, so that each silence has one spelling."""
    text, codes = written.strip().upper(), (*spec.check.codes, CHECK_ERROR)
    code, name = found.groups() if (found := re.fullmatch(r"(\w+)\[(\w+)\]", text)) else (None, text)
    markers = {f.marker for f in findings if f.reason == name and code in (None, f.code)}
    for each in codes if not markers else ():
        if code is None and each.written_as and (number := re.fullmatch(each.written_as, text)):
            return f"{each.name}[{number[1]}]"
    markers = markers or {f"{c.name}[{name}]" for c in codes if code in (None, c.name) and c.knows(name)}
    may_give_any = not spec.check.codes or (
        spec.check.markers_for and spec.check.markers_for(spec.settings) is None
    )
    if len(markers) == 1 and not (may_give_any and not findings):
        return markers.pop()
    if markers or (may_give_any and re.fullmatch(r"[A-Z0-9_]+", name)):
        return text
    hint = suggestion(name, [known for each in codes for known in each.reasons])
    raise UsageError(f"{spec.name} has no reason {written}; {hint}")


def start(overrides: Overrides, what: Silence, term: Term, now: Moment, findings: Sequence[Finding]) -> str:
    _drop(overrides, what, now)
    if what.is_whole:
        overrides.silences[what.check] = term
    else:
        overrides.narrow_silences.append(NarrowSilence(what.check, what.reason, what.subject, term))
    unmatched = not (what.is_whole or any(map(what.covers, findings)))
    return f"{what.target} is silenced {term}" + ("; no finding matches that now" if unmatched else "")


def stop(overrides: Overrides, what: Silence, now: Moment) -> str:
    """For a whole check, this ends its narrow silences too."""
    own = [each for each in overrides.silences_at(now) if each.check == what.check]
    if not (what.is_whole or any(_same(each, what) for each in own)):
        others = ", ".join(each.target for each in own) or "none"
        raise UsageError(f"{what.target} has no silence of its own; the check's silences are: {others}")
    for each in own if what.is_whole else [what]:
        _drop(overrides, each, now)
    left = [each.target for each in overrides.silences_at(now) if each.check == what.check]
    if left:
        return f"the silence of {what.target} has ended; still silenced: {', '.join(left)}"
    return f"{what.check} can deny again"


def _drop(overrides: Overrides, what: Silence, now: Moment) -> None:
    """With those whose time is up."""
    overrides.silences = {
        check: term
        for check, term in overrides.silences.items()
        if not (now.has_passed(term.until) or _same(Silence(check), what))
    }
    overrides.narrow_silences = [
        each
        for each in overrides.narrow_silences
        if not (now.has_passed(each.term.until) or _same(each, what))
    ]


def _same(one: Silence | NarrowSilence, other: Silence) -> bool:
    return (one.check, one.reason, one.subject) == (other.check, other.reason, other.subject)
