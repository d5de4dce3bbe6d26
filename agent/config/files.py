"""Finding, reading and merging the config's files. Light enough for a command that only needs the socket."""

import os
import stat

from agent.errors import UsageError
from decoding import decode, encoding_of, text_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from agent.config.only_on import OnlyOn

    Table = dict[str, Any]
    Document = tuple[str, Table]  # a file's name and its contents

DEFAULT_CONFIG = "/etc/healthctl/config.toml"
SYSTEM_SOCKET = "/run/healthctl/agent.sock"
SYSTEM_STATE = "/var/lib/healthctl"
MAX_BYTES = 1 << 20
MAX_DEPTH = 32
_ENDLESS_KEY_PARTS = 200
_LARGEST = 1 << 63
# What a config picks up on its way through a wiki or a chat, and an editor does not show.
_PASTED = {
    "\u201c\u201d\u2018\u2019": " It has typographic quotes; use plain ones.",
    "\xa0\u202f\u200b\ufeff": " It has a no-break or zero-width space; type that line again.",
    "\0": " It has NUL bytes; save it as UTF-8.",
}


class ConfigError(UsageError):
    pass


def main_file(named: str | None) -> str:
    return os.path.abspath(named or os.environ.get("HEALTHCTL_CONFIG") or DEFAULT_CONFIG)


def config_files(named: str | None) -> list[str]:
    """The main file, which must exist only if it was named, then `conf.d/*.toml` beside it."""
    main = main_file(named)
    folder = os.path.join(os.path.dirname(main), "conf.d")
    try:
        extra = sorted(name for name in os.listdir(folder) if name.endswith(".toml") and name[0] != ".")
    except (FileNotFoundError, NotADirectoryError):
        extra = []
    except OSError as error:
        raise ConfigError(f"{folder}: {error.strerror}") from None
    wanted = os.path.lexists(main) or main != DEFAULT_CONFIG
    fragments = [os.path.join(folder, name) for name in extra]
    return [main, *fragments] if wanted else fragments


