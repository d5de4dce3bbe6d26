"""A `libcuda.so.1` and a `libnccl.so.2` for a node's GPUs, so that all_reduce runs there.

cuda = install_cuda(node, install_gpus(node, count=4))  # before node.serve(); set message_mib = 1
cuda.hang(2, "ncclAllReduce")  # until heal(); also while the agent runs
cuda.fail(2, "cuMemAlloc_v2", OUT_OF_MEMORY)
eventually(cuda.reached)       # a rank has come to the fault
cuda.install_cublas()          # for compute; set a small matrix_size

A point is a function's exported name, `load`, `unload`, `kernel` or `nic`. `call` picks its nth call.
A rank is counted within its node.
"""

import os
from pathlib import Path

from checks.readers.processes import inspect
from tests.standins.build import header, shared_library

EVERY_RANK = -1
OUT_OF_MEMORY, ECC_UNCORRECTABLE, ILLEGAL_ADDRESS, SYSTEM_NOT_READY = 2, 214, 700, 802
CUBLAS_NOT_INITIALIZED, CUBLAS_ALLOC_FAILED, CUBLAS_EXECUTION_FAILED = 1, 3, 13
NCCL_SYSTEM_ERROR, NCCL_REMOTE_ERROR = 2, 6

_HERE = Path(__file__).parent


def install_cuda(node, gpus, *, nccl_header=_HERE / "nccl_subset/nccl.h"):
    cuda_header = header("nvidia-cuda-runtime-cu12", "cuda.h")
    folder = node.root / "cuda"
    folder.mkdir()
    (folder / "libcuda.so.1").symlink_to(shared_library(_HERE / "cuda.c", cuda_header, "-O1", "-pthread"))
    (folder / "libnccl.so.2").symlink_to(
        shared_library(_HERE / "nccl.c", nccl_header, "-O2", f"-isystem{cuda_header.parent}", "-ldl")
    )
    node.env["CUDA_STANDIN"] = str(folder)
    node.env["LD_LIBRARY_PATH"] = os.pathsep.join(
        filter(None, [str(folder), node.env.get("LD_LIBRARY_PATH")])
    )
    cuda = Cuda(node, folder, gpus)
    cuda.show(gpus.addresses)
    return cuda


class Cuda:
    def __init__(self, node, folder, gpus):
        self._node = node
        self._faults = []
        self.folder = folder
        self.gpus = gpus

    def install_cublas(self, cublas_header=_HERE / "cublas_subset/cublas_v2.h", *flags):
        toolkit = header("nvidia-cuda-runtime-cu12", "cuda.h").parent
        library = shared_library(
            _HERE / "cublas.c", cublas_header, "-O2", f"-isystem{toolkit}", *flags, "-ldl", "-lm"
        )
        (self.folder / "libcublas.so.12").symlink_to(library)
        return self

    def show(self, addresses):
        """Set the GPUs that CUDA sees."""
        lines = (f"{each.upper()} {self.gpus.uuid(self.gpus.addresses.index(each))}\n" for each in addresses)
        self._node.write(self.folder / "devices", "".join(lines))

    def connect(self, *, clique, nics, mb_per_second):
        """What NCCL finds between this node and others. Clique 0 is none."""
        self._node.write(self.folder / "network", f"{clique} {nics} {mb_per_second}\n")

    def fail(self, rank, point, code, text="", *, call=0):
        """Return `code`. NCCL logs `text` as a warning, CUDA on standard error."""
        self._add(rank, point, call, "fail", code, text)

    def signal(self, rank, point, number, *, call=0):
        self._add(rank, point, call, "signal", int(number))

    def delay(self, rank, point, seconds):
        self._add(rank, point, 0, "delay", int(seconds * 1000))

    def hang(self, rank, point, how="sleep", *, call=0):
        """`sleep`, `spin`, or `block` in state D."""
        self._add(rank, point, call, how, 0)

    def touch(self, rank, point, path):
        """Look at `path`. On a hung mount, the rank then survives SIGKILL."""
        self._add(rank, point, 0, "access", 0, path)

    def corrupt(self, rank, how, *, call=0):
        """spoil_input, spoil_sent, withhold, spoil_output, shift_output, drop_output, flip_read or stale_read."""
        self.fail(rank, how, 1, call=call)

    def miscalculate(self, rank, point="wrong", *, bit=0, call=0):
        """Flip a bit of a product's last element: `wrong`, `wrong_TYPE`, or `inexact_TYPE` in fractions alone."""
        self.fail(rank, point, bit + 1, call=call)

    def slow(self, rank, what, percent):
        """Run at this share of the speed: `product`, `memory`, `to_gpu`, `to_host`, `link` or `nic`."""
        self.fail(rank, f"{what}_speed", percent)

    def heal(self):
        self._faults.clear()
        (self.folder / "faults").unlink(missing_ok=True)
        (self.folder / "reached").unlink(missing_ok=True)

    def reached(self):
        return (self.folder / "reached").exists()

    def environments(self):
        """The environment of each rank that has loaded CUDA so far, by pid."""
        return {
            int(file.name.partition("-")[2]): dict(
                entry.partition("=")[::2] for entry in file.read_text().split("\0") if entry
            )
            for file in self.folder.glob("process-*")
        }

    def living(self):
        """The pids of the ranks that still hold a GPU."""
        return [pid for pid in self.environments() if (seen := inspect(pid)) and seen.state != "Z"]

    def _add(self, *fields):
        self._faults.append(" ".join(map(str, fields)) + "\n")
        self._node.write(self.folder / "faults", "".join(self._faults))
