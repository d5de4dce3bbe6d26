"""A snapshot or a ticket of the node, from the agent's parts."""

from typing import Any

from agent.daemon.parts import Parts
from agent.tools.snapshots.taking import take
from agent.tools.ticket import gathering, page


async def snapshot(parts: Parts, note: str, *, ticket: bool) -> dict[str, Any] | str:
    """A ticket is made from a snapshot, so that it too is without secrets."""

    async def gather() -> gathering.Ticket:
        unread = "the node is paused" if parts.overrides.stops_probes else ""
        return await gathering.gather(parts.node, parts.monitor, parts.findings, unread)

    content = await take(
        parts.node, parts.monitor, parts.gates, parts.reports, note, gather if ticket else None
    )
    return page.render(content) if ticket else content
