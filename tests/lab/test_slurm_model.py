"""The same short scripts on real Slurm and on the simulation's model of it, compared after each line."""

import contextlib
import time

import pytest

from agent.drain.slurm import parse_node
from tests.node import eventually
from tests.simulation.record import LOW_MEMORY, Record, RefusedError

pytestmark = [pytest.mark.full, pytest.mark.every_slurm]

OURS = "hc: XID_ERROR[79]: fell off the bus"
LEFT_OUT = {"NOT_RESPONDING", "PLANNED"}  # the controller reads neither
POWER_SAVING = "SuspendProgram=/bin/true\nResumeProgram=/bin/true\nSuspendTime=3600"

# Each line is a method of `Record` with its arguments.
SCRIPTS = {
    "returns": [
        ("drain", "fan 3"),
        ("resume",),
        ("resume",),
        ("drain", OURS),
        ("undrain",),
        ("undrain",),
        ("drain", OURS),
        ("undrain", " "),
        ("drain", OURS),
        ("down", "fan 3"),
        ("undrain",),
        ("resume", " "),
    ],
    "failed hooks": [
        ("drain", OURS),
        ("undrain",),
        ("start_job",),
        ("end_job", "Prolog"),
        ("undrain", " "),
        ("start_job",),
        ("drain", OURS),
        ("end_job", "Prolog"),
        ("undrain", " "),
        ("start_job",),
        ("drain", OURS),
        ("undrain",),
        ("end_job", "Epilog"),
    ],
    "reboot and resume": [
        ("start_job",),
        ("drain", OURS),
        ("reboot", True, True),
        ("end_job",),
        ("register",),
        ("drain", OURS),
        ("reboot",),
        ("register",),
    ],
    "reboot asap": [
        ("reboot", True),
        ("register",),
        ("drain", OURS),
        ("reboot", True),
        ("register",),
    ],
    "reboot when idle": [("start_job",), ("reboot",), ("end_job",), ("register",)],
    "failed prolog before a reboot": [
        ("start_job",),
        ("reboot",),
        ("end_job", "Prolog"),
        ("register",),
    ],
    "resume cancels a reboot": [("start_job",), ("reboot", True, True), ("drain", OURS), ("resume",)],
    "reboot by hand": [
        ("register",),
        ("resume", " "),
        ("register",),
        ("resume",),
        ("drain", OURS),
        ("register",),
        ("resume", " "),
    ],
    "slow reboot": [("drain", OURS), ("time_out",), ("register",), ("resume", " ")],
    "slow reboot, ReturnToService=2": [("drain", OURS), ("time_out",), ("register",), ("undrain", " ")],
    "invalid registration": [
        ("drain", OURS),
        ("register", False, False),
        ("undrain",),
        ("register", True, False),
    ],
    "power down": [("start_job",), ("drain", OURS), ("power_down_asap",), ("undrain", " ")],
}


class RealRecord:
    """The methods of `Record`, carried out on a real node."""

    def __init__(self, cluster):
        self.cluster, self.node, self.job = cluster, cluster.nodes[0], None
        # A job stays in its prolog until the script says how it ends.
        verdict = self.verdict = self.node.root / "verdict"
        waits = f"touch {verdict}.asked; until [ -s {verdict} ]; do sleep 0.05; done"
        self.node.set_hook("Prolog", f"{waits}; ! grep -q Prolog {verdict}")
        self.node.set_hook("Epilog", f"! grep -q Epilog {verdict}")

    def show(self):
        return parse_node(self.cluster.scontrol("show", "node", self.node.name))

    def drain(self, reason):
        self._update("drain", reason)

    def down(self, reason):
        self._update("down", reason)

    def undrain(self, reason=""):
        self._update("undrain", reason)

    def resume(self, reason=""):
        self._update("resume", reason)

    def power_down_asap(self):
        self._update("power_down_asap", "")

    def reboot(self, asap=False, resume=False):
        time.sleep(2)  # else Slurm takes the last boot for this one
        self.cluster.scontrol("reboot", *["ASAP"] * asap, *["nextstate=resume"] * resume, self.node.name)

    def start_job(self):
        asked = self.verdict.with_suffix(".asked")
        for file in (self.verdict, asked):
            file.unlink(missing_ok=True)
        self.job = self.cluster.sbatch("true", "--no-requeue")
        eventually(asked.exists, 90)

    def end_job(self, failed_hook=""):
        self.verdict.write_text(failed_hook or "none")
        self.cluster.wait(self.job)

    def time_out(self):
        self.node.stop_slurmd()

    def register(self, valid=True, booted=True):
        self.node.stop_slurmd()
        usual = self.cluster.conf.read_text().replace(" RealMemory=99999999", "")
        conf = usual if valid else usual.replace("CPUs=1", "CPUs=1 RealMemory=99999999")
        if conf != self.cluster.conf.read_text():
            self.cluster.stop_controller()
            self.cluster.conf.write_text(conf)
            self.cluster.start_controller()
        time.sleep(2)  # Slurm sees a boot by comparing whole seconds
        self.node.start_slurmd(*["-b"] * booted)
        time.sleep(2)  # a registration that changes nothing cannot be waited for

    def _update(self, state, reason):
        words = [f"nodename={self.node.name}", f"state={state}", *[f"reason={reason}"] * bool(reason)]
        if self.cluster.run("scontrol", "update", *words, check=False).returncode:
            raise RefusedError


def refuses(record, method, *arguments):
    try:
        getattr(record, method)(*arguments)
    except RefusedError:
        return True
    return False


def shown(record):
    node = record.show()
    flags = {"IDLE" if flag == "UNKNOWN" else flag for flag in node.flags}  # after slurmctld's restart
    return sorted(flags - LEFT_OUT), LOW_MEMORY if node.reason.startswith(LOW_MEMORY) else node.reason


@pytest.mark.parametrize("name", SCRIPTS)
def test_the_model_shows_what_slurm_shows(slurm, name):
    to_service = 2 if "ReturnToService=2" in name else 0
    conf = [
        f"ReturnToService={to_service}",
        "SlurmdTimeout=6" * ("slow" in name),
        POWER_SAVING * ("power" in name),
    ]
    cluster = slurm(conf="\n".join(conf), hooks=dict.fromkeys(["Prolog", "Epilog", "RebootProgram"], "true"))
    real, model = RealRecord(cluster), Record(cluster.version, time.time, return_to_service=to_service)
    for number, line in enumerate(SCRIPTS[name], 1):
        assert refuses(real, *line) == refuses(model, *line), f"line {number}: {line}"
        model.issue_reboot()
        with contextlib.suppress(AssertionError):  # the next line says more
            eventually(lambda: shown(real) == shown(model), 60)
        assert shown(real) == shown(model), f"line {number}: {line}: {shown(real)}"
