"""What each Xid means and what to do about it. The statuses are ours, after NVIDIA's Xid catalog."""

from typing import NamedTuple

from checks import Code, Reason, Status
from checks.contract.findings import Repair
from checks.rules.kernel_events import declare_loss, declare_overflow
from checks.rules.offenders import declare_offender

_LOOK_UP = "Look the number up in NVIDIA's Xid catalog, and rate it with severity."
XID = Code(
    "XID_ERROR",
    # 79, Xid 79, or the driver's whole line. A bare number of five digits is an SXid.
    written_as=r"(?:.*?\bXID(?: \([^)]*\):)?[ _-]*|(?!\d{5}\b))0*(\d{1,9})\b",
    unlisted=r"\d+",
    about_unlisted=(
        "An Xid that healthctl has no entry for. It warns unless NVML asks for a recovery.",
        _LOOK_UP,
    ),
)
SXID = Code(
    "SXID_ERROR",
    written_as=r"(?:.*?\bSXID(?: \([^)]*\):)?[ _-]*|(?=\d{5}\b))0*(\d{1,9})\b",
    unlisted=r"\d+",
    about_unlisted=(
        "An error of an NVSwitch. It fails when its line says Fatal or that the switch has stopped, or else warns.",
        "Power-cycle the node if it was fatal. NVIDIA's Fabric Manager guide lists the numbers.",
    ),
)


class Remedy(NamedTuple):
    status: Status
    action: str
    repair: Repair = "none"


IGNORE = Remedy("pass", "Nothing. It is only counted.")
APPLICATION = Remedy("pass", "Tell the job's owner. Suspect the GPU only if other jobs hit it there too.")
WATCH = Remedy("warn", "Run the job again. Test the GPU if this recurs with other jobs.")
REMAP = Remedy("warn", "Reset the GPU when it is idle. The hbm check fails while the repair is pending.")
WORN = Remedy("warn", "Keep using the GPU, and ask the vendor whether it needs replacing.")
LINK = Remedy("warn", "Look at the nvlink check. Have the link inspected if this recurs.")
RESET = Remedy("fail", "Reset the GPU, or power-cycle the node.", "reset")
POWER_CYCLE = Remedy("fail", "Power-cycle the node.", "reset")