def read_text(path: str) -> str:
    data = _read_bytes(path)
    if len(data) > MAX_BYTES:
        raise ConfigError(f"{path}: is larger than {MAX_BYTES >> 20} MiB, which no config may be")
    try:
        return _with_plain_line_ends(text_of(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}: line {line} has a byte that is not UTF-8; save it as UTF-8") from None


def _read_bytes(path: str) -> bytes:
    """One byte past the limit at most. A pipe that nobody writes to is not waited for."""
    try:
        with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
            os.set_blocking(file.fileno(), True)
            data = file.read(MAX_BYTES + 1)
            if not data and stat.S_ISFIFO(os.fstat(file.fileno()).st_mode):
                raise ConfigError(f"{path}: is a pipe with nothing in it")
            return data
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from None


def _with_plain_line_ends(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def parse(text: str) -> "Table":
    """Raises ValueError."""
    if text.count(".") >= _ENDLESS_KEY_PARTS and _has_endless_key(text):
        raise ValueError("it is nested too deeply")
    table: Table = decode(text, syntax="toml")
    return table


def _has_endless_key(text: str) -> bool:
    """The parser's time grows with the square of a dotted key's length."""
    import re

    part = r"""[ \t]*(?:[\w-]+|"(?:[^"\\\n]|\\.)*"|'[^'\n]*')[ \t]*"""
    lines = (line for line in text.split("\n") if line.count(".") >= _ENDLESS_KEY_PARTS)
    return any(re.search(rf"(?:^|[\[{{,])(?:{part}\.){{{_ENDLESS_KEY_PARTS}}}", line) for line in lines)


def within_limits(file: str, table: "Table") -> "Document":
    """Refuses what is nested too deeply, and numbers that nothing can count with or store."""

    def walk(value: object, key: str, depth: int) -> None:
        if depth > MAX_DEPTH:
            raise ConfigError(f"{file}: {key[:80]}: is nested more than {MAX_DEPTH} deep")
        if isinstance(value, dict):
            for name, item in value.items():
                walk(item, f"{key}.{name}" if key else name, depth + 1)
        elif isinstance(value, list):
            for item in value:
                walk(item, key, depth + 1)
        elif isinstance(value, int | float) and not -_LARGEST <= value < _LARGEST:
            raise ConfigError(f"{file}: {key}: expected a number <= 9e18 in size, and a finite one")

    walk(table, "", 0)
    return file, table


def read_document(path: str) -> "Document":
    text = read_text(path)
    try:
        table = parse(text)
    except ValueError as error:
        hint = "".join(hint for marks, hint in _PASTED.items() if set(text) & set(marks))
        if any(f"={word}" in text.replace(" ", "") for word in ("True", "False", "TRUE", "FALSE")):
            hint += " Write true and false in lower case."
        raise ConfigError(f"{path}: not valid TOML: {error}.{hint}") from None
    return within_limits(path, table)


def merge(documents: "list[Document]") -> "tuple[Table, dict[str, str]]":
    """One table in which later files win key by key, and the file that each dotted key came from."""
    origins: dict[str, str] = {}

    def lay(under: "Table", over: "Table", prefix: str, file: str) -> None:
        for key, value in over.items():
            origins[prefix + key] = file
            if isinstance(value, dict):
                if not isinstance(under.get(key), dict):
                    under[key] = {}
                lay(under[key], value, f"{prefix}{key}.", file)
            else:
                under[key] = value

    merged: Table = {}
    for file, table in documents:
        lay(merged, table, "", file)
    return merged, origins


def limits(documents: "list[Document]") -> "dict[str, OnlyOn]":
    """The `only_on` of each file that has one."""
    found = {}
    for file, table in documents:
        if "only_on" in table:
            from agent.config.only_on import OnlyOn

            try:
                found[file] = OnlyOn(table["only_on"])
            except UsageError as error:
                raise ConfigError(f"{file}: only_on: {error}") from None
    return found


def applying(documents: "list[Document]", host_name: str, slurm_node: object = None) -> "list[Document]":
    """Those for this host, without their `only_on`. It is also known by the `slurm.node` that they give it.

    SLURMD_NODENAME does not count: a hook has it and the agent does not, and both must read one config.
    """
    if not (only_on := limits(documents)):
        return documents

    def chosen(*names: object) -> "list[Document]":
        return [
            (file, {key: value for key, value in table.items() if key != "only_on"})
            for file, table in documents
            if file not in only_on or any(isinstance(n, str) and only_on[file].covers(n) for n in names)
        ]

    slurm = merge(chosen(host_name))[0].get("slurm")
    return chosen(host_name, slurm_node or (slurm.get("node") if isinstance(slurm, dict) else None))


def locate(named: str | None) -> dict[str, str]:
    """The agent's `socket`, `state_dir` and `listen`, even from a config that is broken elsewhere."""
    texts = {}
    try:
        paths = config_files(named)
    except ConfigError:
        paths = [main_file(named)]
    for path in paths:
        try:
            data = _read_bytes(path)
        except ConfigError:
            continue
        texts[path] = _with_plain_line_ends(data.decode(encoding_of(data), "replace"))
    places = {"paths": ("socket", "state_dir"), "agent": ("listen",)}
    wanted = [key for keys in places.values() for key in keys]
    if any("only_on" in text and any(key in text for key in wanted) for text in texts.values()):
        wanted.append("node")  # `slurm.node` may decide whether that file applies
    documents = [(path, _salvage(text)) for path, text in texts.items() if any(key in text for key in wanted)]
    try:
        documents = applying(documents, os.uname().nodename)
    except ConfigError:
        documents = [(path, table) for path, table in documents if "only_on" not in table]
    found = default_places()
    for _, tables in documents:
        for name, keys in places.items():
            if isinstance(values := tables.get(name), dict):
                found.update({key: values[key] for key in keys if isinstance(values.get(key), str)})
    return found


def _salvage(text: str) -> "Table":
    """The file's tables, or else what its lines give one by one."""
    try:
        return within_limits("", parse(text))[1]
    except (ValueError, ConfigError):
        tables: Table = {}
        values = tables
        for line in map(str.strip, text.splitlines()):
            if line.startswith("["):
                name = line.partition("]")[0][1:].strip()
                values = tables[name] = tables[name] if isinstance(tables.get(name), dict) else {}
            elif "=" in line:
                try:
                    values.update(within_limits("", parse(line))[1])
                except (ValueError, ConfigError):
                    continue
        return tables


def default_places() -> dict[str, str]:
    places = {"socket": SYSTEM_SOCKET, "state_dir": SYSTEM_STATE, "listen": "127.0.0.1:19400"}
    if os.geteuid() != 0:
        state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
        places.update(socket=f"{user_runtime_folder()}/agent.sock", state_dir=f"{state}/healthctl")
    return places


def user_runtime_folder() -> str:
    session = os.environ.get("XDG_RUNTIME_DIR")
    if session and os.access(session, os.W_OK):
        return f"{session}/healthctl"
    # Not the home folder, which may be on the very share that hangs.
    folder = f"/tmp/healthctl-{os.geteuid()}"
    if os.path.lexists(folder):
        info = os.lstat(folder)
        if info.st_uid != os.geteuid() or not stat.S_ISDIR(info.st_mode):
            raise ConfigError(f"{folder} is not a folder of yours; remove it, or set XDG_RUNTIME_DIR")
    return folder


def split_address(listen: str) -> tuple[str, int]:
    """`host:port`, `[v6]:port` or `:port`. Raises ValueError."""
    host, colon, port = listen.rpartition(":")
    if not (colon and port.isdecimal() and int(port) < 65536):
        raise ValueError('listen must be HOST:PORT, such as "0.0.0.0:19400", or "" for no TCP')
    return host.strip("[]"), int(port)
