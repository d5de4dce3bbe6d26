"""The pcie check on a real kernel's PCI tree, against lspci."""

import json
import re
import subprocess

import pytest

from checks.pcie.config_space import ACS_BITS

ROOT_PORT, DRIVE = "0000:00:10.0", "0000:01:00.0"
DEVICES = "/sys/bus/pci/devices"


def in_guest(guest, code, user="root"):
    script = f"import json; from checks.pcie import config_space, tree; print(json.dumps({code}))"
    return json.loads(guest.run(f"setpriv --reuid {user} /opt/lab/bin/python -", stdin=script).stdout)


def lspci(guest, tmp_path, address):
    """The guest has no lspci, so the host's decodes a dump of the function's config space."""
    space = bytes.fromhex(guest.run(f"od -An -v -tx1 {DEVICES}/{address}/config").stdout)
    rows = (f"{at:02x}: {space[at : at + 16].hex(' ')}\n" for at in range(0, len(space), 16))
    (dump := tmp_path / "dump").write_text(f"{address} function\n{''.join(rows)}")
    return subprocess.run(["lspci", "-vvv", "-F", dump], capture_output=True, text=True, check=True).stdout


def test_the_guests_own_tree_passes_and_its_link_is_the_one_that_lspci_shows(guest, guest_agent, tmp_path):
    guest_agent.configure("[checks.pcie]")
    result = guest_agent.serve().report()["pcie"]
    assert (result["status"], result["findings"], result["summary"]) == ("pass", [], "1 link")

    models = f"{{'{DRIVE}': tree.identify('{DEVICES}/{DRIVE}')}}"
    read = f"(lambda t: [t.parts[0].hops, t.links['{DRIVE}'].now.speed, t.links['{DRIVE}'].now.width])"
    hops, speed, width = in_guest(guest, f"{read}(tree.read_tree(str, '/sys', {models}, True))")
    assert hops == [[DRIVE, ROOT_PORT]]
    assert re.search(rf"LnkSta:\s+Speed {speed:g}GT/s[^,]*, Width x{width}\b", lspci(guest, tmp_path, DRIVE))


@pytest.fixture
def set_acs(guest, tmp_path):
    control = int(re.search(r"\[(\w+) v1\] Access Control", lspci(guest, tmp_path, ROOT_PORT))[1], 16) + 6

    def set_acs(bits):
        guest.run(
            rf"printf '\x{bits:02x}' | dd of={DEVICES}/{ROOT_PORT}/config bs=1 seek={control} conv=notrunc"
        )

    yield set_acs
    set_acs(0)


def test_a_root_ports_acs_is_read_as_lspci_reads_it(guest, set_acs, tmp_path):
    read = f"config_space.acs_control('{DEVICES}/{ROOT_PORT}')"
    for bits in (0b0000000, 0b0011101, 0b1010010):
        set_acs(bits)
        control = in_guest(guest, read)
        ours = " ".join(f"{name}{'-+'[control >> at & 1]}" for at, name in enumerate(ACS_BITS))
        assert (control, ours) == (bits, re.search(r"ACSCtl:\s+(.*)", lspci(guest, tmp_path, ROOT_PORT))[1])
    assert in_guest(guest, read, user="nobody") is None
