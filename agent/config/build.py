"""From the config's files to a checked `Config`."""

import functools
import re
from collections.abc import Sequence
from typing import Any

from msgspec import structs

from agent.config import files, presets, reading
from agent.config.schema import (
    PROLOG,
    VALIDATE,
    AgentTable,
    Config,
    GateTable,
    NotifyTable,
    PathsTable,
    SlurmTable,
    Spec,
)
from agent.config.specs import NAME, Plugins, build_spec, type_of
from agent.config.tables import Tables, suggestion
from checks import BaseSettings
from checks.catalog import ALIASES, autodetected_types, built_in, built_in_types
from checks.contract.findings import CHECK_ERROR

Document = tuple[str, dict[str, Any]]

_TABLES = ("agent", "paths", "checks", "gates", "slurm", "notify")
_BUILT_IN_GATES: dict[str, dict[str, Any]] = {
    PROLOG: {},
    VALIDATE: {
        "budget_seconds": 300,
        "max_age_seconds": 0,
        "error_grace_seconds": 0,
        "shared_grace_seconds": 0,
    },
}


def read_documents(named: str | None) -> list[Document]:
    return reading.read(named).documents


def plain_tables() -> dict[str, type[BaseSettings]]:
    """The tables that a config has one of."""
    kinds = {field.name: field.type for field in structs.fields(Config)}
    return {name: kind for name, kind in kinds.items() if BaseSettings in getattr(kind, "__mro__", ())}


def check_top_level(tables: Tables, merged: dict[str, Any]) -> None:
    for key in merged:
        if key in AgentTable.__struct_fields__:
            tables.refuse(key, "belongs in the [agent] table; write [agent] above it")
        if key in built_in_types():
            tables.refuse(key, f"unknown table; did you mean [checks.{key}]?")
        if key not in _TABLES:
            tables.refuse(key, f"unknown table; {suggestion(key, [*_TABLES, 'only_on'])}")


def build_config(documents: list[Document], plugins: Plugins, only: Sequence[str] = ()) -> Config:
    """With `only`, the config of a command that names those checks: they run, and no others."""
    merged, origins = files.merge(presets.laid_beneath(documents))
    tables = Tables(origins)
    check_top_level(tables, merged)
    agent = tables.convert("agent", merged.get("agent", {}), AgentTable)
    if (
        tables.written("agent.per_check_timeout_seconds")
        and agent.per_check_timeout_seconds > agent.budget_seconds
    ):
        tables.refuse(
            "agent.per_check_timeout_seconds",
            f"{agent.per_check_timeout_seconds:g} is above budget_seconds ({agent.budget_seconds:g}); "
            "lower it or raise that",
        )
    defaults = {key: value for key, value in files.default_places().items() if key != "listen"}
    paths = tables.convert("paths", defaults | tables.table("paths", merged.get("paths", {})), PathsTable)
    slurm = tables.convert("slurm", merged.get("slurm", {}), SlurmTable)

    spec_of = functools.partial(build_spec, tables, agent, plugins)
    written = tables.table("checks", merged.get("checks", {}))
    specs = {name: spec_of(name, table, named=True) for name, table in written.items()}
    settings = {name: spec.settings for name, spec in specs.items()}
    for name, spec in specs.items():
        if spec.check.complete:
            specs[name] = spec_of(name, written[name], named=True, others=settings)
    if only:
        chosen = {
            n: specs.get(n) or spec_of(n, {}, named=True, others=settings) for n in resolve(only, written)
        }
        return Config(agent, paths, slurm, chosen, {}, documents)
    notify = tables.convert("notify", merged.get("notify", {}), NotifyTable)
    _check_guard_codes(tables, slurm, list(specs.values()))
    specs = {name: spec for name, spec in specs.items() if written[name].get("enabled", True)}
    if agent.autodetect:
        for name in autodetected_types():
            if name not in written:
                specs[name] = spec_of(name, {}, named=False, others=settings)
    specs = dict(sorted(specs.items()))
    gates = _gates(tables, merged.get("gates", {}), specs)
    config = Config(agent, paths, slurm, specs, gates, documents, notify=notify)
    _check_intervals(tables, config)
    return config


