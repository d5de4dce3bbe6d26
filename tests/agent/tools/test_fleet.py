import contextlib
import http.server
import json
import socket
import tempfile
import threading

import pytest
import trustme
from hypothesis import given
from hypothesis import strategies as st

from agent.config import hostlist
from agent.errors import UsageError
from agent.gates.policy import Objection
from agent.reasons import OWED, PAUSED
from agent.state.silences import Silence
from agent.tools.fleet import asking, grid, targets
from agent.tools.fleet.asking import Access, CheckState, NodeReport
from agent.tools.fleet.folding import fold
from checks.contract.findings import NO_RESULT, STALE, worst
from checks.vast.reasons import HUNG, NOT_MOUNTED
from tests.agent.record.scene import GPU0, xid
from tests.node import Node


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("gpu[001-003]", "gpu001 gpu002 gpu003"),
        ("n[9-11,07],login n9", "n9 n10 n11 n07 login"),
        ("r[1-2]n[01,03]-ib", "r1n01-ib r1n03-ib r2n01-ib r2n03-ib"),
        ("127.0.0.1:[80-81],[::1]:19400,[::1]", "127.0.0.1:80 127.0.0.1:81 [::1]:19400 [::1]"),
        ("", ""),
    ],
)
def test_a_host_list_expands(text, names):
    assert hostlist.expand(text) == names.split()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("gpu[1-3", "unmatched bracket"),
        ("gpu[[1]]", "unmatched bracket"),
        ("gpu[3-1]", "'3-1' is not a number or a rising range"),
        ("gpu[]", "'' is not a number"),
        ("user@gpu1/x", "the character '@'"),
        ("a[1-999999999999]", "longer than 100000"),
        ("a[1-999]b[1-999]", "longer than 100000"),
        ("gpu1:http", "is not HOST, HOST:PORT"),
        ("gpu1:70000", "is not HOST, HOST:PORT"),
        ("::1", "is not HOST, HOST:PORT"),
    ],
)
def test_a_bad_host_list_is_refused_with_the_cause(text, cause):
    with pytest.raises(UsageError, match=cause):
        targets.from_hostlist(text, 19400)


@given(
    st.sets(
        st.tuples(
            st.sampled_from(["gpu", "r1n"]), st.text("019", max_size=3), st.sampled_from(["", "-ib"])
        ).map("".join)
    )
)
def test_compressing_loses_no_name(names):
    assert set(hostlist.expand(hostlist.compress(names))) == names


@given(st.text("ab019[]-,: \n"), st.binary())
def test_the_parsers_take_anything(text, body):
    with contextlib.suppress(UsageError):
        assert all(0 < target.port < 65536 for target in targets.from_hostlist(text, 1))
    assert asking.parse(body) == "its reply is not a healthctl report"


def report(*findings, waived="", **statuses):
    checks = [CheckState(name, status, []) for name, status in statuses.items()]
    checks.append(CheckState("vast", worst((f.status for f in findings), "pass"), list(findings)))
    objections = [Objection("vast", finding, waived) for finding in findings]
    verdict = "deny" if findings and not waived else "admit"
    return NodeReport(worst(c.status for c in checks), checks, {"prolog": verdict}, {"prolog": objections})


def shown(answers, width=None):
    lines = grid.lines(fold(answers, "prolog"), width)
    return ["".join(p if isinstance(p, str) else p[0] for p in line).rstrip() for line in lines]


def test_like_nodes_share_a_row_and_like_findings_a_line():
    answers = {f"gpu{n:03}": report(gpu="pass") for n in range(1, 73)}
    answers |= {f"gpu{n:03}": report(HUNG("/vast", f"pid {n}"), gpu="pass") for n in range(19, 37)}
    answers |= {"gpu005": report(NOT_MOUNTED("/vast", "gone"), waived="silenced")}
    answers |= dict.fromkeys(["gpu071", "gpu072"], "connection refused")
    assert shown(answers) == [
        "nodes                         prolog  gpu   vast",
        "gpu[019-036]                  DENY    pass  FAIL",
        "gpu005                        waived  -     FAIL",
        "gpu[001-004,006-018,037-070]  admit   pass  pass",
        "",
        "FAIL gpu[019-036] vast (18 nodes, scope shared)",
        "  VAST_NOT_READY[HUNG]: pid 19 (as on gpu019)",
        f"  -> {HUNG.action}",
        "FAIL gpu005 vast (1 node, scope node, waived: silenced)",
        "  VAST_NOT_READY[NOT_MOUNTED]: gone",
        f"  -> {NOT_MOUNTED.action}",
        "UNREACHABLE gpu[071-072]: connection refused",
        "",
        "72 nodes: 52 admit (1 by a waiver), 18 deny, 2 unreachable",
    ]


