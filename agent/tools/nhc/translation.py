"""From NHC's lines to the files of a config, in which a comment accounts for every one of them."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any, Literal

from msgspec import Struct

from agent.tools.init.draft import Table
from agent.tools.nhc import counterparts, kept
from agent.tools.nhc.counterparts import Counterpart
from agent.tools.nhc.lines import EVERYWHERE, Line, hosts
from checks import counted

Fate = Literal["translated", "kept under NHC", "not needed", "not understood"]

# A node has one of each, so a later file amends it. The others are lists, which a later file would
# replace where NHC adds to them, so each file has checks of its own.
_ONE_A_NODE = ("gpu", "nvme", "dcgm")
_NEEDS_FOLDER = "its host mask needs a file of its own; add --output FOLDER to translate it"
_LINES_A_CHECK = 50  # so that its argument stays far below the kernel's 128 KiB


class Entry(Struct):
    line: Line
    fate: Fate
    note: str = ""

    def __str__(self) -> str:
        return f"{self.line} ({self.note})" if self.note else str(self.line)


class File(Struct):
    name: str
    only_on: str
    suffix: str  # of its checks' names
    tables: list[tuple[str, Table]] = []  # each with its type
    remarks: list[Entry] = []  # the lines that need no table
    for_nhc: dict[str, list[Line]] = {}


class Translation(Struct):
    files: dict[str, str]  # the text of each, by name
    entries: list[Entry]


def translate(lines: list[Line], source: str, *, by_host: bool) -> Translation:
    """Without `by_host` there is one file, so NHC keeps every line that has a mask."""
    files = {EVERYWHERE: File("nhc.toml", EVERYWHERE, "")}
    entries = []
    for line in lines:
        only_on = hosts(line.mask) if line.check else EVERYWHERE
        fits = only_on == EVERYWHERE or (by_host and only_on is not None)
        where = only_on if only_on and fits and not line.is_setup else EVERYWHERE
        if where not in files:
            label = "_".join([str(len(files)), *re.findall(r"[A-Za-z]+", where)[:1]])[:20]
            # Sorted after nhc.toml and in the order of the masks, since later files win.
            files[where] = File(f"nhc_{len(files):03}{label.lstrip('0123456789')}.toml", where, f"_{label}")
        entry = _place(line, files[where], fits)
        if only_on and not fits and counterparts.find(line.words):
            entry.note = _NEEDS_FOLDER
        entries.append(entry)
    setup = [e.line for e in entries if e.line.is_setup and e.fate == "kept under NHC"]
    by_line = {entry.line: entry for entry in entries}
    return Translation({f.name: _text(f, source, setup, by_line) for f in files.values()}, entries)


def remarks(entries: list[Entry]) -> Iterator[str]:
    """What the operator must hear of, even without reading the comments."""
    numbers: dict[str, list[str]] = {}
    for entry in entries:
        if entry.fate == "not understood" or entry.note == _NEEDS_FOLDER or entry.note.startswith("STRICTER"):
            numbers.setdefault(entry.note, []).append(str(entry.line.number))
    for note, each in numbers.items():
        yield f"line{'s' if each[1:] else ''} {', '.join(each)}: {note}"
    fates = Counter(entry.fate for entry in entries).most_common()
    yield f"{counted(len(entries), 'line')}: {', '.join(f'{count} {fate}' for fate, count in fates)}"


def _place(line: Line, file: File, mask_fits: bool) -> Entry:
    found = counterparts.find(line.words) if mask_fits else None
    if not line.check:
        entry = Entry(line, "not understood", "it is not HOSTS || CHECK, so NHC does not run it either")
    elif line.variables and all(map(counterparts.OWN_VARIABLES.fullmatch, line.variables)):
        entry = Entry(line, "not needed", "healthctl sets the deadlines, keeps the log and drains")
    elif line.is_setup:
        entry = Entry(line, "kept under NHC", "it goes before each later line that NHC runs")
    elif found and not found.type:
        entry = Entry(line, "not needed", found.note)
    else:
        if not (found and found.whole):
            file.for_nhc.setdefault(kept.function(line), []).append(line)
        if not found:
            return Entry(line, "kept under NHC")
        entry = Entry(line, "translated", found.note)
        _table_for(found, file).comments.append(str(entry))
        return entry
    file.remarks.append(entry)
    return entry


def _table_for(found: Counterpart, file: File) -> Table:
    """Add its keys to a table that they do not contradict, or else to a new one."""
    alike = [table for check_type, table in file.tables if check_type == found.type]
    single = {key: value for key, value in found.keys.items() if not isinstance(value, list)}
    table = next((t for t in alike if all(t.keys.get(k, v) == v for k, v in single.items())), None)
    if table is None:
        # Under its own name, disk would stop watching the root file system.
        number = f"_{len(alike) + 1}" if alike or found.type == "disk" else ""
        name = found.type + (file.suffix if number or found.type not in _ONE_A_NODE else "")
        name += number.replace("_", "-") if file.suffix else number
        table = Table(f"checks.{name}", [], {} if name == found.type else {"type": found.type})
        if found.type == "host" and name != "host":
            table.keys |= {"raid": False, "blocked_processes": False}  # the node's own host check has them
        file.tables.append((found.type, table))
    table.keys |= single
    for key in (key for key in found.keys if key not in single):
        listed = table.keys.setdefault(key, [])
        listed += [item for item in found.keys[key] if item not in listed]
    return table


def _text(file: File, source: str, setup: list[Line], entries: dict[Line, Entry]) -> str:
    header = [f"Translated from {source} by healthctl init --from-nhc. It has not been tried on a node."]
    top: dict[str, Any] = {} if file.only_on == EVERYWHERE else {"only_on": file.only_on}
    tables = [Table("", header, top)]
    if file.remarks:
        tables.append(Table("", [f"{entry.fate.capitalize()}: {entry}" for entry in file.remarks]))
    for _, table in file.tables:
        tables.append(
            Table(table.name, table.comments, {k: v for k, v in table.keys.items() if v is not None})
        )
    names: Counter[str] = Counter()
    for function, lines in file.for_nhc.items():
        for start in range(0, len(lines), _LINES_A_CHECK):
            part = lines[start : start + _LINES_A_CHECK]
            name = f"nhc_{function.removeprefix('check_')[:30]}{file.suffix}"
            names[name] += 1
            name += f"-{names[name]}" if names[name] > 1 else ""
            comments = [f"Kept under NHC: {entries[line]}" for line in part]
            tables.append(Table(f"checks.{name}", comments, kept.keys(part, setup, file.only_on)))
    return "\n".join(map(str, tables))
