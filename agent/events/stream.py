"""Delivers each event to its subscribers at once, in the order in which they subscribed."""

import logging
from collections.abc import Callable
from typing import Any, TypeVar

from agent.events.kinds import Event

E = TypeVar("E", bound=Event)

log = logging.getLogger(__name__)


class Stream:
    def __init__(self) -> None:
        self._subscribers: list[tuple[type[Event], Callable[[Any], object]]] = []

    def subscribe(self, kind: type[E], subscriber: Callable[[E], object]) -> Callable[[], None]:
        """Call `subscriber`, which must not block, for each event of this class. The result unsubscribes it."""
        entry = (kind, subscriber)
        # A new list each time, so that a subscriber may come or go during a delivery.
        self._subscribers = [*self._subscribers, entry]

        def unsubscribe() -> None:
            self._subscribers = [other for other in self._subscribers if other is not entry]

        return unsubscribe

    def publish(self, event: Event) -> None:
        for kind, subscriber in self._subscribers:
            if isinstance(event, kind):
                try:
                    subscriber(event)
                except Exception as error:  # a broken output must not cost a gate its answer
                    log.error("internal error on %s", type(event).__name__, exc_info=error)

    def close(self) -> None:
        self._subscribers = []
