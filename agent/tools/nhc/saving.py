"""Writing a translation's files."""

import contextlib
import glob
import os

from agent.errors import UsageError


def save(texts: dict[str, str], folder: str) -> list[str]:
    """Their paths. An earlier translation may have been edited since, so it is neither replaced nor added to."""
    if earlier := sorted(
        glob.glob("nhc.toml", root_dir=folder) + glob.glob("nhc_[0-9]*.toml", root_dir=folder)
    ):
        raise UsageError(f"{folder} already has {', '.join(earlier)}; remove that, or name another folder")
    paths = [os.path.join(folder, name) for name in texts]
    try:
        os.makedirs(folder, 0o755, exist_ok=True)
        with contextlib.ExitStack() as undo:  # half a translation would pass for a whole one
            for path, text in zip(paths, texts.values(), strict=True):
                descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644)
                undo.callback(os.unlink, path)
                with open(descriptor, "w", encoding="utf-8") as file:
                    file.write(text)
            undo.pop_all()
    except OSError as error:
        raise UsageError(f"cannot write {error.filename or folder}: {error.strerror}") from None
    return paths
