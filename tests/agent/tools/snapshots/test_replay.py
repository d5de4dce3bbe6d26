import contextlib
import gzip
import json
import stat
import tempfile
import types

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent import cli
from agent.errors import UsageError
from agent.tools.snapshots import file
from checks.catalog import built_in_types
from checks.contract.findings import STALE
from checks.contract.judging import plain
from tests.node import REPOSITORY, Node, markers
from tests.standins.benchmarks import Tool
from tests.standins.cuda import install_cuda
from tests.standins.dcgm import ISOLATE, Dcgm, outcome
from tests.standins.nvme import devices_key
from tests.standins.tray import install_tray

EXAMPLES = REPOSITORY / "examples/snapshots"
FAILING, HEALTHY, WORN = (EXAMPLES / f"gb300-{name}.json" for name in ("failing", "healthy", "worn-drive"))


def spoil_every_check(tray):
    """Give each check something to find. A type that is not named here runs with its defaults."""
    node = tray.node
    tray.break_memory(2)
    tray.gpus.set(0, recovery_action=1)
    tray.gpus.set(3, power_limit_milliwatts=500_000)
    tray.gpus.set(1, links="1" * 17 + "0")
    tray.imex.stop()
    tray.drives[0].set(critical_warning=1, data_units_read=1 << 100)
    tray.drives[1].plan(result=7)
    tray.ports[0].down()
    Dcgm(node, gpus=4, memory={1: outcome("Fail", "bad memory", ISOLATE)})
    Tool(node, "fio")
    cuda = install_cuda(node, tray.gpus).install_cublas()
    cuda.corrupt(1, "spoil_output")
    cuda.miscalculate(1, "wrong_fp32")
    node.log_kernel(
        "EXT4-fs error (device sda1): ext4_lookup:1855: inode #2: comm ls: deleted inode referenced"
    )
    settings = {
        "all_reduce": "message_mib = 1\nranks = 2",
        "command": 'command = ["/bin/sh", "-c", "echo CRITICAL: too hot; exit 2"]',
        "compute": "seconds = 0.01\nmatrix_size = 32\nranks = 2",
        "disk": f'paths = ["{node.root}"]\nmin_free_gib = 1e9',
        "host": "expected_cpus = 288",
        "nvme_fio": f"{devices_key(tray.drives[1:2])}\nmin_read_mb_per_second = 7000",
        "nvme_selftest": f"{devices_key(tray.drives[1:2])}\npoll_seconds = 0.01",
        "rdma": "expected_count = 4",
        "storage_bench": f'data_dir = "{tray.share.path}"\ntool = "fio"\nthreads = 1\nfile_mib = 4\n'
        f'min_read_mb_per_second = 7000\nmount.path = "{tray.share.path}"',
        "vast": f'path = "{tray.share.path}"\nmin_free_gib = 1e9',
    }
    node.configure("".join(f"[checks.{name}]\n{settings.get(name, '')}\n" for name in built_in_types()))


@pytest.fixture
def replay(capsys, monkeypatch):
    """`healthctl check --replay` in this process, on a machine with no config."""
    monkeypatch.delenv("HEALTHCTL_CONFIG", raising=False)

    def run(*files, config=None, flags=("--json",)):
        with tempfile.NamedTemporaryFile("w", suffix=".toml", dir=folder) as written:
            print(config, file=written, flush=True)
            named = [] if config is None else ["--config", written.name]
            code = cli.run(["check", *flags, *named, "--replay", *map(str, files)])
        out, err = capsys.readouterr()
        snapshots = json.loads(out)["snapshots"] if "--json" in flags else []
        return types.SimpleNamespace(code=code, out=out, err=err, snapshots=snapshots)

    with tempfile.TemporaryDirectory() as folder:
        yield run


def by_name(report):
    return {check["name"]: check for check in report["checks"]}


def changes(replayed):
    return [(c["check"], c["finding"]["reason"], c["was"], c["now"]) for c in replayed["changes"]]


def edited(source, folder, change):
    content = json.loads(source.read_text())
    del content["sha256"]
    change(content)
    (folder / "edited.json").write_text(file.dump(content))
    return folder / "edited.json"


