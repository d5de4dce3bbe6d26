"""A kernel's ring buffer and the agent that follows it, for judging log checks on a bench."""

from checks import Clear, KernelLog, KernelRecord
from checks.rules.kernel_events import Tally


class Ring:
    def __init__(self, bench, new_digest, observation=lambda log: log):
        self.bench, self._new_digest, self._observation = bench, new_digest, observation
        self._records, self._injected = [], []
        self._next = 0
        self.restart()

    def log(self, *texts, injected=False):
        for text in texts:
            self.bench.uptime += 0.001
            self._records.append(KernelRecord(self._next, self.bench.uptime, text))
            if injected:
                self._injected.append(self._records[-1])
            self._feed(self._records[-1])
            self._next += 1
        return self

    def overwrite(self, records=0):
        """Push all out of the ring, and `records` more that the agent does not get to see."""
        self._records = []
        self._next += records
        return self

    def restart(self):
        self._digest = self._new_digest(Tally(lambda: self.bench.uptime))
        self._first = self._records[0].sequence if self._records else self._next
        self.lost, self.error = 0, ""
        for record in self._records:
            self._feed(record)
        return self

    def _feed(self, record):
        (self._digest.add_injected if record in self._injected else self._digest.add)(record)

    def reboot(self):
        self.bench.reboot()
        self._records, self._next = [], 0
        return self.restart()

    def judge(self, **options):
        log = KernelLog(self._digest.summary(), self.error, self.lost, self._first)
        return self.bench.judge(self._observation(log), **options)

    def reasons(self, **options):
        """Of the findings that do not pass."""
        return [finding.reason for finding in self.judge(**options).findings if finding.status != "pass"]

    def clear(self, subject=None):
        return self.reasons(clears=[Clear(subject)])