def resolve(words: Sequence[str], written: object) -> list[str]:
    """The checks that a command means: by name, or else those of that type."""
    types = (
        {name: type_of(name, table) for name, table in written.items()} if isinstance(written, dict) else {}
    )
    names: list[str] = []
    for word in words:
        check_type = ALIASES.get(word, word)
        # An autodetected check keeps its name beside others of its type.
        own_name = word in types or (check_type in built_in_types() and built_in(check_type).autodetect)
        names += [word] if own_name else [n for n in types if types[n] == check_type] or [check_type]
    return list(dict.fromkeys(names))


def _gates(tables: Tables, written: object, specs: dict[str, Spec]) -> dict[str, GateTable]:
    written = tables.table("gates", written)
    active = [name for name, spec in specs.items() if spec.check.active]
    validating = [name for name, spec in specs.items() if spec.check.active and spec.check.active.validates]
    gates = {}
    for name in {**_BUILT_IN_GATES, **written}:
        key = f"gates.{name}"
        if not NAME.fullmatch(name):
            tables.refuse(key, "a gate's name has letters, digits, - and _")
        if name != name.lower() and name.lower() in _BUILT_IN_GATES:
            tables.refuse(key, f"would be a new gate that no hook asks; did you mean {name.lower()}?")
        defaults = _BUILT_IN_GATES.get(name, {})
        if name == VALIDATE:
            defaults = {**defaults, "run": validating}
        gate = gates[name] = tables.convert(
            key, defaults | tables.table(key, written.get(name, {})), GateTable
        )
        if gate.checks == () and not gate.run:
            tables.refuse(f"{key}.checks", "is empty, so the gate would admit unchecked; name a check")
        for check in gate.checks or ():
            if check not in specs:
                tables.refuse(f"{key}.checks", f"{check} is not an enabled check; {suggestion(check, specs)}")
        for check in gate.run:
            # A plugin that cannot be imported may well be active, and running it gives its error.
            if check not in active and not (check in specs and specs[check].unloadable):
                hint = suggestion(check, active) if active else f"add [checks.{check}]"
                tables.refuse(f"{key}.run", f"{check} is not an enabled active check; {hint}")
    return gates


def _check_guard_codes(tables: Tables, slurm: SlurmTable, specs: list[Spec]) -> None:
    """Any built-in check's will do, since nodes with different checks may share the table."""
    if not slurm.guard_codes or any(not spec.check.codes for spec in specs):  # a plugin's may be unknown
        return
    checks = [*map(built_in, built_in_types()), *(spec.check for spec in specs)]
    codes = [CHECK_ERROR, *(code for check in checks for code in check.codes)]
    added = [spec.check.markers_for(spec.settings) for spec in specs if spec.check.markers_for]
    sites_own = {marker for markers in added for marker in markers or ()}
    open_ended = None in added
    for written in slurm.guard_codes:
        if not (parts := re.fullmatch(r"(\w+)(?:\[(\w+)\])?", written)):
            tables.refuse("slurm.guard_codes", f"write CODE or CODE[REASON], not {written!r}")
        name, reason = parts.groups()
        if not (named := [code for code in codes if code.name == name]):
            if open_ended and written == written.upper():
                continue
            hint = suggestion(name, sorted(code.name for code in codes))
            tables.refuse("slurm.guard_codes", f"no check has the code {name}; {hint}")
        if reason and written not in sites_own and not any(code.knows(reason) for code in named):
            hint = suggestion(reason, [known for code in named for known in code.reasons])
            tables.refuse("slurm.guard_codes", f"{name} has no reason {reason}; {hint}")


def _check_intervals(tables: Tables, config: Config) -> None:
    for name, gate in config.gates.items():
        for spec in config.covered_by(gate):
            interval = spec.interval_seconds or 0
            if not (spec.check.active or gate.afresh) and interval > gate.max_age_seconds:
                keys = [f"checks.{spec.name}.interval_seconds", "agent.interval_seconds"]
                tables.refuse(
                    next(filter(tables.written, keys), f"gates.{name}.max_age_seconds"),
                    f"{spec.name} runs every {interval:g} s, but gates.{name}.max_age_seconds is "
                    f"{gate.max_age_seconds:g}; lower interval_seconds or raise max_age_seconds",
                )
