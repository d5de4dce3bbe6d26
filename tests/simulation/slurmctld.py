"""Whether and how fast slurmctld answers, and what is asked of it. `Record` has what it keeps."""

from collections import Counter

from tests.simulation.record import RefusedError

TIMEOUT_SECONDS = 15
_REFUSAL_SECONDS = 9  # scontrol keeps trying a closed port
# Assumed: a command's request and headers, and each node in its answer.
COMMAND_BYTES, NODE_BYTES = 1000, 500


class NoAnswerError(Exception):
    pass


class Slurmctld:
    def __init__(self, timeline, random):
        self._timeline, self._random = timeline, random
        self.mood, self.well_since, self._until = "well", 0.0, 0.0
        self.commands, self.bytes = Counter(), Counter()  # in each second

    def suffer(self, mood, seconds):
        """`slow` answers some commands too late, `frozen` all once it is over, and `dead` none."""
        self.mood, self._until = mood, self._timeline.now + seconds
        self._timeline.after(seconds, self._recover)

    def _recover(self):
        if self._timeline.now >= self._until:
            self.mood, self.well_since = "well", self._timeline.now

    def command(self, work, nodes=1):
        """A part of a story, which gives the result of `work`. A command that was given up on still acts."""
        now = self._timeline.now
        self.commands[int(now)] += 1
        if self.mood == "dead":
            yield _REFUSAL_SECONDS
            raise NoAnswerError("Unable to contact slurm controller")
        self.bytes[int(now)] += COMMAND_BYTES + nodes * NODE_BYTES
        seconds = 0.02 + 0.06 * self._random.random()
        if self.mood != "well":
            seconds += self._until - now if self.mood == "frozen" else self._random.expovariate(1 / 6)
        if seconds > TIMEOUT_SECONDS:
            self._timeline.after(seconds, _unheard, work)
            yield TIMEOUT_SECONDS
            raise NoAnswerError(f"scontrol gave no answer in {TIMEOUT_SECONDS} s")
        yield seconds / 2
        result = work()
        yield seconds / 2
        return result


def _unheard(work):
    try:
        work()
    except RefusedError:
        return
