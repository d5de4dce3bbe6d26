"""What the drivers' words mean where no number says it.

The file names are those of NVIDIA/open-gpu-kernel-modules 595.45.04. A job's process name, of up to 15
bytes, can start a kernel record. So each pattern needs more of the driver's own text than that.
"""

import re

from checks import Reason
from checks.xid import reasons

ADDRESS = r"(?:PCI:)?([0-9a-fA-F]{4,8}:[0-9a-fA-F]{2}:[0-9a-fA-F]{2}(?:\.[0-7])?)"
# RmMsgPrefix in nvlog_printf.c may add the driver's own number for the GPU, and the function.
_HEAD = re.compile(rf"NVRM:? (?:GPU ?\d+ |GPU {ADDRESS}: )?(?:\w+: )?(?:\*\*\* )?")
# nv_printf in os-interface.c always continues the last line, and some messages lack their newline. These
# heads are too long for a process name. "API mismatch" is left out, since it quotes what a program sent.
_UNFINISHED = re.compile(
    rf"NVRM:? (?:(?:GPU ?\d+ )?\w{{10,}}: |GPU {ADDRESS}: |Ignoring probe for VF |numa memblock size ).*?(?=NVRM: )"
)


def _returned(*statuses: str) -> str:
    """nvassert.c prints a status with its text and name from nvstatuscodes.h."""
    return rf"(?:Assertion|Check) failed: [\w /-]+ \[NV_ERR_(?:{'|'.join(statuses)})\]"


def _rpc_failed(status: int) -> str:
    """rpc.c prints only its number."""
    sent, answered = r"rpc(?:SendMessage|RecvPoll) failed with status ", r"GspRm\w+ failed: [\w=; ]+; status="
    return rf"(?:{sent}|{answered})0x{status:08x}\b"


_MESSAGES = {
    reasons.FALLEN_OFF_BUS: [
        r"GPU has fallen off the bus",  # osinit.c
        rf"GPU (?:at )?{ADDRESS}(?:: GPU)? has fallen off the bus",  # older drivers
    ],
    reasons.API_MISMATCH: [r"API mismatch: "],
    reasons.GPU_LOST: [
        _returned("GPU_IS_LOST"),
        _rpc_failed(0x0F),
        r"Timeout GPU not back on the bus",  # kernel_bif_gh100.c
    ],
    reasons.RESET_REQUIRED: [
        _returned("RESET_REQUIRED"),
        _rpc_failed(0x62),
        rf"Rate limiting GSP RPC error prints for GPU at {ADDRESS} .*needs to be reset",  # kernel_gsp.c
        r"\(the GPU (?:is likely|may be) in a bad state and may need to be reset",  # and kernel_gsp_tu102.c
        r"unexpected WPR2 already up, cannot proceed",  # kernel_gsp.c
        r"Gpu marked for reset\. Triggering TDR",  # kernel_rc_callback.c
        r"SEC_FAULT lockdown detected\. This is fatal",  # kern_gpu_gh100.c
    ],
    reasons.REBOOT_REQUIRED: [r"uvm encountered global fatal error \w+, requiring os reboot"],  # nv_gpu_ops.c
    reasons.PROBE_FAILED: [
        r"This PCI I/O region assigned to your NVIDIA device is invalid",  # nv-pci.c, as are the next four
        r"Can't find an IRQ for your NVIDIA card",
        r"request_mem_region failed for ",
        r"FATAL: Failed to re-allocate BAR1",
        r"Fatal Error while attempting to resize PCIe BARs",
        r"The NVIDIA probe routine failed for ",  # nv.c
        r"None of the NVIDIA devices were initialized",
    ],
    reasons.DRIVER_ERROR: [
        _returned("FATAL_ERROR", "BROKEN_FB", "GPU_IN_FULLCHIP_RESET"),
        r"Cannot (?:attach (?:bc )?gpu|initialize (?:the device|GSP firmware RM)|load state into)",  # osinit.c
        r"GPU does not have the necessary power cables connected",
        r"Fatal GSP-FMC Error: ",  # kernel_gsp_gh100.c
        r"NV_PGSP_FALCON_IRQSTAT_FATAL_ERROR ",  # kernel_gsp_gb100.c
        r"Received signal from GSP that PMU has halted",  # kernel_gsp.c
        r"(?:ConfCompute: )?Fatal error hit!",  # conf_compute.c
        r"(?:SPDM: )?Fatal heartbeat failure detected",  # spdm_gh100.c
        rf"Attempting to remove device {ADDRESS} with non-zero usage count",  # nv-pci.c
    ],
    reasons.NVLINK_ERROR: [
        r"Getting peer\d's postRxDetLinkMask failed",  # kernel_nvlink_gh100.c
        r"Failed to update Rx Detect Link mask",  # kernel_nvlink.c, as is the next
        r"Failed to recover from uncontained NVLINK error",
        r"GPU\d+ marked Degraded\. Error originated on ",  # kernel_nvlinkstate.c
        r"Error performing RXDET \(Receiver Detect\)",  # kernel_nvlinkcorelibcallback.c
    ],
}
_RULES = {reason: re.compile("|".join(patterns)) for reason, patterns in _MESSAGES.items()}

# An NVSwitch has stopped, or never started, though the line may not say Fatal.
SWITCH_DOWN = re.compile(
    r"Fatal\b"
    r"|(?:TSENSE|PMGR) OVERT Threshold reached\. Shutting Down"  # 10006 and 10004, therm_ls10.c
    r"|NVSWITCH Temperature \S+ \| OVERT Threshold"  # 10006
    r"|IO failure"  # 10007, nvswitch.c: it no longer answers
    r"|SOE HALTED|SOE init [Ff]ailed|Failed to (?:boot|reset) SOE"  # 26006, 26002 and 26001, soe_l?10.c
    r"|OSFP Thermal SOE Heartbeat Shutdown"  # 28005, heartbeat_ls10.c
)


def unnumbered(text: str) -> tuple[Reason, str] | None:
    """The fault that the GPU driver's message tells of, and the GPU's address if it has one."""
    if head := _HEAD.match(text):
        for start in {head.end(), len("NVRM: ")}:  # "FATAL: " looks like a function
            for reason, pattern in _RULES.items():
                if match := pattern.match(text, start):
                    return reason, head[1] or next(filter(None, match.groups()), "")
    return None


def glued(text: str) -> str:
    """The driver's next message, where it continues an unfinished one; or nothing."""
    first = _UNFINISHED.match(text)
    return text[first.end() :] if first else ""
