import asyncio
import json

import pytest

from agent.config.files import ConfigError
from agent.daemon import notify
from agent.engine.configuration import read_config
from agent.events.kinds import SlurmUpdated
from tests.agent.record.scene import BROKEN, play, xid


def listen(node, happen, done, script="cat >>heard", keys=""):
    """The events that the site's script was given, and the agent's warnings, once `done` says so."""
    heard = node.write("heard", "")
    node.configure(f'[checks.xid]\n[notify]\ncommand = ["sh", "-c", "cd {node.root}; {script}"]\n{keys}')

    async def story(scene):
        parts = scene.parts
        notifier = notify.Notifier(scene.node, parts.notices, lambda: "gpu1", parts.running_jobs.running)
        running = asyncio.create_task(notifier.run())
        happen(scene)
        while not done(heard.read_text().count("\n"), parts.notices.findings()):  # noqa: ASYNC110
            await asyncio.sleep(0.02)
        running.cancel()
        return [json.loads(line) for line in heard.read_text().splitlines()], parts.notices.findings()

    return play(node, story)


def test_by_default_a_failure_a_drain_and_a_return_are_each_told_once(node):
    def happen(scene):
        scene.prolog("7")
        scene.result(BROKEN)
        scene.result(xid(79), xid(31, status="warn"))
        scene.prolog("8", admits=False, check="xid", finding=xid(79))
        scene.publish(SlurmUpdated("drain", "hc: another reason", "xid"))
        scene.publish(SlurmUpdated("undrain", "the gate is open", ""))

    events, _ = listen(node, happen, lambda count, _: count == 3)
    assert [event["event"] for event in events] == ["drain", "return", "failure"]
    assert (events[2]["jobs"], events[2]["hardware"], events[2]["text"]) == (["7"], True, f"gpu1: {xid(79)}")


def test_a_storm_is_limited_in_rate_and_does_not_keep_out_a_drain(node, monkeypatch):
    monkeypatch.setattr(notify, "_MOST_WAITING", 5)

    def happen(scene):
        scene.result(*map(xid, range(20)))
        scene.publish(SlurmUpdated("drain", "hc: XID_ERROR[0]", "xid"))

    polls = iter(range(10))  # after the second, time for a third to show
    events, _ = listen(
        node, happen, lambda count, _: count >= 2 and next(polls) == 9, keys="max_per_minute = 2"
    )
    assert [(event["event"], event["dropped"]) for event in events] == [("drain", 16), ("failure", 0)]


@pytest.mark.parametrize(
    ("script", "keys", "problem"),
    [
        ("echo secret >&2; exit 4", "", "it exited with code 4"),
        ("sleep 60", "timeout_seconds = 1", "it did not end in 1 s"),
    ],
)
def test_a_program_that_fails_or_hangs_is_a_warning(node, script, keys, problem):
    _, (warning,) = listen(
        node, lambda scene: scene.result(xid(79)), lambda _, warnings: warnings, script, keys
    )
    assert str(warning) == f"AGENT[NOTIFY_FAILED]: [notify] command, for a failure: {problem}"


@pytest.mark.parametrize("key", ['events = ["drained"]', 'command = ["bin/mail"]'])
def test_a_bad_key_is_refused(node, key):
    node.configure(f"[notify]\n{key}")
    with pytest.raises(ConfigError, match="notify"):
        read_config(str(node.config))
