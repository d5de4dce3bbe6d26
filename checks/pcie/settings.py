"""The keys of `[checks.pcie]`."""

import re
from typing import Annotated

from msgspec import Meta

from checks import BaseSettings
from checks.contract.subjects import pci_address


class Settings(BaseSettings, frozen=True):
    ignore: tuple[str, ...] = ()
    min_memlock_gib: Annotated[float, Meta(ge=0, le=1e9)] = 4
    ignore_gpus: tuple[str, ...] = ()  # the node's list

    def __post_init__(self) -> None:
        for entry in self.ignore:
            if not re.fullmatch(r"[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]", pci_address(entry)):
                raise ValueError(f'{entry!r} in ignore is not a PCI address, like "0000:3b:00.0"')

    def ignores(self, address: str) -> bool:
        """Any function stands for its whole card, which has one link."""
        return any(pci_address(entry)[:-2] == address[:-2] for entry in (*self.ignore, *self.ignore_gpus))
