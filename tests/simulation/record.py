"""A model of slurmctld's record of one node. tests/lab/test_slurm_model.py holds it to the real one."""

from agent.state.standing import NodeState

_NOT_RESPONDING = "Not responding"
LOW_MEMORY = "Low RealMemory"


class RefusedError(Exception):
    pass


class Record:
    """`clock` gives the time of day. Slurm keeps it in whole seconds."""

    def __init__(self, version, clock, partitions=("main",), return_to_service=0):
        self.version, self._clock, self._partitions = version, clock, partitions
        self._return_to_service = return_to_service
        self.flags, self.jobs = set(), 0
        self.reason, self.reason_at = "", None
        self._resume_after_boot = False

    def show(self):
        base = () if "DOWN" in self.flags else ("ALLOCATED" if self.jobs else "IDLE",)
        return NodeState(frozenset((*self.flags, *base)), self.reason, self.reason_at, self._partitions)

    @property
    def is_out(self):
        return "DRAIN" in self.flags or "DOWN" in self.flags

    # What `scontrol` asks for.

    def drain(self, reason):
        self._set_reason(reason)
        self.flags.add("DRAIN")

    def down(self, reason):
        self._set_reason(reason)
        self._go_down()

    def undrain(self, reason=""):
        self._lift({"DRAIN"}, reason)

    def resume(self, reason=""):
        lifted = {"DRAIN", "DOWN", "REBOOT_REQUESTED", "REBOOT_ISSUED"}
        self._lift(lifted, reason, refuse=not self.flags & lifted)
        self._resume_after_boot = False

    def reboot(self, asap=False, resume=False):
        if self.flags & {"REBOOT_REQUESTED", "REBOOT_ISSUED"}:
            return
        self._resume_after_boot = resume or (asap and ("DRAIN" not in self.flags or self.version == "22.05"))
        self.flags.add("REBOOT_REQUESTED")
        if asap:
            self.flags.add("DRAIN")
        if not self.reason:
            self._set_reason("Reboot ASAP" if asap else "reboot requested")

    def power_down_asap(self):
        self.flags |= {"DRAIN", "POWER_DOWN"}

    # What slurmctld does by itself.

    def issue_reboot(self):
        """Returns whether the node is to reboot now."""
        if "REBOOT_REQUESTED" not in self.flags or self.jobs:
            return False
        self.flags = self.flags - {"REBOOT_REQUESTED"} | {"REBOOT_ISSUED", "DOWN"}
        if self.reason and "reboot issued" not in self.reason:
            self._set_reason(f"{self.reason} : reboot issued")
        return True

    def start_job(self):
        self.jobs += 1
        self.reason, self.reason_at = "", None

    def end_job(self, failed_hook=""):
        """`failed_hook` is Prolog or Epilog."""
        self.jobs -= 1
        if failed_hook and "DRAIN" not in self.flags:
            self._drain_unasked(f"{failed_hook} error")

    def time_out(self):
        """slurmd has not answered for SlurmdTimeout."""
        if "DOWN" in self.flags:
            return
        if not self.reason:
            self._set_reason(_NOT_RESPONDING)
        elif self.version != "22.05":
            self._set_reason(f"{self.reason} : {_NOT_RESPONDING}")
        self._go_down()

    def register(self, valid=True, booted=True):
        """slurmd has started."""
        if not valid:
            if "INVALID_REG" not in self.flags and (self.version != "22.05" or not self.is_out):
                self._set_reason(LOW_MEMORY)
            self.flags |= {"INVALID_REG", "DRAIN"}
            return
        self.flags.discard("INVALID_REG")
        if not booted:
            return
        if "REBOOT_ISSUED" in self.flags or ("DOWN" in self.flags and self._return_to_service == 2):
            self.flags -= {"REBOOT_ISSUED", "DOWN", *(["DRAIN"] if self._resume_after_boot else [])}
            self._resume_after_boot = False
            self._note_return()
        elif self._return_to_service != 2 and ("DRAIN" not in self.flags or self.version == "22.05"):
            if self.reason in ("", _NOT_RESPONDING):
                self._set_reason("Node unexpectedly rebooted")
            self._go_down()

    def _lift(self, flags, reason, refuse=False):
        if reason:  # even if the rest is refused
            self._set_reason(reason)
        if refuse or "INVALID_REG" in self.flags:
            raise RefusedError("Invalid node state specified")
        self.flags -= flags
        self._note_return()

    def _note_return(self):
        if not self.is_out and self.version != "24.11":  # which, without accounting, keeps the reason
            self.reason, self.reason_at = "", None

    def _drain_unasked(self, reason):
        self.flags.add("DRAIN")
        if not self.reason or self.reason.startswith(_NOT_RESPONDING):
            self._set_reason(reason)

    def _go_down(self):
        self.flags.add("DOWN")
        self.jobs = 0

    def _set_reason(self, reason):
        self.reason, self.reason_at = reason, float(int(self._clock()))
