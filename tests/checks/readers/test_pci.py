from checks.readers.pci import nvidia_gpus
from tests.standins.nvml import add_pci_device


def test_only_gpus_that_this_hosts_jobs_could_use_are_listed(tmp_path):
    add_pci_device(tmp_path, "0018:06:00.0")
    add_pci_device(tmp_path, "0000:3b:00.0", pci_class="0x030000", driver=None)
    add_pci_device(tmp_path, "0000:3b:00.1", pci_class="0x040300", driver="snd_hda_intel")
    add_pci_device(tmp_path, "0000:05:00.0", pci_class="0x068000", driver="nvidia-nvswitch")
    add_pci_device(tmp_path, "0000:02:00.0", vendor="0x1a03", pci_class="0x030000", driver="ast")
    add_pci_device(tmp_path, "0000:5d:00.0", driver="vfio-pci")
    add_pci_device(tmp_path, "0009:01:00.0", driver="nvgrace_gpu_vfio_pci")
    (add_pci_device(tmp_path, "0018:06:00.4") / "physfn").symlink_to("../0018:06:00.0")
    (tmp_path / "bus/pci/devices/0000:ff:00.0").mkdir()  # being unplugged
    assert nvidia_gpus(str(tmp_path)) == ["0000:3b:00.0", "0018:06:00.0"]


def test_a_machine_without_a_pci_bus_has_none(tmp_path):
    assert nvidia_gpus(str(tmp_path)) == []
