"""A line for each rule of the kernel check, written from the format string that prints it."""

PORT, NIC = "0000:00:03.1", "0000:5e:00.0"
MLX5 = f"mlx5_core {NIC}: poll_health:801:(pid 0): "
UE = "EDAC MC3: 1 UE memory read error on CPU_SrcID#1_MC#1_Chan#2_DIMM#0 (channel:2 slot:0 page:0x1 grain:32)"
LOCKUP = "watchdog: BUG: soft lockup - CPU#7 stuck for 23s! [python:4242]"
GPU = "0000:c5:00.0"
AMD, XE, I915 = f"amdgpu {GPU}: amdgpu: ", f"xe {GPU}: [drm] ", f"i915 {GPU}: [drm] "
ENA, SMMU = f"ena {NIC} ens5: ", "arm-smmu-v3.3.auto"

# By reason: each message, with its subject.
MESSAGES = {
    "MEMORY_UNCORRECTED": [
        (UE, "MC3"),
        ("EDAC MC0: 1 UE on unknown memory (page:0x1 offset:0x0 grain:1)", "MC0"),
        ("mce: Uncorrected hardware memory error in user-access at 3710b3400", ""),
        ("Memory failure: 0x3710b3: recovery action for dirty LRU page: Recovered", ""),
        ("Memory failure: 0x3710b3: Sending SIGBUS to python:77 due to hardware memory corruption", ""),
    ],
    "MACHINE_CHECK_UNCORRECTED": [
        ("mce: [Hardware Error]: CPU 34: Machine Check Exception: 5 Bank 1: bd80000000100134", ""),
        ("[Hardware Error]: Uncorrected, software restartable error.", ""),
        ("{2}[Hardware Error]: event severity: fatal", ""),
        ("SError Interrupt on CPU41, code 0x00000000be000411 -- SError", ""),
    ],
    "MACHINE_CHECK": [
        ("mce: [Hardware Error]: Machine check events logged", ""),
        ("mce: [Hardware Error]: CPU 0: Machine Check: 0 Bank 6: ee2000000040110a", ""),
        ("[Hardware Error]: Deferred error, no action required.", ""),
        ("[Hardware Error]: event severity: fatal", ""),
        ("{1}[Hardware Error]: event severity: recoverable", ""),
        ("MCE: Killing python:77 due to hardware memory corruption fault at 7f0000000000", ""),
    ],
    "PCIE_FATAL": [
        (f"pcieport {PORT}: PCIe Bus Error: severity=Uncorrected (Fatal), type=Transaction Layer", PORT),
        (f"nvidia {NIC}: AER: PCIe Bus Error: severity=Uncorrectable (Fatal), type=Inaccessible", NIC),
        (f"pcieport {PORT}: AER: Multiple Uncorrected (Fatal) error received: {NIC}", NIC),
        (f"pcieport {PORT}: AER: Uncorrectable (Fatal) error message received from {NIC}", NIC),
        (f"pcieport {PORT}: DPC: containment event, status:0x1f05, ERR_FATAL received from {NIC}", PORT),
    ],
    "PCIE_ERROR": [
        (f"pcieport {PORT}: PCIe Bus Error: severity=Uncorrectable (Non-Fatal), type=Transaction", PORT),
        (f"pcieport {PORT}: AER: Uncorrected (Non-Fatal) error received: {NIC}", NIC),
        (f"pcieport {PORT}: DPC: containment event, status:0x1f01 source:0x0000", PORT),
        (f"pcieport {PORT}: AER: device recovery failed", PORT),
    ],
    "NVME_DISABLED": [
        ("nvme nvme2: Disabling device after reset failure: -19", "nvme2"),
        ("nvme nvme2: Removing after probe failure status: -19", "nvme2"),
    ],
    "NVME_RESET": [
        ("nvme nvme3: Removing after probe failure status: 0", "nvme3"),
        ("nvme nvme0: controller is down; will reset: CSTS=0xffffffff, PCI_STATUS=0x10", "nvme0"),
        ("nvme nvme0: I/O 12 QID 4 timeout, reset controller", "nvme0"),
        ("nvme nvme4: I/O tag 22 (2016) opcode 0x2 (Admin Cmd) QID 0 timeout, reset controller", "nvme4"),
        ("nvme nvme0: Device not ready; aborting reset, CSTS=0x1", "nvme0"),
    ],
    "NVME_TIMEOUT": [("nvme nvme0: I/O tag 7 (a007) QID 3 timeout, completion polled", "nvme0")],
    "DISK_ERROR": [
        ("I/O error, dev nvme0n1, sector 8 op 0x0:(READ) flags 0x0 phys_seg 1 prio class 2", "nvme0n1"),
        ("blk_update_request: critical medium error, dev sda, sector 8", "sda"),
        ("nvme0n1: I/O Cmd(0x2) @ LBA 0, 8 blocks, I/O Error (sct 0x3 / sc 0x71)", "nvme0n1"),
        ("block nvme0n1: no available path - failing I/O", "nvme0n1"),
    ],
    "FILESYSTEM_ERROR": [
        ("EXT4-fs error (device dm-0): ext4_find_entry:1455: inode #2: comm ls: reading directory", "dm-0"),
        ("Aborting journal on device dm-0-8.", "dm-0"),
        ("XFS (md0): Metadata CRC error detected at xfs_agf_read_verify+0x1/0x2, xfs_agf block 0x1", "md0"),
        ("BTRFS: error (device sda2: state A) in __btrfs_free_extent:3092: errno=-5 IO failure", "sda2"),
    ],
    "FILESYSTEM_DOWN": [
        ("EXT4-fs (sdb1): shut down requested (2)", "sdb1"),
        ("EXT4-fs (nvme0n1p2): Remounting filesystem read-only", "nvme0n1p2"),
        ("XFS (md0): Metadata I/O Error (0x1) detected at f+0x1 (a.c:1).  Shutting down filesystem.", "md0"),
        ("XFS (md0): Filesystem has been shut down due to log error (0x2).", "md0"),
        ("BTRFS info (device sda2: state EA): forced readonly", "sda2"),
    ],
    "NIC_FIRMWARE": [
        (MLX5 + "device's health compromised - reached miss count", NIC),
        (MLX5 + "Fatal error 1 detected", NIC),
        (MLX5 + "Health issue observed, firmware internal error, severity(3) ERROR:", NIC),
        (MLX5 + "2RST_QP(0x50a) timeout. Will cause a leak of a command resource", NIC),
        (f"mlx5_core {NIC}: poll_health:825: device's health compromised - reached miss count.", NIC),
        (f"bnxt_en {NIC} eth2: Firmware fatal reset event, data1: 0x1, data2: 0x2", NIC),
        (f"bnxt_en {NIC} eth2: Fatal firmware reset event, data1: 0x201, data2: 0x2, min wait 1300 ms", NIC),
        (f"mlx4_core {NIC}: Internal error detected:", NIC),
        (f"i40e {NIC}: Firmware recovery mode detected. Limiting functionality.", NIC),
        (ENA + "Keep alive watchdog timeout, 6100 msecs since last keep alive.", NIC),
        (ENA + "ENA admin queue is not in running state!", NIC),
        (f"ena {NIC} (unnamed net_device) (uninitialized): Device reset failed", NIC),
        (f"efa {NIC} rdmap94s0: The device didn't send any completion for admin cmd REG_MR(7) status 0", NIC),
        ("infiniband efa_0: Wait for completion (polling) timeout", "efa_0"),
    ],
    "NIC_OVERHEATED": [
        (MLX5 + "High temperature on sensors with bit set 0 8000", NIC),
        (f"mlx5_core {NIC}: Port module event[error]: module 0, Cable error, High Temperature", NIC),
    ],
    "NIC_TIMEOUT": [
        ("NETDEV WATCHDOG: eth0 (ixgbe): transmit queue 3 timed out", "eth0"),
        (f"mlx5_core {NIC} ens1: NETDEV WATCHDOG: CPU: 4: transmit queue 3 timed out 15000 ms", "ens1"),
        (ENA + "Lost TX completions are above the threshold (200 > 128). Completion transmission", NIC),
        (ENA + "The number of lost tx completions is above the threshold (200 > 128). Reset the device", NIC),
    ],
    "SOFT_LOCKUP": [
        (LOCKUP, ""),
        ("rcu: INFO: rcu_preempt detected stalls on CPUs/tasks:", ""),
        ("BUG: workqueue lockup - pool cpus=3 node=0 flags=0x0 nice=0 stuck for 57s!", ""),
    ],
    "HARD_LOCKUP": [("NMI watchdog: Watchdog detected hard LOCKUP on cpu 12", "")],
    "HUNG_TASK": [("INFO: task kworker/u8:2:91 blocked for more than 120 seconds.", "")],
    "OOPS": [
        ("Oops: 0000 [#1] PREEMPT SMP NOPTI", ""),
        ("Internal error: Oops: 0000000096000004 [#1] SMP", ""),
        ("BUG: kernel NULL pointer dereference, address: 0000000000000008", ""),
        ("Unable to handle kernel paging request at virtual address ffff800012340000", ""),
        ("LustreError: 77:0:(osc_cache.c:1141:osc_extent_make_ready()) LBUG", ""),
    ],
    "NFS_NOT_RESPONDING": [("nfs: server 192.0.2.7 not responding, still trying", "192.0.2.7")],
    "PANIC": [("Kernel panic - not syncing: Fatal exception in interrupt", "")],
    "GPU_UNCORRECTED": [
        (AMD + "3 uncorrectable hardware errors detected in umc block", GPU),
        (AMD + "{4}socket: 2, die: 1, 1 new uncorrectable hardware errors detected in gfx block", GPU),
        (f"amdgpu {GPU}: {{2}}uncorrectable hardware error(ERREVENT_ATHUB_INTERRUPT) detected!", GPU),
        (AMD + "This GPU is in BAD status.", GPU),
        (AMD + "Saved bad pages 130 reaches threshold value 128", GPU),
        (XE + "*ERROR* [Hardware Error]: HBM SS0: Channel1 SOC uncorrectable-errors detected", GPU),
    ],
    "GPU_WEDGED": [
        (AMD + "GPU reset(3) failed", GPU),
        (AMD + "GPU reset end with ret = -62", GPU),
        (AMD + "device lost from bus!", GPU),
        (AMD + "Fatal error during GPU init", GPU),
        ("[drm:amdgpu_job_timedout [amdgpu]] *ERROR* GPU Recovery Failed: -110", ""),
        (XE + f"*ERROR* CRITICAL: Xe has declared device {GPU} as wedged.", GPU),
        ("[drm:amdgpu_pci_slot_reset [amdgpu]] *ERROR* PCIe error recovery failed, err:-22", ""),
        (I915 + "*ERROR* Failed to re-initialize GPU[0], declaring it wedged!", GPU),
        (XE + "device wedged, needs recovery", GPU),
        (XE + "*ERROR* GT1: reset failed (-ETIMEDOUT)", GPU),
        (I915 + "*ERROR* GT0: Failed to initialize GPU, declaring it wedged!", GPU),
    ],
    "GPU_RESET": [
        (AMD + "GPU reset begin!", GPU),
        (AMD + "GPU reset(1) succeeded!", GPU),
        (f"amdgpu {GPU}: [drm] device wedged, but recovered through reset", GPU),
        (
            "[drm:amdgpu_job_timedout [amdgpu]] *ERROR* ring gfx_0.0.0 timeout, signaled seq=4, emitted seq=6",
            "",
        ),
        (XE + "Tile0: GT0: Engine reset: engine_class=bcs, logical_mask: 0x1, guc_id=9", GPU),
        (I915 + "GPU HANG: ecode 12:1:0020fffe, in python [1676]", GPU),
        (I915 + "Resetting rcs0 for preemption time out", GPU),
    ],
    "GPU_ERROR": [
        (AMD + "{9}socket: 0, die: 3, 2 new deferred hardware errors detected in umc block", GPU),
        (AMD + "RAS poison consumption, unmap queue flow succeeded: client id 10", GPU),
        (AMD + "SMU: I'm not done with your previous command: SMN_C2PMSG_66:0x0000000E", GPU),
        (AMD + "ERROR: GPU over temperature range(SW CTF) detected!", GPU),
        (XE + "*ERROR* GT0: load failed: status = 0x40000056, time = 9ms", GPU),
        (I915 + "*ERROR* GT0: Failed to reset GuC, ret = -110", GPU),
        (I915 + "*ERROR* GT0: GUC: TLB invalidation response timed out for seqno 7", GPU),
    ],
    "NIC_DISABLED": [
        (MLX5 + "health recovery flow aborted, PCI reads still not working", NIC),
        (MLX5 + "health recovery failed", NIC),
        (f"mlx4_core {NIC}: Fail to reset HCA", NIC),
        (f"bnxt_en {NIC} eth2: Firmware reset aborted", NIC),
        (f"ena {NIC}: Reset attempt failed. Can not reset the device", NIC),
        (f"efa {NIC} rdmap94s0: Admin queue is closed", NIC),
        (f"ice {NIC}: Rebuild failed, unload and reload driver", NIC),
        (f"ixgbe {NIC}: Adapter removed", NIC),
        (f"igb {NIC} eno1: PCIe link lost", NIC),
        (f"gvnic {NIC}: Reset failed! !!! DISABLING ALL QUEUES !!!", NIC),
    ],
    "IOMMU_DISABLED": [(f"arm-smmu-v3 {SMMU}: device has entered Service Failure Mode!", SMMU)],
    "IOMMU_ERROR": [
        (f"arm-smmu-v3 {SMMU}: event 0x10 received:", SMMU),
        (f"arm-smmu-v3 {SMMU}: event: F_TRANSLATION client: {NIC} sid: 0x100 ssid: 0x0 iova: 0x0", SMMU),
        (f"arm-smmu-v3 {SMMU}: unexpected global error reported (0x00000001), this could be serious", SMMU),
        (f"arm-smmu-v3 {SMMU}: CMD_SYNC timeout at 0x00000102 [hwprod 0x00000103, hwcons 0x00000101]", SMMU),
    ],
    "LUSTRE_CONNECTION": [
        (
            "LustreError: work-OST001a-osc-ffff91: This client was evicted by work-OST001a; in progress",
            "work",
        ),
        (
            "Lustre: work-MDT0000-mdc-ffff91: Connection to work-MDT0000 (at 192.0.2.7@o2ib) was lost; in",
            "work",
        ),
        (
            "LustreError: 166-1: MGC192.0.2.7@tcp: Connection to MGS (at 192.0.2.7@tcp) was lost; in progress",
            "",
        ),
        (
            "LustreError: 11-0: a-OST0003-osc-ffff91: operation ost_write to node 192.0.2.7@tcp failed: rc = -107",
            "a",
        ),
        (
            "Lustre: 77:0:(client.c:2295:ptlrpc_expire_one_request()) @@@ Request sent has timed out for slow",
            "",
        ),
        (
            "LNetError: 77:0:(o2iblnd_cb.c:3442:kiblnd_check_conns()) Timed out RDMA with 192.0.2.7@o2ib (31)",
            "",
        ),
    ],
}
CASES = [(reason, *message) for reason, messages in MESSAGES.items() for message in messages]
FAILURES = {
    "MEMORY_UNCORRECTED",
    "MACHINE_CHECK_UNCORRECTED",
    "PCIE_FATAL",
    "NVME_DISABLED",
    "GPU_UNCORRECTED",
    "GPU_WEDGED",
    "NIC_DISABLED",
    "IOMMU_DISABLED",
}
