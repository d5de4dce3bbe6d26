"""The virtual clock."""

import heapq
import itertools

MINUTE, HOUR, DAY = 60, 3600, 86400


class Timeline:
    def __init__(self):
        self.now = 0.0
        self._queue, self._order = [], itertools.count()

    def after(self, seconds, work, *arguments):
        """Returns a timer, for `cancel`."""
        timer = [self.now + max(seconds, 0), next(self._order), work, arguments]
        heapq.heappush(self._queue, timer)
        return timer

    def start(self, story):
        """Run a generator that yields the seconds to wait."""
        if (seconds := next(story, None)) is not None:
            self.after(seconds, self.start, story)

    def run(self, seconds):
        end, queue = self.now + seconds, self._queue
        while queue and queue[0][0] <= end:
            self.now, _, work, arguments = heapq.heappop(queue)
            if work:
                work(*arguments)
        self.now = end


def cancel(timer):
    if timer:
        timer[2] = None
