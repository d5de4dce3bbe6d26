"""The private folder in memory from which the ranks run, and in which they meet."""

import contextlib
import glob
import os
import shutil
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

_MEMORY, _PREFIX = "/dev/shm", "healthctl-ranks-"  # an inherited TMPDIR could be on a share that hangs
_ROOT = Path(__file__).parents[2]
SHARED_MODULES = tuple(f"checks.ranks.inside.{name}" for name in ("member", "libcuda", "pytorch"))


def create() -> tempfile.TemporaryDirectory[str]:
    for left in glob.glob(f"{_MEMORY}/{_PREFIX}*"):  # by a healthctl that was killed
        with contextlib.suppress(OSError):
            if (seen := os.lstat(left)).st_uid == os.geteuid() and time.time() - seen.st_mtime > 86400:
                shutil.rmtree(left)
    return tempfile.TemporaryDirectory(prefix=_PREFIX, dir=_MEMORY, ignore_cleanup_errors=True)


def install(folder: str, modules: Sequence[str]) -> None:
    """Make `python FOLDER` call the first module's `main`.

    The copies lie in empty packages: a site's interpreter lacks what healthctl's own import, and in a
    container it may not see the installation.
    """
    for module in (*modules, *SHARED_MODULES):
        file = Path(module.replace(".", "/") + ".py")
        Path(folder, file.parent).mkdir(parents=True, exist_ok=True)
        shutil.copyfile(_ROOT / file, folder / file)
        for package in file.parents[:-1]:
            Path(folder, package, "__init__.py").touch()
    Path(folder, "__main__.py").write_text(f"from {modules[0]} import main\n\nmain()\n")
