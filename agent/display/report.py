"""A node's report: the node, what is wrong, the gates, and then the rest in brief.

Scripts read the lines `STATUS check: CODE[REASON]: detail` and `gate NAME: VERDICT` from a pipe, so those are
the same there whatever else is said. All that belongs to one of them is indented below it.
"""

import time
from collections.abc import Iterator

from agent.display import WAIVERS, finding_text, is_planned, local_time, seconds_of, silence_text
from agent.display.lines import Line
from agent.text import span

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    Data = dict[str, Any]

_WORST_FIRST = ("fail", "error", "warn")


def lines(report: "Data", *, terminal: bool, heading: bool, coverage: bool) -> Iterator[Line]:
    """`coverage` is for a report on all checks."""
    planned = bool(report.get("planned"))
    troubles = [
        (check, f) for check in report["checks"] for f in check["findings"] if f["status"] in _WORST_FIRST
    ]
    # The gate puts a cause before its effects.
    objections = report.get("objections", {}).get("prolog", ()) if "gates" in report else ()
    order = {finding_text(objection["finding"]): at for at, objection in enumerate(objections)}
    troubles.sort(key=lambda pair: order.get(finding_text(pair[1]), len(order)))
    troubles.sort(key=lambda pair: (is_planned(pair[1], planned), _WORST_FIRST.index(pair[1]["status"])))
    if not (terminal or coverage):  # a script that names its checks may take the output for their result
        yield from ([f"{f['status'].upper()} {check['name']}: {finding_text(f)}"] for check, f in troubles)
        yield from _rest(report)
        return
    blocks = [
        [_heading(report, [finding for _, finding in troubles])] if heading else [],
        list(_troubles(report, troubles, terminal)),
        [*_gates(report), *_slurm(report.get("slurm")), *_waivers(report)],
        [*(_rest_in_columns if terminal else _rest)(report), *_coverage(report, coverage)],
    ]
    for at, block in enumerate(filter(None, blocks)):
        yield from [[]] if at and terminal else []
        yield from block


def _heading(report: "Data", findings: "list[Data]") -> Line:
    status = report["status"]
    if work := report.get("planned"):
        others = [finding["status"] for finding in findings if not is_planned(finding, True)]
        what = "" if any(f["code"] == "MAINTENANCE" for f in findings) else f" ({'; '.join(work)})"
        also: Line = [", and ", _word(others[0])] if others else []
        return [(report["node"], "bold"), ": ", _word("planned"), " work", *also, what]
    return [(report["node"], "bold"), ": ", _word(status)]


def _troubles(report: "Data", troubles: "list[tuple[Data, Data]]", terminal: bool) -> Iterator[Line]:
    raised = {(r["check"], r["code"], r["reason"], r["subject"]): r["at"] for r in report.get("raised", ())}
    failed = {finding["subject"] for _, finding in troubles if finding["status"] == "fail"} - {""}
    advised, skipped = set(), []
    for check, finding in troubles:
        planned = is_planned(finding, bool(report.get("planned")))
        if planned and terminal and finding["reason"] == "BUSY":
            skipped.append(check["name"])
            continue
        tone = "planned" if planned and terminal else finding["status"]
        yield [_word(tone), f" {check['name']}: ", (finding_text(finding), tone)]
        # A check that cannot read a failed part has no remedy of its own.
        follows = finding["status"] == "error" and finding["subject"] in failed
        if follows or (planned and finding["code"] != "MAINTENANCE"):
            continue
        if finding["action"] not in advised:
            advised.add(finding["action"])
            yield [f"  -> {finding['action']}"]
        if at := raised.get((check["name"], finding["code"], finding["reason"], finding["subject"])):
            yield [(f"  raised {_age(at)} ago, at {local_time(at)}", "dim")]
    if skipped:
        yield [_word("planned"), f" not checked: {', '.join(skipped)}"]


def _gates(report: "Data") -> Iterator[Line]:
    codes = {finding["code"] for check in report["checks"] for finding in check["findings"]}
    for gate, verdict in report.get("gates", {}).items():
        objections = report.get("objections", {}).get(gate, [])
        denials = [objection for objection in objections if not objection["waived"]]
        planned = denials and all(is_planned(o["finding"], bool(report.get("planned"))) for o in denials)
        yield [f"gate {gate}: ", (verdict, "planned" if planned else verdict)]
        if denials:
            yield [f"  for {_some(denials)}"]
        elif objections:
            for waiver in dict.fromkeys(objection["waived"] for objection in objections):
                these = _some([objection for objection in objections if objection["waived"] == waiver])
                yield [(f"  despite {these}: {WAIVERS.get(waiver, waiver)}", "warn")]
        elif "VALIDATION" in codes:
            yield [("  on the latest results alone; it has yet to run its own checks and admit", "warn")]


def _some(objections: "list[Data]") -> str:
    first, more = objections[0]["finding"], len(objections) - 1
    subject = f" on {first['subject']}" if first["subject"] else ""
    return f"{first['code']}[{first['reason']}]{subject}" + (f" and {more} more" if more else "")


def _slurm(slurm: "Data | None") -> Iterator[Line]:
    if slurm:
        reason = f" ({slurm['reason']})" if slurm["reason"] else ""
        yield ["slurm: ", (slurm["state"], "pass" if slurm["in_service"] else "bold"), reason]
        yield [(f"  {_age(slurm['checked_at'])} ago: {slurm['why']}", "dim")]
        yield from [[f"  -> {slurm['remedy']}"]] if slurm["remedy"] else []


def _waivers(report: "Data") -> Iterator[Line]:
    """These show while all passes too: they decide what the next fault will do."""
    if not report.get("enforce", True):
        yield [("observing only", "warn"), ": no gate denies, and nothing is drained (enforce = false)"]
    elif observed := report.get("observed"):
        yield [("only observed", "warn"), f": {', '.join(observed)}"]
    for silence in report.get("silences", ()):
        yield [("silenced", "warn"), f": {silence_text(silence)}"]


def _quiet(report: "Data") -> "Iterator[tuple[Data, str, str]]":
    """Each line that is no trouble: its check, status and text."""
    for check in report["checks"]:
        yield from (
            (check, f["status"], finding_text(f))
            for f in check["findings"]
            if f["status"] not in _WORST_FIRST
        )
        if check["status"] not in _WORST_FIRST and (check["summary"] or not check["findings"]):
            yield check, check["status"], check["summary"]


def _rest(report: "Data") -> Iterator[Line]:
    return ([f"{status.upper()} {check['name']}: {text}"] for check, status, text in _quiet(report))


def _rest_in_columns(report: "Data") -> Iterator[Line]:
    rows = sorted(_quiet(report), key=lambda row: row[1] == "skip")
    width = max((len(check["name"]) for check, _, _ in rows), default=0)
    for check, status, text in rows:
        if "gates" not in report:
            when = f"{check['duration_seconds']:.2f} s"
        else:
            when = _age(check["checked_at"]) if check["checked_at"] else "never"
        yield [
            _word(status),
            f" {check['name']:{width}} ",
            (f"{when:>7}  ", "dim"),
            (text, "dim" * (status == "skip")),
        ]


def _coverage(report: "Data", wanted: bool) -> Iterator[Line]:
    if wanted and report["not_covered"]:
        yield [(f"not covered: {', '.join(report['not_covered'])}", "dim")]


def _word(status: str) -> tuple[str, str]:
    return status.upper(), f"strong {status}"


def _age(at: str) -> str:
    return span(max(0, time.time() - seconds_of(at)))
