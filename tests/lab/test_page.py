"""The status page of a real agent, in headless Chromium."""

import contextlib
import re
import tempfile

import pytest

from tests.lab.browser import Browser
from tests.node import Node, eventually
from tests.standins.tray import install_tray

MOUNT = "</td><script>document.title='run'</script><img/src=x/onerror=alert(1)>:/a&amp;b"
PROCESS = "<h1>\"x'<!--"
# Each element that holds text, with its colour and that of the nearest painted background.
COLOURS = """[...document.body.querySelectorAll('*')]
  .filter(e => [...e.childNodes].some(n => n.nodeType == Node.TEXT_NODE))
  .map(e => {
    let under = e;
    while (getComputedStyle(under).backgroundColor == 'rgba(0, 0, 0, 0)') under = under.parentElement;
    return [e.innerText, getComputedStyle(e).color, getComputedStyle(under).backgroundColor];
  })"""


@pytest.fixture(scope="module")
def browser():
    with contextlib.closing(Browser()) as browser:
        yield browser


@pytest.fixture(scope="module")
def url():
    """Of a node with a check in each status, and markup in a mount's source and a process's name."""
    with tempfile.TemporaryDirectory(prefix="hc-") as root, contextlib.closing(Node(root)) as node:
        tray = install_tray(node)
        tray.share.mount(source=MOUNT)
        node.write("proc/77/stat", f"77 ({PROCESS}) D 1 1 1 0 -1 0 {'0 ' * 12}77 0 0\n")
        node.write("proc/77/status", "voluntary_ctxt_switches:\t3\nnonvoluntary_ctxt_switches:\t4\n")
        tray.drives[0].set(percentage_used=100)
        tray.configure(
            '[checks.host]\nmax_blocked_seconds = 0.01\n[checks.imex]\nctl_path = "/absent"\n'
            "[checks.nvme_selftest]",
            vast='expected_source_pattern = ":/fleet$"',
        )
        node.serve()
        eventually(lambda: node.check("host")["findings"])
        yield f"http://127.0.0.1:{node.port}/"


def text_of(browser, selector):
    return browser.evaluate(f"document.querySelector({selector!r}).innerText")


def test_markup_in_a_mount_or_a_process_stays_text(browser, url):
    browser.open(url)
    for place in ("#gate-prolog", "#check-vast", "#history"):
        assert MOUNT in text_of(browser, place)
    assert PROCESS in text_of(browser, "#check-host")
    assert browser.evaluate("document.querySelectorAll('script, img, h1').length") == 1
    assert browser.evaluate("document.title") == "FAIL lab - healthctl"
    assert "DENY" in text_of(browser, "#gate-prolog")
    assert re.search(r"Remedy: Compare findmnt.*\d+ s$", text_of(browser, "#check-vast"), re.DOTALL)


def test_the_page_needs_nothing_else_and_its_policy_would_stop_a_script(browser, url):
    browser.open(url)
    assert [sent["request"]["url"] for sent in browser.heard("Network.requestWillBeSent")] == [url]
    assert browser.heard("Log.entryAdded") == []
    browser.evaluate("document.body.appendChild(document.createElement('script')).text = 'window.ran = 1'")
    assert browser.evaluate("window.ran") is None


def luminance(colour):
    channels = [int(number) / 255 for number in re.findall(r"\d+", colour)]
    red, green, blue = (c / 12.92 if c <= 0.04045 else ((c + 0.055) / 1.055) ** 2.4 for c in channels)
    return 0.2126 * red + 0.7152 * green + 0.0722 * blue


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_all_text_has_the_contrast_that_wcag_aa_asks(browser, url, scheme):
    browser.open(url, scheme=scheme)
    painted = browser.evaluate(COLOURS)
    assert (luminance(painted[0][2]) > 0.5) == (scheme == "light")
    for text, *pair in painted:
        darker, lighter = sorted(map(luminance, pair))
        assert (lighter + 0.05) / (darker + 0.05) >= 4.5, text


def test_each_status_has_a_word_and_a_sign_of_its_own(browser, url):
    browser.open(url)
    badges = set(browser.evaluate("[...document.querySelectorAll('#checks .badge')].map(e => e.innerText)"))
    signs, words = map(set, zip(*map(str.split, badges), strict=True))
    assert (len(signs), words) == (5, {"PASS", "SKIP", "WARN", "ERROR", "FAIL"})


def test_it_fits_a_phone(browser, url):
    browser.open(url, width=360)
    assert browser.evaluate("document.documentElement.scrollWidth") <= 360
