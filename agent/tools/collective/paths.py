"""Making NCCL take a path, and reading in its log which one it took."""

import re
from collections.abc import Iterable, Mapping, Sequence

from msgspec import Struct

from agent.errors import UsageError
from agent.tools.collective.model import Path
from agent.tools.collective.settings import INTERFACES, Settings
from checks.all_reduce.environment import NO_NIC, base_environment

LOG_VARIABLE = "NCCL_DEBUG_FILE"
_LOGGING = {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_SUBSYS": "INIT"}
# Between two nodes NCCL would pick a tree, whose bus bandwidth hides a slow network.
_NICS = {"NCCL_MNNVL_ENABLE": "0", "NCCL_IB_DISABLE": "0", "NCCL_ALGO": "Ring"}
_FORCED: dict[Path, dict[str, str]] = {
    "nvlink": {"NCCL_MNNVL_ENABLE": "1", "NCCL_P2P_DISABLE": "0"},
    "nics": _NICS,
    "rails": {**_NICS, "NCCL_CROSS_NIC": "0"},
    "default": {},
}
_NETWORK_CHOICE = ("NCCL_NET", "NCCL_NET_PLUGIN", "NCCL_IB_DISABLE")

# These follow init.cc, transport/net.cc, transport/coll_net.cc and transport/net_ib/init.cc.
_MNNVL = re.compile(r"NCCL INFO .*\bMNNVL 1\b")
_VIA = re.compile(r"\] via (?:COLL)?NET/([^/]+)/(\d+)")
_DEVICE = re.compile(r" \[(\d+)\]([^:\s]+):")
_MOST_WARNINGS = 20


class Route(Struct, omit_defaults=True):
    """What one rank's log says of the way that its data took."""

    mnnvl: bool = False
    networks: list[str] = []  # such as IB or Socket
    nics: list[str] = []
    warnings: list[str] = []


def environment(
    inherited: Mapping[str, str], settings: Settings, path: Path, has_nics: bool
) -> dict[str, str]:
    network = {}
    if path == "nvlink":
        network = NO_NIC
    elif (has_nics or path != "default") and not settings.env.keys() & _NETWORK_CHOICE:
        network = {"NCCL_NET": "IB"}  # fail rather than fall back to sockets
    base = base_environment(inherited)
    if "NCCL_NET" in settings.env:
        del base["NCCL_NET_PLUGIN"]  # the network that it names may be a plugin's
    return {
        **base,
        **{name: inherited[name] for name in INTERFACES if name in inherited},
        **network,
        **{name: str(value) for name, value in settings.env.items()},
        **_LOGGING,
        **_FORCED[path],
    }


def refuse_what_defeats(settings: Settings, paths: Iterable[Path]) -> None:
    """Raises UsageError if `env` would take a trial off its path, or hide where it went."""
    if not settings.on_nvidia:
        if others := [path for path in paths if path != "default"]:
            raise UsageError(
                f"the path {others[0]} needs NCCL, not {settings.torch_backend}; leave out --paths"
            )
        return
    if logging := settings.env.keys() & {LOG_VARIABLE, *_LOGGING}:
        raise UsageError(f"env may not set {min(logging)}: NCCL's log must show which path the data took")
    for path in paths:
        for name, value in settings.env.items():
            given = str(value).lower()
            sockets = (name, given) == ("NCCL_NET", "socket") and path in ("nics", "rails")
            if sockets or _FORCED[path].get(name, given).lower() != given:
                raise UsageError(
                    f"env: with {name} = {value}, the path {path} would not be tested; "
                    "remove it, or leave that path out with --paths"
                )


def route_in(lines: Iterable[str]) -> Route:
    route, names, used = Route(), {}, set()
    for line in lines:
        if "NCCL WARN" in line:
            route.warnings += [line.strip()[:1000]][: _MOST_WARNINGS - len(route.warnings)]
        elif via := _VIA.search(line):
            used.add((via[1], via[2]))
        elif "NET/IB : Using" in line:
            names = dict(_DEVICE.findall(line))
        elif _MNNVL.search(line):
            route.mnnvl = True
    route.networks = sorted({network for network, _ in used})
    route.nics = sorted(
        {names[number] for network, number in used if number in names and network != "Socket"}
    )
    return route


def wrong_path(path: Path, routes: Sequence[Route], *, sockets_allowed: bool) -> str:
    """Why one node's ranks, or its rank of one rail, did not take the path. Empty if they did."""
    networks = sorted({network for route in routes for network in route.networks})
    if path == "nvlink":
        if not all(route.mnnvl for route in routes):
            return "NCCL's log does not show multi-node NVLink in use"
        return f"NCCL sent data over the network ({networks[0]}), not NVLink alone" if networks else ""
    if "Socket" in networks and not (path == "default" and sockets_allowed):
        return "NCCL fell back to sockets"
    if path == "default":
        return ""
    if any(route.mnnvl for route in routes):
        return "NCCL used multi-node NVLink, not the NICs"
    return "" if networks else "NCCL's log shows no data on the NICs"
