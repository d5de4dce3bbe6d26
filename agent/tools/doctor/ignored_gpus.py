"""GPUs under `ignore_gpus`, which no check watches, so that Slurm must not hand them out."""

import re
from collections.abc import Iterator

from agent.tools.doctor.notes import UNANSWERED, Look, Note, fault
from agent.tools.doctor.site import Site
from checks import Summary, counted
from checks.contract.subjects import pci_address
from checks.readers.pci import nvidia_gpus

STILL_OFFERED = fault(
    "STILL_OFFERED",
    "Slurm has more GPUs on this node than the checks watch, so a job can get one that is under ignore_gpus.",
    "Take the GPU out of gres.conf, lower the node's Gres in slurm.conf, and restart slurmctld and slurmd.",
    "warn",
)
NO_SUCH_GPU = fault(
    "NO_SUCH_GPU",
    "An address under ignore_gpus is no GPU on this node's PCI bus, and yet it lowers the expected count.",
    "Unless that GPU has left the bus, correct the address, or limit its file with only_on.",
    "warn",
)

_GPUS = re.compile(r"gpu(?::(.+))?:(\d+)")
_MIG_PROFILE = re.compile(r"\dg\.\d+gb")


def examine(site: Site, look: Look) -> Iterator[Note]:
    look("the PCI bus")
    on_bus = set(nvidia_gpus(site.paths.sysfs))
    ignored = set(map(pci_address, site.agent.ignore_gpus))
    for address in sorted(ignored - on_bus):
        yield NO_SUCH_GPU(address, f"{address} is under ignore_gpus, but the PCI bus shows no GPU there")
    watched, listed = len(on_bus - ignored), ", ".join(sorted(ignored))
    if site.slurm_gres is None:
        yield Summary(f"ignored: {listed}; Slurm did not say whether it hands them out")
        return
    # Such as gpu:h100:8(S:0,2),shard:16. The brackets can hold commas.
    entries = map(_GPUS.fullmatch, re.sub(r"\(.*?\)", "", site.slurm_gres).split(","))
    kinds = [(entry[1] or "", int(entry[2])) for entry in entries if entry]
    offered = sum(count for _, count in kinds)
    counts = f"Slurm hands out {counted(offered, 'GPU')} here, and the checks watch {watched}"
    if any(_MIG_PROFILE.search(kind) for kind, _ in kinds):
        detail = f"Slurm counts MIG instances here, so whether it hands out {listed} is unknown"
        yield UNANSWERED("Gres", detail, status="warn", action="Confirm that gres.conf leaves them out.")
    elif offered > watched:
        yield STILL_OFFERED("Gres", f"{counts}; ignored: {listed}")
    else:
        yield Summary(f"{counts}; that gres.conf leaves out {listed}, and not another, is not checked")
