"""The snapshots and burn-in results of a release give what they gave to that release."""

import csv
import json

from tests.released.nodes import FIXTURES


def as_far_as(released, today):
    """`today` without the fields that were added since."""
    if isinstance(released, dict) and isinstance(today, dict):
        return {key: as_far_as(released[key], today[key]) for key in released if key in today}
    if isinstance(released, list) and isinstance(today, list) and len(released) == len(today):
        return list(map(as_far_as, released, today))
    return today


def gist(replay):
    """Without the wording, which may be improved."""

    def brief(finding):
        return finding["status"], finding["code"], finding["reason"], finding["subject"]

    return {
        key: replay[key] for key in ("node", "taken_at", "note", "status", "verdict", "recorded_verdict")
    } | {
        "objections": sorted((o["check"], brief(o["finding"]), o["waived"]) for o in replay["objections"]),
        "checks": {c["name"]: (c["status"], sorted(map(brief, c["findings"]))) for c in replay["checks"]},
        "changes": replay["changes"],
    }


def test_a_snapshot_replays_to_the_same_findings_and_verdict(node):
    del node.env["HEALTHCTL_CONFIG"]  # so that each is judged under its own
    snapshots = sorted(FIXTURES.glob("*/faulty/snapshot.json"))
    done = node.healthctl("check", "--json", "--replay", *snapshots)
    assert (done.returncode, done.stderr) == (2, "")
    for snapshot, today in zip(snapshots, json.loads(done.stdout)["snapshots"], strict=True):
        [released] = json.loads(snapshot.with_name("replay.json").read_text())["snapshots"]
        assert as_far_as(gist(released), gist(today)) == gist(released)


def test_a_burn_in_gives_the_same_table_and_figures(node):
    folders = sorted(FIXTURES.glob("*/burnin"))
    assert folders
    for folder in folders:
        done = node.healthctl("report", folder, "--json", "--csv", node.root / "report.csv")
        assert done.returncode == 2, done.stderr
        released = json.loads((folder / "report.json").read_text().replace("/srv/burnin", str(folder)))
        assert as_far_as(released, json.loads(done.stdout)) == released
        released, today = (
            list(csv.DictReader((each / "report.csv").read_text().splitlines()))
            for each in (folder, node.root)
        )
        assert as_far_as(released, today) == released
