import json
import os
import signal

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import structs

from agent.config.schema import SlurmTable
from agent.tools.doctor import site, slurm_settings, units
from checks import Finding
from tests.node import HEALTHCTL, REPOSITORY
from tests.standins.cuda import install_cuda
from tests.standins.nvml import install_gpus

# Excerpts of what Slurm 22.05 and systemd 252 print for a sound installation.
SLURM = """\
Configuration data as of 2026-01-05T10:00:00
ClusterName             = lab
Epilog                  = HOOKS/epilog.sh
HealthCheckInterval     = 300 sec
HealthCheckNodeState    = CYCLE,ANY
HealthCheckProgram      = HOOKS/healthcheck.sh
Prolog                  = HOOKS/prolog.sh
PrologEpilogTimeout     = 65534
PrologFlags             = Alloc,DeferBatch
RebootProgram           = (null)
ResumeTimeout           = 60 sec
SchedulerParameters     = nohold_on_prolog_fail
"""
RUNNING = "LoadState=loaded\nActiveState=active\nUnitFileState=enabled\nNeedDaemonReload=no\n"
SERVICE = f"""{RUNNING}Restart=always
WatchdogUSec=30s
CPUQuotaPerSecUSec=4s
MemoryMax=2147483648
DevicePolicy=auto
Environment=HEALTHCTL_UNIT=healthctl.service
PrivateDevices=no
ProtectSystem=no
Before=slurmd.service shutdown.target multi-user.target
"""
SOCKET = f"{RUNNING}Listen=/run/healthctl/agent.sock (Stream)\nListen=[::]:19400 (Stream)\n"


@pytest.fixture(autouse=True)
def cluster(node):
    """Copies of the hooks, and an scontrol that shows them."""
    for hook in (REPOSITORY / "config/slurm").glob("*.sh"):
        node.write(f"hooks/{hook.name}", hook.read_text()).chmod(0o755)
    node.write("hooks/other.sh", "#!/bin/sh\n").chmod(0o755)
    node.write("slurm.txt", SLURM.replace("HOOKS", f"{node.root}/hooks"))
    scontrol(node, f'[ "$2" = config ] && exec cat {node.root}/slurm.txt; echo "   State=IDLE"')
    node.env["PATH"] = f"{node.root}/bin:{node.env['PATH']}"


def scontrol(node, body):
    node.write("bin/sinfo", "#!/bin/sh\n").chmod(0o755)
    node.write("bin/scontrol", f"#!/bin/sh\n{body}\n").chmod(0o755)


def doctor(node, *arguments):
    """Each topic's status, or its findings. The units and the checkout's owner are this machine's affair."""
    report = json.loads(node.healthctl("doctor", "--json", "--timeout", "40", *arguments).stdout)
    return {
        topic["name"]: [f"{f['reason']}: {f['detail']}" for f in topic["findings"]] or topic["status"]
        for topic in report["checks"]
    }


def reasons(notes):
    return [note.reason for note in notes if isinstance(note, Finding)]


@pytest.mark.slow
def test_a_sound_installation_passes_and_each_slip_is_then_named(node):
    token = node.write("token", "secret")
    token.chmod(0o600)
    settings = f'autodetect = false\ntoken_file = "{token}"'
    node.configure("[checks.disk]", agent=settings)
    node.serve()
    found = doctor(node)
    assert [found[topic] for topic in ("config", "agent", "mounts", "validate", "slurm")] == ["pass"] * 5
    assert str(node.root) not in str(found["permissions"])

    token.chmod(0o644)
    node.socket.chmod(0o666)
    node.configure("[checks.disk]\nmin_free_gib = 1", agent=settings)
    found = doctor(node)
    assert f"SECRET_READABLE: any job can read {token}" in found["permissions"]
    assert f"SOCKET_OPEN: {node.socket} has mode 666, so others can clear faults" in found["permissions"]
    assert found["agent"] == ["NOT_RELOADED: the config on disk is not the one that the agent runs on"]


