"""What a diagnostic can find."""

from checks import Code

CODE = Code("DCGM_FAILED")
TEST_FAILED = CODE.reason(
    "TEST_FAILED",
    "A DCGM test failed.",
    action="Follow DCGM's advice in the detail. If it recurs after a power-cycle, call the vendor.",
)
NEEDS_RESET = CODE.reason(
    "NEEDS_RESET",
    "DCGM found a hardware state that a GPU reset clears, such as a pending row remap.",
    action="Reset the GPU or reboot, then run healthctl check dcgm again.",
    repair="reset",
)
DEPLOYMENT = CODE.reason(
    "DEPLOYMENT",
    "DCGM found the node's software or settings unfit. That blames no hardware.",
    action="Correct what the detail names, then run healthctl check dcgm again.",
)
REQUIRED_TEST = CODE.reason(
    "REQUIRED_TEST",
    "A test that must pass (at level 4: EUD and NVBandwidth) is missing, was skipped or did not pass.",
    action="Install DCGM 4 with its proprietary plugins and the EUD package for this driver, or set require_tests.",
)
WARNING = CODE.reason(
    "WARNING",
    "DCGM warned, or failed a test only for something that leaves the GPU usable.",
    action="Read DCGM's text in the detail.",
    status="warn",
)
SLOW_GPU = CODE.reason(
    "SLOW_GPU",
    "A GPU computed more than slow_gpu_percent below the mean of the node's GPUs.",
    action="Compare its power limit, clocks and temperature with the others' in nvidia-smi -q.",
    status="warn",
)
TEST_BROKE = CODE.reason(
    "TEST_BROKE",
    "A DCGM test could not be carried out, which says nothing about the GPU.",
    action="Correct what the detail names; nv-hostengine's log has more. Then run healthctl check dcgm again.",
    status="error",
    scope="agent",
)
GPUS_UNTESTED = CODE.reason(
    "GPUS_UNTESTED",
    "DCGM tested fewer GPUs than the PCI bus shows.",
    action="Run healthctl check gpu and dcgmi discovery -l. Restart nv-hostengine if only it lacks a GPU.",
    status="error",
)