def test_planned_work_waivers_and_one_lost_gpu_are_each_said_once():
    paused, lost, quiet, observing = (report(gpu="pass") for _ in range(4))
    paused.checks.append(CheckState("agent", "fail", [PAUSED("", "new driver"), OWED("", "a pause")]))
    lost.checks += [
        CheckState("xid", "fail", [xid(79)]),
        CheckState("hbm", "error", [NO_RESULT(GPU0, "lost")]),
    ]
    paused.gates = lost.gates = {"prolog": "deny"}
    quiet.silences, observing.enforce = [Silence("xid", "119", None, "T", "root", "known")], False
    answers = {"a": paused, "b": lost, "c": quiet, "d": observing}
    lines = shown(answers)
    assert [line.split()[:3] for line in lines[1:3]] == [["a", "planned", "planned"], ["b", "DENY", "-"]]
    assert [line.split(" (")[0] for line in lines[5:] if not line.startswith("  ->")] == [
        "FAIL b xid",
        f"  XID_ERROR[79]: GPU {GPU0}: Xid 79",
        "  also hbm: CHECK_ERROR[NO_RESULT]",
        "PLANNED a agent",
        "  MAINTENANCE[PAUSED]: new driver",
        "  also agent: VALIDATION[OWED]",
        "OBSERVING d: no gate denies",
        "SILENCED c: xid 119, by root until T: known",
        "",
        "4 nodes: 2 admit, 1 in planned work, 1 deny, 0 unreachable",
    ]
    assert (fold(answers, "prolog").deny, fold({"a": paused}, "prolog").status) == (2, "fail"), "JSON stays"


def test_a_pipe_gets_a_row_however_long_its_host_list():
    _, row, *_ = shown({f"rack{rack}-gpu1": report(gpu="pass") for rack in range(4)})
    assert row.split()[:2] == ["rack0-gpu1,rack1-gpu1,rack2-gpu1,rack3-gpu1", "admit"]


def test_a_stale_pass_is_no_pass():
    stale = report()
    stale.gates, stale.objections = {"prolog": "deny"}, {"prolog": [Objection("vast", STALE("vast", "old"))]}
    assert fold({"a": stale}, "prolog").status == "error"
    assert shown({"a": stale})[1].split() == ["a", "DENY", "ERROR"]


def test_quiet_checks_give_way_on_a_narrow_terminal():
    answers = {"a": report(HUNG("", ""), nvme_selftest="skip", all_reduce="pass")}
    assert shown(answers, 40)[::2][:2] == [
        "nodes  prolog  all_reduce  vast",
        "skipped on every node: nvme_selftest",
    ]
    assert shown(answers, 25)[0] == "nodes  prolog  vast"


@contextlib.contextmanager
def another_node():
    with tempfile.TemporaryDirectory(prefix="hc-") as root, contextlib.closing(Node(root)) as node:
        yield node


@contextlib.contextmanager
def impostor(status, body=b"", **headers):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response_only(status)
            for header in headers.items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(body)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


def ask(hosts, **access):
    return asking.ask_all(targets.from_hostlist(hosts, 1), Access(30, **access))


