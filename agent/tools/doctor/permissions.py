"""Who can change what root runs, who can read the secrets, and whether it all outlives a dead share."""

import glob
import os
import shutil
import stat
import sys
from collections.abc import Iterator

import agent
from agent.tools.doctor.notes import Look, Note, fault
from agent.tools.doctor.site import Site
from agent.tools.install.layout import ENVIRONMENT_FILE, HOOK_FOLDER, UNIT_FOLDER, UNITS
from checks import Skip, Summary
from checks.readers.mounts import mount_holding, read_table
from checks.readers.permissions import writable_by_others

WRITABLE = fault(
    "WRITABLE",
    "Someone other than root can change a program, hook, unit or folder that root trusts.",
    "Give it to root, and take write permission from everyone else.",
)
SOCKET_OPEN = fault(
    "SOCKET_OPEN",
    "Users other than root can use the agent's socket, and so clear faults.",
    "Set SocketMode=0600 in healthctl.socket, and restart that.",
)
SECRET_READABLE = fault(
    "SECRET_READABLE",
    "Any user can read the token or the TLS key.",
    "Run chmod o-r on it, and replace the secret.",
    "warn",
)
STATE_READ_ONLY = fault(
    "STATE_READ_ONLY", "The state folder cannot be written.", "Make it writable, or change paths.state_dir."
)
ON_A_SHARE = fault(
    "ON_A_SHARE",
    "The program, a hook, the config or the state is on a share, and would hang with it.",
    "Move it to a local disk.",
    "warn",
)
NO_EXECUTABLE = fault(
    "NO_EXECUTABLE",
    "The healthctl that the hooks would run is missing or not executable.",
    f"Correct HEALTHCTL_BIN in {ENVIRONMENT_FILE}.",
)
NO_CURL = fault(
    "NO_CURL", "Without curl each prolog starts Python, and the epilog does nothing.", "Install curl.", "warn"
)

_SHARES = ("nfs", "lustre", "gpfs", "beegfs", "ceph", "cifs", "smb", "wekafs", "fuse.")


def examine(site: Site, look: Look) -> Iterator[Note]:
    hook_executable = site.environment.get("HEALTHCTL_BIN", "")
    code = [site.executable, sys.executable, os.path.dirname(agent.__file__)]
    state = [site.paths.state_dir, os.path.dirname(site.socket)]
    for path in [*code, *state, *(name for name, _ in site.documents or ())]:
        yield from on_a_share(path)
    look(HOOK_FOLDER)
    installed = [ENVIRONMENT_FILE, *glob.glob(f"{HOOK_FOLDER}/*.sh"), *(f"{UNIT_FOLDER}/{u}" for u in UNITS)]
    for path in [*code, hook_executable, *installed, *state]:
        look(path)
        if os.path.exists(path) and (how := writable_by_others(path)):
            yield WRITABLE(path, f"others can change {path}, which root trusts: {how}")
    if hook_executable.startswith("/") and not os.access(hook_executable, os.X_OK):
        yield NO_EXECUTABLE(hook_executable, f"the hooks would run {hook_executable}, which is no program")
    look(site.paths.state_dir)
    if os.path.exists(site.paths.state_dir) and not os.access(site.paths.state_dir, os.W_OK):
        yield STATE_READ_ONLY(site.paths.state_dir, f"{site.paths.state_dir} cannot be written")
    look(site.socket)
    if (mode := _mode(site.socket)) & 0o022:
        yield SOCKET_OPEN(site.socket, f"{site.socket} has mode {mode:o}, so others can clear faults")
    for secret in filter(None, [site.agent.token_file, site.agent.tls_key_file]):
        look(secret)
        if _mode(secret) & stat.S_IROTH:
            yield SECRET_READABLE(secret, f"any job can read {secret}")
    look("the search for curl")
    if not shutil.which("curl", path="/usr/local/bin:/usr/bin:/bin"):
        yield NO_CURL("curl", "without curl each prolog starts Python, and the epilog does nothing")
    if os.geteuid() == 0:
        yield Summary("only root can change the program, its hooks and its state")
    else:
        yield Skip("run as root to see who else can change the program, its hooks and its state")


def on_a_share(path: str) -> Iterator[Note]:
    """Going by the mount table alone."""
    mount = mount_holding(read_table("/proc"), path)
    # On a diskless node everything is on the root's server, and there is nowhere to move it.
    if mount and mount.point != "/" and mount.fstype.startswith(_SHARES):
        yield ON_A_SHARE(path, f"{path} is on {mount.point} ({mount.fstype}), and would hang with it")


def _mode(path: str) -> int:
    try:
        return stat.S_IMODE(os.stat(path).st_mode)
    except OSError:
        return 0
