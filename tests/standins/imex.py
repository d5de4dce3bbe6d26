"""A stand-in for `nvidia-imex-ctl`, and listings in the forms that the real one prints."""

import json

LEGEND = """Connectivity Table Legend:
I - Invalid - no status
N - Never Connected
D - Disconnected
!V! - Version mismatch
!M! - Node map mismatch
C - Connected

1/5/2026 10:00:00.000
Nodes:
"""
_SCRIPT = """#!/bin/sh
here=$(dirname "$0")
echo "$*" >>"$here/calls"
case $1 in -q | -N) . "$here/answer$1" ;; *) echo "invalid option" >&2; exit 2 ;; esac
"""


def address(index):
    return f"203.0.113.{index + 101}"


def listing(count=4, *, local=0, down=(), apart=(), cell="!V!", versions=None, state=None):
    """The text of `-N`. Nodes in `apart` talk among themselves, and show `cell` to the rest."""

    def link(a, b):
        return "I" if a in down else "D" if b in down else cell if (a in apart) != (b in apart) else "C"

    lines = []
    for index in range(count):
        host = f"* {address(index)} *" if index == local else f"- {address(index)}"
        status, version = ("UNAVAILABLE", "") if index in down else ("READY", "580.82.07")
        version = (versions or {}).get(index, version)
        lines.append(f"Node #{index:<3} {host:<20} - {status:<20} - Version: {version}")
    lines += ["", " Nodes From\\To " + "".join(f"{index:^4}" for index in range(count))]
    lines += [f"{a:>8}       " + "".join(f"{link(a, b):^4}" for b in range(count)) for a in range(count)]
    state = state or ("DEGRADED" if down or apart else "UP")
    return LEGEND + "\n".join(lines) + f"\nDomain State: {state}\n"


def json_listing(count=4, *, apart=(), status="INVALID", versions=None):
    """The output of `-N -j`, which marks no node as local."""
    nodes = {
        str(a): {
            "status": "READY",
            "host": address(a),
            "hostName": f"tray{a}",
            "version": (versions or {}).get(a, "580.82.07"),
            "connections": {
                str(b): {
                    "host": address(b),
                    "status": status if (a in apart) != (b in apart) else "CONNECTED",
                }
                for b in range(count)
            },
        }
        for a in reversed(range(count))
    }
    return json.dumps({"nodes": nodes, "status": "DEGRADED" if apart else "UP"})


def install_imex(node):
    """Put the tool on the node's PATH, with a ready daemon in a healthy domain."""
    return Imex(node)


class Imex:
    def __init__(self, node):
        self._node = node
        self.path = node.write("imex/nvidia-imex-ctl", _SCRIPT)
        self.path.chmod(0o755)
        node.env["PATH"] = f"{self.path.parent}:{node.env['PATH']}"
        self.start()
        self.answer("-N", listing())

    def answer(self, option, text, exit_code=0):
        self._node.write(f"imex/answer{option}", f"cat <<'END'\n{text}\nEND\nexit {exit_code}\n")

    def hang(self, option):
        self._node.write(f"imex/answer{option}", "exec sleep 60\n")

    def start(self, state="READY"):
        self._node.write("proc/900/comm", "nvidia-imex\n")
        self.answer("-q", state)

    def stop(self):
        self._node.write("proc/900/comm", "sleep\n")
        self.answer("-q", "Failed to connect", 1)

    def calls(self):
        log = self.path.with_name("calls")
        return log.read_text().splitlines() if log.exists() else []
