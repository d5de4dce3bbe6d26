"""Which changes to a check's settings an old observation can answer."""

from typing import Any

from agent.config.schema import Spec
from agent.config.secrets import REMOVED
from checks.contract.judging import plain


def unanswerable(spec: Spec, recorded: Any) -> list[str]:
    """The settings under which the probe would have looked at something else."""
    now = plain(spec.settings)
    then = recorded if isinstance(recorded, dict) else {}
    declared = spec.check.probe_settings
    changed = []
    for entry in sorted({*then, *now}) if declared is None else declared:
        key, only_keys, _ = entry.partition(".keys")
        # A plugin's settings are as written, so that one left out has its default. A built-in's are complete,
        # and one that the recording lacks is newer than it.
        if spec.plugin or (key in then and key in now):
            old, new = (_keys_of(side.get(key)) if only_keys else side.get(key) for side in (then, now))
            if not _same(old, new):
                changed.append(key)
    return changed


def _keys_of(value: Any) -> Any:
    return sorted(value) if isinstance(value, dict) else value


def _same(then: Any, now: Any) -> bool:
    if isinstance(then, list) and isinstance(now, list):
        return len(then) == len(now) and all(map(_same, then, now))
    if isinstance(then, dict) and isinstance(now, dict):
        return then.keys() == now.keys() and all(_same(then[key], now[key]) for key in then)
    if isinstance(then, str) and REMOVED in then:
        return str(now).startswith(then.partition(REMOVED)[0]) and str(now).endswith(
            then.rpartition(REMOVED)[2]
        )
    return bool(then == now)
