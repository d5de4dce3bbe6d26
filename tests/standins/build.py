"""Compiles stand-in libraries against NVIDIA's real headers, once for each content."""

import fcntl
import functools
import hashlib
import os
import subprocess
from importlib.metadata import files
from pathlib import Path

CACHE = Path(__file__).parents[2] / "build/standins"


@functools.cache
def header(distribution, name):
    """The path of a header in an installed wheel."""
    return next(Path(file.locate()) for file in files(distribution) if file.name == name)


@functools.cache
def shared_library(source, header_file, *flags):
    """The path of the built library. Test processes that ask at once wait for one compiler."""
    digest = hashlib.sha256(source.read_bytes() + header_file.read_bytes() + repr(flags).encode())
    library = CACHE / f"{source.stem}-{digest.hexdigest()[:16]}.so"
    if library.exists():
        return library
    CACHE.mkdir(parents=True, exist_ok=True)
    with library.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            draft = library.with_suffix(".draft")
            options = ["-shared", "-fPIC", "-Wall", "-Werror", "-isystem", header_file.parent, "-o", draft]
            subprocess.run([os.environ.get("CC", "cc"), *options, source, *flags], check=True)
            draft.replace(library)
    return library
