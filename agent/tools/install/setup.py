"""Writing an installation's files. A record of what we wrote tells our own old version from a site's edit."""

import contextlib
import hashlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from agent.config import shipped
from agent.config.files import DEFAULT_CONFIG
from agent.errors import UsageError
from agent.tools.install.layout import CONFIG_FOLDER, ENVIRONMENT_FILE, HOOK_FOLDER, UNIT_FOLDER, UNITS

RECORD = f"{CONFIG_FOLDER}/.setup.sha256"
_PACKAGED_UNITS = ("/lib/systemd/system", "/usr/lib/systemd/system")
_PACKAGED_EXECUTABLE = b"=/usr/bin/healthctl "
_ENVIRONMENT = """\
# Read by healthctl's Slurm hooks and by its service. Write NAME=VALUE, with no `export`.
HEALTHCTL_BIN="{}"
# SLURM_CONF=/etc/slurm/slurm.conf
# LD_LIBRARY_PATH=/opt/nccl/lib
"""


class File(NamedTuple):
    path: str
    content: bytes
    mode: int = 0o644


class Change(NamedTuple):
    path: str
    outcome: str  # written, updated, unchanged or kept
    note: str = ""


def install(root: str, executable: str) -> list[Change]:
    """Write every file below `root`, which is "" for this node. Raises OSError and UsageError."""
    if not re.fullmatch(r"[\w/.,+=:@~ -]+", executable):
        raise UsageError(f"a unit cannot name {executable}; install healthctl at a plainer path")
    record = _read_record(root + RECORD)
    mask = os.umask(0o022)  # root refuses a config that others can write
    try:
        os.makedirs(f"{root}{CONFIG_FOLDER}/conf.d", exist_ok=True)
        changes = [_place(root, file, record) for file in _files(root, executable)]
        lines = "".join(f"{digest}  {path}\n" for path, digest in sorted(record.items()))
        _write(root + RECORD, lines.encode(), 0o644)
    finally:
        os.umask(mask)
    return changes


def _files(root: str, executable: str) -> Iterator[File]:
    yield File(DEFAULT_CONFIG, Path(shipped.path("config/config.toml")).read_bytes())
    yield File(ENVIRONMENT_FILE, os.fsencode(_ENVIRONMENT.format(executable)))
    for hook in sorted(Path(shipped.path("config/slurm")).glob("*.sh")):
        yield File(f"{HOOK_FOLDER}/{hook.name}", hook.read_bytes(), 0o755)
    command = os.fsencode(f'="{executable}" ' if " " in executable else f"={executable} ")
    for unit in UNITS:
        # A copy in /etc would hide a package's unit, and every upgrade of it.
        if not any(os.path.exists(f"{root}{folder}/{unit}") for folder in _PACKAGED_UNITS):
            text = Path(shipped.path(f"systemd/{unit}")).read_bytes()
            yield File(f"{UNIT_FOLDER}/{unit}", text.replace(_PACKAGED_EXECUTABLE, command))


def _place(root: str, file: File, record: dict[str, str]) -> Change:
    target, ours, before = root + file.path, _digest(file.content), record.get(file.path)
    present = os.path.lexists(target)
    if file.path == DEFAULT_CONFIG and (present or before):
        # The site's from then on. Even its absence: writing it again would turn enforcement off.
        record.setdefault(file.path, ours)
        return Change(target, "kept", "the site's config" if present else "the site removed it")
    # A link, such as a masked unit, is the site's doing wherever it leads.
    found = _digest(Path(target).read_bytes()) if present and not os.path.islink(target) else None
    if present and (found is None or found not in (ours, before)):
        if ours == before:
            return Change(target, "kept", "edited here")
        _write(f"{target}.new", file.content, file.mode)
        return Change(target, "kept", f"edited here; this release's is {target}.new")
    record[file.path] = ours
    if found == ours:
        return Change(target, "unchanged")
    _write(target, file.content, file.mode)
    return Change(target, "updated" if present else "written")


def _write(path: str, content: bytes, mode: int) -> None:
    """In one step, since Slurm may run a hook at any moment."""
    os.makedirs(os.path.dirname(path), exist_ok=True)
    draft = f"{path}.{os.getpid()}.draft"
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, path)
    except OSError as error:
        with contextlib.suppress(OSError):
            os.unlink(draft)
        raise OSError(error.errno, error.strerror, path) from None


def _read_record(path: str) -> dict[str, str]:
    try:
        text = Path(path).read_text(errors="replace")
    except FileNotFoundError:
        return {}
    return {name: digest for digest, name in re.findall(r"^(\w{64})  (.+)$", text, re.MULTILINE)}


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
