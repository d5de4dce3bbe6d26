"""A QEMU guest with systemd, kernel NFS, an NVMe drive and soft-RoCE, where tests may break anything."""

import contextlib
import itertools
import json
import os
import shlex
import shutil
import socket
import subprocess
import tempfile
import time
import warnings
from pathlib import Path

from tests.node import eventually

NVME = "/dev/disk/by-path/pci-0000:01:00.0-nvme-1"
NVME_BYTES = 256 << 20
NVME_DEVICE = {"id": "nvme0", "bus": "bay", "drive": "flash"}
NVME_OBJECT = "/machine/peripheral/nvme0"
BOOT_SECONDS = 300
# Drivers that udev would load for QEMU's board, for seconds each.
BLACKLIST = "modprobe.blacklist=ahci,button,evdev,i2c_i801,kvm_amd,lpc_ich,pcspkr,powernow_k8,psmouse"


class Channel:
    """JSON lines over one of QEMU's sockets. A reply carries its request's id."""

    def __init__(self, path):
        self.socket = socket.socket(socket.AF_UNIX)
        eventually(lambda: self.socket.connect_ex(str(path)) == 0)
        self.ids = itertools.count()
        self.unread = b""

    def ask(self, request, timeout):
        return self.receive(self.send(request, timeout), timeout)

    def send(self, request, timeout):
        number = next(self.ids)
        self.socket.settimeout(timeout)
        self.socket.sendall(json.dumps({**request, "id": number}).encode() + b"\n")
        return number

    def receive(self, number, timeout):
        deadline = time.monotonic() + timeout
        while True:
            while b"\n" not in self.unread:
                self.socket.settimeout(max(deadline - time.monotonic(), 0.001))
                received = self.socket.recv(1 << 20)
                assert received, "QEMU has exited"
                self.unread += received
            line, _, self.unread = self.unread.partition(b"\n")
            if line and (reply := json.loads(line)).get("id") == number:
                return reply