def test_for_every_check_a_replay_gives_the_findings_of_the_live_run(tmp_path, replay):
    with tempfile.TemporaryDirectory(prefix="hc-") as root, contextlib.closing(Node(root)) as node:
        spoil_every_check(install_tray(node))
        node.serve()
        live = by_name(json.loads(node.healthctl("check", "--json", *built_in_types()).stdout))
        assert node.request("/v1/snapshot", "POST", tcp=True)[0] == 405
        assert node.request("/v1/snapshot", tcp=True)[0] == 405
        taken = node.healthctl("snapshot", "-o", tmp_path, "--note", "ticket 12")
        denial = node.gate()
    # The node is gone, with its hardware, state and config.
    (path,) = tmp_path.iterdir()
    assert (taken.stdout.strip(), stat.S_IMODE(path.stat().st_mode)) == (str(path), 0o600)
    content = json.loads(path.read_text())
    assert (content["note"], content["versions"]["nvidia_driver"]) == ("ticket 12", "580.65.06")
    assert any("HBM_REMAP[FAILED]" in event["text"] for event in content["history"])
    assert content["config"]["checks"]["host"] == {"expected_cpus": 288}
    recorded = {check["result"]["name"]: check for check in content["checks"]}

    def forget_the_findings(content):
        for check in content["checks"]:
            check["result"] |= {"findings": [], "status": "pass", "summary": ""}

    done = replay(path, edited(path, tmp_path, forget_the_findings))
    whole, blanked = done.snapshots
    for name in built_in_types():
        assert recorded[name]["case"], f"{name} made no observation: {live[name]['findings']}"
        assert markers(by_name(blanked)[name]) == markers(live[name])
        assert by_name(blanked)[name] == recorded[name]["result"]
    assert [name for name, check in live.items() if check["status"] not in ("warn", "fail")] == [], (
        "give it something to find"
    )
    assert (done.code, whole["verdict"], whole["changes"], denial[:4]) == (2, "deny", [], "DENY")


def test_a_snapshot_needs_no_agent_and_neither_it_nor_a_replay_leaves_a_trace(node):
    tray = install_tray(node)
    tray.gpus.set(3, remap_pending=1)
    node.configure("[checks.hbm]")
    taken = node.healthctl("snapshot", "-o", "-")
    assert (taken.returncode, "running the checks here" in taken.stderr) == (0, True)
    tray.gpus.heal(3)
    before = tray.gpus.clients(), sorted(node.root.rglob("*"))
    done = node.healthctl("check", "--replay", "-", stdin=taken.stdout)
    assert done.returncode == 2
    assert "gate prolog: DENY (as recorded) HBM_REMAP[PENDING]" in done.stdout
    assert (tray.gpus.clients(), sorted(node.root.rglob("*"))) == before
    assert not node.state_dir.exists()
    unwritable = node.healthctl("snapshot", "-o", node.root / "absent/file")
    assert (unwritable.returncode, "cannot write" in unwritable.stderr) == (3, True)


def test_the_examples_are_labelled_and_current(replay):
    done = replay(FAILING, HEALTHY, WORN)
    assert sorted(EXAMPLES.glob("*.json")) == [FAILING, HEALTHY, WORN]
    assert [each["verdict"] for each in done.snapshots] == ["deny", "admit", "admit"], "run make examples"
    for each in done.snapshots:
        assert each["note"].startswith("Made-up example")
        assert each["changes"] == [], "run make examples"
    told = replay(FAILING, flags=())
    assert (told.code, "Made-up example" in told.out, "FAIL hbm: HBM_REMAP[FAILED]" in told.out) == (
        2,
        True,
        True,
    )


def test_a_new_threshold_names_the_nodes_that_it_would_drain(replay):
    done = replay(FAILING, HEALTHY, WORN, flags=("nvme", "--set", "max_percentage_used=90"))
    assert "gate prolog: DENY (was ADMIT) NVME_UNHEALTHY[WEAR_LIMIT]" in done.out
    assert "new FAIL nvme: NVME_UNHEALTHY[WEAR_LIMIT]: nvme1" in done.out
    assert done.out.endswith("1 admit, 2 deny\nnewly denied: gpu002\n")


LENIENT = """[checks]
hbm.severity.FAILED = "warn"
nvlink.enforce = false
xid.enabled = false
"""


