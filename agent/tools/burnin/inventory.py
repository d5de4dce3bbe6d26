"""What a burn-in tested: the node's parts, and the versions of its software."""

from agent.engine.node import Node
from agent.tasks import in_thread
from agent.tools.burnin.results import Inventory
from agent.tools.snapshots.taking import versions
from agent.tools.ticket.gathering import read_labels
from checks.readers.labels import Label, read_board
from checks.readers.pci import nvidia_gpus


async def take(node: Node) -> Inventory:
    sysfs = node.config.paths.sysfs
    found = [label for label in await read_labels(node) if not label.virtual]
    answered = {label.address for label in found}
    silent = [Label("GPU", address) for address in nvidia_gpus(sysfs) if address not in answered]
    board = await in_thread(read_board, sysfs)
    return Inventory([*board, *silent, *found], await in_thread(versions, node.config))
