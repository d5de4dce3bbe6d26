"""The hooks against a real agent. tests/lab has them under real Slurm; here `scontrol` only keeps notes."""

import asyncio
import shutil
import subprocess

import pytest

from agent.drain import fallback
from agent.state.entries import Query
from agent.state.store import Store
from tests.node import HEALTHCTL, REPOSITORY, eventually
from tests.plugins import Puppet
from tests.share import Share

SCONTROL = """#!/bin/sh
printf '%s|' "$@" >>"${0%/*}/calls"; echo >>"${0%/*}/calls"
case $* in *show*) cat "${0%/*}/shown" ;; esac
"""


def run_hook(node, name="prolog", shown="   State=IDLE\n", program=HEALTHCTL, sinfo="#!/bin/sh\n", **env):
    node.write("bin/scontrol", SCONTROL).chmod(0o755)
    node.write("bin/sinfo", sinfo).chmod(0o755)
    node.write("bin/shown", shown)
    node.write("bin/calls", "")
    env |= {"HEALTHCTL_SOCKET": node.socket, "HEALTHCTL_CONFIG": node.config, "HEALTHCTL_BIN": program}
    env |= {"PATH": node.root / "bin", "SLURMD_NODENAME": "n1", "SLURM_JOB_ID": "7"}
    env["PYTHONPATH"] = node.env.get("PYTHONPATH", "")  # where the puppets are
    done = subprocess.run([REPOSITORY / f"config/slurm/{name}.sh"], env=env, capture_output=True, timeout=60)
    return done.returncode


def hook(node, *arguments, **options):
    """The exit code, and the reason that the node was drained with."""
    code, calls = run_hook(node, *arguments, **options), (node.root / "bin/calls").read_text()
    assert code or not calls, "a healthy node calls no Slurm command"
    return code, calls.partition("update|NodeName=n1|State=DRAIN|Reason=")[2].rstrip("|\n")


@pytest.mark.slow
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


@pytest.mark.slow
def test_a_requeued_job_that_the_fallback_admitted_is_not_finished_for_the_next_agent(node):
    node.serve().request("/v1/epilog?job=7", "POST")
    node.stop()
    assert "7" in Store(str(node.state_dir)).get("jobs")[1]
    assert hook(node) == (0, "")
    node.serve().stop()
    assert Store(str(node.state_dir)).get("jobs")[1] == {}


@pytest.mark.parametrize(
    ("only_on", "applies"),
    [
        ('"other[01-72]"', False),
        ('"n[01-72],n1x"', False),
        ('"n[2-9,10]"', False),
        ('"login*, N[0,1-3]"', True),
        ('["other", "?1"]', True),
        ('[\n  "other[1-2]", # not n1\n  "*[1]",\n]', True),
        ('[\n  "other[1-2]", # not n1\n]', False),
    ],
)
def test_the_shell_reads_only_the_files_for_this_node(node, only_on, applies):
    node.write("etc/conf.d/canary.toml", f"only_on = {only_on}\n[agent]\nenforce = false")
    assert hook(node, program="/no/healthctl")[0] == (0 if applies else 1)


@pytest.mark.parametrize(("reason", "code"), [("hc: AGENT_DOWN: neither", 0), ("fan 3", 1)])
def test_the_shells_second_count_lifts_only_its_own_drain(node, reason, code):
    rows = [f"peer{n} main drained|{n}|hc: AGENT_DOWN" for n in (1, 2, 3)] + [f"n1 main draining|9|{reason}"]
    listing = node.write("listing", "\n".join(rows))
    node.write("bin/sleep", "#!/bin/sh\n").chmod(0o755)
    sinfo = f'#!/bin/sh\ngrep -q DRAIN "${{0%/*}}/calls" && cat {listing}\n'
    assert run_hook(node, sinfo=sinfo, program="/no/healthctl") == code
    assert ("UNDRAIN" in (node.root / "bin/calls").read_text()) == (code == 0)
    assert len(fallback.read_notes(str(node.state_dir))) == code, "a job that started was not denied"


def denials_in_history(node):
    return [
        entry for entry in asyncio.run(Store(str(node.state_dir)).history(Query())) if entry.status == "deny"
    ]


@pytest.mark.slow
def test_a_fault_that_the_fallback_saw_binds_the_shell_and_is_recorded_once(node):
    puppet = Puppet(node, "p")
    node.configure(puppet.table + f'[slurm]\nmanage = true\nnode = "n1"\nbin_dir = "{node.root}/bin"')
    puppet.do("fail")
    assert "PUPPET[BAD]" in hook(node)[1]
    marked = (node.state_dir / "unfit").exists()
    node.serve()
    eventually(lambda: not fallback.read_notes(str(node.state_dir)))
    node.stop()
    assert (marked, len(denials_in_history(node))) == (True, 1)


@pytest.mark.slow
def test_a_running_agent_learns_of_a_prolog_that_did_not_reach_it(node):
    node.serve()
    node.write("state/fallback/shell-7.json", '{"at": 1, "job": "7"}')
    hook(node, "epilog")
    eventually(lambda: denials_in_history(node), 5)


@pytest.mark.slow
def test_a_clear_with_no_agent_is_not_undone_by_the_fallbacks_note(node):
    puppet = Puppet(node, "p")
    node.configure(puppet.table)
    node.serve().stop()
    puppet.do("latch once")
    assert "PUPPET[LATCHED]" in hook(node)[1]
    assert node.healthctl("clear", "p", "--why", "mended").returncode == 0
    assert hook(node) == (0, "")


def test_the_fallback_does_not_replace_a_standing_that_it_cannot_read(node):
    async def spoil():
        store = Store(str(node.state_dir), writable=True)
        store.put("slurm/standing", {"owes_validate": ["in another shape"]})
        await store.flush()

    asyncio.run(spoil())
    first = hook(node)
    assert "STATE_UNREADABLE" in first[1]
    assert hook(node) == first
