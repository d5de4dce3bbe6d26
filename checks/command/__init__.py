"""A site's own program as a check: a Nagios plugin, a script that prints findings, or an NHC run."""

import os
import re
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, structs

from checks import (
    CRASHED,
    Active,
    BaseSettings,
    Case,
    Check,
    Code,
    Context,
    Finding,
    Judgement,
    Metric,
    Outcome,
    Scope,
    Skip,
    Status,
    Summary,
)
from checks.command import lines, nagios, workload
from checks.command.vetting import first_word, vet
from checks.contract.programs import environment, require_command
from checks.contract.settings import Across

OUTPUT_BYTES = 1 << 16
_ACTIVE_SECONDS = 600
_NAGIOS_CODES: dict[str, Status] = {"0": "pass", "1": "warn", "2": "fail", "3": "error"}
_NOT_RUN = {"126": "a program could not be executed", "127": "a program was not found"}  # a shell's word
# Python and the shells exit with 1 or 2 when a script is broken, which would read as a verdict.
_BROKEN_SCRIPT = {
    "1": re.compile(r"^Traceback \(most recent call last\):|^(Syntax|Indentation)Error: ", re.MULTILINE),
    "2": re.compile(r"\d: [Ss]yntax error"),
}


class Settings(BaseSettings, frozen=True):
    command: Annotated[tuple[str, ...], Meta(min_length=1)]
    format: Literal["auto", "nagios", "json"] = "auto"
    exit_codes: dict[str, Status] = {}
    env: dict[str, str] = {}
    active: bool = False
    scope: Literal["node", "shared"] = "node"
    action: str | None = None
    floors: dict[str, Annotated[float, Meta(gt=0, le=1e30)]] = {}
    digest: bool = False
    across: Across = "node"

    def __post_init__(self) -> None:
        require_command(self.command)
        if self.across != "node" and not self.active:
            raise ValueError(f'across = "{self.across}" needs active = true')
        if any(not name or "=" in name or "\0" in name + value for name, value in self.env.items()):
            raise ValueError("env needs names without =, and cannot hold a NUL character")
        for code in self.exit_codes:
            if not re.fullmatch(r"0|[1-9][0-9]{0,2}", code) or int(code) > 255:
                raise ValueError(f'exit_codes takes codes from 0 to 255, as in {{ 1 = "fail" }}, not {code}')
            if code in _NOT_RUN:
                raise ValueError(f"exit_codes cannot map {code}, which means that {_NOT_RUN[code]}")


CODE = Code("COMMAND_FAILED", unlisted=r"[A-Z0-9][A-Z0-9_]*")
_BY_HAND = "Run the check's command by hand to see all of its output."
CRITICAL = CODE.reason("CRITICAL", "The site's command found the node unfit.", action=_BY_HAND)
WARNING = CODE.reason("WARNING", "The site's command gave a warning.", action=_BY_HAND, status="warn")
UNKNOWN = CODE.reason(
    "UNKNOWN",
    "The site's command says that it could not check.",
    action=_BY_HAND,
    status="error",
    scope="agent",
)
UNEXPECTED_EXIT = CODE.reason(
    "UNEXPECTED_EXIT",
    "The site's command ended with a code that is no verdict.",
    action="Repair the command, or say in exit_codes what the code means.",
    status="error",
    scope="agent",
)
BAD_OUTPUT = CODE.reason(
    "BAD_OUTPUT",
    "The site's command printed JSON that is not a finding, too much of it, or not what it must.",
    action='Print one finding a line. If the exit code alone is the verdict, set format = "nagios".',
    status="error",
    scope="agent",
)
BELOW_FLOOR = CODE.reason(
    "BELOW_FLOOR", "A figure that the site's command printed is below its floor.", action=_BY_HAND
)
_REASONS = {"fail": CRITICAL, "warn": WARNING, "error": UNKNOWN}

EXIT_CODE = Metric("command_exit_code", "The exit code of the command's latest run.")


class Observation(Struct):
    outcome: Outcome[Any]
    cut: bool = False  # there may have been more on standard output


async def probe(context: Context, settings: Settings) -> Observation:
    env = environment() | settings.env
    lease = f"command:{context.name}"
    vetted = await context.call(vet, (settings.command, env.get("PATH", os.defpath)), lease=lease)
    argv = [vetted.result(first_word(settings.command[0])), *settings.command[1:]]
    context.progress(f"running {_subject(settings)}")
    outcome = await context.execute(argv, lease=lease, env=env, keep_bytes=OUTPUT_BYTES)
    if settings.active:
        for name, text in (("stdout.txt", outcome.stdout), ("stderr.txt", outcome.stderr)):
            if text:
                await context.keep(name, text.encode())
    return Observation(outcome, len(outcome.stdout.encode()) >= OUTPUT_BYTES)


