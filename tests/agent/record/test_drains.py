import asyncio

import pytest

from agent.events.kinds import DrainCounted
from agent.record import drains
from checks import KernelRecord
from checks.readers import labels
from tests.agent.record.scene import CHECKS, GPU1, play, xid
from tests.node import eventually
from tests.standins.nvme import install_drives
from tests.standins.nvml import install_gpus
from tests.standins.rdma import install_ports

XID = "NVRM: Xid (PCI:0009:06:00): 48, pid=4242, name=python3, An uncorrectable double bit error"


def test_the_records_around_a_fault_outlast_a_flood_and_the_excerpt_is_bounded():
    excerpt = drains.Excerpt(GPU1)
    texts = [*["early"] * 1000, "just before", XID, "just after", *["noise"] * 3000, *[XID] * 5000, "last"]
    for number, text in enumerate(texts):
        excerpt.add(KernelRecord(number, number, text))
    lines = excerpt.summary().splitlines()
    assert [line.partition("] ")[2] for line in lines[49:52]] == ["just before", XID, "just after"]
    assert (lines[-1].endswith("last"), lines[101], len(lines) < 1600) == (True, "...", True)


def test_a_hardware_drain_is_counted_for_good_and_keeps_the_kernel_s_records(node, monkeypatch):
    monkeypatch.setattr(drains, "_AFTERMATH_SECONDS", 0)
    node.configure(CHECKS)
    node.log_kernel(XID)

    async def story(scene):
        scene.publish(DrainCounted("xid", xid(48, GPU1)))
        await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()})
        return scene.parts.drains.counts, await scene.history(kinds=("drain",))

    play(node, story)
    assert XID in next(node.state_dir.glob("evidence/hardware.drains/*-xid/kernel.log")).read_text()
    counts, history = play(node, story)
    assert (counts, [entry.finding.serial for entry in history]) == ({"xid": 2}, ["1659", "1659"])


def test_a_card_s_and_a_drive_s_labels_are_read(node):
    (drive,), (port,) = install_drives(node, 1), install_ports(node, 1)
    fields = b"PN\x0dMCX75310AAS  " + b"SN\x06MT2301" + b"RV\x01\x00"
    vpd = b"\x82\x0a\x00ConnectX-7" + b"\x90" + len(fields).to_bytes(2, "little") + fields + b"\x78"
    (port.pci / "vpd").write_bytes(vpd)
    of_drive, of_card = labels.read_others(lambda *step: None, str(node.sysfs))
    assert (of_drive.address, bool(of_drive.serial and of_drive.firmware)) == (drive.address, True)
    assert (of_card.model, of_card.part_number, of_card.serial) == ("ConnectX-7", "MCX75310AAS", "MT2301")
    assert all(labels.parse_vpd(vpd[:end]).keys() <= {"name", "PN", "SN", "RV"} for end in range(len(vpd)))


@pytest.mark.slow
def test_a_ticket_names_the_part_and_after_a_swap_does_not_name_its_successor(node):
    gpus = install_gpus(node, "gb300", count=2)
    gpus.set_all(vbios="97.10.4A.00.1A", chassis="1821425190023", chassis_slot=19, tray=11)
    gpus.set(1, part_number="900-2G548-0001-000", module=2)
    node.write("sys/bus/pci/slots/7/address", "0009:06:00\n")
    node.configure("[checks.xid]")
    node.serve().gate(job=5)
    node.log_kernel(XID)
    eventually(lambda: node.gate().startswith("DENY"))
    page = " ".join(node.healthctl("snapshot", "--ticket", "--note", "RMA 7").stdout.split())
    for said in (
        "RMA 7",
        "Chassis: 1821425190023 In the chassis: slot 19, tray index 11",
        f"GPU {GPU1} Model: NVIDIA GB300 Serial: 1650000000001 Part number: 900-2G548-0001-000",
        "Firmware: 97.10.4A.00.1A",
        "Slot: module 2, PCI slot 7",
        "still open) XID_ERROR[48]",
        "raised XID_ERROR[48] under 1 job",
        f"] {XID}",
    ):
        assert said in page
    assert node.metric("hardware_drains_total", check="xid") == 0

    node.reboot()
    gpus.set(1, serial="1659999999999", uuid=gpus.uuid(9))
    page = node.healthctl("snapshot", "--ticket").stdout
    assert "Serial 1659999999999 is in its place now" in page
    assert ("1650000000001" in page, "no longer shown" in page, "900-2G548" in page) == (True, True, False)
