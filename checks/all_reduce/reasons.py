"""The ways in which an all_reduce fails: one for each stage, and a few for the whole."""

from checks import Code

CODE = Code("ALL_REDUCE_FAILED")
_RESET = "Read the ranks' logs and look for an Xid. Reset the GPU, then run healthctl check all_reduce."

HARNESS = CODE.reason(
    "HARNESS",
    "The ranks could not be started or watched, so the GPUs' health is unknown.",
    action="Correct the interpreter or installation that the detail names, then run the check again.",
    status="error",
    scope="agent",
)
IMPORT = CODE.reason(
    "IMPORT",
    "The driver, NCCL or PyTorch could not be loaded, so the GPUs' health is unknown.",
    action="Install what the detail names, or point nccl_library or python at it.",
    status="error",
    scope="agent",
)
DEVICE = CODE.reason(
    "DEVICE", "A GPU is missing, or a rank could not open it.", action=_RESET, repair="reset"
)
PROCESS_GROUP = CODE.reason(
    "PROCESS_GROUP",
    "The ranks could not form a communicator.",
    action="Read the ranks' logs. Check NVLink and Fabric Manager, then run healthctl check all_reduce.",
)
TENSOR = CODE.reason(
    "TENSOR", "A rank could not fill GPU memory and read it back unchanged.", action=_RESET, repair="reset"
)
PRE_COLLECTIVE = CODE.reason(
    "PRE_COLLECTIVE", "A rank's GPU did not get ready for the collective.", action=_RESET, repair="reset"
)
COLLECTIVE = CODE.reason("COLLECTIVE", "The all_reduce failed or hung.", action=_RESET, repair="reset")
VERIFICATION = CODE.reason(
    "VERIFICATION",
    "The sum was wrong, came late, changed or could not be read.",
    action="Run no job here: results may be silently wrong. Reset the GPU; if it recurs, replace it.",
    repair="reset",
)
TEARDOWN = CODE.reason(
    "TEARDOWN", "The sum was right, but a rank could not release its GPU.", action=_RESET, repair="reset"
)
CHILD_EXIT = CODE.reason(
    "CHILD_EXIT",
    "A rank completed every stage, then did not exit cleanly.",
    action="Read the rank's log and look for an Xid, then run healthctl check all_reduce.",
)
TRANSPORT = CODE.reason(
    "TRANSPORT",
    "The sum was right, but did not travel by the configured transport, whose health is unknown.",
    action="It needs two GPUs; mnnvl also needs NCCL 2.25 and GPUs registered with a multi-node fabric.",
    status="error",
    scope="agent",
)
SLOW = CODE.reason(
    "SLOW",
    "Bus bandwidth is below 70% of the published figure. It fails when twice below min_busbw_gbps.",
    action="Look for inactive NVLinks and throttled GPUs, and compare with a healthy node.",
    status="warn",
)

BY_STAGE = {
    "import": IMPORT,
    "device": DEVICE,
    "process_group": PROCESS_GROUP,
    "tensor": TENSOR,
    "pre_collective": PRE_COLLECTIVE,
    "collective": COLLECTIVE,
    "verification": VERIFICATION,
    "teardown": TEARDOWN,
    "exit": CHILD_EXIT,
}
