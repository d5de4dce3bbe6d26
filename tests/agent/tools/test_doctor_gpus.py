import pytest
from msgspec import structs

from agent.tools.doctor import ignored_gpus, site
from checks import Finding
from tests.standins.nvml import add_pci_device


@pytest.mark.parametrize(
    ("ignored", "gres", "reasons"),
    [
        (3, "gpu:4", ["STILL_OFFERED"]),
        (3, "gpu:h100:2(S:0,2),gpu:h200:2(S:1),shard:8", ["STILL_OFFERED"]),
        (3, "gpu:h100:3(S:0-1),shard:h100:12", []),
        (3, "(null)", []),
        (3, None, []),
        (3, "gpu:nvidia_h100_1g.10gb:21", ["UNANSWERED"]),
        (9, "gpu:4", ["NO_SUCH_GPU"]),
    ],
)
def test_doctor_warns_while_slurm_has_more_gpus_than_are_watched(node, ignored, gres, reasons):
    for number in range(4):
        add_pci_device(node.sysfs, f"0000:0{number}:00.0")
    node.configure(agent=f'ignore_gpus = ["0000:0{ignored}:00.0"]')
    found, _ = site.read(lambda *_: None, (str(node.config), "healthctl", 1))
    notes = ignored_gpus.examine(structs.replace(found, slurm_gres=gres), lambda _: None)
    assert [note.reason for note in notes if isinstance(note, Finding)] == reasons
