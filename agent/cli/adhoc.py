"""`healthctl check` in its own process, with the command line laid over the config."""

import argparse
import os
from collections.abc import Callable, Iterable
from typing import Any

import msgspec

from agent import display
from agent.cli.arguments import own_job
from agent.cli.hidden_state import why_state_is_hidden
from agent.config import files
from agent.config.build import Document, read_documents
from agent.config.schema import AgentTable, Config
from agent.daemon import local
from agent.daemon.parts import Parts
from agent.engine import on_demand
from agent.engine.configuration import build, preset_warning
from agent.engine.context import Run
from agent.errors import UsageError
from agent.events.kinds import Progress
from agent.reasons import WRONG_PRESET
from checks import KernelRecord
from checks.catalog import ALIASES, built_in, built_in_types

_JOIN_LOGS = "to judge several as one: zcat -f OLDEST ... NEWEST | healthctl check --log -"


def check(arguments: argparse.Namespace, watch: Callable[[dict[str, Any]], None]) -> Any:
    names = arguments.names or (_log_checks() if arguments.log else [])
    config = configure(arguments.config, names, arguments.set, arguments.budget)
    specs = list(config.checks.values()) if names else config.passive()
    records = _saved_log(arguments.log, config) if arguments.log else None

    if not records and (why := why_state_is_hidden(config.paths.state_dir)):
        display.complain(f"{why}, so this shows only what is wrong now")

    async def work(parts: Parts) -> object:
        watch({"checks": [spec.name for spec in specs]})
        parts.node.events.subscribe(
            Progress, lambda event: watch({"progress": [msgspec.structs.asdict(event)]})
        )
        known = {"raised": parts.findings.raised()}  # we cannot tell how old any other finding is
        run = Run(arguments.budget, own_job())
        report = await on_demand.check(parts.node, parts.monitor, specs, run, named=bool(names))
        if names:
            return report if records else parts.in_full(report) | known
        parts.notices.set(WRONG_PRESET, preset_warning(config))
        return parts.in_full(parts.reports.with_warnings(report)) | known

    return local.run(config, work, state="none" if records else "read", saved_log=records)


def configure(config_file: str | None, names: list[str], settings: list[str], budget: float | None) -> Config:
    documents, names = with_settings(read_documents(config_file), names, settings)
    agent = files.merge(documents)[0].get("agent", {})
    if budget and isinstance(agent, dict):
        # A shorter budget cuts the run when it starts. A longer one makes room for longer timeouts.
        configured = agent.get("budget_seconds", AgentTable().budget_seconds)
        if isinstance(configured, int | float) and budget > configured:
            longer = {"budget_seconds": budget, "per_check_timeout_seconds": budget}
            documents.append(("--budget", {"agent": longer}))
    return build(documents, only=names)


def with_settings(
    documents: list[Document], names: list[str], settings: list[str]
) -> tuple[list[Document], list[str]]:
    """The documents with each `--set` laid over them, and the names as they spell them."""
    if not settings:
        return documents, names
    if len(names) != 1:
        raise UsageError("--set needs exactly one check, such as: healthctl check vast --set path=/data")
    # By name alone: another check of the same type has settings that were never meant for this one.
    written = files.merge(documents)[0].get("checks")
    spellings = [name for name in written if _same(name, names[0])] if isinstance(written, dict) else []
    names = names if names[0] in spellings else spellings[:1] or [ALIASES.get(names[0], names[0])]
    return [*documents, *(_setting(names[0], text) for text in settings)], names


def _same(name: str, other: str) -> bool:
    return ALIASES.get(name, name) == ALIASES.get(other, other)


def _setting(name: str, text: str) -> Document:
    key, equals, written = text.partition("=")
    if not (equals and key.strip()):
        raise UsageError(f"--set takes KEY=VALUE, not {text!r}")
    if key.count(".") > files.MAX_DEPTH:
        raise UsageError(f"--set: {key[:80]}: is nested more than {files.MAX_DEPTH} deep")
    try:
        value = files.parse(f"value = {written}")["value"]
    except ValueError:
        value = written
    for part in reversed(key.strip().split(".")):
        value = {part: value}
    return files.within_limits("--set", {"checks": {name: value}})


def _log_checks() -> list[str]:
    """Those about GPUs come first."""
    names = [name for name in built_in_types() if built_in(name).reads_kernel_log]
    return sorted(names, key=lambda name: built_in(name).part != "gpu")


def _saved_log(paths: list[str], config: Config) -> Callable[[], Iterable[KernelRecord]]:
    from checks.readers import saved_log

    if others := [name for name, spec in config.checks.items() if not spec.check.reads_kernel_log]:
        raise UsageError(f"--log is for the checks {' and '.join(_log_checks())}, not {', '.join(others)}")
    if len(paths) > 1:
        raise UsageError(f"--log takes one file, and check names go before it; {_JOIN_LOGS}")
    try:
        records = list(saved_log.read(paths[0]))
    except saved_log.SavedLogError as error:
        raise UsageError(str(error)) from None
    if not records:
        raise UsageError("the saved log has none of the kernel's records; save dmesg or journalctl -k")
    # Any text reads as dmesg with no prefix, so the output of ls or find would pass.
    if all(os.path.exists(record.text) for record in records):
        raise UsageError(f"--log was given a list of files, not a log; {_JOIN_LOGS}")
    return lambda: records
