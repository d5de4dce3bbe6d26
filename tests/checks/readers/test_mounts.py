import pytest
from hypothesis import given
from hypothesis import strategies as st

from checks.readers.mounts import MountTableError, mount_holding

TABLE = b"""\
20 20 8:1 / / rw - ext4 /dev/sda1 rw
21 20 0:30 / /mnt/a rw shared:1 master:2 - nfs s:/a rw,mountproto=tcp,proto=rdma
22 21 0:31 / /mnt/a rw - tmpfs  rw
23 20 0:32 / /opt/deep/in rw - tmpfs covered rw
24 20 0:33 / /opt/deep rw - tmpfs cover rw
25 21 0:34 / /mnt/a/under rw - tmpfs buried rw
26 20 0:35 / /mnt/b ro - nfs s:/b rw,mountproto=tcp,proto=rdma
"""


@pytest.mark.parametrize(
    ("path", "mount_id"),
    [
        ("/", 20),
        ("/mnt/ab", 20),
        ("/mnt/a", 22),
        ("//mnt/a/", 22),
        ("/mnt/a/under", 22),
        ("/opt/deep/in", 24),
    ],
)
def test_a_path_is_on_the_mount_that_a_walk_would_reach(path, mount_id):
    assert mount_holding(TABLE, path).id == mount_id


def test_options_match_by_their_whole_name():
    mount = mount_holding(TABLE, "/mnt/b")
    assert (mount.option("proto"), mount.option("port"), mount.read_only) == ("rdma", None, True)


@given(st.text(st.characters(exclude_characters="/.\0", exclude_categories=["Cs"]), min_size=1))
def test_any_name_is_found_under_the_kernel_s_escapes(name):
    escaped = "".join(f"\\{ord(c):03o}" if c in " \t\n\\" else c for c in name)
    mount = mount_holding(
        TABLE + f"30 20 0:9 / /x/{escaped} rw - nfs s:/{escaped} rw\n".encode(), f"/x/{name}"
    )
    assert (mount.point, mount.source) == (f"/x/{name}", f"s:/{name}")


@given(st.integers(0, len(TABLE)), st.binary(max_size=6))
def test_a_damaged_table_gives_a_mount_or_a_clear_error(at, noise):
    try:
        mount = mount_holding(TABLE[:at] + noise + TABLE[at + 2 :], "/mnt/a")
        said = "malformed" if mount is None or "/mnt/a".startswith(mount.point) else "a mount elsewhere"
    except MountTableError as error:
        said = str(error)
    assert "malformed" in said
