"""The same load from elbencho or fio: each thread streams a file of its own with direct I/O."""

import csv
import io
import os

from msgspec import Struct

from checks.readers import fio

MIB = 1 << 20
BLOCK_MIB = 4
NO_JSON_FILE = f"--jsonfile={os.devnull}"  # elbencho knows the option from 3.0.27


class Phase(Struct, frozen=True):
    """What a tool said about writing, or about reading."""

    exit_code: int
    stdout: str = ""
    stderr: str = ""
    table: str = ""  # elbencho's CSV


class Measurement(Struct, frozen=True):
    moved_bytes: int
    bytes_per_second: float


def command(tool: str, direction: str, files: list[str], file_mib: int, table_file: str) -> list[str]:
    if tool == "elbencho":
        return [
            *("elbencho", f"--{direction}", "--direct", "--nolive", "--csvfile", table_file),
            *("--resfile", os.devnull, NO_JSON_FILE),  # or 3.1.3 and later keep results in /var/tmp
            *("--threads", str(len(files)), "--size", f"{file_mib}M", "--block", f"{BLOCK_MIB}M", *files),
        ]
    return [
        *fio.COMMAND,
        *(f"--rw={direction}", f"--size={file_mib}M", f"--bs={BLOCK_MIB}M", "--ioengine=psync"),
        *("--allow_file_create=0", "--fallocate=none", "--end_fsync=1"),
        "--refill_buffers",  # or a share that deduplicates would store next to nothing
        *(word for file in files for word in (f"--name={direction}", f"--filename={file}")),
    ]


def measurement(tool: str, direction: str, phase: Phase) -> Measurement | None:
    if phase.exit_code:
        return None
    if tool == "elbencho":
        return _from_table(phase.table, direction)
    if not (group := fio.parse(phase.stdout)) or group.error:
        return None
    sums = group.write if direction == "write" else group.read
    return Measurement(sums.io_bytes, sums.bw_bytes)


def complaint(phase: Phase) -> str:
    return fio.complaint(phase.stdout, phase.stderr) or f"exit code {phase.exit_code}"


def transfer_failed(phase: Phase) -> bool:
    """Both tools end an I/O error's message with the C library's text."""
    return any(os.strerror(number) in phase.stderr + phase.stdout for number in fio.TRANSFER_ERRORS)


def _from_table(table: str, direction: str) -> Measurement | None:
    try:
        for row in csv.DictReader(io.StringIO(table, newline="")):
            if row["operation"] == direction.upper():
                # "last" is when the slowest thread was done.
                return Measurement(int(row["MiB [last]"]) * MIB, int(row["MiB/s [last]"]) * MIB)
    except (csv.Error, KeyError, TypeError, ValueError):
        pass
    return None
