"""The line that each event leaves in the agent's log."""

import logging

from agent.events import kinds

log = logging.getLogger(__name__)

_LEVELS = {"fail": logging.ERROR, "error": logging.ERROR, "warn": logging.WARNING}


def write(event: kinds.Event) -> None:
    match event:
        case kinds.ResultStored(differs=True):
            level = _LEVELS.get(event.status, logging.INFO)
            log.log(level, "%s %s: %s %s", event.check, event.status, event.headline, _ids(event))
        case kinds.FindingRaised(in_headline=False, finding=finding):
            level = _LEVELS[finding.status]
            log.log(level, "%s also %s: %s run=%s", event.check, finding.status, finding, event.run_id)
        case kinds.GateAnswered(repeated=False) if event.finding:
            log.warning("gate %s: %s: %s %s", event.gate, event.status, event.finding, _ids(event))
        case kinds.OperatorActed():
            log.info("%s by %s: %s", event.action, event.who, event.text)
        case kinds.NoticeRaised():
            log.warning("%s", event.finding)
        case kinds.SlurmUpdated():
            log.warning("slurm: %s: %s", event.move, event.why)
        case kinds.GuardTripped():
            log.error(
                "fleet guard: too many nodes are drained for %s of %s, so this one keeps taking jobs",
                event.marker,
                event.check,
            )


def _ids(event: kinds.ResultStored | kinds.GateAnswered) -> str:
    return f"run={event.run_id} job={event.job}" if event.job else f"run={event.run_id}"
