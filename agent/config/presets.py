"""`preset = "gb300"`: what a type of node is known to have, laid beneath the site's files."""

import os
from typing import Any

from agent.config import files, shipped
from agent.config.files import ConfigError
from agent.config.specs import type_of
from agent.config.tables import Tables, suggestion
from checks.catalog import built_in

Document = tuple[str, dict[str, Any]]

AUTO = "auto"  # reading.py replaces it with its pick; where no hardware was read, it stands for none
_FOLDER = "config/presets"


def names() -> list[str]:
    return sorted(file[:-5] for file in os.listdir(shipped.path(_FOLDER)) if file.endswith(".toml"))


def laid_beneath(documents: list[Document]) -> list[Document]:
    """The chosen preset, if any, and then the site's documents, with `preset` moved into `[agent]`."""
    site = [with_key_moved(file, table) for file, table in documents]
    merged, origins = files.merge(site)
    agent = merged.get("agent")
    written = agent.get("preset") if isinstance(agent, dict) else None
    if written is None or str(written).lower() in ("", AUTO):
        return site
    if (name := str(written).lower()) not in names():
        raise ConfigError(
            f"{origins['agent.preset']}: preset: no preset {written}; {suggestion(name, [*names(), AUTO])}"
        )
    _, preset = files.read_document(shipped.path(f"{_FOLDER}/{name}.toml"))
    own = Tables(origins).table("checks", merged.get("checks", {}))
    # A site may have given one of these names to a check of another type.
    checks = {
        check: keys for check, keys in preset["checks"].items() if type_of(check, own.get(check)) == check
    }
    for check, keys in checks.items():
        if fit := built_in(check).fit_preset:
            checks[check] = fit(keys, own)
    return [(f"preset {name}", {"checks": checks}), *site]


def with_key_moved(file: str, table: dict[str, Any]) -> Document:
    agent = table.get("agent", {})
    rest = {key: value for key, value in table.items() if key != "preset"}
    if "preset" not in table or not isinstance(agent, dict):
        return file, rest
    if agent.get("preset", table["preset"]) != table["preset"]:
        raise ConfigError(f"{file}: preset: is set both at the top and in [agent]; keep one")
    return file, rest | {"agent": agent | {"preset": table["preset"]}}
