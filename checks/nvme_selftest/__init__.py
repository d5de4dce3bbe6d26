"""The NVMe controller's own diagnostic, on the drives that the config names."""

import os

from checks import (
    MISCONFIGURED,
    TIMEOUT,
    Active,
    Case,
    Check,
    Code,
    Finding,
    Judgement,
    Metric,
    Summary,
    counted,
)
from checks.nvme_selftest.probe import Observation, Trial, probe, timeout_for
from checks.nvme_selftest.proof import kind, our_entry
from checks.nvme_selftest.settings import Settings
from checks.readers.nvme.admin import INVALID_OPCODE, SELF_TEST_IN_PROGRESS, Refusal, unanswered
from checks.readers.nvme.pages import SelfTestEntry, decode_self_test_log

CODE = Code("NVME_SELFTEST_FAILED")
_AGAIN = "run healthctl check nvme_selftest again"

DRIVE_FAULT = CODE.reason(
    "DRIVE_FAULT", "The drive failed its own test.", action="Replace the drive.", repair="replace"
)
ABORTED = CODE.reason(
    "ABORTED",
    "The test was aborted, so the drive is unproven.",
    action=f"Find the cause in the detail and the kernel log, then {_AGAIN}.",
)
UNKNOWN_RESULT = CODE.reason(
    "UNKNOWN_RESULT",
    "The test ended with a result code that the standard does not define.",
    action="Send the kept log pages to the drive's vendor.",
)
ALREADY_RUNNING = CODE.reason(
    "ALREADY_RUNNING",
    "The controller is busy with a test that is not ours. It is left to run.",
    action=f"Wait for it to end (nvme self-test-log shows it), then {_AGAIN}.",
)
NO_MATCHING_RESULT = CODE.reason(
    "NO_MATCHING_RESULT",
    "No finished result appeared that is provably of our test. An older pass never counts.",
    action=f"If the test is only slow, raise max_wait_minutes. When the drive is idle, {_AGAIN}.",
)
MISSING = CODE.reason(
    "MISSING",
    "A configured drive is gone, or the driver has given up on it.",
    action=f"Power-cycle the node, reseat or replace the drive, then {_AGAIN}.",
    repair="reset",
)
HUNG = CODE.reason(
    "HUNG",
    "The controller does not answer an admin command.",
    action=f"Read the kernel log, power-cycle the node, then {_AGAIN}.",
    repair="reset",
)
UNSUPPORTED = CODE.reason(
    "UNSUPPORTED",
    "The drive has no Device Self-test command.",
    action="Take the drive out of devices.",
    status="error",
    scope="agent",
)
REFUSED = CODE.reason(
    "REFUSED",
    "The test could not be started, or its log could not be read. That says nothing of the media.",
    action=f"Try nvme self-test-log on the drive, read the kernel log, then {_AGAIN}.",
    status="error",
)

RESULTS = {
    1: (ABORTED, "aborted by a self-test command"),
    2: (ABORTED, "aborted by a controller reset"),
    3: (ABORTED, "aborted by the removal of a namespace"),
    4: (ABORTED, "aborted by a format"),
    5: (DRIVE_FAULT, "a fatal or unknown error kept it from completing"),
    6: (DRIVE_FAULT, "an unknown segment failed"),
    7: (DRIVE_FAULT, "segment {segment} failed"),
    8: (ABORTED, "aborted for an unknown reason"),
    9: (ABORTED, "aborted by a sanitize"),
}

RESULT = Metric("nvme_selftest_result", "The result code of the drive's last test by us; 0 is a pass.")
DURATION = Metric("nvme_selftest_duration_seconds", "How long that test was waited for.")


