"""Write docs/status-page.png: the page of the failing example, in Chromium. See `make screenshot`."""

import base64
import contextlib

from agent.daemon.http import page
from agent.engine import results
from agent.gates.policy import Decision
from agent.tools.snapshots import file
from tests.lab.browser import Browser
from tests.node import REPOSITORY

if __name__ == "__main__":
    snapshot = file.read(str(REPOSITORY / "examples/snapshots/gb300-failing.json"))
    report = results.report([check.result for check in snapshot.checks], "")
    report.node = f"{snapshot.node} (a made-up example)"
    gates = {name: Decision(gate.objections) for name, gate in snapshot.gates.items()}
    body = page.render(report, gates, {}, snapshot.history[-3:], snapshot.history[-1].at + 12)
    with contextlib.closing(Browser()) as browser:
        browser.open(f"data:text/html;base64,{base64.b64encode(body).decode()}")
        (REPOSITORY / "docs/status-page.png").write_bytes(browser.screenshot())
