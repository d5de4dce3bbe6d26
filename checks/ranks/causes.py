"""What the errors of CUDA, NCCL, cuBLAS and PyTorch say about whose fault a failure is."""

import re
from typing import NamedTuple


class Cause(NamedTuple):
    unfit: bool  # whether it shows that the node cannot run jobs, rather than that the check could not run
    action: str = ""  # in place of the reason's own; `Words` fills it in


class Words(NamedTuple):
    """What differs between checks in the advice."""

    check: str
    library: str
    size_key: str  # the setting that decides how much memory a rank takes
    setup: str  # what to look at when the library refuses a call


_AGAIN = ", then run healthctl check {check}."

OUT_OF_MEMORY = Cause(False, "Free some memory, lower {size_key} or raise the agent's memory limits" + _AGAIN)
BUDGET = Cause(False, "The budget ran out, and the ranks may only be slow. Give the check longer.")
SIGNALLED = Cause(True, "Find what stopped or killed the rank" + _AGAIN)
NO_GPU_USED = Cause(True, "Read the ranks' logs. They use no GPU, so look at the host" + _AGAIN)
CRASH = Cause(
    True, "The crash was on the host. Read the rank's stack in its log and look for an Xid" + _AGAIN
)
ALL_CRASH = Cause(
    False, "Read the ranks' stacks in their logs, and try another build of {library} or PyTorch" + _AGAIN
)
SHARED_ERROR = Cause(
    True, "Several GPUs seldom break alike: check the driver, the library and its settings first" + _AGAIN
)
ALL_HANG = Cause(
    True, "No GPU stands out: check PCIe ACS, the IOMMU, Fabric Manager and NCCL's settings first" + _AGAIN
)

# The first match wins. An error that matches none counts against the GPU of a rank that alone has it.
_SIGNATURES = {
    r"uncorrectable|CUDA_ERROR_(CONTAINED|HARDWARE_)": Cause(True),
    r"SYSTEM_NOT_READY|system not yet initialized": Cause(
        True, "Start Fabric Manager and let the GPUs register" + _AGAIN
    ),
    r"MNNVL .{0,80} is available but not": Cause(
        True, "Check nvidia-imex-ctl -N and /dev/nvidia-caps-imex-channels" + _AGAIN
    ),
    r"out.?of.?memory|MemoryError|can(no|')t allocate memory|bad_alloc|BLAS_STATUS_ALLOC_FAILED": OUT_OF_MEMORY,
    r"driver version is insufficient|Insufficient driver|driver on your system is too old|DRIVER_MISMATCH"
    r"|unsupported display driver|stub.library|COMPAT_NOT_SUPPORTED|forward compatibility|no kernel image"
    r"|named symbol not found|invalid device function|unsupported toolchain|Found no NVIDIA driver"
    r"|Driver/library version mismatch|not supported in the installed CUDA driver|PTX JIT"
    r"|BLAS_STATUS_(NOT_INITIALIZED|ARCH_MISMATCH|NOT_SUPPORTED)": Cause(
        False, "Use a build of {library} or PyTorch that suits this driver and GPU" + _AGAIN
    ),
    r"DEVICE_UNAVAILABLE|busy or unavailable|NOT_PERMITTED|operation not permitted|CUDA_ERROR_MPS_": Cause(
        False, "Check the GPUs' compute mode and this user's access to them" + _AGAIN
    ),
    r"/dev/shm|No space left on device|Too many open files|no socket interface|can't start new thread": Cause(
        False, "Check /dev/shm, the loopback interface and the agent's limits" + _AGAIN
    ),
    r"nvls\.cc|NVLink SHARP": Cause(True, "Reset all GPUs, as Fabric Manager needs after a restart" + _AGAIN),
    r"launch.(fail|time)|illegal.(address|instruction|memory)|peer GPU memory over nvlink": Cause(True),
    r"CUDA_ERROR_(OPERATING_SYSTEM|NOT_SUPPORTED)|OS call failed|(operation|peer access is) not supported": Cause(
        False, "Check what this container, virtual machine or sandbox lets CUDA do" + _AGAIN
    ),
    r"Failed to initialize any NET plugin|network \w+ not found|gave invalid (usage|argument)|ncclInvalid"
    r"|BLAS_STATUS_INVALID_VALUE"
    r"|^(Attribute|Import|ModuleNotFound|Name|NotImplemented|Type|Value)Error": Cause(
        False, "Check {setup}" + _AGAIN
    ),
}
_ECHO = re.compile(
    r"remote process exited|ncclRemoteError|(closed|reset) by (remote )?peer|Connection (closed|refused)"
    r"|Broken pipe|timed out|timeout"
    # NCCL calls it an internal or a system error when a peer's proxy thread is gone.
    r"|Socket recv failed while polling|ncclProxy\w{1,64} call to|Software caused connection abort",
    re.IGNORECASE,
)


def cause_of(text: str) -> Cause | None:
    return next((cause for sign, cause in _SIGNATURES.items() if re.search(sign, text, re.IGNORECASE)), None)


def is_echo(text: str) -> bool:
    """Whether this is what a healthy rank says when a peer has died or never came."""
    cause = cause_of(text)
    return bool(_ECHO.search(text)) and not (cause and cause.unfit)