def test_a_bad_config_and_no_agent_are_faults_with_remedies(node):
    node.configure("[checks.disk]\nmin_fre_gib = 1")
    done = node.healthctl("doctor", "--timeout", "40")
    assert done.returncode == 2
    assert f"FAIL config: INSTALL[BAD_CONFIG]: {node.config}" in done.stdout
    assert f"{node.socket}: No such file or directory" in done.stdout
    assert "     -> Run systemctl start healthctl." in done.stdout
    assert "PASS slurm: " in done.stdout


@pytest.mark.slow
def test_a_frozen_agent_and_a_dead_controller_do_not_hang_it(node):
    node.serve()
    scontrol(node, "exec sleep 600")
    node.agent.send_signal(signal.SIGSTOP)
    try:
        found = doctor(node, "--timeout", "3")
    finally:
        node.agent.send_signal(signal.SIGCONT)
    assert "timed out" in found["agent"][0]
    assert "scontrol gave no answer" in found["slurm"][0]


def test_a_config_that_never_answers_is_named(node):
    node.config.unlink()
    os.mkfifo(node.config)
    with open(node.config, "r+b", buffering=0):  # a writer that writes nothing
        (complaint,) = doctor(node, "--timeout", "2")["config"]
    assert complaint.startswith(f"UNANSWERED: the config in {node.config.parent} gave no answer")


@pytest.mark.slow
def test_validate_needs_the_libraries_of_all_reduce_where_there_are_gpus(node):
    install_cuda(node, install_gpus(node))
    node.configure(agent="")
    assert doctor(node)["validate"] == "pass"
    node.configure(
        '[checks.all_reduce]\nnccl_library = "/absent/libnccl.so"\n[gates.validate]\nbudget_seconds = 60'
    )
    short, missing = doctor(node)["validate"]
    assert short == "SHORT_BUDGET: all_reduce may take 180 s, but validate has 60"
    assert missing.startswith("CANNOT_LOAD: all_reduce needs /absent/libnccl.so, so validate would deny")


@pytest.mark.parametrize(
    ("changes", "table", "expected"),
    [
        ({}, {}, []),
        ({"SchedulerParameters": "bf_continue"}, {}, ["HOLDS_JOBS"]),
        ({"SchedulerParameters": "bf_continue,NOHOLD_ON_PROLOG_FAIL"}, {}, []),
        ({"PrologFlags": "(null)"}, {}, ["LATE_PROLOG"]),
        ({"PrologFlags": "Alloc"}, {}, ["LATE_PROLOG"]),
        ({"PrologFlags": "Alloc,Contain,DeferBatch,RunInJob"}, {}, ["CONFINED_PROLOG"]),
        ({"ReturnToService": "1"}, {}, ["STRANDS_NODES"]),
        ({"ReturnToService": "0"}, {"resume_down": True}, []),
        ({"ReturnToService": "2", "SuspendTime": "INFINITE"}, {}, []),
        ({"SuspendProgram": "/sbin/off"}, {}, ["STRANDS_NODES"]),
        ({"SuspendTime": "600 sec", "SuspendExcStates": "DOWN,DRAIN"}, {}, []),
        ({"RebootProgram": "/sbin/reboot", "ResumeTimeout": "INFINITE"}, {"reboot": True}, []),
        ({"Prolog": "(null)"}, {}, ["NO_PROLOG"]),
        ({"Prolog": "HOOKS/other.sh"}, {}, ["NO_PROLOG"]),
        ({"Prolog": "HOOKS/[op]*.sh"}, {}, []),
        ({"Prolog": "(null)", "Prolog[0]": "HOOKS/other.sh", "Prolog[1]": "HOOKS/prolog.sh"}, {}, []),
        ({"Prolog": "HOOKS/absent.sh"}, {}, ["BAD_HOOK", "NO_PROLOG"]),
        ({"Epilog": "(null)"}, {}, ["NO_EPILOG"]),
        ({"PrologEpilogTimeout": "10"}, {}, ["SHORT_TIMEOUT"]),
        ({"PrologEpilogTimeout": "10", "PrologTimeout": "90"}, {}, []),
        ({"HealthCheckInterval": "0 sec"}, {}, ["NO_RETURN"]),
        ({"HealthCheckNodeState": "NONDRAINED_IDLE"}, {}, ["NO_RETURN"]),
        ({"HealthCheckProgram": "(null)"}, {"manage": True}, []),
        ({}, {"reboot": True}, ["NO_REBOOT", "SHORT_TIMEOUT"]),
        ({"RebootProgram": "/sbin/reboot", "ResumeTimeout": "900 sec"}, {"reboot": True}, []),
        ({"ClusterName": "(null)"}, {}, ["UNANSWERED"]),
    ],
)
def test_slurm_s_settings(node, changes, table, expected):
    kept = [line for line in SLURM.splitlines() if line.split()[0] not in changes]
    shown = "\n".join([*kept, *(f"{key} = {value}" for key, value in changes.items())])
    seen = structs.replace(
        site.read(lambda step: None, (str(node.config), HEALTHCTL, 8))[0],
        slurm=SlurmTable(**table),
        slurm_settings=slurm_settings.parse_config(shown.replace("HOOKS", f"{node.root}/hooks")),
    )
    assert reasons(slurm_settings.examine(seen, lambda what: None)) == expected


