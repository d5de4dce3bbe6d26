"""An option whose value is a list of names."""

import argparse


def names(text: str) -> list[str]:
    """From such as `dcgm,nvme_fio`. An empty list is refused: it is usually an unset shell variable."""
    if not (found := text.replace(",", " ").split()):
        raise argparse.ArgumentTypeError("give one name or more, separated by commas")
    return found
