from healthctl_fans import CHECK

from checks import Clear, Outcome, Paths
from checks.testing import Bench


def seen(**speeds):
    return Outcome("done", speeds)


def test_a_fan_that_stops_fails_and_an_empty_header_does_not():
    bench = Bench(CHECK, min_rpm=1000)
    assert bench.judge(seen(fan1=9000, fan2=0)).status == "pass"
    [finding] = bench.judge(seen(fan1=0, fan2=0)).findings
    assert str(finding) == "FAN_UNHEALTHY[SLOW]: fan1 turns at 0 rpm; expected at least 1000"


def test_a_lost_fan_is_missed_across_a_reboot_until_it_is_cleared():
    bench = Bench(CHECK)
    bench.judge(seen(fan1=9000, fan2=9000))
    bench.reboot()
    assert bench.judge(seen(fan1=9000)).status == "fail"
    assert bench.judge(seen(fan1=9000), clears=[Clear("fan2")]).status == "pass"


def test_a_hung_sensor_blames_no_fan():
    assert Bench(CHECK).judge(Outcome("timeout")).status == "error"


def test_the_probe_reads_hwmon(tmp_path):
    chip = tmp_path / "class/hwmon/hwmon3"
    chip.mkdir(parents=True)
    (chip / "device").symlink_to("../../../devices/nct6775.656")
    (chip / "fan1_input").write_text("120\n")
    [finding] = Bench(CHECK).run(Paths(sysfs=str(tmp_path))).findings
    assert (finding.reason, finding.subject) == ("SLOW", "nct6775.656/fan1")
