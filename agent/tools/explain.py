"""Every reason that a node can give, for `healthctl explain` and the reference page."""

import re

from msgspec import Struct

from agent import reasons
from agent.config.tables import suggestion
from agent.engine import plugins
from agent.errors import UsageError
from agent.tools.doctor.notes import INSTALL  # its package imports the topics, which fill it
from checks import Code, Reason
from checks.catalog import ALIASES, built_in, built_in_types

_MARKER = re.compile(r"(\w*)\[(\w+)\]")


class Section(Struct):
    name: str
    description: str
    codes: tuple[Code, ...]
    reasons: list[Reason]


def sections(*, with_plugins: bool = True) -> list[Section]:
    checks = {name: built_in(name) for name in built_in_types()}
    if with_plugins:
        checks |= {
            n: plugins.describe(at, {}).check for n, at in plugins.installed().items() if n not in checks
        }
    # A check's first code is its own. One that it passes on from another check is listed there alone.
    own_codes = {check.codes[0].name for check in checks.values() if check.codes}
    found = [
        _section(
            name, c.description, (*c.codes[:1], *(code for code in c.codes[1:] if code.name not in own_codes))
        )
        for name, c in checks.items()
    ]
    own = _section("agent", "The agent itself, its runner and its operators.", reasons.CODES)
    own.reasons.append(reasons.AGENT_DOWN)
    return [*found, own, _section("doctor", "The installation, as healthctl doctor finds it.", (INSTALL,))]


def look_up(text: str) -> list[Section]:
    everything = sections()
    word = text.strip().removeprefix("hc:").strip().partition(":")[0]
    if not word:
        return everything
    if named := [s for s in everything if s.name == ALIASES.get(word.lower(), word.lower())]:
        return named
    code, name = _code_and_name(word.upper(), text.strip().upper(), everything)
    for section in everything:
        listed = [r for r in section.reasons if code in ("", r.code) and name in (r.name, r.code)]
        open_ended = [c for c in section.codes if c.name == code and not listed and c.knows(name)]
        section.reasons = listed + [_unlisted(c, name) for c in open_ended]
    if found := [section for section in everything if section.reasons]:
        return found
    known = {n for s in sections(with_plugins=False) for r in s.reasons for n in (s.name, r.code, r.name)}
    hint = suggestion(name, sorted(known))
    raise UsageError(
        f"no check, code or reason {word}; {hint if len(hint) < 80 else 'try healthctl explain'}"
    )


def markdown() -> str:
    lines = [
        "# Reasons",
        "",
        "Every finding that healthctl can give, with its default status and its remedy. `severity` re-rates those",
        "that a check gives. This page is the output of `healthctl explain --markdown`; `make docs` writes it.",
    ]
    for section in sections(with_plugins=False):
        lines += ["", f"## {section.name}", "", section.description, ""]
        lines += ["| Reason | Status | Scope | Meaning | Remedy |", "| --- | --- | --- | --- | --- |"]
        for r in section.reasons:
            anchor = f'<a id="{r.code}-{r.name}"></a>'.lower()
            cells = [f"{anchor}`{r.code}[{r.name}]`", r.status, r.scope, _cell(r.meaning), _cell(r.action)]
            lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines) + "\n"


def _code_and_name(word: str, text: str, everything: list[Section]) -> tuple[str, str]:
    if marker := _MARKER.search(word):
        return marker[1], marker[2]
    for code in (code for section in everything for code in section.codes):
        if code.written_as and (written := re.match(code.written_as, text, re.ASCII)):
            return code.name, written[1]
    return "", word


def _section(name: str, description: str, codes: tuple[Code, ...]) -> Section:
    return Section(name, description, codes, [reason for code in codes for reason in code.reasons.values()])


def _unlisted(code: Code, name: str) -> Reason:
    meaning, action = code.about_unlisted or (
        "This one is not in the check's table.",
        "The finding's own detail, status and remedy apply; see healthctl status.",
    )
    return Reason(code.name, name, meaning, action, "warn")


def _cell(text: str) -> str:
    return text.replace("|", "\\|").replace("<", "&lt;")
