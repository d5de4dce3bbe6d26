import re
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent.config import files, reading
from agent.config.show import effective
from agent.engine.configuration import build
from agent.errors import UsageError
from agent.tools.nhc import counterparts, lines, saving
from agent.tools.nhc.translation import translate
from tests.node import REPOSITORY

SITE = """\
# Our cluster
 * || export MARK_OFFLINE=1
 * || check_hw_ib 100 mlx5_9:1
 {gpu[01-16]} || check_hw_ib 400 mlx5_0:1
 {gpu[01-16]} || check_hw_ib 200 mlx5_1:1
 {gpu[01-16]} || check_gpu_count 8
 /^login[12]/ || check_ps_service -u root sshd
 /^login[12]/ || check_ps_loadavg 40
 !gpu* || check_hw_cpuinfo 2 64 128

 check_hw_swap 0 0
"""


def checks(text, host="n1", by_host=True):
    made = translate(lines.parse(text), "nhc.conf", by_host=by_host)
    written = [(name, files.parse(body)) for name, body in sorted(made.files.items())]
    config = build(reading.settle(written, host, reading.from_hardware).documents)
    return {name: table for name, table in effective(config)["checks"].items() if config.checks[name].named}


@pytest.mark.parametrize(
    ("line", "check", "key", "value"),
    [
        ("check_hw_cpuinfo 2 64 128  # two sockets", "host", "expected_cpus", 128),
        ("check_hw_physmem 1100GB 1100GB 10%", "host", "min_memory_gib", pytest.approx(1000, abs=0.002)),
        ("check_hw_physmem 4194304 8g 1024MB", "host", "min_memory_gib", 3),
        ("check_hw_eth eno1", "host", "interfaces", ["eno1"]),
        ("check_fs_mount_rw -f /a -f '/b c'", "host", "mounts", ["/a", "/b c"]),
        ('check_fs_mount /a "" xfs', "host", "mounts", [{"path": "/a", "fstype": "xfs", "writable": False}]),
        ("check_ps_service -u munge -d munged munge", "host", "units", ["munge"]),
        ("check_fs_used /tmp 90%", "disk_1", "min_free_percent", 10),
        ("check_fs_free /tmp 2GB", "disk_1", "min_free_gib", 2),
        ("check_fs_iused /tmp 98%", "disk_1", "min_free_inodes_percent", 2),
        ("check_hw_ib 400 \\\n mlx5_0:1", "rdma", "ports", ["mlx5_0:1"]),
        ("check_nv_dcgmi_diag", "dcgm", "level", 1),
        ("check_nvme_count 4", "nvme", "expected_count", 4),
    ],
)
def test_a_line_with_a_counterpart_is_translated(line, check, key, value):
    made = checks(f"* || {line}\n")
    assert (list(made), made[check][key]) == ([check], value)


@pytest.mark.parametrize(
    "line",
    [
        "check_hw_cpuinfo 2 64 $THREADS",
        "check_hw_cpuinfo 2 64 many",
        "check_hw_cpuinfo 2 64 128 || true",
        "check_hw_eth docker0",
        "check_hw_ib 400",
        "check_fs_mount_rw -r -f /a",
        "check_fs_mount_rw -f relative",
        "check_fs_used / 20GB",
        "check_ps_service -S sshd",
        "check_gpu_count 8 rocm",
        "LANG=C check_site_thing",
        "check_hw_eth 'unclosed",
    ],
)
def test_what_a_counterpart_could_not_honour_stays_with_nhc(line):
    [table] = checks(f"* || {line}").values()
    assert table["command"][:2] == ["/usr/sbin/nhc", "-e"]


def test_a_mounts_source_is_still_checked_and_a_load_waits_for_an_idle_node():
    made = checks("* || check_fs_mount_rw -s a:/b -f /c\n* || check_gpu_bw 50 300\n")
    assert (made["host"]["mounts"], made["nhc_fs_mount_rw"]["active"]) == (["/c"], False)
    assert (made["nhc_gpu_bw"]["active"], made["nhc_gpu_bw"]["interval_seconds"]) == (True, 86400)


@pytest.mark.parametrize(
    ("mask", "only_on"),
    [
        ("/./", "*"),
        ("n[13-5]?", "n[1,3-5]?"),
        ("{n[1-16],m3}", "n[01-16],m3"),
        ("/^n[0-9].*x$/", "n[0-9]*x"),
        ("/gpu/", "*gpu*"),
        *((mask, None) for mask in ("!n1", "/^(a|b)/", "/n+/", "@group@", "n[a-c]", "{n[9-1]}", "{}")),
    ],
)
def test_a_mask_becomes_a_host_list_only_where_that_means_the_same(mask, only_on):
    assert lines.hosts(mask) == only_on