@pytest.mark.parametrize(
    ("path", "config", "verdict", "code", "changed"),
    [
        (WORN, "[checks.nvme]\nwarn_percentage_used = 90", "admit", 1, [("nvme", "WORN", None, "warn")]),
        (WORN, "[checks.gpu]\nexpected_count = 8", "deny", 2, [("gpu", "MISSING", None, "fail")]),
        (FAILING, LENIENT, "admit", 2, [("hbm", "FAILED", "fail", "warn"), ("xid", "64", "fail", None)]),
        (FAILING, "[agent]\nenforce = false", "admit", 2, []),
        (FAILING, '[gates.prolog]\nchecks = ["rdma"]', "admit", 2, []),
        (HEALTHY, "[checks.vast]\nmin_free_gib = 1e9", "deny", 2, [("vast", "NO_SPACE", None, "fail")]),
        (HEALTHY, "[checks.nvme_selftest]", "admit", 0, []),
        (HEALTHY, "", "admit", 0, []),
        # What was never observed is neither a pass nor a fault.
        (HEALTHY, "[checks.nvme_selftest]\nrequired = true", "unknown", 0, []),
        (HEALTHY, '[checks.disk]\npaths = ["/raid"]', "unknown", 3, []),
        (HEALTHY, '[checks.vast]\npath = "/data"', "unknown", 3, []),
        (HEALTHY, '[checks.scratch]\ntype = "vast"', "unknown", 3, []),
        (HEALTHY, '[gates.prolog]\nrun = ["all_reduce"]', "unknown", 0, []),
        (FAILING, '[checks.scratch]\ntype = "vast"', "deny", 2, []),
    ],
)
def test_the_gate_follows_the_given_config(replay, path, config, verdict, code, changed):
    done = replay(path, config=config)
    assert (done.snapshots[0]["verdict"], done.code, changes(done.snapshots[0])) == (verdict, code, changed)


def test_a_probe_that_gave_nothing_stays_an_error_once_its_rating_is_lifted(replay, tmp_path):
    def time_out(content):
        timeout = {"code": "CHECK_ERROR", "reason": "TIMEOUT", "subject": "", "detail": "", "action": ""}
        content["config"]["checks"]["disk"] = {"severity": {"TIMEOUT": "warn"}}
        (disk,) = (check for check in content["checks"] if check["result"]["name"] == "disk")
        disk["case"] = None
        disk["result"] |= {"status": "warn", "findings": [timeout | {"status": "warn", "scope": "agent"}]}

    path = edited(HEALTHY, tmp_path, time_out)
    assert replay(path).snapshots[0]["verdict"] == "admit"
    (strict,) = replay(path, config="").snapshots
    assert (strict["verdict"], changes(strict)) == ("deny", [("disk", "TIMEOUT", "warn", "error")])


def test_a_pass_that_was_stale_does_not_admit(replay, tmp_path):
    def outdate(content):
        stale = plain(STALE("disk", "the result of disk is 3 h old"))
        content["gates"]["prolog"] = {"verdict": "deny", "objections": [{"check": "disk", "finding": stale}]}

    (replayed,) = replay(edited(HEALTHY, tmp_path, outdate)).snapshots
    assert replayed["verdict"] == "deny"
    assert replayed["reason"].startswith("CHECK_ERROR[STALE]")


def test_a_check_that_was_turned_off_is_unknown_once_it_is_on(replay, tmp_path):
    def turn_off(content):
        content["config"]["checks"]["xid"] = {"enabled": False}
        content["checks"] = [check for check in content["checks"] if check["result"]["name"] != "xid"]

    path = edited(HEALTHY, tmp_path, turn_off)
    assert replay(path).snapshots[0]["verdict"] == "admit"
    assert replay(path, config="").snapshots[0]["verdict"] == "unknown"


@pytest.mark.parametrize(
    ("autodetect", "config", "verdict"),
    [(True, None, "admit"), (True, "", "admit"), (True, "[checks.pcie]", "unknown"), (False, "", "unknown")],
)
def test_a_check_that_is_newer_than_the_snapshot_changes_no_verdict_unless_it_is_named(
    replay, tmp_path, autodetect, config, verdict
):
    def predate(content):
        content["config"]["agent"] = {"autodetect": autodetect}
        content["checks"] = [check for check in content["checks"] if check["result"]["name"] != "pcie"]

    assert replay(edited(HEALTHY, tmp_path, predate), config=config).snapshots[0]["verdict"] == verdict


@pytest.mark.parametrize("name", ["kernel", "rdma"])
def test_what_a_probe_ignored_is_unknown_once_it_counts(replay, tmp_path, name):
    def ignore(content):
        content["config"]["checks"][name] = {"ignore": ["mlx5_9"]}
        (check,) = (check for check in content["checks"] if check["result"]["name"] == name)
        check["case"]["settings"]["ignore"] = ["mlx5_9"]

    path = edited(HEALTHY, tmp_path, ignore)
    assert replay(path).snapshots[0]["verdict"] == "admit"
    assert replay(path, config="").snapshots[0]["verdict"] == "unknown"


