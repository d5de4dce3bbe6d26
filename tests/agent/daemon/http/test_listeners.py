import contextlib
import http.client
import signal
import socket
import ssl

import psutil
import pytest
import trustme

from agent.config import credentials
from agent.config.files import ConfigError
from agent.config.schema import AgentTable
from agent.daemon.http.listeners import MAX_CONNECTIONS, MAX_UNANSWERED_BYTES
from tests.node import eventually


def issue(node, token):
    """Write a token and a certificate from a new authority, and give a client's context that trusts it."""
    authority, trusting = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(trusting)
    leaf = authority.issue_cert("127.0.0.1")
    node.write("node.crt", leaf.cert_chain_pems[0].bytes().decode())
    node.write("node.key", leaf.private_key_pem.bytes().decode())
    node.write("token", f"{token}\n")
    return trusting


def files(node, token="token", certificate="node.crt", key="node.key"):
    names = {"token_file": token, "tls_cert_file": certificate, "tls_key_file": key}
    return {setting: str(node.root / name) for setting, name in names.items()}


def status(node, trusting, authorization=None, path="/metrics"):
    connection = http.client.HTTPSConnection("127.0.0.1", node.port, timeout=30, context=trusting)
    with contextlib.closing(connection):
        connection.request("GET", path, headers={"Authorization": authorization} if authorization else {})
        return connection.getresponse().status


def is_closed(connection):
    connection.settimeout(30)
    with contextlib.suppress(ConnectionResetError):
        while connection.recv(1 << 16):
            pass
    return True


@pytest.mark.slow
def test_tcp_needs_tls_and_the_token_and_a_reload_rotates_both(node):
    trusting = issue(node, "first")
    node.configure(agent="autodetect = false\n" + "".join(f'{k} = "{v}"\n' for k, v in files(node).items()))
    node.serve()
    offers = [
        "Bearer first",
        "bearer first",
        None,
        "Bearer firs",
        "Bearer first1",
        "Basic first",
        "Bearer \xe9",
    ]
    assert [status(node, trusting, offer) for offer in offers] == [200, 200, 401, 401, 401, 401, 401]
    assert status(node, trusting, path="/gate/prolog") == 401
    assert status(node, trusting, path="/healthz") == 200
    assert node.gate() == "ADMIT"
    with pytest.raises((ConnectionError, http.client.HTTPException)):
        node.request("/healthz", tcp=True)

    trusting = issue(node, "second")
    node.agent.send_signal(signal.SIGHUP)
    eventually(lambda: "reloaded" in node.log())
    assert [status(node, trusting, f"Bearer {token}") for token in ("first", "second")] == [401, 200]

    node.write("token", "")
    node.agent.send_signal(signal.SIGHUP)
    eventually(lambda: "CONFIG_REJECTED" in node.log())
    assert [status(node, trusting, offer) for offer in (None, "Bearer second")] == [401, 200]

    # Clients that never begin the handshake give way too.
    with contextlib.ExitStack() as silent:
        address = ("127.0.0.1", node.port)
        held = [silent.enter_context(socket.create_connection(address)) for _ in range(MAX_CONNECTIONS)]
        assert status(node, trusting, "Bearer second") == 200
        assert is_closed(held[0])
    assert "first" not in node.log()
    assert " error " not in node.log()


@pytest.mark.slow
def test_a_token_that_is_lost_by_the_next_start_closes_tcp_but_not_the_gate(node):
    node.configure(agent=f'autodetect = false\ntoken_file = "{node.root}/token"')
    assert node.healthctl("serve").returncode == 3
    token = node.write("token", "secret")
    node.serve().stop()
    token.unlink()
    node.start()
    eventually(lambda: "TCP stays closed" in node.log())
    assert node.gate() == "ADMIT"
    assert not psutil.Process(node.agent.pid).net_connections("tcp")

    node.write("token", "secret")
    node.agent.send_signal(signal.SIGHUP)
    node.port = eventually(lambda: psutil.Process(node.agent.pid).net_connections("tcp"))[0].laddr.port
    assert node.request("/metrics", tcp=True)[0] == 401


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"token": "absent"}, "token_file: .*absent: No such file"),
        ({"token": "blank"}, "token_file: .*blank is empty"),
        ({"token": "node.key"}, "token_file: .* must hold one line"),
        ({"certificate": "node.key"}, "tls_cert_file: .*node.key holds no certificate"),
        ({"key": "absent"}, "tls_key_file: .*absent: No such file"),
        ({"key": "other.key"}, "tls_key_file: .*other.key must be the key of .*node.crt"),
    ],
)
def test_a_bad_token_or_certificate_is_refused_by_name(node, changes, complaint):
    issue(node, "secret")
    node.write("blank", " \n")
    node.write("other.key", trustme.CA().private_key_pem.bytes().decode())
    with pytest.raises(ConfigError, match=complaint):
        credentials.read(AgentTable(**files(node, **changes)))


@pytest.mark.slow
def test_idle_and_babbling_clients_cost_others_neither_tcp_nor_the_socket(node):
    node.serve()
    address, logged = ("127.0.0.1", node.port), node.log()
    with contextlib.ExitStack() as clients:
        idle = [clients.enter_context(socket.create_connection(address)) for _ in range(MAX_CONNECTIONS + 5)]
        assert node.request("/gate/prolog", tcp=True) == (200, "ADMIT\n")
        assert all(map(is_closed, idle[:5]))
        endless = b"POST / HTTP/1.1\r\nHost: x\r\nContent-Length: 999999\r\n\r\n" + bytes(
            MAX_UNANSWERED_BYTES
        )
        for client, babble in zip(idle[-2:], (endless, b"\x16\x03\x01 not HTTP\r\n\r\n"), strict=True):
            client.sendall(babble)
            assert is_closed(client)
        assert node.gate() == "ADMIT"
        assert node.log() == logged
        assert node.stop() == 0
