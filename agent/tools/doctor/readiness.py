"""Whether the `validate` gate could run, found out without loading the node."""

import contextlib
import os
import subprocess
import sys
from collections.abc import Iterator

from agent.children import scope
from agent.tools.doctor import running
from agent.tools.doctor.notes import Look, Note, fault
from agent.tools.doctor.site import Load, Site
from agent.tools.install.layout import ENVIRONMENT_FILE
from checks import Skip, Summary
from checks.readers.pci import nvidia_gpus

CANNOT_LOAD = fault(
    "CANNOT_LOAD",
    "An all_reduce that validate runs lacks CUDA, NCCL or PyTorch in the agent's environment.",
    f"Install it, set the check's nccl_library or python, or set LD_LIBRARY_PATH in {ENVIRONMENT_FILE}.",
)
NO_SCOPE = fault(
    "NO_SCOPE",
    "systemd gives no scope, so no active check can start.",
    "See that systemd-run --scope true works for root.",
)
SHORT_BUDGET = fault(
    "SHORT_BUDGET",
    "The active checks of validate may take longer than its budget.",
    "Raise gates.validate.budget_seconds.",
    "warn",
)
CHECK_BROKEN = fault(
    "CHECK_BROKEN",
    "A check that validate covers could not run.",
    "Follow the remedy of the reason in the detail.",
    "warn",
)

_LOAD = "import ctypes, sys; ctypes.CDLL(sys.argv[1])"
# Importing PyTorch takes longer than we have.
_FIND_TORCH = "import importlib.util, sys; importlib.util.find_spec('torch') or sys.exit('no module torch')"


def examine(site: Site, look: Look) -> Iterator[Note]:
    if site.documents is None:
        yield Skip("the config is bad")
        return
    loads = [load for load in site.loads if _applies(load, site)]
    if (needed := sum(load.timeout_seconds for load in loads)) > site.validate_seconds:
        names = ", ".join(load.name for load in loads)
        yield SHORT_BUDGET(
            names, f"{names} may take {needed:g} s, but validate has {site.validate_seconds:g}"
        )
    agent = running.ask(site, look)
    env = dict(os.environ) | site.environment
    if not isinstance(agent, str):
        env = _environment_of(agent.pid) or env
        yield from _broken(agent, site)
    if env.get(scope.UNIT_VARIABLE) and os.geteuid() == 0:
        look("systemd-run")
        os.environ[scope.UNIT_VARIABLE] = env[scope.UNIT_VARIABLE]
        if problem := _fails(*scope.wrap(["true"])):
            yield NO_SCOPE("systemd-run", f"no active check can start, for want of a scope: {problem}")
    for load in loads:
        own_env = env | {name: str(value) for name, value in load.settings.get("env", {}).items()}
        for what, command in _needs(load).items():
            look(what)
            if problem := _fails(command, own_env):
                yield CANNOT_LOAD(load.name, f"{load.name} needs {what}, so validate would deny: {problem}")
    running_too = f" and {', '.join(load.name for load in loads)}" if loads else "; no active check applies"
    yield Summary(f"it can run the passive checks{running_too}")


def _applies(load: Load, site: Site) -> bool:
    return load.named or bool(nvidia_gpus(site.paths.sysfs))


def _broken(agent: running.Agent, site: Site) -> Iterator[Note]:
    """A failure is the node's affair, but a check that cannot run may be the installation's."""
    for check in agent.checks:
        if check["name"] in site.validate_covers and check["status"] == "error" and check["checked_at"]:
            first = next(finding for finding in check["findings"] if finding["status"] == "error")
            detail = f"{check['name']} could not run: {first['code']}[{first['reason']}]: {first['detail']}"
            yield CHECK_BROKEN(check["name"], detail, action=first["action"])


def _needs(load: Load) -> dict[str, list[str]]:
    """What an all_reduce would load, and a command that shows it to be there while touching no GPU."""
    if load.type != "all_reduce":
        return {}
    if load.settings["backend"] == "torch":
        return {f"PyTorch in {load.settings['python']}": [load.settings["python"], "-c", _FIND_TORCH]}
    libraries = ["libcuda.so.1", load.settings["nccl_library"] or "libnccl.so.2"]
    return {library: [sys.executable, "-ES", "-c", _LOAD, library] for library in libraries}


def _fails(command: list[str], env: dict[str, str]) -> str:
    try:
        done = subprocess.run(command, env=env, capture_output=True)
    except OSError as error:
        return f"{command[0]}: {error.strerror}"
    said = done.stderr.decode(errors="replace").strip().rpartition("\n")[2].removeprefix("OSError: ")
    return said or f"exit code {done.returncode}" if done.returncode else ""


def _environment_of(pid: int) -> dict[str, str]:
    """The agent's library path is the one that counts, not this shell's."""
    with contextlib.suppress(OSError), open(f"/proc/{pid}/environ", "rb") as file:
        # Only if it runs as we do: nobody else may choose what root loads.
        if os.fstat(file.fileno()).st_uid == os.geteuid():
            return dict(entry.split("=", 1) for entry in os.fsdecode(file.read()).split("\0") if "=" in entry)
    return {}
