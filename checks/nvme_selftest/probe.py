"""Starting the drives' self-tests and following them, with one short child at a time."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import AsyncExitStack

from msgspec import Struct

from checks import MISCONFIGURED, Context, Outcome, ProbeError
from checks.nvme_selftest.commands import Order, Reply, look, start
from checks.nvme_selftest.proof import CODES, Attempt, Snapshot, our_entry, untouched
from checks.nvme_selftest.settings import Settings
from checks.readers.nvme.controllers import Absent, Controller, find_configured, list_controllers
from checks.readers.nvme.pages import Identity, decode_self_test_log

_RESUME_SECONDS = 3600
_PATIENCE = 3  # polls in a row that may hang, or show an ended test with no entry


class Trial(Struct):
    """One controller's test, as far as it got."""

    controller: Controller
    gone: bool = False
    outcome: Outcome[Reply] | None = None  # of the last child
    attempt: Attempt | None = None
    after: Snapshot | None = None  # the last log that could be read
    seconds: float = 0.0
    cut_short: bool = False  # by the caller's budget, before max_wait_minutes
    covered_by: str = ""  # another controller of the same drive
    evidence: list[str] = []

    @property
    def reply(self) -> Reply:
        return (self.outcome.value if self.outcome and self.outcome.end == "done" else None) or Reply()


class Observation(Struct, frozen=True):
    trials: list[Trial]
    absent: list[Absent] = []


class Checkpoint(Struct, frozen=True):
    attempts: dict[str, Attempt]  # by PCI address
    saved_at: float

    def recent(self, settings: Settings, now: float) -> bool:
        """After a long outage, the result of that test says little about the drive today."""
        return now - self.saved_at <= settings.wait_seconds + _RESUME_SECONDS


def timeout_for(settings: Settings) -> float:
    """The wait, and time for the first look, the start and the last look to hang."""
    return settings.wait_seconds + 3 * settings.probe_timeout_seconds + 30


async def probe(context: Context, settings: Settings) -> Observation:
    if not settings.devices:
        detail = (
            "set devices to the /dev/disk/by-path names of the drives to test; none is ever picked for you"
        )
        raise ProbeError(MISCONFIGURED("", detail))
    controllers, absent = find_configured(context.paths, settings.devices)
    trials = [Trial(controller) for controller in controllers]
    async with AsyncExitStack() as leases:
        for controller in controllers:
            # Not the controller's own lease, which each child takes for a moment: SMART reads go on.
            await leases.enter_async_context(context.lease(f"nvme-selftest:{controller.address}"))
        await _begin(context, settings, trials)
        await _follow(context, settings, trials)
    for trial in trials:
        await _keep_evidence(context, trial)
    return Observation(trials, absent)


async def _begin(context: Context, settings: Settings, trials: Sequence[Trial]) -> None:
    code = CODES[settings.test_length]
    checkpoint = context.checkpoint(Checkpoint)
    saved = checkpoint.attempts if checkpoint and checkpoint.recent(settings, time.time()) else {}
    for trial in trials:
        if (attempt := saved.get(trial.controller.address)) and attempt.code == code:
            trial.attempt = attempt
    fresh = [trial for trial in trials if not (trial.attempt and trial.attempt.started)]
    await _look(context, settings, fresh)

    orders = {}
    for trial in fresh:
        if not ((now := trial.reply.snapshot) and now.page):
            continue
        if trial.attempt and not untouched(trial.attempt, now):
            trial.attempt.started = True  # we were stopped between the start and its checkpoint
        elif twin := _twin(trial, now.identity, trials):
            trial.covered_by = twin
        elif not decode_self_test_log(now.page).running:
            trial.attempt = Attempt(code, now)
            controller = trial.controller
            nsid = min(controller.namespaces.values(), default=None)
            orders[controller.lease] = Order(
                controller.device(context.paths), now.identity.serial, code, nsid
            )
    if not orders:
        return
    await _save(context, trials)
    outcomes = await context.survey(start, orders, timeout=settings.probe_timeout_seconds)
    for trial in trials:
        if trial.attempt and (outcome := outcomes.get(trial.controller.lease)):
            trial.outcome = outcome
            trial.attempt.started = outcome.end == "done" and not trial.reply.refusal
    await _save(context, trials)


