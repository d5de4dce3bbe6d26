"""The hooks against a real agent. tests/lab has them under real Slurm; here `scontrol` only keeps notes."""

import shutil
import subprocess

import pytest

from agent.state.store import Store
from tests.node import HEALTHCTL, REPOSITORY
from tests.plugins import Puppet
from tests.share import Share

SCONTROL = """#!/bin/sh
printf '%s|' "$@" >>"${0%/*}/calls"; echo >>"${0%/*}/calls"
case $* in *show*) cat "${0%/*}/shown" ;; esac
"""


def hook(node, name="prolog", shown="   State=IDLE\n", program=HEALTHCTL, **env):
    """The exit code, and the reason that the node was drained with."""
    node.write("bin/scontrol", SCONTROL).chmod(0o755)
    node.write("bin/sinfo", "#!/bin/sh\n").chmod(0o755)
    node.write("bin/shown", shown)
    calls = node.write("bin/calls", "")
    env |= {"HEALTHCTL_SOCKET": node.socket, "HEALTHCTL_CONFIG": node.config, "HEALTHCTL_BIN": program}
    env |= {"PATH": node.root / "bin", "SLURMD_NODENAME": "n1", "SLURM_JOB_ID": "7"}
    done = subprocess.run([REPOSITORY / f"config/slurm/{name}.sh"], env=env, capture_output=True, timeout=60)
    assert done.returncode or not calls.read_text(), "a healthy node calls no Slurm command"
    return done.returncode, calls.read_text().partition("update|NodeName=n1|State=DRAIN|Reason=")[2].rstrip(
        "|\n"
    )


def test_a_denial_drains_with_a_tame_reason_and_a_healthy_node_starts_no_python(node):
    puppet = Puppet(node, "p")
    node.configure(puppet.table)
    node.serve()
    assert hook(node, program=shutil.which("false")) == (0, "")
    puppet.do("fail", 'é"|$(reboot)' + "x" * 300)
    node.check("p")
    code, reason = hook(node)
    assert (code, reason) == (1, ("hc: PUPPET[BAD]: ??'?$(reboot)" + "x" * 300)[:200])
    assert hook(node, shown="   State=IDLE+DRAIN\n   Reason=hc: older [root@1]\n") == (1, reason)
    for shown in [
        "   State=IDLE+DRAIN\n   Reason=fan [root@1]\n",
        "   State=IDLE+REBOOT_REQUESTED\n",
        "error",
    ]:
        assert hook(node, shown=shown) == (1, "")

    assert hook(node, shown="   State=IDLE\n   Reason=fan, which Slurm kept after a return\n") == (1, reason)

    puppet.do("pass")
    assert hook(node, "epilog") == (0, "")
    assert node.gate() == "ADMIT", "no result from before the epilog counts"


def test_with_no_agent_the_node_is_still_judged(node):
    share = Share(node)
    node.configure(share.table)
    assert hook(node) == hook(node, "epilog") == (0, "")
    share.unmount()
    assert hook(node)[1].startswith("hc: VAST_NOT_READY[NOT_MOUNTED]: ")


def test_a_fallback_that_hangs_is_given_up_on(node):
    sleeper = node.write("sleeper", "#!/bin/sh\nexec sleep 600\n")
    sleeper.chmod(0o755)
    code, reason = hook(node, program=sleeper, HEALTHCTL_TIMEOUT="0.5")
    assert (code, reason.startswith("hc: AGENT_DOWN: ")) == (1, True)


@pytest.mark.parametrize(
    ("main", "extra", "code"),
    [
        ("[agent]\nenforce = false", "", 0),
        ("\ufeff[agent] # ours\r\n  enforce=false # for now\r\n", "", 0),
        ("agent.enforce = false", "", 0),
        ("[agent]\nenforce = false", "[agent]\nenforce = true", 1),
        ("[agent]\n# enforce = false\n[checks.vast]\nenforce = false", "", 1),
    ],
)
def test_with_nothing_left_but_the_shell_an_observing_node_still_drains_nothing(node, main, extra, code):
    node.write(node.config, main)
    extra += f'\n[paths]\nstate_dir = "{node.state_dir}"'
    node.write("etc/conf.d/site.toml", extra)
    assert hook(node, program="/no/healthctl")[0] == code


def test_escapes_in_a_finding_stay_text_in_slurmds_log(node):
    program = node.write("denier", "#!/bin/sh\nprintf '%s\\n' 'DENY X[A]: \\033[2J and \\n'\n")
    program.chmod(0o755)
    node.write("bin/scontrol", "#!/bin/sh\n").chmod(0o755)
    env = {"PATH": node.root / "bin", "HEALTHCTL_BIN": program, "HEALTHCTL_SOCKET": node.socket}
    done = subprocess.run([REPOSITORY / "config/slurm/prolog.sh"], env=env, capture_output=True, timeout=60)
    assert done.stderr == b"hc: X[A]: \\033[2J and \\n\n"


def test_a_requeued_job_that_the_fallback_admitted_is_not_finished_for_the_next_agent(node):
    node.serve().request("/v1/epilog?job=7", "POST")
    node.stop()
    assert "7" in Store(str(node.state_dir)).get("jobs")[1]
    assert hook(node) == (0, "")
    node.serve().stop()
    assert Store(str(node.state_dir)).get("jobs")[1] == {}
