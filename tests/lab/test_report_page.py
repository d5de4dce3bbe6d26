"""The report of 288 nodes in headless Chromium."""

import contextlib
import random

import pytest

from agent.tools.burnin.groups import Figure
from agent.tools.report import exports
from agent.tools.report.merge import merge
from tests.agent.tools.report.results import gpus, leave, leave_acceptance, leave_group, stage
from tests.lab.browser import Browser

MARKUP = "\"></td><script>document.title='run'</script><img/src=x>"
SHOWN = (
    "[...document.querySelectorAll('tr.row')].filter(e => e.checkVisibility()).map(e => e.cells[0].innerText)"
)


def sixteen_racks(root):
    racks = {f"rack{at + 1}": [f"gpu{18 * at + n:03}" for n in range(1, 19)] for at in range(16)}
    leave_acceptance(root, racks)
    rng = random.Random(1)
    for name, nodes in racks.items():
        for node in nodes:
            loads = [
                stage("dcgm", fails=MARKUP * (node in ("gpu020", "gpu040"))),
                stage("nvme_fio", rng.uniform(6e9, 6.2e9)),
            ]
            parts = gpus(*(f"{node}-{at}" for at in range(3)), MARKUP)
            leave(root, node, *loads, parts=parts, versions={"kernel": "6.8.0", "bios": MARKUP})
        leave_group(root, "soak", name, nodes, figures=[Figure("bus bandwidth", rng.uniform(95, 99), "GB/s")])
    leave(root, "gpu040", stage("dcgm"), stage("nvme_fio", chosen=False))


@pytest.mark.full
def test_the_page_filters_by_rack_opens_a_nodes_runs_and_runs_no_text_from_a_node(tmp_path):
    sixteen_racks(tmp_path)
    page = tmp_path / "report.html"
    exports.write(merge([str(tmp_path)], [], 0.1), html=str(page))
    with contextlib.closing(Browser()) as browser:

        def click(tag, text):
            browser.evaluate(
                f"[...document.querySelectorAll('{tag}')].find(e => e.innerText == '{text}').click()"
            )

        browser.open(page.as_uri())
        assert [each["request"]["url"] for each in browser.heard("Network.requestWillBeSent")] == [
            page.as_uri()
        ]
        assert browser.evaluate("document.querySelectorAll('script, img').length") == 0
        assert len(browser.evaluate(SHOWN)) == 16 + 1 + 288
        click("label", "only what needs a look")
        assert browser.evaluate(SHOWN) == ["rack2", "pod1", "gpu020", "gpu040"]
        click("label", "only what needs a look")
        click("label", "rack3")
        assert browser.evaluate(SHOWN) == ["rack3", "pod1", *(f"gpu{n:03}" for n in range(37, 55))]
        click("a", "gpu040")
        [opened] = browser.evaluate("[...document.querySelectorAll('details[open]')].map(e => e.innerText)")
        assert all(
            text in opened for text in ("burn-in of dcgm", f"[TEST_FAILED]: {MARKUP}", "gpu040-2", "6.8.0")
        )
