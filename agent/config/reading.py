"""From the files that a whole fleet shares to the documents of one node.

`only_on` and `preset = "auto"` are settled here and nowhere else. The last good config and a snapshot keep
the outcome, so they mean the same on any machine.
"""

import json
import os
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

from agent.config import boards, files, presets
from agent.config.boards import Choice
from agent.config.files import ConfigError
from agent.config.schema import Source
from checks.readers.permissions import writable_by_others

Document = tuple[str, dict[str, Any]]
Picker = Callable[[dict[str, Any]], Choice]  # what `auto` stands for, given the merged tables

_ROOTS = (("sysfs", "/sys"), ("procfs", "/proc"))
_PER_NODE = {"slurm": ("node",), "agent": ("listen",)}  # with [paths]: no drift, though they differ


class Reading(NamedTuple):
    documents: list[Document]
    source: Source


def read(named: str | None) -> Reading:
    """The config of the node that this runs on."""
    return settle(read_files(named), os.uname().nodename, from_hardware)


def read_files(named: str | None, *, to_run: bool = True) -> list[Document]:
    """Every file, whichever nodes it is for. Who may write them matters only if they are `to_run`."""
    documents, main = [], files.main_file(named)
    for path in files.config_files(named):
        documents.append(files.read_document(path))
        if to_run and (how := writable_by_others(path)):
            raise ConfigError(f"{path}: root will not use a config that others can write ({how}); fix that")
        if path == main and "only_on" in documents[-1][1]:
            raise ConfigError(
                f"{path}: only_on: belongs in a file in conf.d, since the main file is for every node; "
                "to check such a file, use config validate --fragment"
            )
    return documents


def settle(written: list[Document], host_name: str, pick: Picker, slurm_node: object = None) -> Reading:
    """The config as that host sees it."""
    documents = [presets.with_key_moved(*each) for each in files.applying(written, host_name, slurm_node)]
    merged, origins = files.merge(documents)
    choice = ""
    if str(_table(merged, "agent").get("preset")).lower() == presets.AUTO:
        picked = pick(merged)
        choice = str(picked)
        documents = [
            (file, table | {"agent": table["agent"] | {"preset": picked.preset}})
            if file == origins["agent.preset"]
            else (file, table)
            for file, table in documents
        ]
    used = {file for file, _ in documents}
    left_out = tuple(file for file, _ in written if file not in used)
    return Reading(documents, Source(_digest(written), left_out, choice))


def from_hardware(merged: dict[str, Any]) -> Choice:
    """The tables are not checked yet, so a bad value is passed over here and refused later."""
    paths, ignored = _table(merged, "paths"), _table(merged, "agent").get("ignore_gpus")
    sysfs, procfs = (str(paths.get(key, root)).replace("\0", "") for key, root in _ROOTS)
    return boards.pick(sysfs, procfs, list(map(str, ignored)) if isinstance(ignored, list) else [])


def _table(tables: dict[str, Any], name: str) -> dict[str, Any]:
    table = tables.get(name)
    return table if isinstance(table, dict) else {}


def _digest(written: list[Document]) -> str:
    """The same on all nodes that have the same files, whichever of them apply. Comments do not count."""
    shared = []
    for _, tables in written:
        kept = {name: table for name, table in tables.items() if name != "paths"}
        for name, keys in _PER_NODE.items():
            kept[name] = {key: value for key, value in _table(tables, name).items() if key not in keys}
        if kept := {name: table for name, table in kept.items() if table != {}}:
            shared.append(kept)
    return f"{zlib.crc32(json.dumps(shared, sort_keys=True, default=str).encode()):08x}"
