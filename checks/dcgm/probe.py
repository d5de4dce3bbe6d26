"""Running `dcgmi diag` so that the diagnostic ends whenever we do."""

import math
import os
import re
import signal
import time

from msgspec import Struct

from checks import MISCONFIGURED, NO_RESULT, Context, Outcome, ProbeError, Step
from checks.contract.subjects import pci_address
from checks.dcgm.settings import Settings
from checks.readers.pci import nvidia_gpus

_PR_SET_PDEATHSIG = 1
_ABORT_SECONDS = 60  # dcgmi itself waits 25 s for a diagnostic to stop
_BAD_PARAMETER = "Invalid Parameter String"  # NvidiaValidationSuite.cpp
_LISTED = re.compile(r"^\| (\d+) +\| Name:.*\n\| +\| PCI Bus ID: (\S+)", re.MULTILINE)  # dcgmi/Query.cpp
_OUTPUT_BYTES = 4 << 20


class Said(Struct, frozen=True):
    exit_code: int
    stdout: str
    stderr: str = ""


class Observation(Struct, frozen=True):
    outcome: Outcome[Said]
    gpus_on_bus: int = 0
    kept: str = ""
    comparison_refused: bool = False


async def probe(context: Context, settings: Settings) -> Observation:
    async def diagnose(*parameters: str) -> Outcome[Said]:
        argv = ["dcgmi", "diag", "--run", str(settings.level), "--json"]
        argv += ["-i", ",".join(chosen)] if chosen else []  # DCGM 3 and 4 differ in this flag's long name
        if joined := ";".join(filter(None, parameters)):
            argv += ["--parameters", joined]
        return await context.call(run_dcgmi, (argv, context.remaining()))

    chosen = await _gpus_in_use(context, settings) if settings.ignore_gpus else []
    context.progress(f"level {settings.level}")
    outcome = await diagnose(*settings.parameters, settings.comparison)
    said = outcome.value
    # Before 3.3.5, or without that test's plugin, DCGM refuses the parameter and runs nothing.
    if refused := bool(settings.comparison and said and _BAD_PARAMETER in said.stdout + said.stderr):
        outcome = await diagnose(*settings.parameters)
    kept = ""
    if said := outcome.value:
        kept = await context.keep("dcgmi-diag.txt", (said.stdout + said.stderr).encode())
    in_use = set(nvidia_gpus(context.paths.sysfs)) - set(settings.ignore_gpus)
    return Observation(outcome, len(in_use), kept, refused)


async def _gpus_in_use(context: Context, settings: Settings) -> list[str]:
    """DCGM's own numbers for the GPUs that the node does not ignore."""
    listing = (await context.call(run_dcgmi, (["dcgmi", "discovery", "-l"], context.remaining()))).result(
        "dcgmi"
    )
    listed = _LISTED.findall(listing.stdout)
    if chosen := [number for number, address in listed if pci_address(address) not in settings.ignore_gpus]:
        return chosen
    said = " ".join((listing.stdout + listing.stderr).split())[:200]
    why = "every GPU that DCGM lists is ignored" if listed else f"dcgmi discovery lists no GPU: {said}"
    raise ProbeError(NO_RESULT("dcgmi", why))


def run_dcgmi(step: Step, given: tuple[list[str], float]) -> Said:
    """The tests run in nv-hostengine, and go on if dcgmi is killed; on SIGTERM dcgmi stops them.

    So dcgmi stays out of our process group, and the kernel sends it SIGTERM when we die. It stays in our
    session and inherits the leases, which makes a prolog wait for the GPUs to be free.
    """
    import ctypes
    import subprocess

    argv, seconds = given
    prctl, parent = ctypes.CDLL(None).prctl, os.getpid()

    def tie_to_us() -> None:
        os.setpgid(0, 0)
        prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGTERM))
        signal.alarm(math.ceil(seconds) + _ABORT_SECONDS)  # for one that does not react
        if os.getppid() != parent:
            os._exit(1)

    # Not pipes: with us gone, a write would kill dcgmi before it has stopped the tests.
    stdout, stderr = os.memfd_create("stdout"), os.memfd_create("stderr")
    step(" ".join(argv[:2]))
    try:
        process = subprocess.Popen(argv, stdout=stdout, stderr=stderr, close_fds=False, preexec_fn=tie_to_us)
    except OSError as error:
        raise ProbeError(MISCONFIGURED("", f"cannot run dcgmi: {error.strerror}; install DCGM")) from None
    while (exit_code := process.poll()) is None:
        if os.fstat(stdout).st_size + os.fstat(stderr).st_size > _OUTPUT_BYTES:
            raise RuntimeError("dcgmi flooded its output")
        time.sleep(0.1)
    return Said(
        exit_code, *(os.pread(f, _OUTPUT_BYTES, 0).decode(errors="replace") for f in (stdout, stderr))
    )
