"""From a check's table to a check that is ready to run."""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple, NoReturn, Protocol

from msgspec import structs

from agent.config.schema import AgentTable, CheckTable, GateTable, Spec
from agent.config.tables import Tables, suggestion
from checks import Active, Check
from checks.catalog import ALIASES, built_in, built_in_types
from checks.contract.findings import CHECK_ERROR
from checks.contract.subjects import pci_address

NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}")
NODE_WIDE = "ignore_gpus"  # a check whose settings have this field gets the one in [agent]
_SHARED_KEYS = CheckTable.__struct_fields__


class Described(NamedTuple):
    check: Check[Any, Any, Any]
    problem: tuple[str, str] | None = None  # a key of its settings, and what is wrong with it
    unloadable: bool = False


class Plugins(Protocol):
    """Third-party checks. Learning about one takes a child process, which is a higher layer's job."""

    def installed(self) -> dict[str, str]:
        """The entry point of each type of check."""

    def describe(self, entry_point: str, settings: dict[str, Any]) -> Described: ...


def type_of(name: str, table: object) -> str:
    written = str(table.get("type", name)) if isinstance(table, dict) else name
    return ALIASES.get(written, written)


def build_spec(
    tables: Tables,
    agent: AgentTable,
    plugins: Plugins,
    name: str,
    table: object,
    *,
    named: bool,
    others: dict[str, Any] | None = None,
) -> Spec:
    key = f"checks.{name}"
    shared, own = split_keys(tables, name, table)
    check_type, plugin, unloadable = type_of(name, table), "", False
    ignored = tuple(dict.fromkeys(map(pci_address, agent.ignore_gpus)))
    settings: Any = own
    if check_type in built_in_types():
        check = built_in(check_type)
        settings = tables.convert(key, own, check.settings, also=_SHARED_KEYS)
        if ignored and hasattr(settings, NODE_WIDE):
            settings = structs.replace(settings, **{NODE_WIDE: ignored})
        if check.complete and others is not None:
            settings = check.complete(settings, others)
        if check.active_for:
            check = structs.replace(check, active=check.active_for(settings))
    else:
        installed = plugins.installed()
        if check_type not in installed:
            unknown_type(tables, f"{key}.type" if shared.type else key, check_type, installed)
        plugin = installed[check_type]
        check, problem, unloadable = plugins.describe(plugin, own)
        if problem:
            tables.refuse(f"{key}.{problem[0]}".rstrip("."), problem[1])
        if unloadable and _reads_as_active(shared, agent):
            check = structs.replace(check, active=Active(agent.budget_seconds))
    check_severity(tables, key, shared, check)
    if shared.required and not check.active:
        tables.refuse(f"{key}.required", "applies to active checks alone; a passive one always counts")
    if shared.after_job is not None:
        if check.active and not unloadable:
            tables.refuse(f"{key}.after_job", "applies to passive checks alone; a gate's run has the others")
        check = structs.replace(check, after_job=shared.after_job, unchanged_by_job=None)
    opted_in = shared.required or (shared.enforce and tables.written(f"{key}.enforce"))
    return Spec(
        name,
        check_type,
        check,
        settings,
        named,
        shared.enforce,
        shared.required,
        shared.severity,
        shared.interval_seconds or (None if check.active else agent.interval_seconds),
        _timeout(tables, key, agent, shared, check, settings),
        plugin,
        unloadable,
        # A load that broke on an ignored GPU has proved nothing of the others, so its findings stand.
        ignored=() if check.active else ignored,
        in_every_gate=opted_in or not (check.active and check.active.opt_in),
    )


def split_keys(tables: Tables, name: str, table: object) -> tuple[CheckTable, dict[str, Any]]:
    """A check's table, as the keys that every check takes and the rest."""
    key = f"checks.{name}"
    if not NAME.fullmatch(name) or name == "agent":
        tables.refuse(key, "a check's name has letters, digits, - and _, and is not agent")
    values = tables.table(key, table)
    if NODE_WIDE in values:
        tables.refuse(f"{key}.{NODE_WIDE}", "belongs in the [agent] table, where it serves every check")
    shared = tables.convert(key, {k: v for k, v in values.items() if k in _SHARED_KEYS}, CheckTable)
    return shared, {k: v for k, v in values.items() if k not in _SHARED_KEYS}


def unknown_type(tables: Tables, key: str, check_type: str, installed: Iterable[str]) -> NoReturn:
    hint = suggestion(check_type, [*built_in_types(), *installed])
    tables.refuse(key, f"no check of type {check_type}; {hint}")


def _reads_as_active(shared: CheckTable, agent: AgentTable) -> bool:
    """Keys that a passive check would be refused for. A broken plugin must not take the config with it."""
    return (
        shared.required
        or (shared.timeout_seconds or 0) > agent.budget_seconds
        or (shared.interval_seconds or 0) > GateTable().max_age_seconds
    )


def check_severity(tables: Tables, key: str, shared: CheckTable, check: Check[Any, Any, Any]) -> None:
    codes = [*check.codes, CHECK_ERROR]
    for written, status in shared.severity.items():
        code_name, _, reason = written.removesuffix("]").rpartition("[")
        if status == "skip":
            tables.refuse(f"{key}.severity.{written}", 'use "pass" to ignore a reason')
        if check.codes and not any(code.knows(reason) and code_name in ("", code.name) for code in codes):
            hint = suggestion(reason, [name for code in codes for name in code.reasons])
            tables.refuse(f"{key}.severity.{written}", f"this check has no such reason; {hint}")


def _timeout(
    tables: Tables,
    key: str,
    agent: AgentTable,
    shared: CheckTable,
    check: Check[Any, Any, Any],
    settings: Any,
) -> float:
    """A written timeout must nest in the one around it; a default is cut to fit."""
    needed = check.timeout_for(settings) if check.timeout_for else None
    if check.active:
        timeout = shared.timeout_seconds or needed or check.active.timeout_seconds
    else:
        timeout = shared.timeout_seconds or min(agent.per_check_timeout_seconds, agent.budget_seconds)
        if timeout > agent.budget_seconds:
            tables.refuse(
                f"{key}.timeout_seconds",
                f"{timeout:g} is above agent.budget_seconds ({agent.budget_seconds:g}); lower it or raise that",
            )
    # A plugin's settings stay as they were written.
    own = settings if isinstance(settings, dict) else structs.asdict(settings)
    inner = own.get("probe_timeout_seconds")
    if isinstance(inner, int | float) and inner > timeout and tables.written(f"{key}.probe_timeout_seconds"):
        tables.refuse(
            f"{key}.probe_timeout_seconds",
            f"{inner:g} is above the check's timeout ({timeout:g}); lower it, or raise timeout_seconds "
            f"and agent.budget_seconds ({agent.budget_seconds:g}; --budget on the command line)",
        )
    return timeout
