"""Logs and raw pages that a run keeps: one folder a run, never overwritten, the oldest dropped."""

import os
import shutil

RUNS_KEPT = 20
_MAX_BYTES = 4 << 20


def keep(check_folder: str, run: str, filename: str, content: bytes) -> str:
    folder = f"{check_folder}/{run}"
    path = f"{folder}/{filename.replace('/', '_')}"
    try:
        if not os.path.isdir(folder):
            os.makedirs(folder, 0o750, exist_ok=True)
            for old in sorted(set(os.listdir(check_folder)) - {run}, reverse=True)[RUNS_KEPT - 1 :]:
                shutil.rmtree(f"{check_folder}/{old}", ignore_errors=True)
        with open(path, "wb") as file:
            file.write(content[-_MAX_BYTES:])
    except OSError:
        return ""
    return path
