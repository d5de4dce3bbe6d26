"""The config with every default filled in."""

import json
import re
from typing import Any

from agent.config import files
from agent.config.schema import Config, Spec
from agent.config.specs import NODE_WIDE
from checks.contract.judging import plain


def effective(config: Config) -> dict[str, Any]:
    written = files.merge(config.documents)[0].get("checks", {})
    checks = {name: _table(spec) for name, spec in config.checks.items()}
    checks |= {name: table for name, table in written.items() if name not in checks}
    tables = {"agent": config.agent, "paths": config.paths, "slurm": config.slurm, "notify": config.notify}
    shown: dict[str, Any] = plain(tables | {"checks": checks, "gates": config.gates})
    agent = config.agent
    shown["agent"]["per_check_timeout_seconds"] = min(agent.per_check_timeout_seconds, agent.budget_seconds)
    return shown


def as_toml(config: Config) -> str:
    """A config that means the same. Autodetected checks are comments, since naming one demands its hardware."""
    shown = effective(config)
    blocks = [toml_table(name, shown[name]) for name in ("agent", "paths", "slurm", "notify")]
    if config.source.choice:
        blocks[0] = f"# preset: {config.source.choice}\n{blocks[0]}"
    for name, table in shown["checks"].items():
        block = toml_table(f"checks.{name}", table)
        if name in config.checks and not config.checks[name].named:
            block = "# Autodetected:\n" + "".join(f"# {line}\n" for line in block.splitlines())
        blocks.append(block)
    return "\n".join(
        [*blocks, *(toml_table(f"gates.{name}", table) for name, table in shown["gates"].items())]
    )


def toml_table(name: str, table: dict[str, Any]) -> str:
    lines = [f"# {key} is not set" if value is None else _pair(key, value) for key, value in table.items()]
    return "\n".join([f"[{name}]", *lines, ""])


def toml_value(value: Any) -> str:
    if isinstance(value, dict):
        pairs = ", ".join(_pair(key, item) for key, item in value.items() if item is not None)
        return f"{{ {pairs} }}" if pairs else "{}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(toml_value, value))}]"
    whole = isinstance(value, float) and value.is_integer()
    return json.dumps(int(value) if whole else value, ensure_ascii=False).replace("\x7f", "\\u007f")


def _pair(key: str, value: Any) -> str:
    return f"{key if re.fullmatch(r'[A-Za-z0-9_-]+', key) else toml_value(key)} = {toml_value(value)}"


def _table(spec: Spec) -> dict[str, Any]:
    after_job = None if spec.check.unchanged_by_job else spec.check.after_job  # true would mean in full
    shared = {
        "type": spec.type,
        # Written out, the default would put a check that is in no gate into all.
        **({"enforce": spec.enforce} if spec.in_every_gate or not spec.enforce else {}),
        **({"required": spec.required} if spec.check.active else {"after_job": after_job}),
        "interval_seconds": spec.interval_seconds,
        "timeout_seconds": spec.timeout_seconds,
        "severity": spec.severity,
    }
    settings: dict[str, Any] = plain(spec.settings)
    settings.pop(NODE_WIDE, None)
    if (settings.get("probe_timeout_seconds") or 0) > spec.timeout_seconds:
        settings["probe_timeout_seconds"] = spec.timeout_seconds  # a default, cut to fit
    return shared | settings
