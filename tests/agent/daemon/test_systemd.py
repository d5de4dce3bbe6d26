import concurrent.futures
import contextlib
import http.client
import os
import re
import signal
import socket
import time

import psutil
import pytest

from tests.node import eventually
from tests.plugins import Puppet
from tests.standins.supervisor import Supervisor


@pytest.fixture
def systemd(node):
    with contextlib.closing(Supervisor(node)) as supervisor:
        yield supervisor


def test_it_reports_its_life_and_no_child_inherits_the_means_to(node, systemd):
    dump = node.write("dump", f"#!/bin/sh\nenv >{node.root}/env\n")
    dump.chmod(0o755)
    node.configure(f'[checks.dump]\ntype = "command"\ncommand = ["{dump}"]')
    systemd.start(WATCHDOG_USEC="300000")
    for message in ("READY=1", "WATCHDOG=1", "WATCHDOG=1"):
        systemd.hear(message)
    assert node.gate() == "ADMIT"
    assert not re.search(r"^(NOTIFY|LISTEN|WATCHDOG)_", (node.root / "env").read_text(), re.MULTILINE)
    server = psutil.Process(node.agent.pid).children()[0]
    assert not [held for held in server.net_connections("all") if held.laddr]

    node.agent.send_signal(signal.SIGHUP)
    for message in ("RELOADING=1", "READY=1"):
        systemd.hear(message)
    node.agent.send_signal(signal.SIGTERM)
    systemd.hear("STOPPING=1")
    assert node.agent.wait(30) == 0
    assert node.socket.exists()


@pytest.mark.slow
def test_a_restart_answers_requests_that_are_slow_half_sent_or_made_in_the_gap(node, systemd):
    puppet = Puppet(node, "p")
    node.configure(puppet.table)
    systemd.start()
    systemd.hear("FDSTORE=1")
    assert node.gate() == "ADMIT"
    scraper = http.client.HTTPConnection("127.0.0.1", node.port, timeout=60)
    scraper.connect()
    puppet.do("wait")
    with concurrent.futures.ThreadPoolExecutor() as pool, contextlib.closing(scraper):
        slow = pool.submit(node.request, "/gate/validate", tcp=True)
        eventually(lambda: len(puppet.runs()) == 2)
        node.agent.send_signal(signal.SIGTERM)
        systemd.hear("STOPPING=1")
        scraper.request("GET", "/healthz")
        assert scraper.getresponse().getheader("Connection") == "close"
        queued = [pool.submit(node.request, "/gate/prolog", tcp=tcp) for tcp in (False, True)]
        time.sleep(2.2)  # longer than any other request is waited for
        puppet.do("pass")
        assert slow.result() == (200, "ADMIT\n")
        assert node.agent.wait(30) == 0
        assert not any(answer.done() for answer in queued)
        systemd.start()
        assert [answer.result() for answer in queued] == [(200, "ADMIT\n")] * 2


@pytest.mark.slow
def test_the_kept_port_is_given_up_when_the_config_names_another(node, systemd):
    systemd.start()
    systemd.hear("FDSTORE=1")
    node.stop()
    node.write(node.config, node.config.read_text().replace('"127.0.0.1:0"', '""'))
    systemd.start()
    systemd.hear("READY=1")
    assert list(systemd.held) == ["healthctl.socket"]
    with pytest.raises(ConnectionRefusedError):
        node.request("/healthz", tcp=True)


@pytest.mark.slow
def test_a_port_from_the_socket_unit_wins_over_the_config(node, systemd):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        node.port, systemd.held["site.socket"] = listener.getsockname()[1], os.dup(listener.fileno())
    systemd.start()
    assert node.request("/healthz", tcp=True) == (200, "ok\n")
