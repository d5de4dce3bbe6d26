import csv
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from checks import Outcome
from checks.imex import CHECK
from checks.imex.host import Host, Where, command_service, inspect_host
from checks.imex.output import parse_domain, parse_state
from checks.imex.probe import Observation, _system
from checks.readers.nvml import Fabric
from checks.testing import Bench
from tests.checks.gpu_readings import board, gpu
from tests.standins.imex import address, json_listing, listing


def printed(text, exit_code=0):
    return Outcome("done", exit_code=exit_code, stdout=text)


def ready(domain, names=()):
    domain = printed(domain) if isinstance(domain, str) else domain
    return Observation(
        "multi_node", printed("READY\n"), domain, Outcome("done", Host(True, True, list(names)))
    )


def not_ready(text="", exit_code=1, *, running=False, service=True, system="multi_node"):
    return Observation(system, printed(text, exit_code), None, Outcome("done", Host(service, running)))


def found(verdict):
    return [(finding.status, finding.reason) for finding in verdict.findings]


def test_a_healthy_rack_passes():
    verdict = Bench(CHECK).judge(ready(listing(18)))
    assert (verdict.status, verdict.summary) == ("pass", "the daemon is ready; 18 of 18 nodes are ready")


def test_one_dead_tray_only_warns_its_neighbours_and_is_named():
    [finding] = Bench(CHECK).judge(ready(listing(18, down=[11]))).findings
    assert (finding.status, finding.scope) == ("warn", "shared")
    assert finding.detail == f"the domain is DEGRADED, 17 of 18 nodes are ready; UNAVAILABLE: {address(11)}"


@pytest.mark.parametrize(
    ("cell", "reason"),
    [("!V!", "VERSION_MISMATCH"), ("!M!", "NODE_LIST_MISMATCH"), ("!A!", "AUTHENTICATION")],
)
@pytest.mark.parametrize("odd", [[5], [5, 6]])
def test_the_odd_trays_out_fail_and_the_rest_name_them(cell, reason, odd):
    def verdict_on(tray):
        return Bench(CHECK).judge(ready(listing(18, local=tray, apart=odd, cell=cell, down=[17])))

    assert found(verdict_on(5)) == [("fail", reason)]
    assert found(verdict_on(0)) == [("warn", "DOMAIN_DEGRADED")]
    assert f"mismatch: {', '.join(map(address, odd))}" in verdict_on(0).findings[0].detail


