"""A rank's device under the site's PyTorch."""

from __future__ import annotations

from typing import Any


class TorchDevice:
    def __init__(self, kind: str) -> None:
        """`kind` is cuda, xpu or cpu."""
        import torch

        if not (kind == "cpu" or hasattr(torch, kind)):
            raise ImportError(f"PyTorch {torch.__version__} was built without {kind}")
        self.torch, self.kind = torch, kind
        self.accelerator: Any = None if kind == "cpu" else getattr(torch, kind)

    def open(self, rank: int, gpu: str, ranks: int) -> None:
        self.rank, self.ranks = rank, ranks
        self.device = self.torch.device(self.kind, rank if self.accelerator else 0)
        if self.accelerator:
            self.accelerator.init()
            # With one GPU missing the ordinals shift, and the last rank would take the blame for it.
            if (found := self.accelerator.device_count()) < ranks:
                raise RuntimeError(f"PyTorch sees {found} GPUs, not {ranks}")
            self.accelerator.set_device(self.device)
            self.accelerator.synchronize()

    def synchronize(self) -> None:
        if self.accelerator:
            self.accelerator.synchronize()