_XIDS: list[tuple[tuple[int, ...], Remedy, str]] = [
    ((8,), WATCH, "The watchdog found a channel making no progress"),
    ((11, 25), APPLICATION, "An application sent commands that the GPU could not parse"),
    ((13,), APPLICATION, "A CUDA kernel raised an exception, as a rule through a bug of its own"),
    ((31,), APPLICATION, "A GPU page fault, as a rule from an application's bad pointer"),
    ((32,), WATCH, "Commands were corrupt on arrival, through the application or the PCIe link"),
    ((37,), WATCH, "The context-switch firmware was sent a method that it does not implement"),
    ((38,), WATCH, "The context-switch firmware ran into its watchdog"),
    ((39, 40, 41, 70, 71, 72, 75, 76, 77, 85, *range(126, 136)), WATCH, "A copy engine faulted"),
    ((43,), APPLICATION, "The driver stopped a faulting application's channel; the GPU is unharmed"),
    ((44,), WATCH, "A graphics context switch faulted"),
    ((45,), IGNORE, "The driver removed the channels of a process that was killed or hit an error"),
    ((46,), RESET, "The GPU stopped processing after a timeout"),
    ((48,), RESET, "Double-bit ECC error"),
    ((54,), Remedy("fail", "Power the node off and reseat the GPU's power cables."), "No auxiliary power"),
    ((60,), WATCH, "The SEC2 or video engine faulted"),
    ((62,), RESET, "The GPU's power-management controller stopped"),
    ((63,), REMAP, "A memory row or page was marked for replacement"),
    ((64,), RESET, "A memory row or page could not be marked for replacement"),
    ((66, 67), WATCH, "The GPU refused an access by the driver"),
    ((68, 83, 84, 88, 89, 96, 97, 98), WATCH, "A video decoder faulted"),
    ((69,), WATCH, "The graphics engine rejected a method or its data"),
    ((74,), RESET, "NVLink error"),
    ((78,), Remedy("warn", "Match the guest's driver to the host's."), "A vGPU failed to start"),
    ((79,), POWER_CYCLE, "The GPU has fallen off the bus"),
    ((80,), WATCH, "Commands reached the GPU with a wrong checksum"),
    ((82, *range(99, 106)), WATCH, "A JPEG decoder faulted"),
    ((86, 139), WATCH, "An optical-flow engine faulted"),
    ((92,), WORN, "The rate of single-bit ECC errors is high"),
    ((93,), IGNORE, "The InfoROM was written to more often than allowed"),
    ((94,), WATCH, "Contained ECC error, which hit one application"),
    ((95,), RESET, "Uncontained ECC error, which may have hit any application"),
    ((106, 107), IGNORE, "The out-of-band interface sent a test event"),
    ((108,), WATCH, "A peer's address could not be translated over NVLink"),
    ((109,), WATCH, "A context switch did not finish in time"),
    ((110,), RESET, "The GPU raised a security fault"),
    ((119,), RESET, "A call to the GSP firmware timed out"),
    ((120,), RESET, "The GSP firmware hit a fatal error"),
    ((121,), WORN, "The C2C link to the CPU is correcting errors"),
    ((136,), RESET, "NVLink training failed"),
    ((137,), APPLICATION, "A peer denied an access over NVLink, as a rule through an application's bug"),
    ((140,), RESET, "The firmware could not deal with an uncorrectable ECC error"),
    ((141,), WATCH, "The CUDA fast path faulted"),
    ((142,), WORN, "A video encoder faulted"),
    ((143,), RESET, "GPU initialisation failed"),
    ((144,), LINK, "NVLink error in the SAW unit"),
    ((145,), LINK, "NVLink error in the RLW unit"),
    ((146,), LINK, "NVLink error in the TLW unit"),
    ((147,), LINK, "NVLink error in the TREX unit"),
    ((148,), LINK, "NVLink error in the NVLPW_CTRL unit"),
    ((149,), RESET, "NVLink error from the link or its firmware (NETIR)"),
    ((150,), RESET, "NVLink error in the management engine (MSE)"),
    ((151,), POWER_CYCLE, "The keys for confidential computing could not be rotated"),
    ((152, 153), IGNORE, "The deep-learning accelerator of an embedded GPU faulted"),
    ((154,), RESET, "The driver asks for a recovery action"),
    ((155,), RESET, "Software brought an NVLink down"),
    ((156,), RESET, "A compute unit will be retired at the next reset"),
    ((157,), WORN, "Retiring a compute unit failed"),
    ((158,), RESET, "An operation inside the GPU timed out fatally"),
    ((159,), WATCH, "The coherent link to the CPU had a non-data error, often after another fault"),
    ((160,), REMAP, "A memory channel will be repaired at the next reset"),
    ((161,), WORN, "Repairing a memory channel failed"),
    ((162,), IGNORE, "Power smoothing has resumed"),
    ((163,), WORN, "Power smoothing has stopped"),
    ((164,), WORN, "The power-smoothing circuit has little life left"),
    ((165,), WORN, "The power-smoothing circuit has no life left"),
    ((166,), WATCH, "An NVLink carried encrypted traffic before it was ready to"),
    ((167,), POWER_CYCLE, "A PCIe transaction timed out fatally"),
    ((168,), WORN, "Errors in a protected region have cost the GPU some memory"),
    ((169,), RESET, "The GPU's SEC2 controller stopped"),
    ((170,), WATCH, "A secure NVLink raised an interrupt under confidential computing"),
    ((171,), RESET, "The double-bit ECC error was in DRAM"),
    ((172,), RESET, "The double-bit ECC error was in SRAM"),
    ((173,), POWER_CYCLE, "The C2C link to the CPU failed"),
    ((174,), IGNORE, "The driver reset a channel and quietly ended its process"),
    ((175,), RESET, "The GPU's memory system timed out"),
    ((176,), WATCH, "The GPU reported a fault over correctable PCIe errors"),
]
NVLINK5 = frozenset(map(str, range(144, 151)))
# These describe another fault, which is reported ahead of them.
FOLLOW_ONS = frozenset({"45", "154", "159", "171", "172"})

_CONDITIONS = {
    "45": " It warns when caused by an Xid that is not ignored.",
    "94": " It fails when the line asks for a reset.",
    "154": " A change back to None ends the GPU's faults.",
    **dict.fromkeys(NVLINK5, " It fails when Fatal, and warns when Nonfatal."),
    "149": " It fails when Fatal, and warns when Nonfatal or of sub-code 38 or 40.",
}
HEADLINES = {str(number): headline for numbers, _, headline in _XIDS for number in numbers}