PLUGIN = """
from checks import BaseSettings, Check, Code, Summary

CODE = Code("FAN")
SLOW = CODE.reason("SLOW", "A fan is slow.", action="Replace it.")

class Settings(BaseSettings, frozen=True):
    min_rpm: int = 1000
    sensor: int = 1
    path: str = '/a'

async def probe(context, settings) -> int:
    return 900 * settings.sensor

def judge(case):
    yield SLOW("fan1", f"{case.observation} rpm") if case.observation < case.settings.min_rpm else Summary("fine")

CHECK = Check(description="Fans", settings=Settings, codes=(CODE,), probe=probe, judge=judge)
"""


@pytest.mark.slow
def test_a_third_partys_check_is_judged_again_where_it_is_installed(node, replay):
    node.write("site/fans.py", PLUGIN)
    node.write("site/fans-1.dist-info/METADATA", "Name: fans\nVersion: 1\n")
    node.write("site/fans-1.dist-info/entry_points.txt", "[healthctl.checks]\nfans = fans\n")
    node.env["PYTHONPATH"] = str(node.root / "site")
    node.configure('[checks.fans]\n[slurm]\nguard_codes = ["FAN[SLOW]"]')
    path = node.root / "snapshot.json"
    node.healthctl("snapshot", "--local", "-o", path)
    here = node.healthctl("check", "fans", "--set", "min_rpm=800", "--replay", path)
    assert "gate prolog: ADMIT (was DENY)\ngone FAIL fans: FAN[SLOW]: 900 rpm" in here.stdout
    for steering in ("sensor=2", "path=/b"):
        assert (
            "gate prolog: UNKNOWN"
            in node.healthctl("check", "fans", "--set", steering, "--replay", path).stdout
        )
    (elsewhere,) = replay(path).snapshots
    assert (elsewhere["verdict"], markers(elsewhere["checks"][0])) == ("deny", ["FAN[SLOW]"])
    assert "is not installed here" in elsewhere["remarks"][0]


def misshape(content):
    content["checks"][0]["case"]["observation"] = [1]


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda text: text[:5000], "damaged or cut short"),
        (
            lambda text: text.replace('"remap_failed": true', '"remap_failed": false'),
            "does not match its checksum",
        ),
        (lambda text: text.replace('"schema": 1', '"schema": 2'), "newer schema 2"),
        (lambda text: text.replace('"healthctl": "', '"healthctl": "9'), "from the newer healthctl 9"),
        (lambda text: "", "the file is empty"),
        (lambda text: '{"schema": 1, "checks": []}', "not a snapshot"),
        (lambda text: "[" * 100_000, "not a snapshot"),
        ({"checks": 3}, "damaged: Expected `array`, got `int` - at `$.checks`"),
        ({"gates": {}}, "damaged: it lacks the prolog gate"),
        ({"config": {"checks": []}}, "damaged"),
        (misshape, "the observation of disk is damaged"),
        (None, "No such file or directory"),
    ],
)
def test_a_damaged_or_newer_snapshot_is_refused_and_the_rest_are_judged(replay, tmp_path, spoil, cause):
    path = tmp_path / "edited.json"
    if spoil is misshape or isinstance(spoil, dict):
        edited(FAILING, tmp_path, spoil if spoil is misshape else lambda content: content.update(spoil))
    elif spoil:
        path.write_text(spoil(FAILING.read_text()))
    done = replay(path, HEALTHY)
    assert done.err.startswith(f"healthctl: {path}: ")
    assert cause in done.err
    assert (done.code, [each["node"] for each in done.snapshots]) == (3, ["gpu001"])


@given(st.integers(0, 60_000), st.binary(min_size=1, max_size=4))
def test_damage_anywhere_is_refused_or_harmless(at, noise):
    data = HEALTHY.read_bytes()
    with contextlib.suppress(UsageError):
        assert file.parse(data[:at] + noise + data[at + len(noise) :]) == file.parse(data)


@pytest.mark.parametrize(
    ("save", "cause"),
    [(gzip.compress, "unpack it first"), (lambda data: data.decode().encode("utf-16")[:999], "cut short")],
)
def test_a_snapshot_that_was_saved_again_is_refused_with_the_cause(replay, tmp_path, save, cause):
    (tmp_path / "saved").write_bytes(save(FAILING.read_bytes()))
    done = replay(tmp_path / "saved")
    assert (done.code, cause in done.err) == (3, True)
