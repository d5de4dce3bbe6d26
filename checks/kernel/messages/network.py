"""Network adapters and network file systems. Drivers' files are those below drivers/net/ethernet/."""

from checks.kernel import reasons
from checks.kernel.messages import ADDRESS


def _driver(names: str) -> str:
    """What dev_err and netdev_err put before a message."""
    return rf"(?:{names}) ({ADDRESS})(?: \S+| \S+ \(uninitialized\)| \(unnamed net_device\) \(uninitialized\))?: "


_MLX5 = rf"mlx5_core ({ADDRESS}): (?:\w+:\d+:(?:\(pid \d+\):)? )?"
_BNXT, _ENA = _driver("bnxt_en"), _driver("ena")
_EFA = rf"(?:{_driver('efa')}|infiniband ((?:efa_|rdmap)\w+): )"
# The source's place, or an old release's message number (cfs_vprint_to_console in tracefile.c).
_PLACE = r"(?:Error)?: (?:\d+:\d+:\([\w.-]+:\d+:\w+\(\)\) |[0-9a-f]+-[0-9a-f]: )?"
# The subject is the file system, since an outage names each of its targets, and there can be thousands.
_TARGET = r"(?:([\w-]{1,16}?)-(?:OST|MDT)[0-9a-f]{4}|MG[CS])"

FAULTS = {
    reasons.NIC_DISABLED: [
        # mellanox/mlx5/core/health.c and mellanox/mlx4/catas.c and reset.c
        rf"{_MLX5}health recovery (?:failed|flow aborted)",
        rf"{_driver('mlx4_core')}(?:Fail to reset HCA|PCI device did not come back after reset)",
        # broadcom/bnxt/bnxt.c
        rf"{_BNXT}(?:Firmware reset aborted|Failed to reinitialize after aborted|bnxt_open\(\) failed during)",
        # amazon/ena/ena_netdev.c
        rf"{_ENA}Reset attempt failed\. Can not reset the device",
        # drivers/infiniband/hw/efa/efa_com.c closes the queue for good when a command times out.
        rf"{_EFA}Admin queue is closed",
        # intel/: ice_main.c, ixgbe_main.c, igb_main.c, igc_main.c and iavf_main.c
        rf"{_driver('ice')}(?:Rebuild failed, unload and reload|Error resetting device\. Please reload)",
        rf"{_driver('ixgbe')}(?:Adapter removed|Network adapter has been stopped because it has over heated)",
        rf"{_driver('ig[bc]|iavf')}(?:PCIe link lost|Reset never finished)",
        # google/gve/gve_main.c
        rf"{_driver('gve|gvnic')}Reset failed! !!! DISABLING ALL QUEUES",
    ],
    reasons.NIC_OVERHEATED: [
        rf"{_MLX5}(?:Port module event\[error\]: .*|Health issue observed, )?High [Tt]emperature"
    ],
    reasons.NIC_FIRMWARE: [
        # mellanox/mlx5/core/: health.c, cmd.c and main.c
        rf"{_MLX5}(?:device's health compromised|Fatal error \d+ detected|PCI slot is unavailable)",
        rf"{_MLX5}(?:synd 0x1: firmware internal error|mlx5_init_one failed|Firmware over \d+ MS in )",
        rf"{_MLX5}Health issue observed, .*(?:EMERGENCY|ALERT|CRITICAL|ERROR):",
        rf"{_MLX5}.{{0,80}} timeout\. Will cause a leak of a command resource",
        rf"{_driver('mlx4_core')}(?:Internal error detected|device is going to be reset)",
        rf"{_BNXT}(?:Firmware fatal|Fatal firmware) reset event",
        rf"{_BNXT}(?:Detected firmware fatal condition|Firmware not responding)",
        # amazon/ena/: ena_netdev.c and ena_com.c
        rf"{_ENA}(?:Keep alive watchdog timeout|Trigger reset is on|ENA admin queue is not in running state)",
        rf"{_ENA}(?:Device reset failed|Can not reset device|FW isn't responsive|The ena device didn't send a)",
        # drivers/infiniband/hw/efa/: efa_com.c and efa_main.c. A command that is refused can be a job's doing.
        rf"{_EFA}(?:The device (?:didn't send any|sent a) completion|Wait for completion \(polling\) timeout)",
        rf"{_EFA}(?:Reading register timed out|Device isn't ready|Reset indication didn't|EFA device init failed)",
        rf"{_driver('i40e|ixgbe|ice')}(?:Firmware recovery mode detected|PF reset failed)",
    ],
    reasons.NIC_TIMEOUT: [
        # net/sched/sch_generic.c
        r"NETDEV WATCHDOG: (\S+) \(\w+\): transmit queue \d+ timed out",
        rf"[\w-]+ {ADDRESS} (\S+): NETDEV WATCHDOG: CPU: \d+: transmit queue \d+ timed out",
        # amazon/ena/ena_netdev.c
        rf"{_ENA}(?:(?:\[1/2\] )?Lost TX completions are|The number of lost tx completions is) above",
        rf"{_ENA}(?:Potential MSIX issue on [RT]x side|TX q \d+ is paused for too long)",
    ],
    reasons.NFS_NOT_RESPONDING: [r"nfs: server (\S{1,255}) not responding"],
    reasons.LUSTRE_CONNECTION: [
        # Lustre's lustre/ptlrpc/import.c
        rf"Lustre{_PLACE}(?:\S+: )?This client was evicted by {_TARGET}",
        rf"Lustre{_PLACE}\S+: Connection to (?:service )?{_TARGET}\S* .{{0,80}} was lost",
        # lustre/ptlrpc/client.c. Only errors of the connection count, since a job can get ENOENT or EDQUOT.
        rf"Lustre{_PLACE}{_TARGET}\S*: operation \w+ to node \S+ failed: rc = -(?:5|19|107|108|110|113)\b",
        rf"Lustre{_PLACE}@@@ Request sent has (?:timed out|failed due to network error)",
        # lnet/klnds/o2iblnd/o2iblnd_cb.c
        rf"LNet{_PLACE}(?:Timed out (?:tx|RDMA with )|Fatal device error for NI)",
    ],
    # lbug_with_loc in Lustre's debug.c, which stops the thread for good
    reasons.OOPS: [rf"(?:Lustre|LNet){_PLACE}LBUG$"],
}

RECOVERIES = {
    reasons.NIC_DISABLED: [
        rf"{_MLX5}(?:health recovery succeeded|firmware version: )",
        rf"{_ENA}Device reset completed(?: successfully|, status: 0)",
    ],
    reasons.NFS_NOT_RESPONDING: [r"nfs: server (\S{1,255}) OK"],
}