class Guest:
    """`share` is a host folder that the guest sees as /host. `nvme_image` holds the drive's contents."""

    def __init__(self, work):
        self.folder = Path(tempfile.mkdtemp(prefix="hc-guest-"))
        self.share = self.folder / "share"
        self.share.mkdir()
        shutil.copy(work / "healthctl.tar", self.share)
        self.nvme_image = self.folder / "nvme.img"
        with self.nvme_image.open("wb") as image:
            image.truncate(NVME_BYTES)
        self.image = (work / "image").resolve()
        self.qemu = None
        # Nameless, so that a run that is killed leaves no gigabyte behind.
        self._disk_file = tempfile.TemporaryFile()  # noqa: SIM115
        self._disk = f"/proc/{os.getpid()}/fd/{self._disk_file.fileno()}"

    def start(self):
        subprocess.run(["cp", "--reflink=auto", self.image / "root.img", self._disk], check=True)
        self._power_on(nvme={"serial": "LAB0"})
        self.run("""cd /opt/lab/lib/python3*/site-packages
            tar -xf /host/healthctl.tar
            cp bin/healthctl /opt/lab/bin/""")

    def close(self):
        self._power_off()
        self._disk_file.close()
        shutil.rmtree(self.folder)

    def _power_on(self, nvme):
        try:
            self._boot(nvme, BOOT_SECONDS / 2)
        except TimeoutError as error:
            warnings.warn(f"booting again, since {error}", stacklevel=1)
            self._power_off()
            self._boot(nvme, BOOT_SECONDS)

    def _boot(self, nvme, seconds):
        # TCG by name: /dev/kvm can exist inside a virtual machine and yet never boot a kernel.
        command = shlex.split(f"""qemu-system-x86_64 -machine q35 -accel tcg -m 1536 -nodefaults -nic none
            -display none -serial file:console -qmp unix:qmp,server=on,wait=off
            -kernel '{self.image}/vmlinuz' -initrd '{self.image}/initrd'
            -append 'console=ttyS0 quiet mitigations=off cryptomgr.notests no_timer_check {BLACKLIST}'
            -drive file={self._disk},format=raw,if=virtio,cache=unsafe
            -virtfs local,path=share,mount_tag=host,security_model=none
            -device virtio-serial -device virtserialport,chardev=shell,name=shell
            -chardev socket,id=shell,path=shell,server=on,wait=off
            -device pcie-root-port,id=bay,chassis=1,addr=0x10
            -blockdev driver=file,node-name=flash,filename=nvme.img""")
        if nvme:
            command += ["-device", json.dumps({"driver": "nvme", **NVME_DEVICE, **nvme})]
        self.qemu = subprocess.Popen(command, cwd=self.folder, stdin=subprocess.DEVNULL)
        self._shell = Channel(self.folder / "shell")
        self._qmp = Channel(self.folder / "qmp")
        self.qmp("qmp_capabilities")
        console = self.folder / "console"
        deadline = time.monotonic() + seconds
        # Asked once: QEMU holds requests until the guest reads them, and a backlog would slow the boot.
        greeting = self._shell.send({"command": "true", "timeout": BOOT_SECONDS, "stdin": ""}, timeout=5)
        while time.monotonic() < deadline and "Kernel panic" not in console.read_text():
            with contextlib.suppress(TimeoutError):
                self._shell.receive(greeting, timeout=5)
                return
        raise TimeoutError(f"the guest did not boot:\n{console.read_text()[-4000:]}")

    def _power_off(self):
        if self.qemu:
            self.qemu.kill()
            self.qemu.wait()

    def run(self, command, *, timeout=90, check=True, stdin=""):
        """Run `bash -ec COMMAND` as root. At the timeout it is killed, not waited for, and this raises."""
        reply = self._shell.ask({"command": command, "timeout": timeout, "stdin": stdin}, timeout + 15)
        transcript = f"{command}\n{reply['stdout']}{reply['stderr']}"
        if reply["status"] is None:
            raise TimeoutError(f"no exit in {timeout} s: {transcript}")
        assert not check or reply["status"] == 0, f"exit {reply['status']}: {transcript}"
        return subprocess.CompletedProcess(command, reply["status"], reply["stdout"], reply["stderr"])

    def succeeds(self, command):
        return self.run(command, check=False).returncode == 0

    def write(self, path, text, mode=0o644):
        command = f"install -D -m {mode:o} /dev/stdin {shlex.quote(str(path))}"
        self.run(command, stdin=text)

    def read(self, path):
        return self.run(f"cat {shlex.quote(str(path))}").stdout

    def copy(self, file):
        """Hand a host file to the guest, and return its path there."""
        shutil.copy(file, self.share)
        return f"/host/{Path(file).name}"

    def qmp(self, command, **arguments):
        reply = self._qmp.ask({"execute": command, "arguments": arguments}, timeout=60)
        assert "error" not in reply, reply
        return reply["return"]

    def reboot(self, *, clean=False):
        """Cycle the power, after a shutdown if `clean`. The disks and the NVMe bay stay as they are."""
        kept = ("serial", "smart_critical_warning") if self._has_nvme() else ()
        nvme = {name: self.qmp("qom-get", path=NVME_OBJECT, property=name) for name in kept}
        if clean:
            self.run("(sleep 0.5; systemctl poweroff) &")
            self.qemu.wait(BOOT_SECONDS)
        else:
            self.run("sync -f /")
        # A new process, since a boot after QEMU's own reset takes twice as long.
        self._power_off()
        self._power_on(nvme)

    def log_kernel(self, text):
        """Have the kernel itself log a line (facility 0). It appends ` IN= OUT=lo ...`."""
        assert len(text) < 127, "nftables cuts a longer prefix"
        self.run(
            "nft -f -; echo >/dev/udp/127.0.0.9/9; nft delete table ip say",
            stdin="table ip say { chain out { type filter hook output priority 0; "
            f'ip daddr 127.0.0.9 udp dport 9 log prefix "{text} " level warn; }}; }}',
        )

    def warn_nvme(self, bits):
        """Set the drive's SMART `critical_warning`; 0 heals it."""
        self.qmp("qom-set", path=NVME_OBJECT, property="smart_critical_warning", value=bits)

    def unplug_nvme(self):
        self.qmp("device_del", id="nvme0")
        eventually(lambda: not self._has_nvme() and not self.succeeds(f"test -L {NVME}"), 60)

    def plug_nvme(self, serial="LAB0"):
        """Put a drive in the slot, unless one is there."""
        if not self._has_nvme():
            self.qmp("device_add", driver="nvme", **NVME_DEVICE, serial=serial)
        eventually(lambda: self.succeeds(f"test -b {NVME}"), 60)

    def _has_nvme(self):
        return any(device["name"] == "nvme0" for device in self.qmp("qom-list", path="/machine/peripheral"))

    @contextlib.contextmanager
    def roce_port(self, device="mlx5_0"):
        """An active soft-RoCE port. It follows the link whose name this yields: `ip link set NAME down`."""
        link = f"eth_{device}"
        self.run(f"""modprobe -a dummy rdma_rxe
            ip link add {link} up type dummy
            rdma link add {device} type rxe netdev {link}""")
        try:
            yield link
        finally:
            self.run(f"rdma link delete {device} || true; ip link delete {link} || true")