@pytest.mark.parametrize("count", [2, 18])
def test_an_even_split_drains_neither_half(count):
    verdict = Bench(CHECK).judge(ready(listing(count, apart=range(count // 2), state="UP")))
    assert found(verdict) == [("warn", "DOMAIN_DEGRADED")]


def test_an_endless_link_status_is_only_unconnected():
    text = json_listing(2).replace('"CONNECTED"', f'"{"AUTH" * 250_000}"', 1)
    assert "unconnected" in parse_domain(text).members[1].links.values()


def test_versions_that_differ_and_connect_are_healthy():
    assert Bench(CHECK).judge(ready(listing(versions={0: "580.95.05"}))).status == "pass"


@pytest.mark.parametrize(
    "domain",
    [
        listing(local=None, apart=[2]),
        json_listing(apart=[2], status="VERSION_MISMATCH"),
        json_listing(apart=[2], versions={2: "570.1"}),
    ],
    ids=["text", "json", "json versions"],
)
def test_without_a_mark_the_tray_finds_itself_by_address(domain):
    assert found(Bench(CHECK).judge(ready(domain, ["127.0.0.1", address(2)]))) == [
        ("fail", "VERSION_MISMATCH")
    ]
    for names in ([address(1)], ["elsewhere"]):
        [finding] = Bench(CHECK).judge(ready(domain, names)).findings
        assert finding.status == "warn"
        assert finding.detail.endswith((f"mismatch: {address(2)}", "mismatch: tray2"))


def test_a_tray_that_stays_cut_off_fails_but_a_sole_survivor_does_not():
    bench, cut_off = Bench(CHECK), ready(listing(apart=[0], cell="N"))
    assert bench.judge(cut_off).status == "warn"
    assert found(bench.judge(cut_off, after=120)) == [("fail", "ISOLATED")]
    assert {bench.judge(ready(listing(down=[1, 2, 3])), after=200).status for _ in range(2)} == {"warn"}


@pytest.mark.parametrize(
    "outcome", [Outcome("timeout"), printed("Failed to read node configuration file", 255)]
)
def test_a_domain_that_cannot_be_listed_drains_nothing(outcome):
    assert found(Bench(CHECK).judge(ready(outcome))) == [("warn", "DOMAIN_UNKNOWN")]


@pytest.mark.parametrize(
    "stopped", [not_ready(), not_ready("UNAVAILABLE\n", 0), not_ready("not READY", service=None)]
)
def test_a_stopped_daemon_fails_where_always_on_and_passes_per_job(stopped):
    [finding] = Bench(CHECK).judge(stopped).findings
    assert (finding.status, finding.reason) == ("fail", "STOPPED")
    assert "systemctl enable --now nvidia-imex" in finding.action
    assert Bench(CHECK, mode="per_job").judge(stopped).status == "pass"


def test_a_jobs_own_daemon_never_fails_the_tray():
    verdict = Bench(CHECK, mode="per_job").judge(ready(listing(apart=[0])))
    assert found(verdict) == [("warn", "VERSION_MISMATCH")]


@pytest.mark.parametrize("text", ["INIT_GPU\n", "WAITING_FOR_PEERS\n", "SOME_NEW_STATE\n", ""])
def test_a_starting_daemon_gets_a_grace_period(text):
    bench, starting = Bench(CHECK), not_ready(text, running=True)
    assert found(bench.judge(starting)) == [("warn", "STARTING")]
    assert found(bench.judge(not_ready())) == [("fail", "STOPPED")]
    assert found(bench.judge(starting, after=90)) == [("fail", "STUCK")]
    assert bench.judge(ready(listing())).status == "pass"
    assert bench.judge(starting).status == "warn"


@pytest.mark.parametrize(
    ("observation", "says"),
    [
        (not_ready(running=True, service=False), "set IMEX_CMD_ENABLED=1"),
        (not_ready("The command service is disabled", service=None), "set IMEX_CMD_ENABLED=1"),
        (not_ready(running=True, service=None), "does not set IMEX_CMD_ENABLED=1"),
        (not_ready("Permission denied"), "Permission denied"),
        (not_ready("libstdc++.so.6: not found", 127), "exited with 127"),
        (not_ready("gibberish", 0), "gibberish"),
        (not_ready("READY\n", 1), "exited with 1"),
        (Observation("multi_node", Outcome("timeout"), None, not_ready().host), "timed out"),
        (Observation("multi_node", Outcome("unstarted"), None, not_ready().host), "cannot be run"),
    ],
)
def test_a_daemon_that_cannot_be_asked_is_an_error(observation, says):
    [finding] = Bench(CHECK).judge(observation).findings
    assert finding.status == "error"
    assert says in finding.detail


def test_auto_remembers_the_kind_of_system_for_when_nvml_cannot_say():
    bench, unknown = Bench(CHECK), not_ready(system="unknown")
    assert bench.judge(unknown).status == "error"
    assert bench.judge(Observation("single_node")).status == "skip"
    assert bench.judge(unknown).status == "skip"
    bench.judge(ready(listing()))
    bench.reboot()
    assert found(bench.judge(unknown)) == [("fail", "STOPPED")]
    assert Bench(CHECK, mode="always_on").judge(unknown).status == "fail"


def test_every_sample_gets_its_verdict(samples):
    with (samples / "imex/index.tsv").open() as index:
        cases = list(csv.DictReader(index, delimiter="\t"))
    assert cases
    for case in cases:
        text = (samples / "imex" / case["file"]).read_text()
        if case["command"] == "-q":
            assert parse_state(text) == case["expected_nodes"]
            continue
        domain = parse_domain(text)
        states = [member.state for member in domain.members.values()]
        assert (domain.state or "-") == case["expected_domain"], case
        for count, state in re.findall(r"(\d+) ([A-Z_]+)", case["expected_nodes"]):
            assert states.count(state) == int(count), case
        local = [str(index) for index, member in domain.members.items() if member.local]
        assert local == re.findall(r"local is (\d+)", case["expected_nodes"]), case
        # Where no daemon is ready, the local one does not answer -q either.
        verdict = Bench(CHECK).judge(ready(text) if "READY" in states else not_ready())
        assert (
            verdict.status == {"ignore": "pass", "warn": "warn", "drain": "fail"}[case["expected_level"]]
        ), case


def test_colours_line_ends_change_marks_and_host_names_are_read():
    domain = parse_domain(
        "Node #0 * 2001:db8::1 * - \x1b[32m*READY*\x1b[0m - Version: 580.1 - Hostname: tray-a.example\r\n"
        "Node #100 - tray-b - WAITING_FOR_PEERS - Version:   - Hostname: \r\n"
        " Nodes From\\To  0 100\r\n  0  C *!M!*\r\nDomain State: *DEGRADED*\r\n"
    )
    first, second = domain.members[0], domain.members[100]
    assert (first.local, first.state, first.name) == (True, "READY", "tray-a.example")
    assert (second.local, second.version, second.name) == (False, "", "tray-b")
    assert (domain.state, first.links) == ("DEGRADED", {0: "connected", 100: "node list"})


@given(st.integers(1, 20), st.sets(st.integers(0, 19)), st.sets(st.integers(0, 19)))
def test_whatever_the_split_most_of_a_rack_stays_in_service(count, down, apart):
    running = set(range(count)) - down
    failed = [
        tray
        for tray in running
        if Bench(CHECK).judge(ready(listing(count, local=tray, down=down, apart=apart))).status == "fail"
    ]
    smaller = min(running & apart, running - apart, key=len)
    assert set(failed) == (smaller if 2 * len(smaller) < len(running) else set())


@given(
    st.sampled_from([listing(apart=[1]), json_listing(apart=[1])]),
    st.integers(0, 900),
    st.integers(0, 60),
    st.text(),
)
def test_damaged_output_never_breaks_the_judge(text, start, length, noise):
    damaged = text[:start] + noise + text[start + length :]
    assert Bench(CHECK).judge(ready(damaged)).status != "error"
    assert Bench(CHECK).judge(not_ready(damaged)).findings[0].reason != "CRASHED"


@given(st.text(), st.sampled_from(["0", "1"]), st.sampled_from(["", " ", "\r", " # a comment"]))
def test_the_last_setting_of_the_command_service_counts(before, value, after):
    config = f"{before}\nIMEX_CMD_ENABLED={value}{after}\n#IMEX_CMD_ENABLED=7\n"
    assert command_service(config) is (value == "1")


def test_gpus_that_are_in_no_fabric_are_neither_an_error_nor_a_single_node():
    unregistered = board(mig=True, fabric=Fabric(1))
    assert _system(unregistered) == _system(board(name="NVIDIA GB200", fabric=None)) == "no_fabric"
    assert _system(board({0: gpu(0, fabric=Fabric(2))}, mig=True, fabric=Fabric(1))) == "unknown"
    verdict = Bench(CHECK).judge(Observation("no_fabric"))
    assert (verdict.status, "nvlink judges that" in verdict.summary) == ("skip", True)


def test_a_masked_service_is_skipped_unless_the_site_wants_it_on(node):
    unit = node.write("proc/self/root/etc/systemd/system/nvidia-imex.service", "")
    where = Where(str(node.root / "none.cfg"), str(node.procfs))
    assert not inspect_host(lambda step: None, where).masked
    unit.unlink()
    unit.symlink_to("/dev/null")
    host = Outcome("done", inspect_host(lambda step: None, where))
    seen = Observation("multi_node", printed("Failed to connect", 1), None, host)
    assert Bench(CHECK).judge(seen).status == "skip"
    assert found(Bench(CHECK, mode="always_on").judge(seen)) == [("fail", "STOPPED")]