def judge(case: Case[Settings, Observation, None]) -> Judgement:
    settings, outcome = case.settings, case.observation.outcome
    cut, done = case.observation.cut, outcome.end == "done"
    stdout = outcome.stdout
    if cut or not done:
        stdout = stdout.rpartition("\n")[0] or stdout.rpartition(" ")[0]  # it may end in half a number
    if settings.format == "json" or (settings.format == "auto" and lines.present(stdout)):
        printed = lines.parse(stdout, strict=settings.format == "json")
        message, values = "", printed.values
        if cut:
            printed.problem = f"it printed over {OUTPUT_BYTES >> 10} KiB, so findings may be lost"
    else:
        printed = lines.Printed()
        message, values = nagios.parse(stdout)
    subject = _subject(settings)
    # What it found before it broke still stands.
    yield from (_finding(settings, told) for told in printed.findings if told.status in _REASONS)
    if not done:
        yield outcome.failure(subject)
        return
    yield EXIT_CODE(outcome.exit_code or 0)
    yield from nagios.gauges(values)
    verdict = list(_judge_exit(settings, outcome, message, printed))
    yield from verdict
    # A run that failed or skipped itself owes no figures.
    statuses = {
        each.status for each in (*verdict, *printed.findings) if isinstance(each, Finding | lines.Told)
    }
    if not (statuses & {"fail", "error"} or any(isinstance(each, Skip) for each in verdict)):
        yield from _judge_figures(settings, values, stdout, cut)


def _judge_figures(settings: Settings, values: list[nagios.Value], stdout: str, cut: bool) -> Judgement:
    subject = _subject(settings)
    missing = []
    for label, floor in settings.floors.items():
        if (lowest := workload.lowest(values, label)) is None:
            missing.append(f"usable figure {label}")
        elif lowest.number < floor:
            detail = f"{label} is {lowest.number:g}{lowest.unit}, below its floor of {floor:g}"
            action = settings.action or BELOW_FLOOR.action
            yield BELOW_FLOOR(label, detail, scope=settings.scope, action=action)
    if settings.digest:
        if (digest := workload.digest(stdout)) is None:
            missing.append("digest")
        else:
            yield workload.DIGEST(digest)
    if missing:
        where = f" in its first {OUTPUT_BYTES >> 10} KiB" if cut else ""
        action = "Print a figure as in OK | NAME=12.5, and a digest as digest=TEXT, on standard output."
        yield BAD_OUTPUT(subject, f"{subject} printed no {' and no '.join(missing)}{where}", action=action)


def _judge_exit(settings: Settings, outcome: Outcome[Any], message: str, printed: lines.Printed) -> Judgement:
    subject, code = _subject(settings), str(outcome.exit_code)
    status = (_NAGIOS_CODES | settings.exit_codes).get(code)
    complaint = outcome.stderr.strip().rpartition("\n")[2].strip()[:500]
    exited = f"{subject} exited with code {code}"
    said = "; ".join(filter(None, [message, complaint]))
    detail = f"{exited}: {said}" if said else exited
    told = {finding.status for finding in printed.findings}
    if status is None:
        yield UNEXPECTED_EXIT(subject, f"{detail} ({_NOT_RUN.get(code, 'exit_codes does not map it')})")
    elif code in _BROKEN_SCRIPT and _BROKEN_SCRIPT[code].search(outcome.stderr):
        yield CRASHED(subject, detail)
    elif printed.problem:
        yield BAD_OUTPUT(subject, f"{exited}, but {printed.problem}" + (complaint and f"; {complaint}"))
    elif told and status in _REASONS:
        # Findings may be worse than the exit code. If they are better, it may have stopped half way.
        if not told & {status, "fail", "error"}:
            yield UNEXPECTED_EXIT(subject, f"{detail} (none of its findings says why)")
    elif told:
        details = "; ".join(f.detail for f in printed.findings if f.status not in _REASONS and f.detail)
        if told == {"skip"}:
            yield Skip(details or f"{subject} does not apply here")
        elif not told & _REASONS.keys() or details:
            yield Summary(details or f"{subject} passed")
    elif status in _REASONS:
        plain = message and not complaint
        yield _finding(settings, lines.Told(status, detail=message if plain else detail))
    else:
        yield Skip(message or detail) if status == "skip" else Summary(message or exited)


def _finding(settings: Settings, told: lines.Told) -> Finding:
    found = _REASONS[told.status](told.subject or _subject(settings), told.detail or "it gave no detail")
    scope: Scope = told.scope or ("agent" if told.status == "error" else settings.scope)
    return structs.replace(
        found,
        code=told.code or found.code,
        reason=told.reason or found.reason,
        scope=scope,
        action=told.action or settings.action or found.action,
    )


def _subject(settings: Settings) -> str:
    return os.path.basename(settings.command[0])


CHECK = Check(
    description="A site's own program: a Nagios plugin, a script that prints findings, or an NHC run.",
    settings=Settings,
    codes=(CODE,),
    probe=probe,
    judge=judge,
    active_for=lambda settings: Active(_ACTIVE_SECONDS) if settings.active else None,
    probe_settings=("command", "env"),
    markers_for=lambda settings: () if settings.format == "nagios" else None,
    figures=(EXIT_CODE, workload.DIGEST),
)