@pytest.mark.parametrize(
    ("budget", "line", "expected"),
    [
        (30, "", ["SHORT_TIMEOUT"]),
        (30, "HEALTHCTL_TIMEOUT=30.5", []),
        (15, "HEALTHCTL_TIMEOUT=7.5", ["SHORT_TIMEOUT"]),
        (15, 'HEALTHCTL_TIMEOUT="10" # a busy controller', ["SHORT_TIMEOUT"]),
        (15, "HEALTHCTL_TIMEOUT=30s", ["BAD_HOOK"]),
    ],
)
def test_the_prolog_must_wait_longer_than_its_gate_may_take(node, budget, line, expected):
    node.configure(f"[gates.prolog]\nbudget_seconds = {budget}")
    seen = structs.replace(
        site.read(lambda step: None, (str(node.config), HEALTHCTL, 8))[0],
        environment=site.parse_environment(line),
        slurm_settings=slurm_settings.parse_config((node.root / "slurm.txt").read_text()),
    )
    assert reasons(slurm_settings.examine(seen, lambda what: None)) == expected


@pytest.mark.parametrize(
    ("service", "socket", "expected"),
    [
        ("", "", []),
        ("LoadState=not-found", "LoadState=masked", ["NO_UNIT", "NO_UNIT"]),
        ("ActiveState=failed", "UnitFileState=disabled", ["INACTIVE", "NOT_ENABLED"]),
        ("NeedDaemonReload=yes", "", ["UNIT_CHANGED"]),
        ("PrivateDevices=yes\nProtectSystem=strict\nDeviceAllow=char-rtc r", "", ["BLINDED"] * 3),
        ("ProtectSystem=full", "", []),
        ("Environment=", "", ["BLINDED"]),
        ("Environment=\nMemoryMax=infinity\nCPUQuotaPerSecUSec=infinity", "", []),
        ("WatchdogUSec=0\nRestart=no\nBefore=\nRuntimeDirectory=healthctl", "", ["WEAKENED"] * 4),
        ("", "Listen=/var/run/healthctl/agent.sock (Stream)", ["WRONG_SOCKET"]),
    ],
)
def test_the_units_settings(service, socket, expected):
    shown = [units.parse(sound) | units.parse(edit) for sound, edit in ((SERVICE, service), (SOCKET, socket))]
    assert reasons(units.judge(*shown, ["/run/healthctl/agent.sock"])) == expected


@given(st.text(), st.from_regex(r"[\w/:=-]+", fullmatch=True))
def test_the_parsers_find_a_setting_after_any_text(noise, value):
    assert slurm_settings.parse_config(f"{noise}\nKey[1]  = {value}\n")["Key"][-1] == value
    assert units.parse(f"{noise}\nKey={value}\n")["Key"].endswith(value)
    assert site.parse_environment(f'{noise}\nKey="{value}"\n# Key=no\n')["Key"] == value
