import asyncio
import html.parser
import types

from hypothesis import given
from hypothesis import strategies as st

from agent.daemon.http import page
from agent.daemon.parts import assemble
from agent.engine.configuration import build
from agent.engine.node import Node
from agent.engine.results import Report, Result
from agent.gates.policy import Decision, Objection
from agent.reasons import PAUSED, REPEAT_OFFENDER
from agent.state.entries import HistoryEntry
from agent.state.store import Store
from agent.tasks import Tasks
from checks import Finding
from tests.standins.nvml import install_gpus


class Document(html.parser.HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.elements, self.text = [], ""
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, [name for name, _ in attributes]))

    def handle_data(self, data):
        self.text += data


def rendered(text, count=1, waived=""):
    finding = Finding("fail", "A", "B", text, text, "node", text)
    result = Result(text, "vast", "fail", None, 0, [finding] * count, text)
    report = Report(node=text, run_id="", status="fail", checks=[result], not_covered=[text])
    gates = {text: Decision([Objection(text, finding, waived)])}
    event = HistoryEntry(0, text, text, text, text, job=text, who=text)
    return Document(page.render(report, gates, {text: text}, [event], 0).decode())


@given(
    st.lists(st.sampled_from(["<b>", "</td>", '"', "' x=", "&lt;", "<!--", "\0", "\udc80", "a"]), min_size=1)
)
def test_no_text_from_the_node_changes_the_structure(pieces):
    assert rendered("".join(pieces)).elements == rendered("plain").elements


def test_a_flood_of_findings_is_cut_short():
    assert "And 188 more: see healthctl status." in rendered("x", count=200).text


def test_a_gate_that_admits_says_what_it_waived():
    text = rendered("x", waived="grace").text
    assert "ADMIT" in text
    assert "This would deny, but it is within its grace." in text


def test_planned_work_is_no_failure_and_a_node_that_only_observes_says_so():
    def text(*findings, **more):
        checks = [Result("agent", "agent", "fail", None, 0, list(findings))]
        report = Report(node="n", run_id="", status="fail", checks=checks, not_covered=[])
        return Document(page.render(report, {}, {}, [], 0, **more).decode()).text

    assert ("PLANNED n" in text(PAUSED("", "x")), "FAIL" in text(PAUSED("", "x"))) == (True, False)
    assert "FAIL n" in text(PAUSED("", "x"), REPEAT_OFFENDER("", "y"))
    assert "Observing only" in text(enforce=False)


def test_the_page_tells_the_story_and_starts_no_probe(node):
    gpus = install_gpus(node, "gb300")
    gpus.set(2, remap_failed=1)
    node.configure(
        "[checks.hbm]\n[checks.nvlink]\nenforce = false\n[gates.prolog]\nmax_age_seconds = 86400",
        agent="autodetect = false\ninterval_seconds = 86400",
    )
    node.serve()
    probes = gpus.clients()
    node.request("/v1/silence", "POST", body='{"check": "hbm", "seconds": 60, "who": "root", "why": "RMA 7"}')
    status, source = node.request("/", tcp=True)
    text = Document(source).text
    assert status == 200
    for told in (
        "Gate prolog \u2713 ADMIT",
        "This would deny, but it is silenced.",
        "HBM_REMAP[FAILED]: GPU 0018:06:00.0",
        "Remedy: Run NVIDIA's field diagnostics",
        "Silenced by root until",
        "Only observed",
        "operator silence",
    ):
        assert told in text
    assert gpus.clients() == probes
    assert node.request("/", "POST", tcp=True)[0] == 405


def test_a_crowd_shares_one_reading_of_history_even_if_that_hangs(tmp_path):
    asked = []

    async def hang(query):
        asked.append(query)
        await asyncio.Event().wait()

    async def main():
        paths = {"socket": "/nowhere/agent.sock", "state_dir": str(tmp_path)}
        config = build([("test", {"agent": {"autodetect": False}, "paths": paths})])
        store = Store(None)
        store.history = hang
        node = Node(config, store, types.SimpleNamespace(), watch=False)
        parts = assemble(node, saves_grace=False)
        shown = page.Page(node, parts.gates, parts.reports, Tasks())
        bodies = await asyncio.gather(*(shown.body() for _ in range(50)))
        node.adopt(config)
        return [*bodies, await shown.body()]

    assert all(b"No check is enabled." in body for body in asyncio.run(main()))
    assert len(asked) == 1
