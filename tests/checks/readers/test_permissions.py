"""On a fake file system, so that the tests can be root and own files as anyone."""

import os
import struct

import pytest
from pyfakefs import helpers

from checks.readers.permissions import writable_by_others

CONFIG = "/etc/healthctl/config.toml"


@pytest.fixture(autouse=True)
def as_root(fs, monkeypatch):
    helpers.set_uid(0)
    helpers.set_gid(0)
    monkeypatch.setattr(os, "geteuid", lambda: 0)
    for folder, mode in {
        "/": 0o755,
        "/etc": 0o755,
        "/etc/healthctl": 0o755,
        "/open": 0o777,
        "/t": 0o1777,
    }.items():
        os.makedirs(folder, exist_ok=True)
        os.chmod(folder, mode)
        os.chown(folder, 0, 0)
    fs.create_file(CONFIG, st_mode=0o100644)
    yield
    helpers.reset_ids()


@pytest.mark.parametrize(
    ("place", "mode", "owner", "group", "how"),
    [
        (CONFIG, 0o644, 0, 0, ""),
        (CONFIG, 0o664, 0, 0, ""),
        (CONFIG, 0o640, 0, 50, ""),
        (CONFIG, 0o664, 0, 50, f"{CONFIG} has mode 664"),
        (CONFIG, 0o646, 0, 0, f"{CONFIG} has mode 646"),
        (CONFIG, 0o1666, 0, 0, f"{CONFIG} has mode 1666"),
        (CONFIG, 0o400, 1000, 0, f"{CONFIG} belongs to user 1000"),
        ("/etc", 0o777, 0, 0, "/etc has mode 777"),
        ("/etc", 0o1777, 0, 0, ""),
        ("/etc/healthctl", 0o755, 1000, 0, "/etc/healthctl belongs to user 1000"),
    ],
)
def test_the_file_and_every_folder_above_it_count(place, mode, owner, group, how):
    os.chmod(place, mode)
    os.chown(place, owner, group)
    assert writable_by_others(CONFIG) == how


def test_every_link_on_the_way_counts():
    os.symlink("healthctl/../healthctl/config.toml", "/etc/sound")
    os.symlink(CONFIG, "/open/middle")
    os.symlink("/open/middle", "/etc/first")
    os.symlink(CONFIG, "/t/theirs")
    os.chown("/t/theirs", 1000, 1000, follow_symlinks=False)
    assert writable_by_others("/etc/sound") == ""
    assert writable_by_others("/etc/first") == "/open has mode 777"
    assert writable_by_others("/t/theirs") == "the link /t/theirs belongs to user 1000"


def test_a_loop_of_links_is_an_error():
    os.symlink("loop", "/etc/loop")
    with pytest.raises(OSError, match="symbolic links"):
        writable_by_others("/etc/loop")


@pytest.mark.parametrize(("rights", "refused"), [(6, True), (4, False)])
def test_an_acl_counts(rights, refused):
    entries = [(1, 6, 0), (2, rights, 1000), (4, 6, 0), (16, 6, 0), (32, 4, 0)]
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHI", *entry) for entry in entries)
    os.chmod(CONFIG, 0o664)
    os.setxattr(CONFIG, "system.posix_acl_access", acl)
    assert bool(writable_by_others(CONFIG)) == refused


def test_an_ordinary_user_may_use_any_file(monkeypatch):
    os.chmod(CONFIG, 0o666)
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    assert writable_by_others(CONFIG) == ""
