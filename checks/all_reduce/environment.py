"""How NCCL and gloo are set up in a rank's environment."""

import os
from collections.abc import Mapping

from checks.all_reduce.settings import SHORTCUTS_OFF, Settings
from checks.ranks.environment import cleaned

_TUNING = ("NCCL_", "TORCH_NCCL_", "TORCH_DISTRIBUTED_", "GLOO_")

_DEFAULTS = {
    "NCCL_CONF_FILE": os.devnull,  # in place of ~/.nccl.conf
    "NCCL_DEBUG": "WARN",
    "NCCL_DEBUG_FILE": "",  # /etc/nccl.conf must not send away the log that the verdict rests on
    "NCCL_NET_PLUGIN": "none",
    "NCCL_RAS_ENABLE": "0",  # it would listen on a fixed port, which a job's NCCL wants too
}
# NCCL sets up a network even on one node. A sick NIC must not fail a test of NVLink.
NO_NIC = {"NCCL_NET": "Socket", "NCCL_IB_DISABLE": "1"}
_TRANSPORTS = {
    "nvlink": {**NO_NIC, "NCCL_MNNVL_ENABLE": "0"},
    # NCCL drops MNNVL silently where it cannot have it. Only its INFO log says which it did.
    "mnnvl": {**NO_NIC, "NCCL_MNNVL_ENABLE": "1", "NCCL_DEBUG": "INFO", "NCCL_DEBUG_SUBSYS": "INIT"},
    "ib_loopback": {
        "NCCL_NET": "IB",  # fail rather than fall back to sockets
        "NCCL_IB_DISABLE": "0",
        "NCCL_NET_DISABLE_INTRA": "0",
        **SHORTCUTS_OFF,
        "NCCL_MNNVL_ENABLE": "0",
    },
}
_ON_THIS_NODE = {
    "NCCL_SOCKET_IFNAME": "lo",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_OOB_NET_ENABLE": "0",
    "MASTER_ADDR": "127.0.0.1",
}


def base_environment(inherited: Mapping[str, str]) -> dict[str, str]:
    return cleaned(inherited, _TUNING) | _DEFAULTS


def rank_environment(inherited: Mapping[str, str], settings: Settings) -> dict[str, str]:
    return {
        **base_environment(inherited),
        **_TRANSPORTS[settings.transport],
        **{name: str(value) for name, value in settings.env.items()},
        **_ON_THIS_NODE,
    }
