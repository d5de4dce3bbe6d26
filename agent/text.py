"""Text from the node stays text, wherever it goes."""

import re

DRAIN_PREFIX = "hc: "
_DRAIN_BYTES = 200  # Slurm's accounting column holds 255, and Slurm appends to a reason
EXIT_CODES = {"pass": 0, "skip": 0, "warn": 1, "fail": 2, "error": 3}


def printable(text: str) -> str:
    """One line, with control characters spelt out so that no terminal or log obeys them."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def one_line(text: str) -> str:
    """Printable ASCII, without the quotes that scontrol strips or the `|` that sinfo splits on."""
    return "".join(c if " " <= c <= "~" and c not in '"|' else "?" for c in text)


def drain_reason(finding: str) -> str:
    return (DRAIN_PREFIX + one_line(finding))[:_DRAIN_BYTES].rstrip()


def serial_in(detail: str) -> str:
    """The part's serial, which a finding gives in its detail even when the part no longer answers."""
    found = re.search(r"[( ]serial ([^(),]{1,40})\)", detail)
    return found[1] if found and found[1] != "unknown" else ""


def span(seconds: float) -> str:
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{seconds:.0f} s"
