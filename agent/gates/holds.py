"""What closes every gate, whatever the checks say, and what keeps a check from probing."""

import contextlib
from collections.abc import Iterator

from agent.clock import Moment
from agent.config.schema import VALIDATE, Spec
from agent.engine import exclusive
from agent.engine.node import Node
from agent.gates import burnin_lease, verdicts
from agent.state import keys
from agent.state.overrides import Overrides
from checks import Finding
from checks.contract.findings import STATE_UNREADABLE


class Holds:
    def __init__(self, node: Node, overrides: Overrides) -> None:
        self._node, self._overrides = node, overrides
        self._despite_pause = False

    @contextlib.contextmanager
    def despite_pause(self) -> Iterator[None]:
        """Meanwhile checks run and `validate` can admit, though the node is paused. Other gates still deny."""
        self._despite_pause = True
        try:
            yield
        finally:
            self._despite_pause = False

    def findings(self, now: Moment, gate: str = "") -> list[Finding]:
        found = self._overrides.holds(now, with_pause=not (self._despite_pause and gate == VALIDATE))
        found += [verdict.finding for verdict in verdicts.read(self._node.store)]
        if burning := burnin_lease.held_by_another(self._node.leases):
            found.append(burnin_lease.denial(burning))
        if unknown := (store := self._node.store).unknown:
            detail = f"the state in {store.folder} may hold a fault or a pause, but {unknown}"
            found.append(STATE_UNREADABLE(str(store.folder), detail))
        return found + [self.undecodable(key) for key in self._node.store.undecodable() if keys.may_deny(key)]

    def undecodable(self, key: str) -> Finding:
        checks = self._node.config.checks.values()
        owner = next((spec.name for spec in checks if key in keys.of_check(spec.key)), "node")
        detail = f"the stored fact {key} cannot be read; healthctl clear {owner} --why TEXT drops it"
        return STATE_UNREADABLE(key, detail, status="error" if keys.may_deny(key) else "warn")

    def is_paused(self) -> bool:
        """Whether probes must keep off the hardware."""
        return self._overrides.stops_probes and not self._despite_pause

    def blocked_reason(self, spec: Spec) -> str:
        """Why this check may not probe now, or empty. Its result does not go stale meanwhile."""
        if self.is_paused() and not spec.check.reads_kernel_log:
            return f"the node is paused {self._overrides.pause}"
        if burning := burnin_lease.held_by_another(self._node.leases):
            return burnin_lease.denial(burning).detail
        load = exclusive.suspended_by(self._node.leases, spec.type)
        return load and f"{load} is running"
