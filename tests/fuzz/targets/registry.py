"""How a target is declared, and what targets share."""

import contextlib
import tempfile
from pathlib import Path

TARGETS = {}


def target(*seeds):
    def register(function):
        TARGETS[function.__name__] = function, [s.encode() if isinstance(s, str) else s for s in seeds]
        return function

    return register


def text(data):
    return data.decode(errors="replace")


def unbroken(verdict):
    assert not [
        f.detail for f in verdict.findings if f.marker == "CHECK_ERROR[CRASHED]" and "judge" in f.detail
    ]
    return verdict


@contextlib.contextmanager
def as_tree(files):
    with tempfile.TemporaryDirectory() as folder:
        for name, data in files.items():
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, name).write_bytes(data)
        yield folder


@contextlib.contextmanager
def as_file(data, name="input"):
    with as_tree({name: data}) as folder:
        yield Path(folder, name)
