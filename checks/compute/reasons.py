"""The ways in which the compute check fails."""

from checks import Code

CODE = Code("COMPUTE_FAILED")
_RESET = "Read the ranks' logs and look for an Xid. Reset the GPU, then run healthctl check compute."
_REPLACE = (
    "Run no job here: results may be silently wrong. "
    "Replace the GPU, then run healthctl clear compute --why TEXT."
)

HARNESS = CODE.reason(
    "HARNESS",
    "The ranks could not be started or watched, so the GPUs' health is unknown.",
    action="Correct the interpreter or installation that the detail names, then run the check again.",
    status="error",
    scope="agent",
)
IMPORT = CODE.reason(
    "IMPORT",
    "The driver, cuBLAS or PyTorch could not be loaded, so the GPUs' health is unknown.",
    action="Install what the detail names, or point cublas_library or python at it.",
    status="error",
    scope="agent",
)
DEVICE = CODE.reason(
    "DEVICE", "A GPU is missing, or a rank could not open it.", action=_RESET, repair="reset"
)
LOAD = CODE.reason(
    "LOAD", "A rank failed or hung while it multiplied or copied.", action=_RESET, repair="reset"
)
TEARDOWN = CODE.reason(
    "TEARDOWN",
    "A rank finished its work, but could not release its GPU and exit.",
    action=_RESET,
    repair="reset",
)
WRONG_ANSWER = CODE.reason(
    "WRONG_ANSWER",
    "A product of small integers differed from its exact result. It is an error if all GPUs are wrong alike.",
    action=_REPLACE,
    repair="replace",
)
DISAGREES = CODE.reason(
    "DISAGREES",
    "A GPU's product of full-precision data differed from that of like GPUs, or from its own earlier one.",
    action=_REPLACE,
    repair="replace",
)
SLOW = CODE.reason(
    "SLOW",
    "A GPU is 7% under the median of like GPUs. It fails at 15% in two runs, or under a floor.",
    action="Check the GPU's cooling, power limit and PCIe link, then run healthctl check compute.",
    status="warn",
)

BY_STAGE = {
    "import": IMPORT,
    "device": DEVICE,
    "setup": LOAD,
    "load": LOAD,
    "bandwidth": LOAD,
    "teardown": TEARDOWN,
    "exit": TEARDOWN,
}
