"""The `torch` backend of rank.py: the site's PyTorch."""

from __future__ import annotations

import socket
from datetime import timedelta
from typing import Any

from checks.ranks.inside.pytorch import TorchDevice


class Torch(TorchDevice):
    def __init__(self, plan: dict[str, Any]) -> None:
        import torch
        import torch.distributed as distributed

        backend = plan["torch_backend"]
        if not (distributed.is_available() and getattr(distributed, f"is_{backend}_available", bool)()):
            raise ImportError(f"PyTorch {torch.__version__} was built without {backend}")
        super().__init__({"nccl": "cuda", "xccl": "xpu", "gloo": "cpu"}[backend])
        self.distributed, self.backend, self.plan = distributed, backend, plan
        # PyTorch's watchdog must not end a hang before it is diagnosed.
        self.timeout = timedelta(seconds=plan["lifetime"])
        self.version = f"PyTorch {torch.__version__} with {backend}"
        self.buffers: dict[str, Any] = {}
        self.work: Any = None
        self.store: Any = None

    def invitation(self) -> bytes:
        if not self.plan.get("spans_nodes"):
            return b""
        host = socket.gethostname()
        self.store = self.distributed.TCPStore(
            host, 0, is_master=True, timeout=self.timeout, wait_for_workers=False
        )
        return f"{host}:{self.store.port}".encode()

    def join(self, invitation: bytes, rank: int, ranks: int) -> None:
        import inspect

        if not invitation:
            self.store = self.distributed.FileStore(f"{self.plan['folder']}/store", ranks)
        elif self.store is None:
            host, _, port = invitation.decode().rpartition(":")
            self.store = self.distributed.TCPStore(host, int(port), timeout=self.timeout)
        join = self.distributed.init_process_group
        # Without device_id, NCCL is set up by the first collective and would fail in the wrong stage.
        eager = self.kind == "cuda" and "device_id" in inspect.signature(join).parameters
        join(
            self.backend,
            store=self.store,
            rank=rank,
            world_size=ranks,
            timeout=self.timeout,
            **({"device_id": self.device} if eager else {}),
        )

    def allocate(self, elements: int) -> None:
        for name in ("source", "result"):
            self.buffers[name] = self.torch.zeros(elements, dtype=self.torch.float32, device=self.device)

    def write_source(self, offset: int, data: bytearray) -> None:
        host = self.torch.frombuffer(data, dtype=self.torch.float32)
        self.buffers["source"][offset : offset + len(host)].copy_(host)

    def read(self, buffer: str, offset: int, into: bytearray) -> None:
        host = self.torch.frombuffer(into, dtype=self.torch.float32)
        host.copy_(self.buffers[buffer][offset : offset + len(host)])

    def reset(self) -> None:
        if self.plan.get("test") == "all_to_all":
            self.buffers["result"].zero_()
        else:
            self.buffers["result"].copy_(self.buffers["source"])  # PyTorch reduces in place
        self.synchronize()

    def all_reduce(self) -> None:
        if self.work:
            self.work.wait()  # gloo would run two at once on the one buffer
        self.work = self.distributed.all_reduce(self.buffers["result"], async_op=True)

    def all_to_all(self) -> None:
        if self.work:
            self.work.wait()
        source, result = self.buffers.values()
        self.work = self.distributed.all_to_all_single(result, source, async_op=True)

    def wait(self) -> None:
        self.work.wait()
        self.synchronize()

    def close(self) -> None:
        self.work = None
        self.distributed.destroy_process_group()
        self.store = None