def _declare(name: str, meaning: str, remedy: Remedy) -> Reason:
    return XID.reason(name, meaning, action=remedy.action, status=remedy.status, repair=remedy.repair)


for _number, _remedy in sorted((number, remedy) for numbers, remedy, _ in _XIDS for number in numbers):
    _name = str(_number)
    _declare(_name, f"{HEADLINES[_name]}.{_CONDITIONS.get(_name, '')}", _remedy)

FALLEN_OFF_BUS = _declare("FALLEN_OFF_BUS", "The GPU has fallen off the bus, with no Xid.", POWER_CYCLE)
INIT_FAILED = _declare("INIT_FAILED", "The driver could not initialise the GPU.", POWER_CYCLE)
INIT_NO_MEMORY = _declare(
    "INIT_NO_MEMORY",
    "The driver ran out of memory while it initialised the GPU. It tries again for the next program.",
    Remedy(
        "warn", "Find what fills the host's memory. With nvidia-persistenced a GPU is initialised only once."
    ),
)
API_MISMATCH = _declare(
    "API_MISMATCH",
    "A program used NVIDIA libraries of another version than the kernel module.",
    Remedy("warn", "Reboot if the driver was upgraded. Otherwise look for a container with its own libcuda."),
)
GPU_LOST = _declare("GPU_LOST", "The driver says that a GPU is lost, with no Xid.", POWER_CYCLE)
RESET_REQUIRED = _declare("RESET_REQUIRED", "The driver says that a GPU needs a reset, with no Xid.", RESET)
REBOOT_REQUIRED = _declare(
    "REBOOT_REQUIRED",
    "The driver's unified memory has failed for all GPUs.",
    Remedy("fail", "Reboot the node.", "reset"),
)
PROBE_FAILED = _declare(
    "PROBE_FAILED",
    "The driver could not take over a GPU that is on the PCI bus.",
    Remedy("warn", "Look at the gpu check. For an invalid BAR, look at the firmware's PCI memory settings."),
)
DRIVER_ERROR = _declare(
    "DRIVER_ERROR",
    "The driver logged a serious error of a GPU or its firmware, with no Xid.",
    Remedy("warn", "Look at the gpu check, and read the lines around it with dmesg."),
)
NVLINK_ERROR = _declare(
    "NVLINK_ERROR", "The driver could not bring up or recover an NVLink, with no Xid.", LINK
)
# The driver also says these after a fault that has a number, and most often names no GPU in them.
ECHOES = frozenset(r.name for r in (GPU_LOST, RESET_REQUIRED, PROBE_FAILED, DRIVER_ERROR, NVLINK_ERROR))
RECOVERY_PENDING = _declare(
    "RECOVERY_PENDING", "After an Xid that warns or was cleared, NVML asks for a recovery action.", RESET
)
REPEAT_OFFENDER = declare_offender(XID)
RECORDS_LOST = declare_loss(XID)
declare_overflow(XID)
declare_overflow(SXID)

SXID.reason(
    "20034",
    "An NVSwitch link went down, often with the GPU at its other end. It fails when Fatal, or warns.",
    action=POWER_CYCLE.action,
    repair=POWER_CYCLE.repair,
)


def default_status(number: str) -> Status:
    """An Xid that the table lacks warns."""
    return XID.reasons[number].status if number in XID.reasons else "warn"


def remedy(code: str, name: str, status: Status) -> Remedy:
    """For a line that may be graver or milder than is usual for its number."""
    declared = (XID if code == XID.name else SXID).reasons.get(name)
    if declared and (declared.status == status or not name.isdigit()):
        return Remedy(status, declared.action, declared.repair)
    if code == SXID.name:
        return POWER_CYCLE if status == "fail" else LINK
    if status == "fail":
        return RESET
    if name == "45":
        return Remedy(status, "Deal with the Xid that caused it.")
    if name in NVLINK5:
        return LINK
    return Remedy(status, _LOOK_UP)


def mildest(number: str) -> Remedy:
    """For an Xid that is known only by its number: the least that its line could mean."""
    status = "warn" if number in NVLINK5 or number == "154" else default_status(number)
    if number == "154":
        return Remedy(status, "Look at the gpu check, which reads the recovery action.")
    return remedy(XID.name, number, status)