def _twin(trial: Trial, identity: Identity, trials: Sequence[Trial]) -> str:
    """The other port of a drive that runs one test at a time, if we test it through that one."""
    for other in trials if identity.one_test_per_subsystem else ():
        if other is not trial and other.attempt and other.attempt.before.identity.serial == identity.serial:
            return other.controller.address
    return ""


async def _follow(context: Context, settings: Settings, trials: Sequence[Trial]) -> None:
    pending = [(trial, trial.attempt) for trial in trials if trial.attempt and trial.attempt.started]
    began = time.monotonic()
    last_look = min(settings.probe_timeout_seconds, context.remaining() / 4)
    wait = min(settings.wait_seconds, context.remaining() - last_look)
    strikes: dict[str, int] = {}
    while pending:
        await _look(context, settings, [trial for trial, _ in pending])
        waited = time.monotonic() - began
        running_before = sum(attempt.seen_running for _, attempt in pending)
        for trial, attempt in pending:
            trial.seconds = waited
            _note_progress(context, trial, attempt)
            address = trial.controller.address
            strikes[address] = strikes.get(address, 0) + 1 if _stalled(trial, attempt) else 0
        if sum(attempt.seen_running for _, attempt in pending) > running_before:
            await _save(context, trials)
        pending = [
            (trial, attempt)
            for trial, attempt in pending
            if not _settled(trial, attempt) and strikes[trial.controller.address] < _PATIENCE
        ]
        if waited >= wait:
            break
        if pending:
            await asyncio.sleep(min(settings.poll_seconds, wait - waited))
    for trial, _ in pending:
        trial.cut_short = wait < settings.wait_seconds


async def _look(context: Context, settings: Settings, trials: Sequence[Trial]) -> None:
    # A controller that comes back from a hot reset can have another name.
    present = {controller.address: controller for controller in list_controllers(context.paths.sysfs)}
    devices = {}
    for trial in trials:
        trial.gone = trial.controller.address not in present
        trial.controller = present.get(trial.controller.address, trial.controller)
        if not trial.gone and trial.controller.state == "live":
            devices[trial.controller.lease] = trial.controller.device(context.paths)
    outcomes = await context.survey(look, devices, timeout=settings.probe_timeout_seconds)
    for trial in trials:
        trial.outcome = outcomes.get(trial.controller.lease)
        trial.after = trial.reply.snapshot or trial.after


def _note_progress(context: Context, trial: Trial, attempt: Attempt) -> None:
    address, now = trial.controller.address, trial.reply.snapshot
    log = decode_self_test_log(now.page) if now and now.page else None
    if log and log.running == attempt.code:
        attempt.seen_running = True
        context.progress("testing", min(log.percent, 100) / 100, subject=address)
    elif _settled(trial, attempt):
        context.progress("ended", 1.0, subject=address)
    else:
        context.progress("waiting for the drive", subject=address)


def _settled(trial: Trial, attempt: Attempt) -> bool:
    """Whether more polling could change nothing."""
    if not (now := trial.reply.snapshot):
        return trial.gone or trial.controller.dead
    if not now.page or now.identity.serial != attempt.before.identity.serial:
        return True
    if untouched(attempt, now):
        return not isinstance(our_entry(attempt, now), str)
    return not decode_self_test_log(now.page).running


def _stalled(trial: Trial, attempt: Attempt) -> bool:
    if now := trial.reply.snapshot:
        return bool(now.page) and attempt.seen_running and untouched(attempt, now)
    return trial.outcome is not None and trial.outcome.end != "done"


async def _save(context: Context, trials: Sequence[Trial]) -> None:
    attempts = {trial.controller.address: trial.attempt for trial in trials if trial.attempt}
    await context.save_checkpoint(Checkpoint(attempts, time.time()))


async def _keep_evidence(context: Context, trial: Trial) -> None:
    drive = trial.controller.address.replace(":", "-")
    for when, snapshot in (
        ("before", trial.attempt.before if trial.attempt else None),
        ("after", trial.after),
    ):
        if snapshot and snapshot.page and (path := await context.keep(f"{drive}-{when}.bin", snapshot.page)):
            trial.evidence.append(path)
