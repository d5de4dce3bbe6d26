"""The flags and types of argument that several commands share."""

import argparse
import math
import os
import re

_UNITS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}


def add_config(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--config",
        metavar="FILE",
        default=argparse.SUPPRESS,
        help="the config file (default: /etc/healthctl/config.toml)",
    )


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def duration(text: str) -> float:
    """Seconds, from such as `90`, `10m` or `1h30m`."""
    compact = text.lower().replace(" ", "")
    parts = re.findall(r"(\d+(?:\.\d+)?)([smhd]|$)", compact)
    seconds = math.fsum(float(number) * _UNITS[unit] for number, unit in parts)
    if "".join(number + unit for number, unit in parts) != compact or not 0 < seconds <= 366 * 86400:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a duration such as 90s, 10m, 2h or 1d (a year at most)"
        )
    return seconds


def names(text: str) -> list[str]:
    """From such as `dcgm,nvme_fio`. An empty list is refused: it is usually an unset shell variable."""
    if not (found := unicode(text).replace(",", " ").split()):
        raise argparse.ArgumentTypeError("give one name or more, separated by commas")
    return found


def unicode(text: str) -> str:
    """With any byte that is not UTF-8 spelt out, since neither JSON nor the state can hold one."""
    return text.encode(errors="backslashreplace").decode()


def own_job() -> str | None:
    """The Slurm job that this command runs in, or that its prolog or epilog runs for."""
    return os.environ.get("SLURM_JOB_ID") or None
