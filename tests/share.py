"""A folder that a node's mount table calls an NFS mount."""

ROOT = "1 0 8:1 / / rw - ext4 /dev/sda1 rw\n"
OPTIONS = "rw,vers=3,proto=tcp,addr=198.51.100.8"
SOCKETS = "  sl  local_address rem_address   st\n   0: 2C0200C0:02BC 086433C6:0801 01 00000000:00000000\n"


class Share:
    """`table` goes in the node's config."""

    def __init__(self, node, more=""):
        self.node, self.path = node, node.root / "vast"
        self.path.mkdir()
        self.table = f'[checks.vast]\npath = "{self.path}"\n{more}\n'
        node.write("proc/net/tcp", SOCKETS)
        self.mount()

    def mount(self, source="server:/fleet", fstype="nfs", options=OPTIONS, flags="rw"):
        self.node.write(
            "proc/self/mountinfo", f"{ROOT}40 1 0:60 / {self.path} {flags} - {fstype} {source} {options}\n"
        )

    def unmount(self):
        self.node.write("proc/self/mountinfo", ROOT)