def test_each_host_gets_the_lines_of_every_mask_that_it_matches():
    gpu, login = checks(SITE, "gpu07"), checks(SITE, "login2")
    ports = {(*t["ports"], t["expected_rate_gbps"]) for t in gpu.values() if t["type"] == "rdma"}
    assert ports == {("mlx5_9:1", 100), ("mlx5_0:1", 400), ("mlx5_1:1", 200)}
    assert gpu["gpu"]["expected_count"] == 8
    assert set(login) == {"rdma", "host_2_login", "nhc_ps_loadavg_2_login", "nhc_hw_cpuinfo"}
    assert set(checks(SITE, "gpu17")) == {"rdma", "nhc_hw_cpuinfo"}


def test_kept_lines_run_in_order_with_their_masks_and_variables():
    text = "* || export N=1\n!a* || N=2\n* || check_x $N # why\nb* || check_x 'b only'\n* || N=3\n"
    script = checks(text, by_host=False)["nhc_x"]["command"][2]
    # NHC evaluates the text unquoted. Its mcheck negates a glob that starts with !.
    nhc = """set -f; check_x() { echo "$1"; }; HOSTNAME=$2
    mcheck() { if [[ $2 == '!'* ]]; then [[ $1 != ${2:1} ]]; else [[ $1 == $2 ]]; fi; }; eval $1"""
    for host, said in (("a1", "1\n"), ("b1", "2\nb only\n")):
        assert subprocess.check_output(["bash", "-c", nhc, "nhc", script, host], text=True) == said


WORDS = [
    *counterparts._BY_NAME,
    "check_x",
    "A=1",
    "0",
    "8",
    "5%",
    "-f",
    "/",
    "'",
    "#",
    "\\",
    "$(x)",
    "\x7f",
    "é",
]


@given(
    st.lists(
        st.tuples(
            st.sampled_from(["*", "a*", "{a[1-2]}", "!b", "/+/"]),
            st.lists(st.sampled_from(WORDS), max_size=4),
        ),
        max_size=8,
    ),
    st.booleans(),
)
def test_any_file_gives_a_valid_config_that_accounts_for_every_line(rows, by_host):
    text = "* || check_y\n" + "".join(f"{mask} || {' '.join(words)}\n" for mask, words in rows)
    parsed = lines.parse(text)
    body = "".join(translate(parsed, "f", by_host=by_host).files.values())
    assert {int(n) for n in re.findall(r"line (\d+):", body)} == {line.number for line in parsed}
    assert "nhc_y" in checks(text, "a1", by_host)


@pytest.mark.parametrize("text", ["", "[agent]\n", "* || a\0", "{{ host }} || check_x"])
def test_what_is_no_nhc_config_is_refused(text):
    with pytest.raises(UsageError, match=r"no nhc\.conf|Jinja"):
        lines.parse(text)


def test_the_page_lists_every_counterpart():
    page = (REPOSITORY / "docs/nhc.md").read_text()
    assert set(re.findall(r"`(check_\w+)", page)) == set(counterparts._BY_NAME)


def test_the_command_writes_a_folder_runs_nothing_and_replaces_nothing(node):
    text = f"{SITE}* || touch {node.root}/ran\n* || check_hw_eth $(touch {node.root}/ran)\n"
    conf = node.root / "nhc.conf"
    conf.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    arguments = ("init", "--from-nhc", conf, "--output", node.config.parent / "conf.d")
    done = node.healthctl(*arguments)
    assert (done.returncode, len(done.stdout.splitlines()), (node.root / "ran").exists()) == (0, 3, False)
    assert "line 11: it is not HOSTS || CHECK" in done.stderr
    assert "11 lines: 5 translated, 4 kept under NHC, 1 not needed, 1 not understood" in done.stderr
    assert "already has nhc.toml" in node.healthctl(*arguments).stderr


def test_a_translation_that_cannot_be_written_whole_leaves_no_file(tmp_path):
    with pytest.raises(UsageError, match="cannot write"):
        saving.save({"nhc.toml": "", "missing/nhc_1.toml": ""}, str(tmp_path))
    assert list(tmp_path.iterdir()) == []
