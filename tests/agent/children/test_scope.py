"""The real systemd-run is in tests/lab/test_package.py."""

from tests.node import eventually, markers
from tests.plugins import Puppet


def test_only_an_active_check_needs_a_scope_and_without_one_it_blames_no_hardware(node):
    passive, active = Puppet(node, "passive"), Puppet(node, "active", "load_puppet")
    node.configure(passive.table + active.table)
    node.env |= {"HEALTHCTL_UNIT": "healthctl.service", "PATH": f"{node.root}/bin:{node.env['PATH']}"}
    calls = node.root / "calls"
    script = f'#!/bin/sh\necho "$@" >>{calls}\nuntil [ "$1" = -- ]; do shift; done\nshift\nexec "$@"\n'
    node.write("bin/systemd-run", script).chmod(0o755)
    stops = node.root / "stops"
    node.write("bin/systemctl", f'#!/bin/sh\necho "$@" >>{stops}\n').chmod(0o755)
    node.serve()
    assert node.report()["passive"]["status"] == "pass"
    assert not calls.exists()
    assert node.check("active")["status"] == "pass"
    (call,) = calls.read_text().splitlines()
    assert "--property=BindsTo=healthctl.service" in call
    scope = call.partition("--unit=")[2].split()[0]
    assert eventually(lambda: stops.exists() and stops.read_text()) == f"stop --no-block {scope}.scope\n"

    node.write("bin/systemd-run", "#!/bin/sh\nexit 1\n").chmod(0o755)
    result = node.check("active")
    assert markers(result) == ["CHECK_ERROR[NO_RESULT]"]
    assert "systemd-run" in result["findings"][0]["detail"]
    assert len(active.runs()) == 1
