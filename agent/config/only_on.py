"""`only_on = "gpu[001-072]"`: the nodes that a file in conf.d applies to."""

from fnmatch import fnmatchcase

from agent.config import hostlist
from agent.errors import UsageError


class OnlyOn:
    def __init__(self, written: object) -> None:
        """Raises UsageError."""
        items = written if isinstance(written, list) else [written]
        if not all(isinstance(item, str) for item in items):
            raise UsageError('expected a host list in quotes, such as "gpu[001-072],login*"')
        self._names = set(hostlist.expand(",".join(map(str, items)).lower(), wildcards=True))
        if not self._names:
            raise UsageError("is empty, so the file would apply nowhere; name a node, or remove the file")
        self._patterns = [name for name in self._names if "*" in name or "?" in name]

    def covers(self, host_name: str) -> bool:
        """With or without its domain."""
        names = {host_name.lower(), host_name.lower().partition(".")[0]}
        return any(n in self._names or any(fnmatchcase(n, each) for each in self._patterns) for n in names)
