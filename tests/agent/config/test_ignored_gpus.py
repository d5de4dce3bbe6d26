"""`[agent] ignore_gpus`."""

from agent.config import files
from agent.config.show import as_toml, effective
from agent.engine.configuration import build
from checks import Finding
from checks.catalog import built_in, built_in_types
from checks.contract.judging import Verdict
from checks.gpu import CHECK
from checks.gpu.probe import Observation
from checks.rules.gpus import GpuChoice
from checks.testing import Bench
from tests.checks.gpu_readings import at, board, found, gpu, hung
from tests.standins.dcgm import Dcgm
from tests.standins.nvml import install_gpus

ADDRESS = "0000:5d:00.0"
CONFIG = '[agent]\nignore_gpus = ["00000000:5D:00.0"]\n'


def config(text=""):
    return build([("f", files.parse(CONFIG + text))])


def test_every_check_that_chooses_gpus_gets_the_list_beside_its_own():
    choosers = [name for name in built_in_types() if issubclass(built_in(name).settings, GpuChoice)]
    checks = config("".join(f'[checks.{name}]\nignore = ["0000:01:00.0"]\n' for name in choosers)).checks
    assert {"gpu", "hbm", "nvlink", "xid", "all_reduce"} <= set(choosers)
    for name in choosers:
        settings, probed = checks[name].settings, built_in(name).probe_settings or ()
        assert [settings.ignores(a) for a in (ADDRESS, "0000:01:00.0", "0000:02:00.0")] == [True, True, False]
        assert ("ignore" in probed) == ("ignore_gpus" in probed), name
    assert config().checks["all_reduce"].settings.ignores(ADDRESS)


def test_any_passive_checks_finding_about_it_passes_but_a_loads_stands():
    checks = config().checks

    def status(check, subject):
        finding = Finding(
            status="fail", code="ANY", reason="FAULT", subject=subject, detail="", action="", scope="node"
        )
        return Verdict([finding]).rated({}, checks[check].ignored).status

    assert status("kernel", ADDRESS) == "pass"
    assert status("kernel", "0000:5e:00.0") == status("all_reduce", ADDRESS) == "fail"


def test_config_show_means_the_same():
    first = config("[checks.gpu]\nexpected_count = 8")
    assert effective(build([("f", files.parse(as_toml(first)))])) == effective(first)


def test_an_ignored_gpu_is_one_of_the_expected_count_on_the_bus_or_off_it():
    for state in (hung(), gpu(3), None):
        bench = Bench(CHECK, expected_count=8, ignore_gpus=[at(3)])
        assert bench.judge(Observation(board({3: state}, count=8))).status == "pass"
        assert found(bench.judge(Observation(board({3: state, 4: None}, count=8)))) == [
            ("fail", "MISSING", at(4))
        ]


def test_neither_a_display_card_nor_a_mistyped_address_excuses_a_missing_gpu():
    card = Bench(CHECK, expected_count=4, ignore_gpus=[at(0)])
    assert card.judge(Observation(board({0: gpu(0, name="NVIDIA T400")}))).status == "fail"
    typo = Bench(CHECK, expected_count=4, ignore_gpus=[at(9)])
    assert typo.judge(Observation(board())).status == "pass"
    assert typo.judge(Observation(board(count=3))).status == "fail"


def test_a_short_count_says_what_the_bus_really_shows():
    [finding] = Bench(CHECK, expected_count=8, ignore=[at(3)]).judge(Observation(board(count=8))).findings
    assert finding.detail == "the PCI bus shows 8 GPUs; without the 1 ignored, that is 7 of 8"


def test_dcgm_is_told_which_gpus_to_test(node):
    gpus, dcgm = install_gpus(node, count=3), Dcgm(node, gpus=2)
    dcgm.discover(gpus.addresses)
    node.configure(agent=f'autodetect = false\nignore_gpus = ["{gpus.addresses[2]}"]')
    assert node.check("dcgm")["status"] == "pass"
    assert "-i 0,1 " in " ".join(dcgm.arguments())