def judge(case: Case[Settings, Observation, None]) -> Judgement:
    trials = [trial for trial in case.observation.trials if not trial.covered_by]
    for absent in case.observation.absent:
        yield MISSING(absent.subject, absent.detail, repair="none")
    passed = 0
    for trial in trials:
        entry = _result(case.settings, trial)
        if isinstance(entry, Finding):
            yield entry
            continue
        labels = {"drive": trial.controller.address, "test": case.settings.test_length}
        yield RESULT(entry.result, **labels)
        yield DURATION(trial.seconds, **labels)
        if entry.result:
            yield _spell_out(trial, entry)
        else:
            passed += 1
    total = len(trials) + len(case.observation.absent)
    yield Summary(f"{passed} of {counted(total, 'drive')} passed the {case.settings.test_length} test")
    if kept := [path for trial in trials for path in trial.evidence]:
        yield Summary(f"the log pages are in {os.path.dirname(kept[0])}")


def _result(settings: Settings, trial: Trial) -> SelfTestEntry | Finding:
    controller, attempt, now = trial.controller, trial.attempt, trial.reply.snapshot
    address, started = controller.address, bool(attempt and attempt.started)
    if trial.gone or controller.dead:
        what = "is gone" if trial.gone else f"is {controller.state}"
        return MISSING(address, f"{controller} {what}{', in mid-test' if started else ''}")
    if trial.outcome and (silence := unanswered(trial.outcome, settings.probe_timeout_seconds)):
        return HUNG(address, f"{controller} {silence}")
    if trial.outcome and trial.outcome.end != "done":
        return trial.outcome.failure(address)
    if trial.reply.refusal and not (started and trial.reply.refusal.resetting):
        return _refused(trial, trial.reply.refusal)
    if now and not now.page:
        return UNSUPPORTED(address, f"{controller}, a {controller.model}, does not support Device Self-test")
    if not (attempt and started):
        if not now:
            return REFUSED(address, f"{controller} cannot be tested while its state is {controller.state}")
        log = decode_self_test_log(now.page)
        return ALREADY_RUNNING(
            address, f"{controller} is already testing: {kind(log.running)}, at {log.percent}%"
        )

    entry = our_entry(attempt, now) if now else "the controller has not come back from a reset"
    if isinstance(entry, SelfTestEntry):
        return entry
    if trial.cut_short:
        return TIMEOUT(
            address, f"the time budget ended {trial.seconds:.0f} s into the test of {controller}: {entry}"
        )
    nominal = attempt.before.identity.extended_test_minutes if settings.test_length == "extended" else 0
    hint = f"; the drive expects to need {nominal} minutes" if nominal * 60 > settings.wait_seconds else ""
    return NO_MATCHING_RESULT(
        address, f"{controller} has no result after {trial.seconds:.0f} s: {entry}{hint}"
    )


def _refused(trial: Trial, refusal: Refusal) -> Finding:
    controller = trial.controller
    if refusal.denied:
        return MISCONFIGURED(controller.address, f"testing {controller} needs root: {refusal}")
    reason = {SELF_TEST_IN_PROGRESS: ALREADY_RUNNING, INVALID_OPCODE: UNSUPPORTED}.get(
        refusal.status, REFUSED
    )
    return reason(controller.address, f"{controller}: {refusal}")


def _spell_out(trial: Trial, entry: SelfTestEntry) -> Finding:
    reason, meaning = RESULTS.get(entry.result, (UNKNOWN_RESULT, "not defined by the standard"))
    marked = (
        ("namespace", entry.nsid),
        ("LBA", entry.failing_lba),
        ("status type", entry.status_type),
        ("status code", entry.status_code),
    )
    where = "".join(f", {name} {value}" for name, value in marked if value is not None)
    return reason(
        trial.controller.address,
        f"the {kind(entry.code)} test of {trial.controller} gave result {entry.result:#x}: "
        f"{meaning.format(segment=entry.segment)}{where}",
    )


CHECK = Check(
    description="The configured NVMe drives' own self-test.",
    settings=Settings,
    codes=(CODE,),
    probe=probe,
    judge=judge,
    part="device",
    active=Active(timeout_for(Settings()), needs_idle=False),
    timeout_for=timeout_for,
    probe_settings=("devices", "test_length"),
)