@pytest.mark.slow
def test_real_agents_are_shown_while_silent_nodes_are_listed(node):
    with another_node() as sick, contextlib.ExitStack() as stack:
        node.configure("[checks.host]")
        sick.configure('[checks.host]\n[checks.vast]\npath = "/\\u001b[31mred"')
        good, bad = (f"127.0.0.1:{each.serve().port}" for each in (node, sick))
        # One after another, these would outlast the test.
        mute = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(50)]
        closed = stack.enter_context(socket.socket())
        closed.bind(("127.0.0.1", 0))
        others = [f"127.0.0.1:{each.getsockname()[1]}" for each in (*mute, closed)]
        done = node.healthctl("fleet", *others, good, bad, "--timeout", 3)
        node.env["SLURM_JOB_NODELIST"] = "127.0.0.[1-1]"
        of_job = node.healthctl("fleet", "--port", node.port, "--json")
    rows = [line.split() for line in done.stdout.splitlines()]
    assert rows[:3] == [
        ["nodes", "prolog", "host", "vast"],
        [bad, "DENY", "pass", "FAIL"],
        [good, "admit", "pass", "-"],
    ]
    assert "VAST_NOT_READY[NOT_MOUNTED]: /\\x1b[31mred is not a mount point" in done.stdout
    assert f"UNREACHABLE {hostlist.compress(others[:-1])}: no answer in 3 s" in done.stdout
    assert f"UNREACHABLE {others[-1]}: connection refused" in done.stdout
    assert (done.returncode, " ".join(rows[-1])) == (2, "53 nodes: 1 admit, 1 deny, 51 unreachable")
    assert (of_job.returncode, json.loads(of_job.stdout)["grid"][0]["nodes"]) == (0, "127.0.0.1")


def test_whatever_else_holds_the_port_is_no_healthy_node():
    with (
        impostor(200, b'{"schema": 1, "status": "pass"}') as partial,
        impostor(200, b'{"schema": 2}') as newer,
        impostor(200, b" " * (17 << 20)) as endless,
        impostor(302, Location=f"http://{newer}/v1/report") as moved,
    ):
        answers = ask(f"{partial},{newer},{endless},{moved}")
    assert list(answers.values()) == [
        "its reply is not a healthctl report",
        "its report has schema 2; ask with a newer healthctl",
        "its reply is too long to be a report",
        "it answered HTTP 302",
    ]
    assert fold(answers, "prolog").status == "error"


@pytest.mark.slow
def test_tls_and_a_token_are_honoured_and_each_lack_is_named(node):
    authority = trustme.CA()
    ca_file = node.write("ca.pem", authority.cert_pem.bytes().decode())
    pem = node.write(
        "agent.pem", authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.bytes().decode()
    )
    token = node.write("token", "made-up-token\n")
    keys = f'tls_cert_file = "{pem}"\ntls_key_file = "{pem}"\ntoken_file = "{token}"'
    node.configure("[checks.host]", agent=f"autodetect = false\n{keys}")
    host, trusting = f"127.0.0.1:{node.serve().port}", asking.tls_context(ca_file)

    done = node.healthctl("fleet", host, "--ca-file", ca_file, "--token-file", token)
    assert (done.returncode, done.stdout.splitlines()[-1]) == (0, "1 node: 1 admit, 0 deny, 0 unreachable")
    assert "give --tls" in ask(host)[host]
    assert "certificate is not trusted" in ask(host, tls=asking.tls_context(None))[host]
    assert "give --token-file" in ask(host, tls=trusting)[host]
    assert ask(host, tls=trusting, token="wrong")[host] == "the token was refused"
    misnamed = targets.Target("gpu1", "127.0.0.1", node.port, "gpu1.example")
    assert "Hostname mismatch" in asking.ask_all([misnamed], Access(30, trusting))["gpu1"]
    with pytest.raises(UsageError, match="holds no PEM certificate"):
        asking.tls_context(token)


def test_with_nothing_to_ask_it_says_what_to_give(node):
    node.env.pop("SLURM_JOB_NODELIST", None)
    node.configure(f'[slurm]\nbin_dir = "{node.root}"')
    done = node.healthctl("fleet")
    assert (done.returncode, "name the nodes" in done.stderr) == (3, True)
    with pytest.raises(UsageError, match="sinfo: No such file or directory; set slurm"):
        targets.from_partition("main", 1, str(node.config))
