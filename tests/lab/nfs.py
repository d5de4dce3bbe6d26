"""The guest's kernel NFS server, and its faults."""

import contextlib
import itertools

# Clients share connections by server address, so each mount gets an address that has no past.
ADDRESSES = (f"127.0.2.{n}" for n in itertools.count(1))


class Nfs:
    """Exports a fresh 32 MiB file system, squashing root. Only its folder `open` is writable by all."""

    export = "/fleet-slurm"

    def __init__(self, guest):
        self.guest = guest
        self.paths = set()
        guest.run(f"""if ! systemctl -q is-active nfs-server; then
                mkdir -p /etc/nfs.conf.d
                printf '[nfsd]\\ngrace-time=10\\nlease-time=10\\n' >/etc/nfs.conf.d/lab.conf
                systemctl start nfs-server
            fi
            mount --mkdir -t tmpfs -o mode=755,size=32m fleet {self.export}
            mkdir -m 777 {self.export}/open""")
        self.publish()

    def publish(self, options="rw,root_squash"):
        """Export the file system, or change how."""
        self.guest.run(f"exportfs -o {options},fsid=7,no_subtree_check 127.0.0.0/8:{self.export}")

    def mount(self, path="/vast", version="3", options="hard,nconnect=4"):
        """Mount the export, and return the server's address for this mount."""
        address = next(ADDRESSES)
        self.paths.add(path)
        self.guest.run(
            f"mount --mkdir -t nfs -o vers={version},nolock,{options} {address}:{self.export} {path}"
        )
        if version != "3":  # A server that has just started makes an open wait out its grace period.
            self.guest.run("until grep -q Y /proc/fs/nfsd/v4_end_grace; do sleep 0.5; done")
        return address

    @contextlib.contextmanager
    def unreachable(self, address, how="drop"):
        """Cut a mount off from its server. `how` ends an nftables rule, as in `reject with tcp reset`."""
        self.guest.run(f"""nft 'add table inet cut
            add chain inet cut in {{ type filter hook input priority 0; }}
            add rule inet cut in ip daddr {address} tcp dport 2049 {how}'""")
        try:
            yield
        finally:
            self.guest.run("nft delete table inet cut")

    def close(self):
        for path in sorted(self.paths, reverse=True):
            self.guest.run(f"while umount -cil {path}; do :; done; rm -rf --one-file-system {path}")
        self.guest.run(f"exportfs -ua; exportfs -f; umount -l {self.export}")
