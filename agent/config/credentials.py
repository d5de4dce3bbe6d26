"""What guards the TCP port: a bearer token and a TLS certificate, each optional and read from files."""

import re
import ssl

from agent.config.files import ConfigError
from agent.config.schema import AgentTable
from checks.readers.permissions import writable_by_others


def read(agent: AgentTable) -> tuple[bytes | None, ssl.SSLContext | None]:
    """Raises ConfigError."""
    token = _token(agent.token_file) if agent.token_file else None
    tls = (
        _tls(agent.tls_cert_file, agent.tls_key_file) if agent.tls_cert_file and agent.tls_key_file else None
    )
    return token, tls


def _token(path: str) -> bytes:
    token = _contents("token_file", path).strip()
    if not token:
        raise ConfigError(f"agent.token_file: {path} is empty")
    if not re.fullmatch(rb"[ -~]{1,2048}", token):
        raise ConfigError(f"agent.token_file: {path} must hold one line of ASCII, 2048 bytes at most")
    if how := writable_by_others(path):
        raise ConfigError(f"agent.token_file: root will not use a token that others can write ({how})")
    return token


def _tls(certificate: str, key: str) -> ssl.SSLContext:
    # OpenSSL's own errors do not say which file they mean.
    for name, path, label in (
        ("tls_cert_file", certificate, "CERTIFICATE"),
        ("tls_key_file", key, "PRIVATE KEY"),
    ):
        if f"{label}-----".encode() not in _contents(name, path):
            raise ConfigError(f"agent.{name}: {path} holds no {label.lower()} in PEM format")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(certificate, key, password=b"")  # else OpenSSL would prompt for one
    except OSError as error:
        raise ConfigError(
            f"agent.tls_key_file: {key} must be the key of {certificate}, with no passphrase: {error}"
        ) from None
    return context


def _contents(name: str, path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read(1 << 20)
    except OSError as error:
        raise ConfigError(f"agent.{name}: {path}: {error.strerror}") from None
